"""The values of `--kv-cache-dtype` that vLLM lacks. Every vLLM process imports this."""

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from ..core.formats import CUSTOM_FORMATS


class CustomDtype:
    name: str

    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, CUSTOM_FORMATS[self.name].torch_dtype)
        return dtype

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM


for name in CUSTOM_FORMATS:
    register_kv_cache_dtype(name)(type(name, (CustomDtype,), {"name": name}))
