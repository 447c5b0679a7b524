"""What dense and sparse layers do alike: write latent rows, and run a plan over them."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

from ...api.attention import Plan, run_attention, workspace_bytes
from ...api.cache import latent_views, write_kv_cache
from ...core.formats import DS_MLA, VLLM_FORMATS
from ...core.spec import AttentionSpec, dtype_of, format_of
from ..compatibility import check_vllm
from ..layers import Served, drafters_share, quire_layers
from .prefill import prefer_quire, prompt_specs

if TYPE_CHECKING:
    from vllm.model_executor.layers.attention.mla_attention import MLACommonBaseImpl

    Common = MLACommonBaseImpl[Any]
else:
    Common = object

Queries = Tensor | tuple[Tensor, Tensor]  # The latent part and then the rotary, joined or not.

# The narrowest key of any format. Where a model has no rotary part, zeros are scored against it.
_STAND_IN = 16


class LatentImpl(Served, Common):
    """It goes before vLLM's dense or sparse class among the bases."""

    paged = True
    supports_pcp = False
    supports_dcp = can_return_lse_for_decode = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        check_vllm()
        for name in ("alibi_slopes", "sliding_window", "logits_soft_cap"):
            if kwargs.get(name):
                raise NotImplementedError(f"Quire does not support {name} in latent attention")
        super().__init__(*args, **kwargs)
        self.supports_quant_query_input = False  # FP8 queries would cause most of the error.
        self._use_flashinfer_concat_mla_k &= current_platform.is_cuda()
        self.config = get_current_vllm_config()
        self.dtype = torch.get_default_dtype()  # vLLM makes layers under the model's dtype.
        formats = VLLM_FORMATS | {"auto": format_of(self.dtype), DS_MLA.name: DS_MLA}
        self.format = formats[self.kv_cache_dtype]
        self.kv_dtype = dtype_of(self.format)
        self.quantised = self.format.quantised and self.format is not DS_MLA
        self.spec(16)  # Refuses a bad shape before weights are read.
        prefer_quire(self.config)

    def spec(self, block_size: int, causal: bool = True) -> AttentionSpec:
        return AttentionSpec(
            num_heads=self.num_heads * self.dcp_world_size,  # vLLM gathers the group's queries.
            num_kv_heads=1,
            head_size=self.qk_rope_head_dim or _STAND_IN,
            head_size_v=self.kv_lora_rank,
            dtype=self.dtype,
            kv_format=self.format.name,
            block_size=block_size,
            causal=causal,
            lse=self.dcp_world_size > 1,
            latent=True,
            sparse=self.is_sparse,
        )

    @property
    def max_requests(self) -> int:
        """In a sparse layer each token is a request."""
        limits = self.config.scheduler_config
        return limits.max_num_batched_tokens if self.is_sparse else limits.max_num_seqs

    def workspace_size(self, block_size: int, device: torch.device) -> int:
        """For either mask."""
        specs = (self.spec(block_size, causal) for causal in (True, False))
        return max(workspace_bytes(spec, self.max_requests, device) for spec in specs)

    def reserve_workspace(self) -> None:
        """Hold this layer's share of the workspaces, which are made after the cache is sized."""
        if self.specs or self.reserved is not None:
            return
        config, device = self.config, next(self.kv_b_proj.parameters()).device
        size = self.workspace_size(config.cache_config.block_size, device)
        for spec in prompt_specs(self.num_heads, self.qk_head_dim, self.v_head_dim, self.dtype):
            size += workspace_bytes(spec, config.scheduler_config.max_num_seqs, device)
        layers = quire_layers(config, sort=LatentImpl).values()
        # Layers with and without an indexer of their own get a builder each, per microbatch.
        builders = len({getattr(each, "indexer", None) is None for each in layers})
        size *= max(1, config.parallel_config.num_ubatches)
        share = size * builders // len(layers) + drafters_share(config, self, size)
        self.reserved = torch.empty(share, dtype=torch.uint8, device=device)

    def do_kv_cache_update(
        self,
        kv_c_normed: Tensor,
        k_pe: Tensor,
        kv_cache: Tensor,
        slot_mapping: Tensor,
        kv_cache_dtype: str,
        k_scale: Tensor,
        skip_scale: bool = False,
    ) -> None:
        if self.format is DS_MLA:  # Quire only reads it.
            super().do_kv_cache_update(
                kv_c_normed, k_pe, kv_cache, slot_mapping, kv_cache_dtype, k_scale, skip_scale
            )
            return
        if kv_cache.numel() == 0:  # vLLM is measuring how much memory is left for the cache.
            return
        value = kv_c_normed[:, None]
        if self.qk_rope_head_dim:
            key = k_pe if k_pe.dim() == 3 else k_pe[:, None]
        else:
            value, key = value.tensor_split((-_STAND_IN,), -1)
        scale = k_scale if self.quantised else None
        write_kv_cache(
            key,
            value,
            *latent_views(kv_cache.view(self.kv_dtype), value.shape[-1]),
            slot_mapping.flatten(),
            k_scale=scale,
            v_scale=scale,
            page_limit=self.page_limit,
            saturated=self.saturated,
        )

    def attend(
        self, plan: Plan, q: Queries, kv_cache: Tensor, table: Tensor, layer: Any
    ) -> tuple[Tensor, Tensor | None]:
        q_v, q = q if isinstance(q, tuple) else q.tensor_split((self.kv_lora_rank,), -1)
        kv_cache = kv_cache.view(self.kv_dtype)  # vLLM holds FP8 as bytes.
        if self.qk_rope_head_dim:
            k, v = latent_views(kv_cache, self.kv_lora_rank)
        else:
            q, v = q_v.new_zeros(*q_v.shape[:2], _STAND_IN), kv_cache[:, :, None]
            k = v[..., :_STAND_IN]
        scale = layer._k_scale if self.quantised else None  # A row has one scale.
        out, lse = run_attention(
            plan,
            q,
            k,
            v,
            q_v=q_v,
            block_table=table,
            softmax_scale=self.scale,
            k_descale=scale,
            v_descale=scale,
        )
        return out, None if lse is None else lse.T.contiguous()
