"""Encoding and decoding quantised caches in PyTorch. The cache writer kernel makes the same bytes.

An FP4 block is 16 E2M1 values, two to a byte with the low nibble first, and one unsigned scale
byte: E4M3 in NVFP4, and E5M3 for the anchored cache's values. Its keys are in anchored.py.
"""

from functools import cache

import torch
from torch import Tensor

from .formats import DS_MLA, Format
from .spec import dtype_of

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Scale bytes tried, relative to the one that maps a block's largest value to 6. E2M1 has no
# step between 4 and 6, so a larger scale often fits better. Ties go to the earliest.
_SCALE_OFFSETS = (0, -1, 1, 2, 3, 4, 5)
_BLOCKS_AT_ONCE = 1 << 14  # Bounds the search's temporaries at 7 MiB each.


@cache
def _tables(format: Format, device: torch.device) -> tuple[Tensor, Tensor]:
    """The value of each E2M1 code, and of each scale byte. NVFP4 ignores bit 7; 0x7F is 480."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    exponents, bias = (range(32), 15) if format.anchored else (2 * [*range(16)], 7)
    scales = [
        (8 * (e > 0) + m) * 2.0 ** (max(e, 1) - bias - 3) for e in exponents for m in range(8)
    ]
    return (
        torch.tensor(values, dtype=torch.float32, device=device),
        torch.tensor(scales, dtype=torch.float32, device=device),
    )


def largest(format: Format) -> float:
    """The largest value that FP8 or an FP4 block holds."""
    if not format.scale_block:
        return torch.finfo(dtype_of(format)).max
    return _E2M1[-1] * float(_tables(format, torch.device("cpu"))[1][format.max_scale_byte])


def encode_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 to the nearest finite FP8 value. NaN becomes 0."""
    limit = torch.finfo(dtype).max
    return x.nan_to_num(0.0).clamp(-limit, limit).to(dtype)


def encode_fp4(x: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Float32 (..., size) as data (..., size / 2) and uint8 scales (..., size / 16)."""
    *outer, size = x.shape
    limit = largest(format)
    blocks = x.nan_to_num(0.0).clamp(-limit, limit).reshape(-1, format.scale_block)
    fits = [_fit_blocks(part.abs(), format) for part in torch.split(blocks, _BLOCKS_AT_ONCE)]
    codes, scales = (torch.cat(parts) for parts in zip(*fits, strict=True))
    codes |= blocks.signbit().to(torch.uint8) << 3
    data = (codes[:, 0::2] | codes[:, 1::2] << 4).view(dtype_of(format))
    return data.reshape(*outer, size // 2), scales.reshape(*outer, size // format.scale_block)


def _nearest(grid: Tensor, x: Tensor) -> Tensor:
    """The index of the nearest point of a rising grid. Ties go to the even one."""
    halfway = (grid[1:] + grid[:-1]) / 2
    down, up = torch.bucketize(x, halfway), torch.bucketize(x, halfway, right=True)
    return torch.where(down % 2 == 0, down, up)


def _fit_blocks(magnitudes: Tensor, format: Format) -> tuple[Tensor, Tensor]:
    """Each block's codes and scale byte, by least squared error among the candidate scales."""
    e2m1, sizes = _tables(format, magnitudes.device)
    # The divisor is a tensor because torch multiplies by a Python number's reciprocal.
    first = _nearest(sizes[: format.max_scale_byte + 1], magnitudes.amax(1) / e2m1[7])
    candidates = torch.stack([first + d for d in _SCALE_OFFSETS]).clamp(0, format.max_scale_byte)
    scales = sizes[candidates][..., None]
    ratio = torch.where(scales > 0, magnitudes / scales, 0.0).clamp(max=6.0)
    # E2M1 steps by 1/2, then 1, then 2, so its code is the least of three lines.
    codes = (ratio * 2).round().minimum(ratio.round() + 2).minimum((ratio / 2).round() + 4).long()
    misses = e2m1[codes] * scales - magnitudes
    # Added in index order, as the kernel does: another order could turn a near tie.
    first_square, *squares = (misses * misses).unbind(-1)
    best = sum(squares, first_square).argmin(0)
    block = torch.arange(len(best), device=best.device)
    return codes[best, block].to(torch.uint8), candidates[best, block].to(torch.uint8)


def decode_fp4(data: Tensor, scales: Tensor, format: Format) -> Tensor:
    e2m1, sizes = _tables(format, data.device)
    values = e2m1[torch.stack((data & 0xF, data >> 4 & 0xF), dim=-1).long()]
    blocks = values.view(*scales.shape, format.scale_block)
    return (blocks * sizes[scales.long()][..., None]).flatten(-2)


def decode_ds_mla(stored: Tensor, side: int) -> Tensor:
    """The bytes of keys or of values in `fp8_ds_mla`, as float32."""
    if side == 0:
        return stored.view(torch.bfloat16).float()
    size = DS_MLA.head_size(stored.shape[-1], side)
    codes, scales = stored[..., :size].view(torch.float8_e4m3fn), stored[..., size:]
    blocks = torch.unflatten(codes.float(), -1, (-1, 128))
    return (blocks * scales.view(torch.float32)[..., None]).flatten(-2)
