"""Attention and the cache writer in PyTorch, for any device and every feature.

Scores exist one tile at a time, so memory is linear in length. Only live keys are gathered, so
what lies around them cannot reach a result.
"""

import math

import torch
from torch import Tensor

from ..core.call import Batch, Call, Write
from ..core.formats import Format
from ..core.spec import AttentionSpec
from ..core.views import carried, format_of
from .validation import Request, usable_slots

_SCORES_AT_ONCE = 1 << 22
_FLOAT32 = torch.finfo(torch.float32)


@torch.no_grad()
def attend(spec: AttentionSpec, batch: Batch, call: Call, requests: list[Request]) -> None:
    for request in requests:
        with torch.autocast(call.q.device.type, enabled=False):
            out, lse = _attend_request(spec, batch, call, request)
        if call.output_scale is not None:
            limit = torch.finfo(call.out.dtype).max
            out = (out / call.output_scale).clamp(-limit, limit)
        call.out[request.rows] = out.permute(2, 0, 1, 3).flatten(1, 2)
        if call.lse is not None:
            call.lse[:, request.rows] = lse.flatten(0, 1)
    padding = slice(requests[-1].rows.stop if requests else 0, None)
    call.out[padding] = 0
    if call.lse is not None:
        call.lse[:, padding] = -math.inf


def _attend_request(
    spec: AttentionSpec, batch: Batch, call: Call, request: Request
) -> tuple[Tensor, Tensor]:
    """Online softmax over tiles of keys. Tensors are (KV heads, group, queries, ...)."""
    heads = (spec.num_kv_heads, spec.group)

    def per_head(factor: Tensor, count: int) -> Tensor:
        return factor.expand(batch.size, count)[request.index].view(heads[0], -1, 1, 1)

    parts = [each[request.rows] for each in (call.q, call.q_v) if each is not None]
    q = torch.cat(parts, -1).float() * call.softmax_scale
    q = q.reshape(-1, *heads, spec.depth).permute(1, 2, 0, 3)
    for descale in (call.q_descale, call.k_descale):
        if descale is not None:
            q *= per_head(descale, spec.num_kv_heads)
    queries = q.shape[2]
    origin = request.live.stop - queries  # The position of the first query.
    left, right = spec.reach

    # A sink is a first key whose value is 0. The running maximum stays finite, so that a row
    # with no key yet never computes inf - inf.
    sink = q.new_full((*heads, queries, 1), -math.inf)
    if call.sinks is not None:
        sink[:] = call.sinks.view(*heads, 1, 1)
    top = sink.clamp(min=_FLOAT32.min)
    total = (sink - top).exp()
    sums = q.new_zeros((*heads, queries, spec.head_size_v))

    for keys in request.tiles():
        where = request.where(keys, call.k)
        k = spec.format.load(0, call.k, call.block_scales, where)
        v = spec.format.load(1, call.v, call.block_scales, where)
        if spec.latent:
            k = torch.cat([k, v], -1)
        columns = torch.arange(keys.start, keys.stop, device=q.device)
        seeing = range(max(0, keys.start - right - origin), min(queries, keys.stop + left - origin))
        step = max(1, _SCORES_AT_ONCE // (spec.num_heads * len(keys)))
        for start in seeing[::step]:
            rows = slice(start, min(start + step, seeing.stop))
            positions = torch.arange(origin + rows.start, origin + rows.stop, device=q.device)
            ahead = columns - positions[:, None]

            scores = torch.einsum("hgqd,khd->hgqk", q[:, :, rows], k)
            if call.softcap:
                scores = (scores / call.softcap).tanh_() * call.softcap
            if call.alibi_slopes is not None:
                distance = ahead.abs().sqrt() if call.alibi_sqrt else ahead.abs()
                scores -= per_head(call.alibi_slopes, spec.num_heads) * distance
            scores.masked_fill_((ahead < -left) | (ahead > right), -math.inf)
            if call.key_ranges is not None:
                begin, end = call.key_ranges[request.rows][rows, :, :, None].unbind(2)
                scores.masked_fill_(((columns < begin) | (columns >= end)).all(1), -math.inf)

            new_top = top[:, :, rows].maximum(scores.amax(-1, keepdim=True))
            weights, decay = scores.sub_(new_top).exp_(), (top[:, :, rows] - new_top).exp()
            top[:, :, rows] = new_top
            total[:, :, rows].mul_(decay).add_(weights.sum(-1, keepdim=True))
            sums[:, :, rows].mul_(decay).add_(torch.einsum("hgqk,khd->hgqd", weights, v))

    sums /= total.clamp(min=_FLOAT32.tiny)
    if call.v_descale is not None:
        sums *= per_head(call.v_descale, spec.num_kv_heads)
    return sums, (top + total.log()).squeeze(-1)


@torch.no_grad()
def write(write: Write) -> None:
    """Store the tokens whose slots are in the cache, and pass over the others as kernels do."""
    with torch.autocast(write.key.device.type, enabled=False):
        _write(format_of(write.key_cache.dtype, name=carried(write.block_scales)), write)


def _write(format: Format, write: Write) -> None:
    slots, block_size = write.slot_mapping.long(), write.key_cache.shape[1]
    tokens = ((slots >= 0) & (slots < usable_slots(write))).nonzero()[:, 0]
    where = (slots[tokens] // block_size, slots[tokens] % block_size)
    sides = (
        (write.key, write.key_cache, write.k_scale),
        (write.value, write.value_cache, write.v_scale),
    )
    for side, (source, cache, scale) in enumerate(sides):
        x = source[tokens]
        if format.quantised:
            x = x.float() if scale is None else x.float() / scale.reshape(-1, 1)
            if write.saturated is not None:
                write.saturated += (x.abs() > format.largest[side]).sum()
        format.store(side, x, cache, write.block_scales, where)
