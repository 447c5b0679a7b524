"""What Quire tells vLLM that it can and cannot serve."""

from dataclasses import replace
from typing import Any, ClassVar, cast

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.config.cache import CacheDType
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec as PageSpec
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..core.formats import CUSTOM_FORMATS, NVFP4, VLLM_FORMATS, Format
from ..core.spec import MAX_HEAD_SIZE, QUERY_DTYPES, dtype_of
from . import NAME, connectors
from .compatibility import check_vllm
from .impl import QuireImpl
from .metadata import QuireMetadataBuilder
from .packed import packed_spec

_YES: Any = classmethod(lambda cls: True)  # vLLM asks for each feature by a method.


class QuireBackend(AttentionBackend):
    """For all but latent layers. vLLM refuses by name what is not declared here, such as prefill
    context parallelism."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(QUERY_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = cast(
        list[CacheDType], ["auto", *VLLM_FORMATS]
    )
    forward_includes_kv_cache_update = False
    supports_sliding_window = _YES
    supports_sink = _YES
    supports_non_causal = _YES
    supports_batch_invariance = _YES
    supports_per_head_quant_scales = _YES
    supports_mm_prefix = _YES
    supports_rswa = _YES
    supports_alibi_sqrt = _YES

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type[QuireImpl]:
        check_vllm()  # For a vLLM on which the wrappers that would have said so are missing.
        return QuireImpl

    @staticmethod
    def get_builder_cls() -> type[QuireMetadataBuilder]:
        return QuireMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...] | None:
        return connectors.layouts(get_current_vllm_config_or_none())

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        config = get_current_vllm_config_or_none()
        format = VLLM_FORMATS.get(config.cache_config.cache_dtype) if config else None
        if format and format.block_size:
            return format.block_size
        return super().get_preferred_block_size(default_block_size)

    @classmethod
    def customize_spec(cls, spec: PageSpec) -> PageSpec:
        """Sizes the pages that hold more than keys and values."""
        customs = [each for each in CUSTOM_FORMATS.values() if dtype_of(each) == spec.dtype]
        if spec.kv_quant_mode.is_nvfp4:
            format: Format = NVFP4
        elif customs:  # The spec has only a dtype, which several may share.
            config = get_current_vllm_config_or_none()
            named = connectors.packed_formats(config) if config else []
            format = next((each for each in named if each in customs), customs[0])
        else:
            return spec
        # vLLM asks about a page of one token, and takes pages to grow in proportion.
        usual = format.block_size or spec.block_size
        tokens = spec.block_size if 1 < spec.block_size < usual else usual
        if format.head_slots > 1:
            spec = replace(spec, num_head_slots=format.head_slots * spec.num_kv_heads)
        width = format.page_width(spec.head_size, spec.head_size_v, tokens)
        return packed_spec(replace(spec, state_content_bytes=width * format.itemsize), format)

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 0 < head_size <= MAX_HEAD_SIZE and head_size % 8 == 0

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)
