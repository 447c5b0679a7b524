"""An empty cache of any format, for the tools that write one."""

import torch
from torch import Tensor

from ..api.cache import anchored_bytes, anchored_views
from ..core.spec import AttentionSpec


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
    k, v = (zeros(block_size, heads, format.data_width(n, side)) for side, n in enumerate(sizes))
    if not format.scale_block:
        return k, v, None
    return k, v, tuple(zeros(block_size, heads, format.scale_width(size)) for size in sizes)
