"""Writing keys and values into a paged cache."""

import torch
from torch import Tensor

from ..core import checks, scalars, views
from ..core.call import Write
from ..core.formats import ANCHORED, DS_MLA, NVFP4, Format
from ..core.spec import LATENT_SIZES, check_block_size, check_head_size, dtype_of
from ..runtime.writer import writer_for

Views = tuple[Tensor, Tensor, tuple[Tensor, ...] | None]  # `k`, `v` and `block_scales`.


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

    The format is the one that `block_scales` carry, or else the dtype's. A quantised cache stores
    `key / k_scale`, which attention undoes when given the same tensor as `k_descale`; other caches
    take no scale. `saturated`, one int64, gains the count of values too large for the format.

    In an anchored cache, a page's first slot must be written in the same call as its others, or
    before them. Writing another key there leaves the page's other keys wrong until they are
    written again.
    """
    tensors = key, value, key_cache, value_cache, slot_mapping
    if torch.compiler.is_compiling():
        from . import ops

        scales = k_scale, v_scale, list(block_scales or ()), views.carried(block_scales)
        ops.write_kv_cache(*tensors, *scales, validate, page_limit, saturated)
        return

    write = Write(
        *tensors,
        block_scales=views.named(block_scales, key_cache),
        k_scale=k_scale,
        v_scale=v_scale,
        page_limit=page_limit,
        saturated=saturated,
    )
    writer_for(write)(write, validate)


def page_shape(
    kv_format: str,
    num_kv_heads: int,
    block_size: int,
    head_size: int,
    head_size_v: int | None = None,
) -> tuple[int, int, int]:
    """The sizes after the first of a cache for `cache_views`, as vLLM allocates it."""
    format = views.format_named(kv_format)
    if format.latent:
        raise ValueError(f"{kv_format} is a latent cache: split its rows with latent_views")
    sizes = {"head_size": head_size, "head_size_v": head_size_v or head_size}
    for name, size in sizes.items():
        check_head_size(name, scalars.integer(name, size), format)
    check_block_size(scalars.integer("block_size", block_size))
    width = format.page_width(**sizes, block_size=block_size)
    return format.head_slots * num_kv_heads, block_size, width


def cache_views(
    kv_format: str, kv_cache: Tensor, head_size: int, head_size_v: int | None = None
) -> Views:
    """Split a cache of (pages, *page_shape) into `k`, `v` and `block_scales`, without copying.

    `block_scales` are the format's other views by name, and tell every function the format. They
    are None if it has none.
    """
    checks.check_rank("kv_cache", kv_cache, "pages", "KV heads", "block size", "width")
    page_shape(kv_format, 1, kv_cache.shape[2], head_size, head_size_v)
    return _split(views.format_named(kv_format), kv_cache, (head_size, head_size_v or head_size))


def _split(format: Format, kv_cache: Tensor, sizes: tuple[int, int]) -> Views:
    _, slots, block_size, width = kv_cache.shape
    needed, dtype = format.page_width(*sizes, block_size), dtype_of(format)
    fits = width >= needed if format.padded else width == needed
    if kv_cache.dtype != dtype or slots % format.head_slots or not fits:
        heads = f"{format.head_slots} x KV heads".removeprefix("1 x ")
        raise ValueError(
            f"kv_cache is {kv_cache.dtype} of shape {tuple(kv_cache.shape)}; this {format.name} "
            f"cache is {dtype} (pages, {heads}, block size, {needed}{' or more' * format.padded})"
        )
    parts = format.split(kv_cache, sizes)
    k, v = parts["k"], parts["v"]
    if not format.extras:
        return k, v, None
    others = format.Views(*[parts[part.name] for part in format.extras])
    # Traced, an op types them: torch.compile would copy a cache that is written in several dtypes.
    return k, v, others if torch.compiler.is_compiling() else views.named(others, k)


def nvfp4_views(kv_cache: Tensor) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """`cache_views` of uint8 (pages, 2 x KV heads, block size, 9/16 x head size)."""
    checks.check_rank("kv_cache", kv_cache, "pages", "2 x KV heads", "block size", "bytes per head")
    size = kv_cache.shape[3] // 9 * 16
    k, v, others = _split(NVFP4, kv_cache, (size, size))
    return k, v, tuple(others or ())


def anchored_views(
    kv_cache: Tensor, head_size: int, head_size_v: int | None = None
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    """`cache_views` of int8 (pages, KV heads, block size, at least `anchored_bytes`)."""
    k, v, others = cache_views(ANCHORED.name, kv_cache, head_size, head_size_v)
    return k, v, tuple(others or ())


def anchored_bytes(block_size: int, head_size: int, head_size_v: int | None = None) -> int:
    """What a token and KV head take in an anchored cache, which is its last dimension."""
    return page_shape(ANCHORED.name, 1, block_size, head_size, head_size_v)[2]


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
