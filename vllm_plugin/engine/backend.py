"""What Quire tells vLLM that it can and cannot serve."""

from dataclasses import replace
from typing import ClassVar

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.config.cache import CacheDType
from vllm.v1.attention.backend import AttentionBackend, AttentionType, MultipleOf
from vllm.v1.kv_cache_interface import AttentionSpec as PageSpec
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..core.formats import ANCHORED, NVFP4
from ..core.spec import MAX_HEAD_SIZE, QUERY_DTYPES, dtype_of
from . import NAME
from .compatibility import check_vllm
from .impl import CACHE_DTYPES, QuireImpl
from .metadata import QuireMetadataBuilder

# From here on, a page's anchor costs a token so little that larger pages are sized alike.
_ANCHORED_BLOCK_SIZE = 64


class QuireBackend(AttentionBackend):
    """For all but latent layers. vLLM refuses by name what is not declared here, such as prefill
    context parallelism."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(QUERY_DTYPES)
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = ["auto", *CACHE_DTYPES]
    forward_includes_kv_cache_update = False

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
    def supported_kv_cache_layouts(cls) -> tuple[KVCacheLayout, ...]:
        """All of them. Head-major comes first: a head's part of a page is then one run of bytes."""
        return tuple(sorted(KVCacheLayout, key=lambda layout: layout != KVCacheLayout.LBHNC))

    @classmethod
    def get_preferred_block_size(cls, default_block_size: int) -> int:
        config = get_current_vllm_config_or_none()
        if config and config.cache_config.cache_dtype == ANCHORED.name:
            return _ANCHORED_BLOCK_SIZE
        return super().get_preferred_block_size(default_block_size)

    @classmethod
    def customize_spec(cls, spec: PageSpec) -> PageSpec:
        """Sizes the pages that hold scales. NVFP4's have a K and a V slot per head."""
        if spec.dtype == dtype_of(ANCHORED):
            # vLLM asks about a page of one token, and takes pages to grow in proportion.
            small = 1 < spec.block_size < _ANCHORED_BLOCK_SIZE
            tokens = spec.block_size if small else _ANCHORED_BLOCK_SIZE
            size = ANCHORED.token_bytes(spec.head_size, spec.head_size_v, tokens)
            return replace(spec, state_content_bytes=size)
        if not spec.kv_quant_mode.is_nvfp4:
            return spec
        if spec.head_size_v != spec.head_size:
            raise ValueError(
                f"an NVFP4 page needs keys and values of one size, and the model has "
                f"{spec.head_size} and {spec.head_size_v}: use --kv-cache-dtype fp8 or auto"
            )
        return replace(
            spec,
            num_head_slots=2 * spec.num_kv_heads,
            state_content_bytes=NVFP4.row_bytes(spec.head_size),
        )

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return 0 < head_size <= MAX_HEAD_SIZE and head_size % 8 == 0

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size) and cls.supports_head_size(head_size_v)

    @classmethod
    def supports_attn_type(cls, attn_type: str) -> bool:
        return attn_type in tuple(AttentionType)

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_mm_prefix(cls) -> bool:
        return True

    @classmethod
    def supports_rswa(cls) -> bool:
        return True

    @classmethod
    def supports_alibi_sqrt(cls) -> bool:
        return True
