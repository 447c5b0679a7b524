"""A byte for each number."""

from typing import Any

from .base import Format, Where
from .deferred import Tensor, torch


def encode_fp8(x: Tensor, dtype: "torch.dtype") -> Tensor:
    """Round float32 to the nearest finite FP8 value. NaN becomes 0."""
    limit = torch.finfo(dtype).max
    return x.nan_to_num(0.0).clamp(-limit, limit).to(dtype)


class _Fp8(Format):
    built_for, bits, head_step = ("bf16", "fp16"), (8, 8), 16

    def store(self, side: int, x: Tensor, data: Tensor, views: Any, where: Where) -> None:
        data.view(torch.uint8)[where] = encode_fp8(x, data.dtype).view(torch.uint8)


class E4m3(_Fp8):
    name, cxx_type, torch_dtype = "fp8_e4m3", "E4m3", "float8_e4m3fn"
    largest, vllm_names = (448, 448), ("fp8", name)


class E5m2(_Fp8):
    name, cxx_type, torch_dtype = "fp8_e5m2", "E5m2", "float8_e5m2"
    largest, vllm_names = (57344, 57344), (name,)
