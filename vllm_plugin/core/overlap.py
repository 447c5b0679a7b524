"""Whether strided tensors share a byte. The answer is exact, so slices may interleave."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from torch import Tensor

_Axis = tuple[int, int]  # A stride in bytes, and the last index.


class Footprint(NamedTuple):
    """The bytes of a tensor, counted from its address."""

    axes: tuple[_Axis, ...]
    extent: int  # One past the last byte; 0 if there is none.


def footprint(tensor: Tensor) -> Footprint:
    if not tensor.numel():
        return Footprint((), 0)
    unit = tensor.itemsize
    axes = [(s * unit, n - 1) for n, s in zip(tensor.shape, tensor.stride(), strict=True) if n > 1]
    axes.append((1, unit - 1))
    return Footprint(tuple(axes), _span(axes) + 1)


def _span(axes: Iterable[_Axis]) -> int:
    return sum(stride * last for stride, last in axes)


def _reaches(axes: Iterable[_Axis], offset: int) -> bool:
    """Whether some index along each axis adds up to `offset`."""
    joined: dict[int, int] = {}
    for stride, last in axes:
        if stride:
            joined[stride] = joined.get(stride, 0) + last
    return _search(sorted(joined.items(), reverse=True), offset)


def _search(axes: Sequence[_Axis], offset: int) -> bool:
    # Widest stride first: where axes nest, that leaves a few indices to try for each.
    if not axes:
        return offset == 0
    (stride, last), *rest = axes
    indices = range(max(0, -((_span(rest) - offset) // stride)), min(last, offset // stride) + 1)
    return any(_search(rest, offset - stride * index) for index in indices)


@lru_cache(maxsize=256)
def meet(first: Footprint, second: Footprint, distance: int) -> bool:
    """Whether they share a byte when `second` starts `distance` bytes after `first`."""
    # Counted down from its last byte, the second tensor's indices add to the first's.
    return bool(first.extent and second.extent) and _reaches(
        first.axes + second.axes, distance + second.extent - 1
    )


@lru_cache(maxsize=256)
def repeats(own: Footprint) -> bool:
    """Whether two elements share a byte."""
    for position, (stride, last) in enumerate(own.axes):
        # Their indices first differ along this axis, and then either way along later ones.
        later = own.axes[position + 1 :]
        steps = [(stride, last - 1), *((s, 2 * n) for s, n in later)]
        if last and _reaches(steps, _span(later) - stride):
            return True
    return False
