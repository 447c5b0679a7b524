"""Writing keys and values into a paged cache."""

import torch
from torch import Tensor

from ..core import checks
from ..core.call import Write
from ..core.formats import NVFP4
from ..core.spec import dtype_of
from ..runtime.writer import writer_for

_BLOCK_BYTES = NVFP4.row_bytes(NVFP4.scale_block)  # Its values and its scale.


def write_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    block_scales: tuple[Tensor, Tensor] | None = None,
    validate: bool | None = None,
    page_limit: Tensor | None = None,
) -> None:
    """Store token i at slot `slot_mapping[i]`, which is page x block size + offset, or -1 to skip.

    The caches' dtype is the format. A quantised cache stores `key / k_scale`, which attention
    undoes when given the same tensor as `k_descale`; other caches take no scale.
    """
    block_scales = checks.scale_bytes(block_scales)
    if torch.compiler.is_compiling():
        from . import ops

        scales = (k_scale, v_scale, *(block_scales or (None, None)))
        ops.write_kv_cache(
            key, value, key_cache, value_cache, slot_mapping, *scales, validate, page_limit
        )
        return

    write = Write(
        key=key,
        value=value,
        key_cache=key_cache,
        value_cache=value_cache,
        slot_mapping=slot_mapping,
        block_scales=block_scales,
        k_scale=k_scale,
        v_scale=v_scale,
        page_limit=page_limit,
    )
    writer_for(write)(write, validate)


def nvfp4_views(kv_cache: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor]]:
    """Split vLLM's NVFP4 cache into `k`, `v` and `block_scales`, without copying.

    `kv_cache` is uint8 (pages, 2 x KV heads, block size, 9/16 x head size). That shape only sizes
    a page, which holds [K data | K scales | V data | V scales], each part token-major or
    head-major as the strides are. Scales are in the order of their data, for V too.
    """
    checks.check_rank("kv_cache", kv_cache, "pages", "2 x KV heads", "block size", "bytes per head")
    pages, slots, block_size, width = kv_cache.shape
    if kv_cache.dtype != dtype_of(NVFP4) or slots % 2 or width % _BLOCK_BYTES:
        raise ValueError(
            f"kv_cache is {kv_cache.dtype} of shape {tuple(kv_cache.shape)}; an NVFP4 cache is "
            "torch.uint8 (pages, 2 x KV heads, block size, 9/16 x head size)"
        )
    head_major = kv_cache.stride()[1:] == (block_size * width, width, 1)
    if not head_major and kv_cache.stride()[1:] != (width, slots * width, 1):
        raise ValueError(f"kv_cache has strides {kv_cache.stride()}; each page must be dense")

    heads = slots // 2
    rows = (heads, block_size) if head_major else (block_size, heads)
    flat = (kv_cache if head_major else kv_cache.transpose(1, 2)).flatten(1)
    blocks = width // _BLOCK_BYTES
    parts = []
    start = 0
    for size in (width - blocks, blocks, width - blocks, blocks):
        part = flat.narrow(1, start, heads * block_size * size).view(pages, *rows, size)
        parts.append(part.transpose(1, 2) if head_major else part)
        start += heads * block_size * size
    k, k_scales, v, v_scales = parts
    return k, v, (k_scales, v_scales)
