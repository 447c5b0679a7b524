"""One tensor's rank, shape, dtype, device and strides."""

import torch
from torch import Tensor

from .. import overlap
from ..call import ALIGNMENT

_MAX_TOKEN_STRIDE = 1 << 31  # Bytes.


def check_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({', '.join(axes)})")


def check_shape(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device
) -> None:
    _check_kind(name, tensor, dtype, place)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}")


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device
) -> None:
    """As `check_shape`, and each row is dense."""
    check_shape(name, tensor, shape, dtype, place)
    if tensor.stride()[-1] != 1 and shape[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} has strides {tensor.stride()}; the last must be 1")


def _check_kind(name: str, tensor: Tensor, dtype: torch.dtype, place: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype}; it must be {dtype}")
    if tensor.device != place:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {place} with the others")


def check_factor(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], place: torch.device
) -> None:
    if tensor is None:
        return
    _check_kind(name, tensor, torch.float32, place)
    given = tensor.shape
    if given != shape and (
        len(given) > len(shape)
        or any(have not in (1, want) for have, want in zip(given[::-1], shape[::-1], strict=False))
    ):
        raise ValueError(f"{name} has shape {tuple(given)}; it must broadcast to {shape}")


def check_aligned(name: str, tensor: Tensor, token_axis: int, alignment: int = ALIGNMENT) -> None:
    """What kernels need beyond the fallback. The stride of a size-1 dimension is never used."""
    shape, strides, itemsize = tensor.shape, tensor.stride(), tensor.itemsize
    if offset := tensor.data_ptr() % alignment:
        raise ValueError(f"{name} starts {offset} bytes past a multiple of {alignment}; align it")
    for axis in range(len(strides) - 1):
        if strides[axis] * itemsize % alignment and shape[axis] > 1:
            raise ValueError(
                f"{name} has strides {strides}; all but the last must be multiples of "
                f"{alignment // itemsize} ({alignment} bytes)"
            )
    if strides[token_axis] * itemsize >= _MAX_TOKEN_STRIDE and shape[token_axis] > 1:
        raise ValueError(f"{name} has strides {strides}; tokens must be under 2 GiB apart")


def check_writable(name: str, tensor: Tensor) -> None:
    if overlap.repeats(overlap.footprint(tensor)):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so it "
            "overlaps itself and cannot be written"
        )
