"""Caches of any format, for the tools that write one."""

import torch

from ..api.cache import Views, cache_views, latent_views, page_shape
from ..core.spec import AttentionSpec


def empty_cache(spec: AttentionSpec, tokens: int, place: torch.device) -> Views:
    """`k`, `v` and `block_scales`, with room for this many tokens."""
    format, heads, block_size = spec.format, spec.num_kv_heads, spec.block_size or 16
    pages, sizes = -(-tokens // block_size), (spec.head_size, spec.head_size_v)

    def zeros(*shape: int) -> torch.Tensor:
        return torch.zeros(pages, *shape, dtype=spec.kv_dtype, device=place)

    if format.needs_pages:
        shape = page_shape(format.name, heads, block_size, *sizes)
        return cache_views(format.name, zeros(*shape), *sizes)
    shapes = [part.shape((block_size, heads), sizes) for part in format.parts.values()]
    if spec.latent:
        return *latent_views(zeros(block_size, sum(s[-1] for s in shapes)), sizes[1]), None
    k, v, *others = (zeros(*shape) for shape in shapes)
    return k, v, format.Views(*others) if others else None
