"""What Quire tells vLLM about latent layers, dense or sparse."""

from typing import Any, ClassVar

import torch
from vllm.config.cache import CacheDType
from vllm.model_executor.layers.attention.mla_attention import MLACommonBackend
from vllm.platforms import current_platform
from vllm.v1.attention.backend import MultipleOf
from vllm.v1.kv_cache_interface import KVCacheSpec, is_quantized_kv_cache

from ...core.spec import QUERY_DTYPES
from .. import NAME


class LatentBackend(MLACommonBackend):
    """vLLM refuses by name what is not declared here: windows, sinks and batch invariance."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(QUERY_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = [
        *("auto", "bfloat16", "float16", "fp8", "fp8_e4m3")
    ]

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        """The limits are on a row's two parts, so they are checked as the layer is made."""
        return []

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: Any, *args: Any, **kwargs: Any
    ) -> str | None:
        if is_quantized_kv_cache(kv_cache_dtype or "auto") and current_platform.is_fp8_fnuz():
            return "an FP8 latent cache, which vLLM holds as fnuz on this GPU, is not supported"
        if kv_cache_dtype == "fp8_ds_mla" and dtype != torch.bfloat16:
            return "fp8_ds_mla needs --dtype bfloat16"
        return None
