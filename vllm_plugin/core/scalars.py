"""Numbers as callers give them, whether from Python, NumPy or a tensor, made plain."""

from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor


def _unwrap(name: str, value: object) -> object:
    if not isinstance(value, Tensor) or value.numel() != 1:
        return value
    if (
        value.is_cuda
        and not torch.compiler.is_compiling()
        and torch.cuda.is_current_stream_capturing()
    ):
        raise TypeError(
            f"{name} is a tensor on the GPU, which cannot be read while a CUDA graph is "
            "captured; pass a number"
        )
    return value.item()


def integer(name: str, value: object) -> int:
    if isinstance(value, int):
        return value
    value = _unwrap(name, value)
    if isinstance(value, int):
        return value
    if isinstance(value, Integral):
        return int(value)
    raise TypeError(f"{name} is {value!r}; it must be an int")


def count(name: str, value: object, limit: int = (1 << 31) - 1) -> int:
    number = integer(name, value)
    if not 0 <= number <= limit:
        raise ValueError(f"{name} is {number}; it must be from 0 to {limit}")
    return number


def real(name: str, value: object) -> float:
    if isinstance(value, float):
        return value
    value = _unwrap(name, value)
    if isinstance(value, (int, float, Real)):
        return float(value)
    raise TypeError(f"{name} is {value!r}; it must be a number")


def window(name: str, value: Sequence[int] | None) -> tuple[int, int]:
    """(left, right), with -1 for a side without limit, which any negative number asks for."""
    if value is None:
        return -1, -1
    try:
        left, right = value
        return max(integer(name, left), -1), max(integer(name, right), -1)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is {value!r}; it must be two ints, (left, right)") from error
