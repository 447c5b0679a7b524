"""FP4 blocks: 16 E2M1 values, two to a byte with the low nibble first, and a scale byte."""

from functools import cache

from .base import Part, cut
from .deferred import Tensor, torch

_BLOCK = 16
_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
# Scale bytes tried, relative to the one that maps a block's largest value to 6. E2M1 has no
# step between 4 and 6, so a larger scale often fits better. Ties go to the earliest.
_SCALE_OFFSETS = (0, -1, 1, 2, 3, 4, 5)
_BLOCKS_AT_ONCE = 1 << 14  # Bounds the search's temporaries at 7 MiB each.


@cache
def _tables(scales: tuple[float, ...], device: "torch.device") -> tuple[Tensor, Tensor]:
    """The value of each E2M1 code, and of each scale byte."""
    values = [*_E2M1, *(-value for value in _E2M1)]
    both = torch.tensor([*values, *scales], dtype=torch.float32, device=device)
    return both[:16], both[16:]


def _nearest(grid: Tensor, x: Tensor) -> Tensor:
    """The index of the nearest point of a rising grid. Ties go to the even one."""
    halfway = (grid[1:] + grid[:-1]) / 2
    down, up = torch.bucketize(x, halfway), torch.bucketize(x, halfway, right=True)
    return torch.where(down % 2 == 0, down, up)


class Fp4:
    """Blocks whose scale is unsigned, with 3 bits of mantissa. Bits above its exponent are ignored.

    The writers make no scale byte above `max_byte`.
    """

    def __init__(self, exponent_bits: int, max_byte: int) -> None:
        count, self._max_byte = 1 << exponent_bits, max_byte
        fields = ((byte // 8 % count, byte % 8) for byte in range(256))
        self._scales = tuple(
            (8 * (e > 0) + m) * 2.0 ** (max(e, 1) - count // 2 - 2) for e, m in fields
        )
        self.largest = _E2M1[-1] * self._scales[max_byte]

    def part(self, name: str, side: int) -> Part:
        """The view of the scales."""
        return Part(name, side, 8 / _BLOCK, alignment=4, max_byte=self._max_byte)

    def encode(self, x: Tensor, dtype: "torch.dtype") -> tuple[Tensor, Tensor]:
        """Float32 (..., size) as data (..., size / 2) and uint8 scales (..., size / 16)."""
        *outer, size = x.shape
        blocks = x.nan_to_num(0.0).clamp(-self.largest, self.largest).reshape(-1, _BLOCK)
        fits = [self._fit(part.abs()) for part in torch.split(blocks, _BLOCKS_AT_ONCE)]
        codes, scales = (torch.cat(parts) for parts in zip(*fits, strict=True))
        codes |= blocks.signbit().byte() << 3
        data = (codes[:, 0::2] | codes[:, 1::2] << 4).view(dtype)
        return data.reshape(*outer, size // 2), scales.reshape(*outer, size // _BLOCK)

    def _fit(self, magnitudes: Tensor) -> tuple[Tensor, Tensor]:
        """Each block's codes and scale byte, by least squared error among the candidate scales."""
        e2m1, sizes = _tables(self._scales, magnitudes.device)
        # The divisor is a tensor because torch multiplies by a Python number's reciprocal.
        first = _nearest(sizes[: self._max_byte + 1], magnitudes.amax(1) / e2m1[7])
        candidates = torch.stack([first + d for d in _SCALE_OFFSETS]).clamp(0, self._max_byte)
        scales = sizes[candidates][..., None]
        ratio = torch.where(scales > 0, magnitudes / scales, 0.0).clamp(max=6.0)
        # E2M1 steps by 1/2, then 1, then 2, so its code is the least of three lines.
        codes = (ratio * 2).round().minimum(ratio.round() + 2).minimum((ratio / 2).round() + 4)
        misses = e2m1[codes.long()] * scales - magnitudes
        # Added in index order, as the kernel does: another order could turn a near tie.
        first_square, *squares = (misses * misses).unbind(-1)
        best = sum(squares, first_square).argmin(0)
        block = torch.arange(len(best), device=best.device)
        return codes[best, block].byte(), candidates[best, block].byte()

    def decode(self, data: Tensor, scales: Tensor) -> Tensor:
        e2m1, sizes = _tables(self._scales, data.device)
        values = e2m1[torch.stack((data & 0xF, data >> 4 & 0xF), dim=-1).long()].flatten(-2)
        return (cut(values, _BLOCK) * sizes[scales.long()][..., None]).flatten(-2)
