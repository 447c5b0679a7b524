"""Attention and the cache writer in PyTorch, for any device and every feature.

Scores exist one tile at a time, so memory is linear in length. Only live keys are gathered, so
what lies around them cannot reach a result.
"""

import math

import torch
from torch import Tensor

from ..core.call import Batch, Call, Write
from ..core.skimming import Choice
from ..core.spec import AttentionSpec
from ..core.views import carried, format_of
from .scores import Scores
from .skimming import Skimmed, phase_to_skim
from .validation import Request, usable_slots

_FLOAT32 = torch.finfo(torch.float32)


@torch.no_grad()
def attend(
    spec: AttentionSpec,
    batch: Batch,
    call: Call,
    requests: list[Request],
    choices: list[Choice] | None = None,
) -> None:
    for request in requests:
        with torch.autocast(call.q.device.type, enabled=False):
            scores, phase = Scores(spec, batch, call, request), phase_to_skim(spec, request)
            skimmed = Skimmed(scores, phase) if phase else None
            out, lse = _attend_request(scores, skimmed)
        if skimmed and batch.skim_counts is not None:
            skimmed.count(batch.skim_counts)
        if skimmed and choices is not None:
            choices.extend(skimmed.choices())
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


def _attend_request(scores: Scores, skimmed: Skimmed | None) -> tuple[Tensor, Tensor]:
    """Online softmax over tiles of keys. Tensors are (KV heads, group, queries, ...)."""
    spec, call, request = scores.spec, scores.call, scores.request
    queries, (left, right) = scores.queries, spec.reach

    # A sink is a first key whose value is 0. The running maximum stays finite, so that a row
    # with no key yet never computes inf - inf.
    sink = scores.sinks().expand(-1, -1, queries, -1)
    top = sink.clamp(min=_FLOAT32.min)
    total = (sink - top).exp()
    sums = top.new_zeros((*top.shape[:3], spec.head_size_v))

    for keys in request.tiles():
        where = request.where(keys, call.k)
        k = spec.format.load(0, call.k, call.block_scales, where)
        v = spec.format.load(1, call.v, call.block_scales, where)
        if spec.latent:
            k = torch.cat([k, v], -1)
        first, stop = keys.start - right - scores.origin, keys.stop + left - scores.origin
        for rows in scores.few_at_a_time(range(max(0, first), min(queries, stop)), keys):
            tokens = torch.arange(rows.start, rows.stop, device=k.device)
            tile = scores.of(tokens.expand(spec.group, -1), k, keys)
            if skimmed:
                tile += skimmed.bias(tokens, keys)
            new_top = top[:, :, rows].maximum(tile.amax(-1, keepdim=True))
            weights, decay = tile.sub_(new_top).exp_(), (top[:, :, rows] - new_top).exp()
            top[:, :, rows] = new_top
            total[:, :, rows].mul_(decay).add_(weights.sum(-1, keepdim=True))
            sums[:, :, rows].mul_(decay).add_(torch.einsum("hgqk,khd->hgqd", weights, v))

    sums /= total.clamp(min=_FLOAT32.tiny)
    if call.v_descale is not None:
        sums *= scores.per_head(call.v_descale, spec.num_kv_heads)
    return sums, (top + total.log()).squeeze(-1)


@torch.no_grad()
def write(write: Write) -> None:
    """Store the tokens whose slots are in the cache, and pass over the others as kernels do."""
    format = format_of(write.key_cache.dtype, name=carried(write.block_scales))
    slots, block_size = write.slot_mapping.long(), write.key_cache.shape[1]
    tokens = ((slots >= 0) & (slots < usable_slots(write))).nonzero()[:, 0]
    where = (slots[tokens] // block_size, slots[tokens] % block_size)
    sides = (
        (write.key, write.key_cache, write.k_scale),
        (write.value, write.value_cache, write.v_scale),
    )
    with torch.autocast(write.key.device.type, enabled=False):
        for side, (source, cache, scale) in enumerate(sides):
            x = source[tokens]
            if format.quantised:
                x = x.float() if scale is None else x.float() / scale.reshape(-1, 1)
                if write.saturated is not None:
                    write.saturated += (x.abs() > format.largest[side]).sum()
            format.store(side, x, cache, write.block_scales, where)
