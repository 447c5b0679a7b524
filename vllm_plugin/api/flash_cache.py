"""`flash_attn_with_kvcache` of flash-attn 2, with the same arguments and meaning."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..catalog.variants import PAGE_SIZES
from ..core import checks, scalars
from ..core.spec import MAX_REQUESTS
from ..runtime import validation
from ..runtime.device import device_at
from . import rectangular, rotary
from .cache import write_kv_cache
from .gradients import refusing_gradients


@dataclass(frozen=True)
class _Requests:
    """Where each request's keys are. The host never needs these values."""

    table: Tensor  # Its pages, or the one row of a cache without pages.
    starts: Tensor | None
    lengths: Tensor  # Before this call, and counted from the row's start.
    added: int
    room: int

    def fit(self) -> Tensor:
        fit = (self.lengths >= 0) & (self.lengths <= self.room - self.added)
        if self.starts is not None:
            fit &= (self.starts >= 0) & (self.starts <= self.lengths)
        return fit

    def positions(self, tokens: int) -> Tensor:
        return self.lengths[:, None] + torch.arange(tokens, device=self.lengths.device)

    def new_slots(self, block_size: int) -> tuple[Tensor, Tensor]:
        """The page of each added token, and its place there."""
        positions = self.positions(self.added).clamp(0, self.room - 1)
        return self.table.gather(1, positions // block_size).long(), positions % block_size


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Store `k` and `v` in the caches after `cache_seqlens`, and attend to all that is there.

    Returns the output, and the LSE if it is asked for. `cache_seqlens` is left as it was.
    """
    inputs = q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, alibi_slopes
    rectangular.check_inputs(q, ("k_cache", "v_cache"), k_cache, v_cache)
    window = scalars.window("window_size", window_size)
    _check_needs("k", k, v=v, cache_seqlens=cache_seqlens)
    _check_needs("v", v, k=k)
    _check_needs("rotary_cos", rotary_cos, rotary_sin=rotary_sin, k=k)
    _check_needs("rotary_sin", rotary_sin, rotary_cos=rotary_cos)
    added = 0 if k is None or v is None else _check_new(q, k, v, k_cache, v_cache)
    requests = _locate(
        q, k_cache, added, cache_seqlens, cache_batch_idx, cache_leftpad, block_table
    )
    if not torch.compiler.is_compiling():
        device = device_at(q.device)
        if (device.gap and not device.capturing()) or validation.wanted(None, device):
            _validate(requests, k_cache.shape[0], cache_batch_idx)

    # A row of a cache without pages is one page, if it has a page's size.
    length = k_cache.shape[1]
    paged = block_table is not None or (
        length > 0 and length % min(PAGE_SIZES) == 0 and cache_leftpad is None
    )
    if not paged:
        rectangular.check_unpaged(q.shape[0], length)
    with torch.no_grad():
        if k is not None and rotary_cos is not None and rotary_sin is not None:
            rotary.check_tables(rotary_cos, rotary_sin, requests.room, q)
            tables, masked = (rotary_cos, rotary_sin), causal or window != (-1, -1)
            at = requests.positions(q.shape[1] if masked else 1)
            q = rotary.rotate(q, *tables, at, rotary_interleaved)
            k = rotary.rotate(k, *tables, requests.positions(added), rotary_interleaved)
        if k is not None and v is not None and k.numel():
            by_kernel = paged and not rectangular.needs_padding(k, v)
            (_write_pages if by_kernel else _write_by_index)(requests, k, v, k_cache, v_cache)
        arguments = dict(
            softmax_scale=softmax_scale,
            # A lone query sees the same keys either way, and every build has causal decoding.
            causal=causal or q.shape[1] == 1,
            window_size=window,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            num_splits=num_splits,
            return_softmax_lse=return_softmax_lse,
        )
        if paged:
            out, lse = _attend_to_pages(requests, q, k_cache, v_cache, arguments)
        else:
            shuffled = cache_batch_idx is not None
            out, lse = _attend_to_rows(requests, q, k_cache, v_cache, shuffled, arguments)
    out = refusing_gradients(out, *inputs)
    return out if lse is None else (out, refusing_gradients(lse, *inputs))


def _check_needs(name: str, given: object, **needed: object) -> None:
    for other, value in needed.items():
        if given is not None and value is None:
            raise ValueError(f"{name} is given, and needs {other} too")


def _check_new(q: Tensor, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor) -> int:
    """Returns how many keys each request adds."""
    checks.check_rank("k", k, *rectangular.AXES)
    checks.check_tokens("k", k.shape[0] * k.shape[1])
    for name, new, cache in (("k", k, k_cache), ("v", v, v_cache)):
        shape = (q.shape[0], k.shape[1], *cache.shape[2:])
        checks.check_shape(name, new, shape, q.dtype, q.device)
    return k.shape[1]


def _locate(
    q: Tensor,
    cache: Tensor,
    added: int,
    lengths: int | Tensor | None,
    rows: Tensor | None,
    starts: Tensor | None,
    table: Tensor | None,
) -> _Requests:
    size, place = scalars.count("q's batch", q.shape[0], MAX_REQUESTS), q.device
    for name, tensor in (("cache_batch_idx", rows), ("cache_leftpad", starts)):
        if tensor is not None:
            if table is not None:
                raise ValueError(f"{name} is for a cache without pages, but block_table is given")
            checks.check_shape(name, tensor, (size,), torch.int32, place)
    if table is not None:
        checks.check_rank("block_table", table, "batch", "pages per request")
        checks.check_shape("block_table", table, (size, table.shape[1]), torch.int32, place)
    elif cache.shape[0] < (size if rows is None else min(size, 1)):
        raise ValueError(f"k_cache has {cache.shape[0]} rows, too few for q's batch of {size}")
    elif rows is None:
        table = torch.arange(size, dtype=torch.int32, device=place)[:, None]
    else:
        table = rows[:, None]

    room = table.shape[1] * cache.shape[1]
    checks.check_tokens("a request's room in k_cache", room)
    if added > room:
        raise ValueError(f"k has {added} tokens, and the cache has room for {room} of a request")
    if isinstance(lengths, Tensor) and lengths.dim():
        checks.check_shape("cache_seqlens", lengths, (size,), torch.int32, place)
    else:
        length = room if lengths is None else scalars.count("cache_seqlens", lengths, room - added)
        lengths = torch.full((size,), length, dtype=torch.int32, device=place)
    return _Requests(table.contiguous(), starts, lengths, added, room)


def _validate(requests: _Requests, rows: int, cache_batch_idx: Tensor | None) -> None:
    """Where the call waits anyway, name a bad value as the caller knows it, before any write."""
    for index, length in enumerate(requests.lengths.tolist()):
        scalars.count(f"cache_seqlens[{index}]", length, requests.room - requests.added)
        if requests.starts is not None:
            scalars.count(f"cache_leftpad[{index}]", requests.starts[index], length)
        if cache_batch_idx is not None:
            scalars.count(f"cache_batch_idx[{index}]", cache_batch_idx[index], rows - 1)


def _write_pages(
    requests: _Requests, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor
) -> None:
    block_size = k_cache.shape[1]
    pages, offsets = requests.new_slots(block_size)
    slots = torch.where(requests.fit()[:, None], pages * block_size + offsets, -1)
    k, v = (rectangular.dense(x).flatten(0, 1) for x in (k, v))
    write_kv_cache(k, v, k_cache, v_cache, slots.flatten())


def _write_by_index(
    requests: _Requests, k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor
) -> None:
    """Indexing cannot skip a faulty request without a wait, so it repeats a sound one's write."""
    pages, offsets = requests.new_slots(k_cache.shape[1])
    inside = pages.clamp(0, k_cache.shape[0] - 1)
    sound = requests.fit() & (inside == pages).all(1)
    source = torch.where(sound, torch.arange(k.shape[0], device=k.device), sound.int().argmax())
    where = inside[source], offsets[source]
    for new, cache in ((k, k_cache), (v, v_cache)):
        cache[where] = torch.where(sound.any(), new[source], cache[where])


def _attend_to_pages(
    requests: _Requests, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    lengths = requests.lengths
    result = rectangular.attend(
        q.flatten(0, 1),
        k,
        v,
        cu_seqlens_q=rectangular.even_offsets(q.shape[0], q.shape[1], q.device),
        max_seqlen_q=q.shape[1],
        seqused_k=torch.where(lengths < 0, lengths, lengths + requests.added),
        max_seqlen_k=requests.room,
        block_table=requests.table,
        **arguments,
    )
    return rectangular.in_rows(q, *result)


def _attend_to_rows(
    requests: _Requests, q: Tensor, k: Tensor, v: Tensor, shuffled: bool, arguments: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    sound = requests.fit()
    if shuffled:  # Keys without pages must lie in the batch's order.
        rows = requests.table[:, 0].clamp(0, k.shape[0] - 1)
        sound &= rows == requests.table[:, 0]
        k, v = k[rows], v[rows]
    return rectangular.attend_rows(
        q,
        k[: q.shape[0]],
        v[: q.shape[0]],
        starts=0 if requests.starts is None else torch.where(sound, requests.starts, 0),
        ends=torch.where(sound, requests.lengths + requests.added, -1),
        **arguments,
    )
