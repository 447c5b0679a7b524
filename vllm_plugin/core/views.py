"""Which format a call's tensors hold. It is the one that their views carry, or else their dtype's.

`block_scales` are a cache's views besides `k` and `v`: a format's `Views`, or a plain sequence.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .formats import FORMATS, Format

_SCALE_DTYPES = torch.float8_e4m3fn, torch.uint8


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.torch_dtype)
    return dtype


IMPLIED: dict[torch.dtype, Format] = {}
for _format in FORMATS.values():
    IMPLIED.setdefault(dtype_of(_format), _format)
_IMPLIED_IF_LATENT = IMPLIED | {dtype_of(each): each for each in FORMATS.values() if each.latent}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise ValueError(f"the format is {name!r}; it must be one of {', '.join(FORMATS)}")
    return FORMATS[name]


def carried(block_scales: object) -> str | None:
    """The name of the format that made these views."""
    return getattr(block_scales, "kv_format", None)


def format_of(dtype: torch.dtype, latent: bool = False, name: str | None = None) -> Format:
    """The format of that name, or else the one that a tensor of this dtype holds."""
    return FORMATS[name] if name else (_IMPLIED_IF_LATENT if latent else IMPLIED)[dtype]


@cache
def _dtypes(name: str) -> list[torch.dtype]:
    return [getattr(torch, part.dtype) for part in FORMATS[name].extras]


def named(block_scales: Sequence[Tensor] | None, k: Tensor, name: str | None = None) -> Any:
    """`block_scales` as their format's `Views`, each in its own dtype, or as a plain tuple if they
    do not fit it, for the checks to refuse. `name` is the format, where the caller knows it."""
    if block_scales is None:
        return None
    own = getattr(block_scales, "kv_format", None)
    if own and [each.dtype for each in block_scales] == _dtypes(own):
        return block_scales
    if isinstance(block_scales, Tensor) or not all([isinstance(x, Tensor) for x in block_scales]):
        raise TypeError("block_scales must be a pair of tensors, or as cache_views returns them")
    format = FORMATS.get(own or name or "") or IMPLIED.get(getattr(k, "dtype", torch.bool))
    if format is None or len(block_scales) != len(format.extras):
        return tuple(block_scales)
    # Traced, views keep the pages' dtype. vLLM and FlashInfer type scale bytes as E4M3.
    raw = dtype_of(format)
    return format.Views._make(
        [
            x.view(dtype)
            if x.dtype != dtype and (x.dtype == raw or (x.dtype, dtype) == _SCALE_DTYPES)
            else x
            for x, dtype in zip(block_scales, _dtypes(format.name), strict=True)
        ]
    )
