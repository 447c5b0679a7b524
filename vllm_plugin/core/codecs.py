"""Encoding and decoding quantised caches in PyTorch. The cache writer kernel makes the same bytes.

An NVFP4 block is 16 E2M1 values, two to a byte with the low nibble first, and one scale
byte in unsigned E4M3.
"""

from functools import cache

import torch
from torch import Tensor

from .formats import NVFP4

MAX_SCALE_BYTE = 0x7E  # 448. To torch, 0x7F is NaN and bit 7 is a sign.

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_NVFP4_MAX = 6.0 * 448.0
# Scale bytes tried, relative to the one that maps a block's largest value to 6. E2M1 has no
# step between 4 and 6, so a larger scale often fits better. Ties go to the earliest.
_SCALE_OFFSETS = (0, -1, 1, 2, 3, 4, 5)
_BLOCKS_AT_ONCE = 1 << 14  # Bounds the search's temporaries at 7 MiB each.


@cache
def _tables(device: torch.device) -> tuple[Tensor, Tensor]:
    """The value of each E2M1 code, and of each scale byte: bit 7 is ignored, 0x7F is 480."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    scales = [(8 * (e > 0) + m) * 2.0 ** (max(e, 1) - 10) for e in range(16) for m in range(8)]
    return (
        torch.tensor(values, dtype=torch.float32, device=device),
        torch.tensor(2 * scales, dtype=torch.float32, device=device),
    )


def encode_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Round float32 to the nearest finite FP8 value. NaN becomes 0."""
    limit = torch.finfo(dtype).max
    return x.nan_to_num(0.0).clamp(-limit, limit).to(dtype)


def encode_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 (..., size) as data (..., size / 2) and scales (..., size / 16), both uint8."""
    *outer, size = x.shape
    blocks = x.nan_to_num(0.0).clamp(-_NVFP4_MAX, _NVFP4_MAX).reshape(-1, NVFP4.scale_block)
    fits = [_fit_blocks(part.abs()) for part in torch.split(blocks, _BLOCKS_AT_ONCE)]
    codes, scales = (torch.cat(parts) for parts in zip(*fits, strict=True))
    codes |= blocks.signbit().to(torch.uint8) << 3
    data = codes[:, 0::2] | codes[:, 1::2] << 4
    return data.reshape(*outer, size // 2), scales.reshape(*outer, size // NVFP4.scale_block)


def _fit_blocks(magnitudes: Tensor) -> tuple[Tensor, Tensor]:
    """Each block's codes and scale byte, by least squared error among the candidate scales."""
    e2m1, e4m3 = _tables(magnitudes.device)
    # The divisor is a tensor because torch multiplies by a Python number's reciprocal.
    first = (magnitudes.amax(1) / e2m1[7]).to(torch.float8_e4m3fn).view(torch.uint8).long()
    candidates = torch.stack([first + d for d in _SCALE_OFFSETS]).clamp(0, MAX_SCALE_BYTE)
    scales = e4m3[candidates][..., None]
    ratio = torch.where(scales > 0, magnitudes / scales, 0.0).clamp(max=6.0)
    # E2M1 steps by 1/2, then 1, then 2, so its code is the least of three lines.
    codes = (ratio * 2).round().minimum(ratio.round() + 2).minimum((ratio / 2).round() + 4).long()
    misses = e2m1[codes] * scales - magnitudes
    # Added in index order, as the kernel does: another order could turn a near tie.
    first_square, *squares = (misses * misses).unbind(-1)
    best = sum(squares, first_square).argmin(0)
    block = torch.arange(len(best), device=best.device)
    return codes[best, block].to(torch.uint8), candidates[best, block].to(torch.uint8)


def decode_nvfp4(data: Tensor, scales: Tensor) -> Tensor:
    e2m1, e4m3 = _tables(data.device)
    values = e2m1[torch.stack((data & 0xF, data >> 4), dim=-1).long()]
    return (values.view(*scales.shape, NVFP4.scale_block) * e4m3[scales.long()][..., None]).flatten(
        -2
    )
