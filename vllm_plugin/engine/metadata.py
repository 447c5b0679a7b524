"""Plan each step once for a group of layers, in memory that CUDA graphs can rely on."""

from dataclasses import dataclass
from typing import Any

import torch
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.model_executor.layers.attention.prefill_prefix_lm_attention import (
    PrefillPrefixLMAttention,
)
from vllm.v1.attention.backend import (
    AttentionCGSupport,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    max_decode_query_len,
)
from vllm.v1.kv_cache_interface import KVCacheSpec

from ..api.attention import Plan, renew, workspace_bytes
from ..core.spec import AttentionSpec
from ..runtime.device import device_at
from . import coverage
from .context_parallel import ContextLengths, refuse
from .impl import QuireMetadata
from .layers import quire_layers
from .masks import Blocks, ByRequest, Mask, Sight, mask_of
from .planner import Planner


@dataclass(frozen=True)
class _Kind:
    """Layers that share a plan. vLLM says only at each step whether the mask is causal."""

    causal: AttentionSpec
    bidirectional: AttentionSpec
    planner: Planner


class QuireMetadataBuilder(AttentionMetadataBuilder[QuireMetadata]):
    _cudagraph_support = AttentionCGSupport.ALWAYS  # The most. vLLM's subclasses may lower it.
    supports_draft_decode_metadata_update = True

    def __init__(
        self,
        kv_cache_spec: KVCacheSpec,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self.max_requests = vllm_config.scheduler_config.max_num_seqs
        self.ragged_decode_bound = ragged_decode_bound(vllm_config)

        target = device_at(torch.empty(0, device=device).device)
        self.kinds: dict[str, _Kind] = {}
        self.masks: dict[str, Mask] = {}  # Of the kinds that have one.
        self.context: ContextLengths | None = None
        for layer in quire_layers(vllm_config, layer_names).values():
            impl = layer.impl
            impl.meet(layer)
            if not impl.format.rows:
                _check_pages_are_runs(vllm_config, impl.format.name)
            shape = layer.head_size_v, kv_cache_spec.block_size
            parts = {causal: impl.parts(*shape, causal) for causal in (True, False)}
            mask = mask_of(layer, parts[True][0])
            impl.kinds = [f"{spec} {mask}" for spec in parts[True]]
            flags = () if isinstance(mask, ByRequest) else _causal_flags(layer)
            impl.specs = tuple(spec for causal in flags for spec in parts[causal])
            impl.mask_specs = mask.specs(parts[True][0]) if mask else ()
            impl.device, impl.reserved = target, None
            for part, kind in enumerate(impl.kinds):
                if kind not in self.kinds:
                    size = impl.workspace_sizes(*shape, device)[part]
                    for spec in impl.mask_specs:
                        size = max(size, workspace_bytes(spec, self.max_requests, device))
                    planner = Planner(impl, size, self.max_requests, device)
                    self.kinds[kind] = _Kind(parts[True][part], parts[False][part], planner)
                    if mask:
                        mask.allocate(device)
                        self.masks[kind] = mask
                        # A drafter's later steps lie past the prompt, and so past all blocks.
                        self.supports_draft_decode_metadata_update &= isinstance(mask, Blocks)
            if impl.sharded and self.context is None:
                refuse({"a cache that every rank holds whole": not kv_cache_spec.dcp_sharded})
                self.context = ContextLengths(vllm_config, device)
                self.supports_draft_decode_metadata_update = False

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        """Kernels replay with any lengths. The fallback reads lengths on the host, and cannot.

        Graphs are captured without the ranges of blocks, so they must not serve prompts.
        """
        if coverage.gaps(vllm_config):
            return AttentionCGSupport.NEVER
        impls = [layer.impl for layer in quire_layers(vllm_config).values()]
        if any(impl.specs and impl.mask_specs for impl in impls):
            decodes = AttentionCGSupport.UNIFORM_BATCH
            return min(decodes, cls._cudagraph_support, key=lambda support: support.value)
        return cls._cudagraph_support

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        support = cls.get_cudagraph_support(vllm_config, kv_cache_spec)
        uniform = support == AttentionCGSupport.UNIFORM_BATCH
        return ragged_decode_bound(vllm_config) if uniform else None

    def _query_bound(self, max_query_len: int) -> int:
        """The max_seqlen_q to plan with, which must be the same at capture and at replay.

        It selects the kernels, and vLLM does not say which graph a step will replay. A uniform
        decode graph replays only its own query length. Two other sorts replay shorter queries
        than they were captured with, so steps that may take them are planned for the longest.
        """
        mode = self.vllm_config.compilation_config.cudagraph_mode
        if mode is not None and mode.mixed_mode() == CUDAGraphMode.FULL:
            return max(max_query_len, self.vllm_config.scheduler_config.max_num_batched_tokens)
        return max(max_query_len, self.ragged_decode_bound)

    def build(
        self,
        common_prefix_len: int,
        common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> QuireMetadata:
        step = common_attn_metadata
        if common_prefix_len:
            raise NotImplementedError("Quire does not support cascade attention")
        if self.context:
            self.context.update(step)
        bound = self._query_bound(step.max_query_len)
        sights = self._sights(step) if self.masks else {}
        plans = {
            key: self._plan(kind, step, bound, sights.get(key)) for key, kind in self.kinds.items()
        }
        table = step.block_table_tensor[: step.num_reqs]
        return QuireMetadata(plans, table, step.slot_mapping, sights or None)

    def _sights(self, step: CommonAttentionMetadata) -> dict[str, Sight]:
        found = {key: mask.sight(self.kinds[key].causal, step) for key, mask in self.masks.items()}
        return {key: sight for key, sight in found.items() if sight}

    def update_draft_decode_metadata(self, metadata: QuireMetadata) -> None:
        """A drafter has advanced the lengths in its graph."""
        for plan in metadata.plans.values():
            renew(plan)

    def _plan(
        self, kind: _Kind, step: CommonAttentionMetadata, bound: int, sight: Sight | None
    ) -> Plan:
        if sight:
            spec, lengths, table = sight.spec, sight.lengths, sight.table
            if not spec.causal:  # One query would need a decode kernel, which few builds have.
                bound = max(bound, 2)
        elif isinstance(step.causal, bool):
            spec = kind.causal if step.causal else kind.bidirectional
            lengths = self.context.lengths if self.context else step.seq_lens
            table = step.block_table_tensor
        else:
            raise NotImplementedError(
                "Quire takes a causal flag by request only in diffusion models"
            )
        return kind.planner.plan(spec, step.num_reqs, step.query_start_loc, lengths, bound, table)


def ragged_decode_bound(config: VllmConfig) -> int:
    """The longest query of a decode graph that also replays shorter ones, or 1 if none does."""
    speculation = config.speculative_config
    adaptive = speculation is not None and speculation.enable_adaptive_verification
    # A microbatch may hold nothing but padding, and still replays its graph.
    return max_decode_query_len(config) if adaptive or config.parallel_config.use_ubatching else 1


def _causal_flags(layer: Any) -> tuple[bool, ...]:
    """The values of `causal` that the layer's steps will have."""
    if layer.attn_type != AttentionType.DECODER or isinstance(layer, PrefillPrefixLMAttention):
        return (False,)
    return (True, False) if layer.impl.config.attention_config.use_non_causal else (True,)


def _check_pages_are_runs(config: VllmConfig, format: str) -> None:
    layout = config.cache_config.get_resolved_kv_cache_layout()
    if not layout.is_block_compact:
        raise ValueError(
            f"a page of {format} must be one run of bytes, which it is not in the "
            f"{layout.name} layout: unset VLLM_KV_CACHE_LAYOUT"
        )
