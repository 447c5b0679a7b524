"""The anchored cache. docs/internals/layouts.md gives the layout.

A key is rotated, loses a share of its page's first key, and is rounded to 6-bit codes. Values are
FP4 blocks with E5M3 scales. Sums are taken in the writer kernel's order: by pairs.
"""

from typing import Any

from .base import Format, Part, Where, cut
from .deferred import Generator, Tensor, torch
from .fp4 import Fp4

BLOCK = 64  # Channels that are rotated together, and share a step and a share of the anchor.
MAX_KEY = 57344.0  # Keeps every sum that a reader forms within float16.
_MAX_SHARE = 2.0
_ZERO = 32  # The code of 0.
_REACHES = (32, 31.5, 32.5, 31, 33)  # Steps tried to the largest value. Ties go to the earliest.
_VALUES = Fp4(5, max_byte=0xE2)  # 10,240, so that every value is within float16.


def hadamard(blocks: Tensor) -> Tensor:
    """(..., 64) times Sylvester's matrix. Doing this twice multiplies by 64."""
    for bit in range(6):
        low, high = cut(blocks, 2, 1 << bit).unbind(-2)
        blocks = torch.stack((low + high, low - high), -2).flatten(-3)
    return blocks


def _rotated(keys: Tensor) -> Tensor:
    finite = keys.nan_to_num(0.0).clamp(-MAX_KEY, MAX_KEY)
    return hadamard(cut(finite, BLOCK)) / BLOCK


def _total(x: Tensor) -> Tensor:
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x


def _levels(rest: Tensor, step: Tensor) -> Tensor:
    inverse = step.reciprocal().where(step != 0, 0.0)
    return (rest * inverse).round().clamp(-_ZERO, _ZERO - 1)


def _best_step(rest: Tensor) -> Tensor:
    """Levels run from -32 to 31, so its sign gives the longer side to the largest value."""
    bottom, top = rest.aminmax(dim=-1, keepdim=True)
    # The divisor is a tensor because torch multiplies by a Python number's reciprocal.
    steps = (torch.where(top > -bottom, top, bottom) / -rest.new_tensor(_REACHES)).half().float()
    misses = (_levels(rest, step) * step - rest for step in torch.split(steps, 1, -1))
    errors = torch.cat([_total(miss * miss) for miss in misses], -1)
    step = steps.gather(-1, errors.argmin(-1, keepdim=True))
    return torch.where(step == 0, 0.0, step)  # Zeros of both signs compare equal above.


def quantise(keys: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 (..., size) as uint8 codes (..., size) and uint8 factors (..., size / 16)."""
    rotated, anchor = _rotated(keys), cut(anchors.float(), BLOCK)
    length = _total(anchor * anchor)
    share = torch.where(length > 0, _total(rotated * anchor) / length, 0.0)
    share = share.clamp(-_MAX_SHARE, _MAX_SHARE).half()
    rest = rotated - share.float() * anchor
    step = _best_step(rest)
    codes, factors = (_levels(rest, step) + _ZERO).byte(), torch.cat((step.half(), share), -1)
    return codes.flatten(-2), factors.flatten(-2).view(torch.uint8)


def dequantise(codes: Tensor, factors: Tensor, anchors: Tensor) -> Tensor:
    step, share = cut(factors.view(anchors.dtype).float(), 2, 1).unbind(-2)
    rotated = (cut(codes.float(), BLOCK) - _ZERO) * step + share * cut(anchors.float(), BLOCK)
    return hadamard(rotated).flatten(-2)


class Anchored(Format):
    name, cxx_type, torch_dtype = "anchored", "Anchored", "int8"
    bits: tuple[float, float] = (6, 4)
    head_step, largest = BLOCK, (MAX_KEY, _VALUES.largest)
    extras: tuple[Part, ...] = (
        Part("k_scales", 0, 32 / BLOCK, alignment=4),  # The factors: a step and a share.
        _VALUES.part("v_scales", 1),
        Part("anchors", 0, 16, "float16", itemsize=2, per_page=True),
    )
    run: tuple[str, ...] = ("anchors", "k", "k_scales", "v", "v_scales")  # Of a head in a page.
    custom, rows, padded = True, False, True
    block_size = 64  # From here on, a page's anchor costs a token little.

    def split(self, pages: Tensor, sizes: tuple[int, int]) -> dict[str, Tensor]:
        """Each head has its `run`, in whichever order the strides put heads and tokens."""
        count, heads, block_size, width = pages.shape
        dense = [x for x in (pages, pages.transpose(1, 2)) if x[:1].is_contiguous()]
        if not dense:
            raise ValueError(f"kv_cache has strides {pages.stride()}; each page must be dense")
        runs, views, start = dense[0].view(count, heads, block_size * width), {}, 0
        for name in self.run:
            part = self.parts[name]
            rows, size = 1 if part.per_page else block_size, part.row_bytes(sizes)
            view = runs.narrow(2, start, rows * size).view(count, heads, rows, size)
            views[name] = view.transpose(1, 2)
            start += rows * size
        return views

    def store_keys(
        self, codes: Tensor, factors: Tensor, k: Tensor, views: Any, where: Where
    ) -> None:
        """Of a block's 64, the last 16 are dealt to the top two bits of the others' bytes."""
        *whole, split = cut(codes, 4, 16).unbind(-2)
        data = torch.cat([part | split >> 2 * i << 6 for i, part in enumerate(whole)], -1)
        k[where], views.k_scales[where] = data.flatten(-2).view(k.dtype), factors

    def load_keys(self, k: Tensor, views: Any, where: Where) -> tuple[Tensor, Tensor]:
        """Their codes and factors."""
        parts = cut(k[where].view(torch.uint8), 3, 16)
        low, middle, high = (parts >> 6).unbind(-2)
        codes = torch.cat(((parts & 63).flatten(-2), low | middle << 2 | high << 4), -1)
        return codes.flatten(-2), views.k_scales[where]

    def store(self, side: int, x: Tensor, data: Tensor, views: Any, where: Where) -> None:
        if side == 1:
            data[where], views.v_scales[where] = _VALUES.encode(x, data.dtype)
            return
        assert len(where) == 2
        pages, first = where[0], where[1] == 0
        views.anchors[pages[first], 0] = _rotated(x[first]).flatten(-2).half()
        # If a page's first slot was never written, its anchor may hold what is no number.
        anchors = views.anchors[pages, 0] = views.anchors[pages, 0].nan_to_num(0.0, 0.0, 0.0)
        self.store_keys(*quantise(x, anchors), data, views, where)

    def load(self, side: int, data: Tensor, views: Any, where: Where) -> Tensor:
        if side == 1:
            return _VALUES.decode(data[where], views.v_scales[where])
        return dequantise(*self.load_keys(data, views, where), views.anchors[where[0], 0])

    def exact(self, side: int, x: Tensor, block_size: int, generator: Generator) -> Tensor:
        """Once rotated, each key is its page's anchor plus whole steps at right angles to it."""
        if side == 1:
            return x
        shape = cut(x, BLOCK).shape
        levels = torch.randint(-2, 3, shape, generator=generator).float()
        levels[..., 1] = -_ZERO  # Fixes the step.
        levels[::block_size] = 0
        levels[..., 0] = torch.randint(1, 33, shape[1:3], generator=generator)
        return (hadamard(levels) / 32).flatten(-2)
