"""Caches of any format, for the tools that write one."""

import torch
from torch import Tensor

from ..api.cache import anchored_bytes, anchored_views, latent_views
from ..core.spec import AttentionSpec

_DS_MLA_BLOCK = 128  # Values that share a scale.


def empty_cache(
    spec: AttentionSpec, tokens: int, place: torch.device
) -> tuple[Tensor, Tensor, tuple[Tensor, ...] | None]:
    """`k`, `v` and `block_scales`, with room for this many tokens."""
    format, heads, block_size = spec.format, spec.num_kv_heads, spec.block_size or 16
    pages, sizes = -(-tokens // block_size), (spec.head_size, spec.head_size_v)

    def zeros(*shape: int) -> Tensor:
        return torch.zeros(pages, *shape, dtype=spec.kv_dtype, device=place)

    if format.anchored:
        return anchored_views(zeros(heads, block_size, anchored_bytes(block_size, *sizes)), *sizes)
    widths = [format.data_width(size, side) for side, size in enumerate(sizes)]
    if spec.latent:
        return *latent_views(zeros(block_size, sum(widths)), spec.head_size_v), None
    k, v = (zeros(block_size, heads, width) for width in widths)
    if not format.scale_block:
        return k, v, None
    return k, v, tuple(zeros(block_size, heads, format.scale_width(size)) for size in sizes)


def encode_ds_mla(key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    """Their bytes in `fp8_ds_mla`, which only vLLM writes in a server. Scales are powers of two."""
    blocks = torch.unflatten(value.float(), -1, (-1, _DS_MLA_BLOCK))
    least = blocks.abs().amax(-1).clamp(min=2**-20) / torch.finfo(torch.float8_e4m3fn).max
    scales = least.log2().ceil().exp2()
    codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn).view(torch.uint8).flatten(-2)
    rotary = key.to(torch.bfloat16).contiguous().view(torch.uint8)
    return rotary, torch.cat((codes, scales.view(torch.uint8)), -1)
