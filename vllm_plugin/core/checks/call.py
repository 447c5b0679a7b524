"""The tensors of one attention call."""

import math

import torch

from .. import overlap
from ..call import Batch, Call
from ..spec import MAX_LENGTH, AttentionSpec
from .batch import check_table
from .cache import check_kv, check_kv_alignment, check_kv_rank
from .tensors import check_aligned, check_factor, check_shape, check_tensor, check_writable


def check_tokens(name: str, tokens: int) -> None:
    """Before anything of that size is allocated."""
    if tokens > MAX_LENGTH:
        raise ValueError(f"{name} has {tokens} tokens; at most {MAX_LENGTH} are allowed")


def check_call(spec: AttentionSpec, batch: Batch, call: Call) -> None:
    place, requests = batch.cu_seqlens_q.device, batch.size
    tokens, heads = call.q.shape[0], spec.num_heads
    check_tensor("q", call.q, (tokens, heads, spec.head_size), spec.dtype, place)
    check_factor("output_scale", call.output_scale, (1,), place)
    written = spec.dtype if call.output_scale is None else torch.float8_e4m3fn
    check_tensor("out", call.out, (tokens, heads, spec.head_size_v), written, place)
    check_writable("out", call.out)
    if spec.latent != (call.q_v is not None):
        raise ValueError(
            f"q_v is {'missing' if spec.latent else 'given'}, but the plan's spec has "
            f"latent={spec.latent}"
        )
    if call.q_v is not None:
        check_tensor("q_v", call.q_v, (tokens, heads, spec.head_size_v), spec.dtype, place)
    for name in ("alibi_slopes", "key_ranges") if spec.sparse else ():
        if getattr(call, name) is not None:
            raise ValueError(f"{name} are given, but a sparse layer's keys have no positions")
    if call.key_ranges is not None:
        check_shape("key_ranges", call.key_ranges, (tokens, 2, 2), torch.int32, place)
        if not call.key_ranges.is_contiguous():
            raise ValueError(f"key_ranges has strides {call.key_ranges.stride()}; it must be dense")

    paged, table = spec.block_size is not None, call.block_table
    if paged != (table is not None):
        raise ValueError(
            f"block_table is {'missing' if paged else 'given'}, but block_size is {spec.block_size}"
        )
    check_kv_rank(("k", "v"), call.k, call.v, paged)
    check_kv(spec, ("k", "v"), call.k, call.v, call.block_scales, place)
    if call.k.shape[0] >= 1 << 31:
        raise ValueError(f"k has {call.k.shape[0]} rows; int32 indices reach fewer than 2^31")
    if table is not None:
        check_table(table, requests, place)

    if not 0 < call.softmax_scale < math.inf:
        raise ValueError(f"softmax_scale is {call.softmax_scale}; it must be finite and above 0")
    if not 0 <= call.softcap < math.inf:
        raise ValueError(f"softcap is {call.softcap}; it must be finite")
    if call.sinks is not None:
        if not spec.sinks:
            raise ValueError("sinks are given, but the plan's spec has sinks=False")
        wide = getattr(call.sinks, "dtype", None) == torch.float32
        check_tensor("sinks", call.sinks, (heads,), torch.float32 if wide else spec.dtype, place)
    check_factor("alibi_slopes", call.alibi_slopes, (requests, heads), place)
    per_head = (requests, spec.num_kv_heads)
    check_factor("q_descale", call.q_descale, per_head, place)
    check_factor("k_descale", call.k_descale, per_head, place)
    check_factor("v_descale", call.v_descale, per_head, place)


class OutputGuard:
    """Keeps `out` off the inputs, in calls of one layout. This alone depends on addresses."""

    def __init__(self, call: Call) -> None:
        self._out = overlap.footprint(call.out)
        inputs = {name: getattr(call, name) for name in ("q", "q_v", "k", "v")}
        self._inputs = [(name, overlap.footprint(x)) for name, x in inputs.items() if x is not None]

    def check(self, call: Call) -> None:
        out, address = self._out, call.out.data_ptr()
        for name, other in self._inputs:
            distance = getattr(call, name).data_ptr() - address
            if -other.extent < distance < out.extent and overlap.meet(out, other, distance):
                raise ValueError(
                    f"out overlaps {name}; it must be q itself, or share no memory with any input"
                )


def check_call_alignment(call: Call) -> None:
    check_aligned("q", call.q, 0)
    if call.q_v is not None:
        check_aligned("q_v", call.q_v, 0)
    check_aligned("out", call.out, 0, 8 * call.out.itemsize)
    if call.key_ranges is not None:
        check_aligned("key_ranges", call.key_ranges.flatten(1), 0)
    check_kv_alignment(("k", "v"), call.k, call.v, call.block_scales)
