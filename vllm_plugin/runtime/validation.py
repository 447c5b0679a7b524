"""Index values, checked on the host. This waits for the device, and raises what its guards would.

The fallback always comes through here, and kernels do in the validating mode.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from ..core import settings
from ..core.call import Batch, Call, Write
from ..core.errors import IndexFault
from ..core.formats import Format
from ..core.spec import MAX_LENGTH, AttentionSpec
from .device import Device

KEY_TILE = 2048  # Keys that PyTorch gathers at a time.


@dataclass(frozen=True, slots=True)
class Request:
    """One request whose indices are all in bounds."""

    index: int
    rows: slice  # Of q.
    live: range  # The keys that some query sees. It stops at the key length.
    pages: Tensor | None  # Its row of the block table.
    offset: int  # Of its first key, without pages.
    sparse: bool = False  # Whether `pages` has a slot for each key.

    def tiles(self) -> list[range]:
        return [self.live[start : start + KEY_TILE] for start in range(0, len(self.live), KEY_TILE)]

    def where(self, keys: range, k: Tensor) -> tuple[Tensor, Tensor] | tuple[slice]:
        """The index of these keys in `k`, `v` or a view that is shaped as they are."""
        if self.pages is None:
            return (slice(self.offset + keys.start, self.offset + keys.stop),)
        if self.sparse:
            slots = self.pages[keys.start : keys.stop].long()
            return slots // k.shape[1], slots % k.shape[1]
        positions = torch.arange(keys.start, keys.stop, device=k.device)
        return self.pages[positions // k.shape[1]].long(), positions % k.shape[1]


def wanted(validate: bool | None, device: Device) -> bool:
    """Whether to validate. QUIRE_VALIDATE leaves captured calls to the device's guards."""
    if validate is None:
        return settings.switch("QUIRE_VALIDATE") and not device.capturing()
    if validate and device.capturing():
        raise RuntimeError(
            "validate=True waits for the GPU, which CUDA graph capture forbids; "
            "leave it out, and the kernels still guard every index"
        )
    return validate


def read_requests(spec: AttentionSpec, batch: Batch, call: Call) -> list[Request]:
    """The requests that have queries. Faults in the lengths alone come first, as in the plan."""
    table, queries = call.block_table, _read_ranges("cu_seqlens_q", batch.cu_seqlens_q)
    if table is None:
        assert batch.cu_seqlens_k is not None
        keys = _read_ranges("cu_seqlens_k", batch.cu_seqlens_k)
    else:
        assert batch.seqused_k is not None
        keys = [range(length) for length in batch.seqused_k.tolist()]
    pairs = list(enumerate(zip(queries, keys, strict=True)))
    for index, (rows, stored) in pairs:
        if not 0 <= stored.stop <= MAX_LENGTH:
            raise IndexFault("kv_length", index, -1, stored.stop)
        if len(rows) > batch.max_seqlen_q:
            raise IndexFault("query_length", index, -1, len(rows))

    requests, left = [], spec.reach[0]
    for index, (rows, stored) in pairs:
        if not rows:
            continue
        if rows.stop > call.q.shape[0]:
            raise IndexFault("cu_seqlens_q", index, index + 1, rows.stop)
        if table is None and stored.stop > call.k.shape[0]:
            raise IndexFault("cu_seqlens_k", index, index + 1, stored.stop)
        if table is not None and stored.stop > table.shape[1] * spec.column_keys:
            raise IndexFault("kv_length", index, -1, stored.stop)
        live = range(max(0, len(stored) - len(rows) - left), len(stored))
        row = None if table is None else table[index]
        requests.append(Request(index, slice(rows.start, rows.stop), live, row, stored.start))
    if table is not None and requests:
        pages, block_size = usable_pages(call.k, batch.page_limit), call.k.shape[1]
        if spec.sparse:
            return [_without_gaps(request, pages * block_size) for request in requests]
        _check_block_ids(requests, table, pages, block_size)
    return requests


def _without_gaps(request: Request, slots: int) -> Request:
    """A sparse request whose list has only slots of the cache."""
    assert request.pages is not None
    listed = request.pages[: request.live.stop].long()
    if found := _first((listed < -1) | (listed >= slots)):
        raise IndexFault("slot", request.index, found[0], int(listed[found]))
    kept = listed[listed >= 0]
    return replace(request, live=range(len(kept)), pages=kept, sparse=True)


def usable_pages(cache: Tensor, limit: Tensor | None) -> int:
    return len(cache) if limit is None else min(len(cache), int(limit))


def usable_slots(write: Write) -> int:
    return usable_pages(write.key_cache, write.page_limit) * write.key_cache.shape[1]


def _read_ranges(kind: str, tensor: Tensor) -> list[range]:
    """Blames the same offset as Offsets in csrc/schedule/batch.cuh."""
    offsets: list[int] = tensor.tolist()
    for position, offset in enumerate(offsets):
        reached = offsets[position - 1] if position else 0
        later = offsets[position + 1 : position + 3]
        spike = len(later) == 2 and offset > max(later) and later[0] >= max(reached, 1)
        if spike or not reached <= offset <= (MAX_LENGTH if position else 0):
            raise IndexFault(kind, max(0, position - 1), position, offset)
    return [range(*pair) for pair in pairwise(offsets)]


def _check_block_ids(requests: list[Request], table: Tensor, pages: int, block_size: int) -> None:
    """Looks at views of the live entries, so memory does not grow with the table."""
    spans = [(r.index, r.live.start // block_size, -(-r.live.stop // block_size)) for r in requests]
    live = [(row, first, table[row, first:stop]) for row, first, stop in spans if first < stop]
    if not live:
        return
    bounds = torch.stack([bound for *_, ids in live for bound in ids.aminmax()]).view(-1, 2)
    if found := _first((bounds < 0) | (bounds >= pages)):
        row, first, ids = live[found[0]]
        (column,) = _first((ids < 0) | (ids >= pages))
        raise IndexFault("block_id", row, first + column, int(ids[column]))


def check_scales(**scales: Tensor | None) -> None:
    """A cache's scales divide what is written, and multiply what is read."""
    for name, scale in scales.items():
        if scale is not None and len(bad := scale[~(scale.isfinite() & (scale > 0))]):
            raise ValueError(f"{name} holds {float(bad[0])}; a scale must be finite and above 0")


def check_block_scales(format: Format, requests: list[Request], call: Call) -> None:
    """Quire reads any scale byte, but one that its writer never emits is a sign of damage."""
    views = zip(format.extras, call.block_scales or (), strict=True)
    limited = [(view, part.max_byte) for part, view in views if part.max_byte is not None]
    for request in requests if limited else ():
        for keys in request.tiles():
            where = request.where(keys, call.k)
            sides = [(view[where].flatten(1), most) for view, most in limited]
            if found := _first(torch.cat([scales > most for scales, most in sides], 1)):
                byte = torch.cat([scales for scales, _ in sides], 1)[found]
                raise IndexFault("block_scale", request.index, keys[found[0]], int(byte))


def check_slots(write: Write) -> None:
    slots = write.slot_mapping.long()
    if found := _first((slots < -1) | (slots >= usable_slots(write))):
        raise IndexFault("slot", -1, found[0], int(slots[found]))


def _first(mask: Tensor) -> tuple[int, ...]:
    """The index of the first true element, or () if there is none."""
    found = mask.nonzero()
    return tuple(found[0].tolist()) if len(found) else ()
