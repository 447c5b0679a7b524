"""`--kv-cache-dtype anchored`, as vLLM is told of it. Every vLLM process imports this."""

import torch
from vllm.config.cache import register_kv_cache_dtype
from vllm.v1.kv_cache_interface import KVQuantMode

from ..core.formats import ANCHORED


@register_kv_cache_dtype(ANCHORED.name)
class AnchoredDtype:
    name = ANCHORED.name

    def torch_dtype(self) -> torch.dtype:
        dtype: torch.dtype = getattr(torch, ANCHORED.torch_dtype)
        return dtype

    def quant_mode(self) -> KVQuantMode:
        return KVQuantMode.CUSTOM
