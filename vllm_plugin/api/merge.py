"""Joining attention over two disjoint sets of keys."""

import math

import torch
from torch import Tensor

from ..core import checks, scalars
from ..core.formats.fp8 import encode_fp8
from ..core.spec import FP8_DTYPES, QUERY_DTYPES


@torch.no_grad()
def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Write attention over both parts' keys into `output`, as vLLM's function of this name does.

    Outputs are (tokens, heads, head size) and LSEs (heads, tokens); results may overwrite inputs.
    A part whose LSE is infinite is empty, whatever its output holds. From token
    `prefill_tokens_with_context` on, the results are the suffix's, whatever they hold.
    An FP8 `output` stores the result / `output_scale`.
    """
    checks.check_rank("suffix_output", suffix_output, "tokens", "heads", "head size")
    checks.check_rank("output", output, "tokens", "heads", "head size")
    shape, dtype, place = tuple(suffix_output.shape), suffix_output.dtype, suffix_output.device
    tokens, heads, _ = shape
    if dtype not in QUERY_DTYPES:
        raise ValueError(f"suffix_output is {dtype}; allowed are {QUERY_DTYPES}")
    fp8 = output.dtype in FP8_DTYPES
    if fp8 != (output_scale is not None):
        raise ValueError(f"output is {output.dtype}; FP8, and only FP8, goes with an output_scale")
    checks.check_tensor("prefix_output", prefix_output, shape, dtype, place)
    checks.check_tensor("output", output, shape, output.dtype if fp8 else dtype, place)
    checks.check_factor("output_scale", output_scale, (1,), place)
    lses = {"prefix_lse": prefix_lse, "suffix_lse": suffix_lse, "output_lse": output_lse}
    for name, given in lses.items():
        if given is not None:
            checks.check_shape(name, given, (heads, tokens), torch.float32, place)

    joined = tokens
    if prefill_tokens_with_context is not None:
        joined = scalars.count("prefill_tokens_with_context", prefill_tokens_with_context, tokens)

    with torch.autocast(place.type, enabled=False):
        parts = torch.stack((prefix_lse, suffix_lse))
        parts = parts.masked_fill(parts.isinf(), -math.inf)
        shares = parts.softmax(0).transpose(1, 2)[..., None]
        empty = parts.isinf().transpose(1, 2)[..., None]
        merged = (shares * torch.stack((prefix_output, suffix_output))).masked_fill(empty, 0).sum(0)
        merged[joined:] = suffix_output[joined:]
        if output_lse is not None:
            output_lse.copy_(
                torch.cat((parts[..., :joined].logsumexp(0), suffix_lse[:, joined:]), 1)
            )
        output.copy_(
            merged if output_scale is None else encode_fp8(merged / output_scale, output.dtype)
        )
