"""Sparse latent layers, as in DeepSeek V3.2 and GLM-5. vLLM's indexer chooses each query's keys."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor
from vllm.config.cache import CacheDType
from vllm.forward_context import ForwardContext, get_forward_context
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.platforms import current_platform
from vllm.v1.attention.backend import CommonAttentionMetadata, MultipleOf
from vllm.v1.attention.backends.mla import sparse_utils
from vllm.v1.attention.ops import metadata as token_maps
from vllm.v1.kv_cache_interface import KVCacheSpec

from ...api.attention import Plan
from .backend import LatentBackend
from .builder import LatentBuilder
from .impl import LatentImpl, Queries


@dataclass(kw_only=True)
class SparseMetadata(SparseMLACommonMetadata):
    builder: "SparseBuilder | None" = None


class SparseBuilder(LatentBuilder, SparseMLACommonMetadataBuilder[SparseMetadata]):
    metadata_cls = SparseMetadata

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        tokens = self.vllm_config.scheduler_config.max_num_batched_tokens
        self.tokens = torch.arange(tokens + 1, dtype=torch.int32, device=self.device)
        self.offsets, self.lengths = torch.zeros_like(self.tokens), torch.zeros_like(self.tokens)
        self._planned: tuple[ForwardContext, Plan] | None = None

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> SparseMetadata:
        metadata: SparseMetadata = super().build(
            common_prefix_len, common_attn_metadata, fast_build
        )
        prompts = metadata.prefill
        # vLLM expands prompts that are so short that every key would be chosen.
        if prompts and prompts.route is not sparse_utils.SparseMLAPrefillRoute.SPARSE_MQA:
            self.context.mend(prompts, metadata.num_decodes)
        metadata.builder = self
        return metadata

    def update_draft_decode_metadata(self, metadata: SparseMetadata) -> None:
        """A drafter has advanced the lengths in its graph, perhaps of another batch."""
        if count := metadata.num_decode_tokens:
            token_maps.compute_token_to_req_indices(
                metadata.query_start_loc, metadata.req_id_per_token, count, count
            )
        self._planned = None

    def plan_lists(self, metadata: SparseMetadata, count: int) -> Plan:
        """For the step's first `count` tokens. The first layer of a forward pass makes the plan,
        so a CUDA graph holds its launches, and a replay costs the host nothing."""
        this_pass = get_forward_context()
        if self._planned is None or self._planned[0] is not this_pass:
            self._planned = this_pass, self._plan_lists(metadata, count)
        return self._planned[1]

    def _plan_lists(self, metadata: SparseMetadata, count: int) -> Plan:
        """Each token is a request. Its list differs by layer, but starts with all its keys, which
        are no more than its sequence has. So one plan serves every layer."""
        assert isinstance(self.impl, SparseImpl) and metadata.seq_lens is not None
        offsets, lengths = self.offsets[: count + 1], self.lengths[:count]
        # The tokens that pad a graph get no query: the indexer does not write their lists.
        torch.minimum(
            self.tokens[: count + 1], metadata.query_start_loc[metadata.num_reqs], out=offsets
        )
        torch.index_select(metadata.seq_lens, 0, metadata.req_id_per_token[:count], out=lengths)
        lengths.clamp_(max=self.impl.chosen().shape[1])
        return self.plan(offsets, lengths, 1, None, causal=True)


class SparseImpl(LatentImpl, SparseMLACommonImpl[SparseMetadata]):
    # A draft has its own list, as any token does, so it matters not how ranks share the keys.
    supports_mtp_with_cp_non_trivial_interleave_size = True

    def chosen(self) -> Tensor:
        """The positions that the indexer chose for each token, and -1 for none."""
        assert self.topk_indices_buffer is not None
        return self.topk_indices_buffer

    def prepare_for_batch(self, attn_metadata: SparseMetadata | None) -> None:
        super().prepare_for_batch(attn_metadata)
        if attn_metadata is None:  # DeepSeek V3.2's own layer never asks for this.
            self.reserve_workspace()

    def forward_mqa(
        self, q: Queries, kv_c_and_k_pe_cache: Tensor, attn_metadata: SparseMetadata, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        assert attn_metadata.builder is not None
        count = len(q[0] if isinstance(q, tuple) else q)
        plan = attn_metadata.builder.plan_lists(attn_metadata, count)
        assert plan.batch.size == count
        return self.attend(plan, q, kv_c_and_k_pe_cache, self._slots(attn_metadata, count), layer)

    def _slots(self, step: SparseMetadata, count: int) -> Tensor:
        """A slot counts tokens, whatever lies between pages, so no stride is given. Asked for
        their number, vLLM moves the slots to the front of each list."""
        chosen, group = self.chosen()[:count], self.index_group
        if self.dcp_world_size > 1:
            slots, _ = sparse_utils.triton_filter_and_convert_dcp_index(
                step.req_id_per_token[:count],
                step.block_table,
                chosen,
                dcp_size=self.dcp_world_size,
                dcp_rank=self.dcp_rank,
                cp_kv_cache_interleave_size=step.cp_kv_cache_interleave_size,
                BLOCK_SIZE=step.block_size,
                NUM_TOPK_TOKENS=chosen.shape[1],
                return_valid_counts=True,
            )
        elif group is not None and group.num_layers > 1 and step.num_decode_tokens >= count:
            # These layers have one indexer, and vLLM converts its choice once for all.
            slots, _ = self._convert_logical_to_physical_topk(
                chosen, step, block_stride_rows=None, return_valid_counts=True
            )
        else:
            slots, _ = sparse_utils.triton_convert_req_index_to_global_index(
                step.req_id_per_token[:count],
                step.block_table,
                chosen,
                BLOCK_SIZE=step.block_size,
                NUM_TOPK_TOKENS=chosen.shape[1],
                return_valid_counts=True,
            )
        return slots


class QuireSparseBackend(LatentBackend):
    supported_kv_cache_dtypes: ClassVar[list[CacheDType]] = [
        *LatentBackend.supported_kv_cache_dtypes,
        "fp8_ds_mla",
    ]

    @staticmethod
    def get_impl_cls() -> type[SparseImpl]:
        return SparseImpl

    @staticmethod
    def get_builder_cls() -> Any:
        return SparseBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(
        kv_cache_spec: KVCacheSpec | None = None,
    ) -> list[int | MultipleOf]:
        """The indexer's pages have 64 tokens. vLLM would find that out after reading weights."""
        return [MultipleOf(64)]

    @classmethod
    def supports_combination(cls, *args: Any, **kwargs: Any) -> str | None:
        if current_platform.is_cuda() and not current_platform.support_deep_gemm():
            return (
                "vLLM's indexer, which chooses a sparse model's keys, needs DeepGEMM, and so a "
                "Hopper or Blackwell GPU"
            )
        return super().supports_combination(*args, **kwargs)

    @classmethod
    def is_sparse(cls) -> bool:
        return True
