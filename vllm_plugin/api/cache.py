"""Writing keys and values into a paged cache."""

import torch
from torch import Tensor

from ..core import checks, scalars
from ..core.call import Write
from ..core.formats import ANCHORED, DS_MLA, NVFP4
from ..core.spec import LATENT_SIZES, check_block_size, check_head_size, dtype_of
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
    block_scales: tuple[Tensor, ...] | None = None,
    validate: bool | None = None,
    page_limit: Tensor | None = None,
    saturated: Tensor | None = None,
) -> None:
    """Store token i at slot `slot_mapping[i]`, which is page x block size + offset, or -1 to skip.

    The caches' dtype is the format. A quantised cache stores `key / k_scale`, which attention
    undoes when given the same tensor as `k_descale`; other caches take no scale. `saturated`, one
    int64, gains the count of values that were too large for the format.

    In an anchored cache, a page's first slot must be written in the same call as its others, or
    before them. Writing another key there leaves the page's other keys wrong until they are
    written again.
    """
    block_scales = checks.scale_bytes(block_scales)
    if torch.compiler.is_compiling():
        from . import ops

        scales = (k_scale, v_scale, *(*(block_scales or ()), None, None, None)[:3])
        tensors = key, value, key_cache, value_cache, slot_mapping
        ops.write_kv_cache(*tensors, *scales, validate, page_limit, saturated)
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
        saturated=saturated,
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


def anchored_views(
    kv_cache: Tensor, head_size: int, head_size_v: int | None = None
) -> tuple[Tensor, Tensor, tuple[Tensor, Tensor, Tensor]]:
    """Split an anchored cache into `k`, `v` and `block_scales`, without copying.

    `kv_cache` is int8 (pages, KV heads, block size, bytes), with at least `anchored_bytes`. That
    shape only sizes a page, in which each head has a run of [anchor | K data | K factors | V data |
    V scales], in whichever order the strides put heads and tokens.
    """
    checks.check_rank("kv_cache", kv_cache, "pages", "KV heads", "block size", "bytes")
    pages, heads, block_size, width = kv_cache.shape
    needed = anchored_bytes(block_size, head_size, head_size_v)
    if kv_cache.dtype != dtype_of(ANCHORED) or width < needed:
        raise ValueError(
            f"kv_cache is {kv_cache.dtype} of shape {tuple(kv_cache.shape)}; this anchored cache "
            f"is torch.int8 (pages, KV heads, block size, {needed} or more)"
        )
    dense = [x for x in (kv_cache, kv_cache.transpose(1, 2)) if x[:1].is_contiguous()]
    if not dense:
        raise ValueError(f"kv_cache has strides {kv_cache.stride()}; each page must be dense")

    runs = dense[0].view(pages, heads, block_size * width)
    shapes = [(1, 2 * head_size)]
    for side, size in enumerate((head_size, head_size_v or head_size)):
        widths = ANCHORED.data_width(size, side), ANCHORED.scale_width(size)
        shapes += [(block_size, each) for each in widths]
    parts, start = [], 0
    for rows, size in shapes:
        parts.append(
            runs.narrow(2, start, rows * size).view(pages, heads, rows, size).transpose(1, 2)
        )
        start += rows * size
    anchors, k, factors, v, scales = parts
    return k, v, checks.anchored_parts(factors, scales, anchors)


def anchored_bytes(block_size: int, head_size: int, head_size_v: int | None = None) -> int:
    """What a token and KV head take in an anchored cache, which is its last dimension."""
    sizes = {"head_size": head_size, "head_size_v": head_size_v or head_size}
    for name, size in sizes.items():
        check_head_size(name, scalars.integer(name, size), ANCHORED)
    check_block_size(scalars.integer("block_size", block_size))
    return ANCHORED.token_bytes(**sizes, block_size=block_size)


def latent_views(kv_cache: Tensor, head_size_v: int = LATENT_SIZES[1]) -> tuple[Tensor, Tensor]:
    """Split vLLM's latent cache, of (pages, block size, row), into `k` and `v` without copying.

    A row is the `head_size_v` latent numbers, which are `v`, and then the rotary ones, which are
    `k`. A uint8 cache is `fp8_ds_mla`.
    """
    checks.check_rank("kv_cache", kv_cache, "pages", "block size", "row")
    width = scalars.integer("head_size_v", head_size_v)
    if kv_cache.dtype == dtype_of(DS_MLA):
        width = DS_MLA.data_width(width, 1)
    if not 0 < width < kv_cache.shape[2]:
        raise ValueError(
            f"kv_cache is {kv_cache.dtype} of shape {tuple(kv_cache.shape)}; a row must be longer "
            f"than the {width} elements of its latent part"
        )
    return kv_cache[:, :, None, width:], kv_cache[:, :, None, :width]
