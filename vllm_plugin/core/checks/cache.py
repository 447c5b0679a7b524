"""Keys, values and their other views, against their format."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from .. import settings
from ..formats import Format
from ..spec import AttentionSpec, check_head_size, check_kv_dtype
from ..views import carried, format_of
from .tensors import check_aligned, check_rank, check_tensor

_cached_spec = lru_cache(maxsize=256)(AttentionSpec)


def spec_of(
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    *,
    paged: bool,
    num_heads: int,
    dtype: torch.dtype,
    latent: bool = False,
    block_scales: object = None,
    **options: Any,
) -> AttentionSpec:
    """The spec that keys and values imply, with these `options`, where a call gives none."""
    check_kv_rank(names, k, v, paged)
    check_kv_dtype(names[0], k.dtype, dtype)
    name = carried(block_scales)
    shape, format = k.shape, format_of(k.dtype, latent, name)
    size, size_v = format.head_size(shape[-1], 0), format.head_size(v.shape[-1], 1)
    check_head_size(f"{names[0]}'s head size", size, format)
    check_head_size(f"{names[1]}'s head size", size_v, format)
    return _cached_spec(
        num_heads=num_heads,
        num_kv_heads=shape[-2],
        head_size=size,
        head_size_v=size_v,
        dtype=dtype,
        kv_dtype=k.dtype,
        kv_format=name,
        block_size=shape[1] if paged else None,
        latent=latent,
        batch_invariant=settings.switch("VLLM_BATCH_INVARIANT"),
        skim=settings.skim_scale() if format.skims else 0.0,
        **options,
    )


def check_kv_rank(names: tuple[str, str], k: Tensor, v: Tensor, paged: bool) -> None:
    tokens = ("pages", "block size") if paged else ("keys",)
    check_rank(names[0], k, *tokens, "KV heads", "head size")
    check_rank(names[1], v, *tokens, "KV heads", "head size")


def check_kv(
    spec: AttentionSpec,
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    block_scales: tuple[Tensor, ...] | None,
    place: torch.device,
) -> None:
    tokens = (k.shape[0], spec.block_size) if spec.block_size else (k.shape[0],)
    outer = (*tokens, spec.num_kv_heads)
    format, sizes = spec.format, (spec.head_size, spec.head_size_v)
    if (made := carried(block_scales)) and format.extras and made != format.name:
        raise ValueError(f"the views are those of {made}, but the plan's spec has {format.name}")
    for side, stored in enumerate((k, v)):
        shape = (*outer, format.data_width(sizes[side], side))
        check_tensor(names[side], stored, shape, spec.kv_dtype, place)
    if not format.extras:
        if block_scales is not None:
            raise ValueError(f"block_scales are given, but {names[0]} is {k.dtype}, which has none")
        return
    means = f"{names[0]} is {k.dtype}, which means {format.name.upper()}"
    if block_scales is None:
        raise ValueError(f"{means} and needs block_scales; view an FP8 cache as its float8 dtype")
    if len(block_scales) != len(format.extras):
        raise ValueError(
            f"block_scales has {len(block_scales)} tensors, but {means}: pass the "
            f"{len(format.extras)} of cache_views"
        )
    for i, (part, view) in enumerate(zip(format.extras, block_scales, strict=True)):
        dtype = getattr(torch, part.dtype)
        check_tensor(f"block_scales[{i}]", view, part.shape(outer, sizes), dtype, place)
    views = (k, v, *block_scales)
    for name, own, view in zip(_names(names, format), format.parts, views, strict=True):
        if own in format.by_strips and view.stride(1) != view.shape[3]:
            raise ValueError(
                f"{name} has strides {view.stride()}; in a {format.name} cache a head's keys "
                "must follow each other, as in cache_views"
            )


def check_kv_alignment(
    names: tuple[str, str], k: Tensor, v: Tensor, block_scales: tuple[Tensor, ...] | None
) -> None:
    format = format_of(k.dtype, name=carried(block_scales))
    views = (k, v, *(block_scales or ()))
    for name, part, view in zip(_names(names, format), format.parts.values(), views, strict=False):
        if part.name in format.by_strips:
            view = view.transpose(1, 2).flatten(2)[:, None]
        check_aligned(name, view, -3, part.alignment)


def _names(names: tuple[str, str], format: Format) -> list[str]:
    return [*names, *(f"block_scales[{i}]" for i in range(len(format.extras)))]
