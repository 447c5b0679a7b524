"""Keys and values as they come, in the queries' dtype."""

from .base import Format


class _Native(Format):
    quantised = False
    itemsize, bits, head_step = 2, (16, 16), 8


class Bf16(_Native):
    name, cxx_type, torch_dtype, vllm_names = "bf16", "Bf16", "bfloat16", ("bfloat16",)


class Fp16(_Native):
    name, cxx_type, torch_dtype, vllm_names = "fp16", "Fp16", "float16", ("float16",)


class Fp32(_Native):
    name, torch_dtype, itemsize, bits = "fp32", "float32", 4, (32, 32)
