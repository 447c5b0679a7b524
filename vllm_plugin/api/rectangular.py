"""Tensors of (batch, tokens, heads, head size), as `flash_attn_varlen_func` takes them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core import checks, scalars
from ..core.spec import MAX_HEAD_SIZE, MAX_LENGTH, QUERY_DTYPES, format_of
from .flash import flash_attn_varlen_func

AXES = ("batch", "tokens", "heads", "head size")


def check_inputs(q: Tensor, names: tuple[str, str], k: Tensor, v: Tensor) -> None:
    """All but the number of rows in `k`, which a cache may choose."""
    for name, tensor in zip(("q", *names), (q, k, v), strict=True):
        checks.check_rank(name, tensor, *AXES)
    checks.check_tokens("q", q.shape[0] * q.shape[1])
    for name, tensor in (("q", q), (names[1], v)):
        scalars.count(f"{name}'s head size", tensor.shape[3], MAX_HEAD_SIZE)
    if q.dtype not in QUERY_DTYPES:
        raise ValueError(f"q is {q.dtype}; allowed are {QUERY_DTYPES}")
    checks.check_shape(names[0], k, (*k.shape[:3], q.shape[3]), q.dtype, q.device)
    checks.check_shape(names[1], v, (*k.shape[:3], v.shape[3]), q.dtype, q.device)


def check_unpaged(rows: int, length: int) -> None:
    if rows * length > MAX_LENGTH:
        raise ValueError(
            f"k has {rows} rows of {length} keys; without pages {MAX_LENGTH} are allowed in all"
        )


def needs_padding(k: Tensor, v: Tensor) -> bool:
    step = format_of(k.dtype).head_step
    return bool(k.shape[-1] % step or v.shape[-1] % step)


def dense(tensor: Tensor) -> Tensor:
    return tensor if tensor.stride(-1) == 1 else tensor.contiguous()


def even_offsets(count: int, length: int, place: torch.device) -> Tensor:
    return torch.arange(count + 1, dtype=torch.int32, device=place) * length


def in_line(k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
    """All rows' keys along one axis, and how far apart rows start on it.

    Where rows lie a whole number of tokens apart this copies nothing, even if heads come before
    tokens in memory. What then lies between two rows is not to be read.
    """
    rows, length = k.shape[:2]
    check_unpaged(rows, length)
    k, v = dense(k), dense(v)
    if rows > 1 and length > 1 and not torch.compiler.is_compiling():
        step = k.stride(0) // max(k.stride(1), 1)
        tokens = (rows - 1) * step + length
        whole = all(x.stride(0) == step * x.stride(1) for x in (k, v))
        if whole and step >= length and tokens <= MAX_LENGTH:
            k, v = (x.as_strided((tokens, *x.shape[2:]), x.stride()[1:]) for x in (k, v))
            return k, v, step
    return k.flatten(0, 1), v.flatten(0, 1), length


def with_gaps(cu_seqlens_q: Tensor, starts: Tensor, ends: Tensor) -> tuple[Tensor, Tensor]:
    """Offsets of queries and keys for requests whose keys ascend, but need not touch.

    Request i becomes 2i + 1. The keys before it go to one without queries, which reads nothing.
    """
    queries = torch.stack([cu_seqlens_q[:-1], cu_seqlens_q[1:]], dim=1)
    keys = torch.stack([starts, ends], dim=1)
    return pad(queries.flatten().int(), (1, 0)), pad(keys.flatten().int(), (1, 0))


def attend(
    q: Tensor, k: Tensor, v: Tensor, *, softmax_scale: float | None, **arguments: Any
) -> tuple[Tensor, Tensor | None]:
    """`flash_attn_varlen_func`, for any head size: an odd one is padded in a copy."""
    size, size_v, step = q.shape[-1], v.shape[-1], format_of(q.dtype).head_step
    if needs_padding(k, v):
        q, k, v = (pad(x, (0, -x.shape[-1] % step)) for x in (q, k, v))
        softmax_scale = size**-0.5 if softmax_scale is None else softmax_scale
    result = flash_attn_varlen_func(dense(q), k, v, softmax_scale=softmax_scale, **arguments)
    out, lse = result if isinstance(result, tuple) else (result, None)
    return out if out.shape[-1] == size_v else out[..., :size_v].contiguous(), lse


def attend_rows(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    starts: Tensor | int = 0,
    ends: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    **arguments: Any,
) -> tuple[Tensor, Tensor | None]:
    """Row i of `q` attends to row i of `k`, from `starts` to `ends`.

    An end below 0 marks a row that the guards are to report.
    """
    (rows, queries, heads, _), length = q.shape, k.shape[1]
    checks.check_factor("alibi_slopes", alibi_slopes, (rows, heads), q.device)
    k, v, step = in_line(k, v)
    cu_seqlens_q = even_offsets(rows, queries, q.device)
    cu_seqlens_k = even_offsets(rows, step, q.device)
    if ends is not None or step != length:
        origins = cu_seqlens_k[:-1]
        ends = origins + length if ends is None else torch.where(ends < 0, -1, origins + ends)
        cu_seqlens_q, cu_seqlens_k = with_gaps(cu_seqlens_q, origins + starts, ends)
        if alibi_slopes is not None:
            alibi_slopes = alibi_slopes.expand(rows, heads)[:, None].expand(-1, 2, -1).flatten(0, 1)
    result = attend(
        q.flatten(0, 1),
        k,
        v,
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=queries,
        cu_seqlens_k=cu_seqlens_k,
        max_seqlen_k=length,
        alibi_slopes=alibi_slopes,
        **arguments,
    )
    return in_rows(q, *result)


def in_rows(q: Tensor, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """The output as `q` is laid out, and the LSE as (batch, heads, tokens)."""
    rows = q.shape[0], q.shape[1]
    if lse is not None:
        lse = lse.view(lse.shape[0], *rows).transpose(0, 1).contiguous()
    return out.view(*rows, *out.shape[1:]), lse
