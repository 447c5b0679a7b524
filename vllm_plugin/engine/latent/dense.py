"""Dense latent layers, as in DeepSeek V2 and V3, Kimi K2 and GLM-Flash."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadata,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata

from ...api.attention import Plan, renew
from ..context_parallel import refuse
from ..metadata import ragged_decode_bound
from .backend import LatentBackend
from .builder import LatentBuilder
from .impl import LatentImpl, Queries


@dataclass
class DenseMetadata(MLACommonMetadata[MLACommonDecodeMetadata]):
    plan: Plan | None = None  # Of the requests that vLLM counts as decodes.

    def __post_init__(self) -> None:
        """vLLM would allow only the head sizes of its own kernels."""


class DenseBuilder(LatentBuilder, MLACommonMetadataBuilder[DenseMetadata]):
    query_len_support: ClassVar[QueryLenSupport] = QueryLenSupport.VARLEN
    supports_non_causal_multi_token_decode: ClassVar[bool] = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.metadata_cls = DenseMetadata
        self.ragged_decode_bound = ragged_decode_bound(self.vllm_config)
        if self.impl.quantised and current_platform.is_cpu():
            # There vLLM cannot expand quantised rows, so prompts read them as decodes do.
            self.reorder_batch_threshold = self.vllm_config.scheduler_config.max_num_batched_tokens

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> DenseMetadata:
        step = common_attn_metadata
        if not isinstance(step.causal, bool):
            raise NotImplementedError("Quire does not support a causal mask chosen by request")
        metadata: DenseMetadata = super().build(common_prefix_len, step, fast_build)
        self.context.mend(metadata.prefill, metadata.num_decodes)
        if (decode := metadata.decode) is None:
            return metadata
        ends = slice(metadata.num_decodes + 1)
        longest = step.max_query_len
        if metadata.num_prefills:
            longest = int(step.query_start_loc_cpu[ends].diff().max())
        # This selects the kernels, so a graph's replays must have the bound of its capture.
        bound = max(longest, self.ragged_decode_bound)
        offsets = step.query_start_loc[ends]
        metadata.plan = self.plan(offsets, decode.seq_lens, bound, decode.block_table, step.causal)
        return metadata

    def update_draft_decode_metadata(self, metadata: DenseMetadata) -> None:
        """A drafter has advanced the lengths in its graph."""
        if metadata.plan:
            renew(metadata.plan)


class DenseImpl(LatentImpl, MLACommonImpl[DenseMetadata]):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.dcp_world_size > 1:  # A share of the keys serves only one query of a request.
            refuse({"drafts for a dense latent model": self.config.speculative_config})

    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: DenseMetadata, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        plan, decode = attn_metadata.plan, attn_metadata.decode
        assert plan is not None and decode is not None
        return self.attend(plan, q, kv_c_and_k_pe_cache, decode.block_table, layer)


class QuireDenseBackend(LatentBackend):
    @staticmethod
    def get_impl_cls() -> type[DenseImpl]:
        return DenseImpl

    @staticmethod
    def get_builder_cls() -> type[DenseBuilder]:
        return DenseBuilder

    @classmethod
    def supports_non_causal(cls) -> bool:
        return True
