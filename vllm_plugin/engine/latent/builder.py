"""What the dense and sparse builders do alike: plan in memory that CUDA graphs can rely on."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backend import AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.kv_cache_interface import KVCacheSpec

from ...api.attention import Plan
from ...runtime.device import Device, device_at
from .. import coverage
from ..layers import quire_layers
from ..metadata import ragged_decode_bound
from ..planner import Planner
from .context import ContextGuard
from .impl import LatentImpl
from .prefill import QuirePrefill

if TYPE_CHECKING:
    Common = AttentionMetadataBuilder[Any]
else:
    Common = object


def latent_queries(impl: LatentImpl, device: Device) -> int:
    """Queries up to this long attend to the latent rows as they are.

    For one key and head, that takes 1,088 products a query, against 320 after the 131,072 that
    expand the row. The two meet at 170 queries, and near 40 with the portable kernel's narrow
    tiles. But expanding also takes a dozen launches a layer, and a merge of the whole step's
    output. So on Hopper a dense layer has the limits of vLLM's own backends.
    """
    if impl.is_sparse or not device.hopper:
        return 32
    return 128 if impl.quantised else 512


class LatentBuilder(Common):
    """It goes before vLLM's dense or sparse builder among the bases."""

    _prefill_backend: Any

    def __init__(
        self,
        kv_cache_spec: Any,
        layer_names: list[str],
        vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        layers = list(quire_layers(vllm_config, layer_names).values())
        self.impl: LatentImpl = layers[0].impl  # vLLM groups layers of one shape.
        block_size = kv_cache_spec.block_size
        ranks = self.impl.dcp_world_size
        self.context = ContextGuard(layers[0], block_size * ranks, device)
        self.supports_draft_decode_metadata_update = ranks == 1
        place = device_at(torch.empty(0, device=device).device)
        # A list needs no causal edge, which cannot be drawn through one rank's share of the keys.
        self._init_reorder_batch_threshold(
            latent_queries(self.impl, place),
            supports_spec_as_decode=True,
            supports_dcp_with_varlen=self.impl.is_sparse,
        )
        self.specs = {causal: self.impl.spec(block_size, causal) for causal in (True, False)}
        prompts = self._prefill_backend
        for layer in layers:
            both = getattr(layer, "non_causal_multi_token_decode", False)
            layer.impl.specs = (
                *(spec for causal, spec in self.specs.items() if causal or both),
                *(prompts.specs if isinstance(prompts, QuirePrefill) else ()),
            )
            layer.impl.device = place
            layer.impl.reserved = None
        size = self.impl.workspace_size(block_size, device)
        self.planner = Planner(self.impl, size, self.impl.max_requests, device)

    @classmethod
    def get_cudagraph_support(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> AttentionCGSupport:
        """vLLM cuts prompts into chunks on the host, where the fallback also reads lengths."""
        gaps = coverage.gaps(vllm_config)
        return AttentionCGSupport.NEVER if gaps else AttentionCGSupport.UNIFORM_BATCH

    @classmethod
    def get_varlen_cudagraph_max_query_len(
        cls, vllm_config: VllmConfig, kv_cache_spec: KVCacheSpec
    ) -> int | None:
        return ragged_decode_bound(vllm_config)

    def plan(
        self, offsets: Tensor, lengths: Tensor, bound: int, table: Tensor | None, causal: bool
    ) -> Plan:
        return self.planner.plan(self.specs[causal], len(lengths), offsets, lengths, bound, table)
