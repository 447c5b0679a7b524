"""One attention layer: write its cache, and run the step's plan over it."""

import math
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.quantization.utils.quant_utils import QuantKey, kFp8StaticTensorSym
from vllm.v1.attention.backend import AttentionImpl, AttentionMetadata, AttentionType

from ..api.attention import Plan, run_attention, workspace_bytes
from ..api.cache import Views, cache_views, write_kv_cache
from ..core.formats import VLLM_FORMATS
from ..core.spec import MAX_LENGTH, AttentionSpec, dtype_of, format_of
from . import context_parallel
from .layers import Served, cache_groups, drafters_share, quire_layers, reuse_keys
from .masks import Sight


@dataclass
class QuireMetadata(AttentionMetadata):
    # By QuireImpl.kinds, not by position: a drafter's layer is in the groups of two builders.
    plans: dict[str, Plan]
    block_table: Tensor
    slot_mapping: Tensor  # vLLM's cross attention puts the encoder's slots here.
    sights: dict[str, Sight] | None = None  # For the kinds whose mask needs ranges in this step.


class QuireImpl(Served, AttentionImpl[QuireMetadata]):
    supports_dcp = can_return_lse_for_decode = True
    seed = max_keys = 0  # See `meet`.
    chunk_lookback = -1  # See patches/models/rnj1.py.

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int | None = None,
        alibi_slopes: list[float] | None = None,
        sliding_window: int | None = None,
        kv_cache_dtype: Any = "auto",
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
        use_alibi_sqrt: bool = False,
        **others: Any,
    ) -> None:
        if others:
            raise NotImplementedError(f"Quire does not support {', '.join(others)} in attention")
        self.num_heads = num_heads
        self.num_kv_heads = num_kv_heads or num_heads
        self.head_size = head_size
        self.scale = float(scale)
        self.softcap = float(logits_soft_cap or 0)
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        )
        self.alibi_sqrt = use_alibi_sqrt
        self.sinks = sinks
        self.window = sliding_window
        self.paged = attn_type not in (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)
        self.dtype = torch.get_default_dtype()  # vLLM makes layers under the model's dtype.
        self.kv_cache_dtype = kv_cache_dtype
        as_given = kv_cache_dtype == "auto" or not self.paged
        self.format = format_of(self.dtype) if as_given else VLLM_FORMATS[kv_cache_dtype]
        self.kv_dtype = dtype_of(self.format)
        self.quantised = self.format.quantised
        self.config = get_current_vllm_config()
        # vLLM resets the attribute of this name when it frees a cache.
        self._kv_view_cache: tuple[Tensor, Views] | None = None

        self.sharded = self.paged and self.dcp_world_size > 1
        spec, *_ = self.parts(head_size, 16, True)  # Refuses a bad shape before weights are read.
        if self.sharded:
            unsupported = {
                "a sliding window": sliding_window,
                "ALiBi": alibi_slopes,
                "cross attention": attn_type != AttentionType.DECODER,
                "layers that share a cache": kv_sharing_target_layer_name,
                "several KV heads on a rank": self.num_kv_heads > 1,
                "batch invariance": spec.batch_invariant,
                f"--kv-cache-dtype {self.format.name}": self.format.skims,
            }
            context_parallel.refuse(unsupported)

        # Set by the metadata builder, once vLLM has settled the layer's group and block size.
        # One for each part. Text, because a spec would be hashed and compared in every call.
        self.kinds: list[str] = []

    def meet(self, layer: Attention) -> None:
        """Take from the layer what vLLM does not tell its impl."""
        self.seed = zlib.crc32(layer.layer_name.encode()) >> 1
        # A window or a chunk bounds what a query sees, and sharding what a rank holds.
        longest = getattr(layer, "attention_chunk_size", self.config.model_config.max_model_len)
        roomy = self.quantised and self.window is None
        self.max_keys = min(-(-longest // self.dcp_world_size), MAX_LENGTH) if roomy else 0

    def parts(self, head_size_v: int, block_size: int, causal: bool) -> list[AttentionSpec]:
        """The layer's spec or, if it is sharded, those of its context and of its new keys."""
        # vLLM's window counts the query's own key, and looks both ways without a causal mask.
        reach = -1 if self.window is None else self.window - 1
        tokens = min(self.config.scheduler_config.max_num_batched_tokens, MAX_LENGTH)
        spec = AttentionSpec(
            num_heads=self.num_heads,
            num_kv_heads=self.num_kv_heads,
            head_size=self.head_size,
            head_size_v=head_size_v,
            dtype=self.dtype,
            kv_format=self.format.name,
            block_size=block_size if self.paged else None,
            causal=causal,
            window=(reach, -1 if causal else reach),
            sinks=self.sinks is not None,
            max_seqlen_k=self.max_keys,
            max_seqlen_q=tokens if self.max_keys else 0,
            reuse_keys=math.gcd(block_size, reuse_keys(self.config)) if self.format.skims else 0,
        )
        if not self.sharded:
            return [spec]
        heads = self.num_heads * self.dcp_world_size
        return [
            replace(spec, num_heads=heads, causal=False, sinks=False, lse=True),
            replace(spec, kv_dtype=self.dtype, kv_format=None, block_size=None, lse=True),
        ]

    def workspace_sizes(self, head_size_v: int, block_size: int, device: torch.device) -> list[int]:
        """Of each part, for either mask: vLLM says only at each step whether it is causal."""
        masks = (self.parts(head_size_v, block_size, causal) for causal in (True, False))
        requests = self.config.scheduler_config.max_num_seqs
        parts = zip(*masks, strict=True)
        return [max(workspace_bytes(spec, requests, device) for spec in part) for part in parts]

    def fused_output_quant_supported(self, quant_key: QuantKey) -> bool:
        """Not for partial results, which are merged afterwards, nor where vLLM's FP8 is fnuz."""
        standard = quant_key == kFp8StaticTensorSym and quant_key.dtype == torch.float8_e4m3fn
        return standard and self.dcp_world_size == 1

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: QuireMetadata | None,
        output: Tensor,
        output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:
        if output_block_scale is not None or (self.sharded and output_scale is not None):
            raise NotImplementedError(
                "Quire quantises its output only to FP8, and not under context parallelism"
            )
        if attn_metadata is None:  # vLLM is measuring how much memory is left for the cache.
            self._reserve_workspace(output.device)
            return output.zero_()

        if self.sharded:
            self._attend_sharded(layer, query, key, value, kv_cache, attn_metadata, output)
            return output
        block_scales = None
        if self.paged:
            key, value, block_scales = self._views(layer, kv_cache)
        table, ranges = attn_metadata.block_table, None
        if attn_metadata.sights and (sight := attn_metadata.sights.get(self.kinds[0])):
            table, ranges = sight.table, sight.ranges[: len(query)]
        run_attention(
            attn_metadata.plans[self.kinds[0]],
            query,
            key,
            value,
            block_table=table if self.paged else None,
            out=output,
            softmax_scale=self.scale,
            softcap=self.softcap,
            alibi_slopes=self.alibi_slopes,
            alibi_sqrt=self.alibi_sqrt,
            key_ranges=ranges,
            sinks=self.sinks,
            output_scale=output_scale,
            # vLLM leaves queries unquantised for Quire, but a few models fuse that step.
            q_descale=None if query.dtype == self.dtype else layer._q_scale,
            k_descale=layer._k_scale if self.quantised else None,
            v_descale=layer._v_scale if self.quantised else None,
            block_scales=block_scales,
            seed=self.seed,
        )
        return output

    def _attend_sharded(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        step: QuireMetadata,
        output: Tensor,
    ) -> None:
        context, new = (step.plans[kind] for kind in self.kinds)
        keys, values, block_scales = self._views(layer, kv_cache)
        q_descale = None if query.dtype == self.dtype else layer._q_scale
        run = partial(
            run_attention, softmax_scale=self.scale, softcap=self.softcap, q_descale=q_descale
        )
        earlier = partial(
            run,
            context,
            k=keys,
            v=values,
            block_table=step.block_table,
            k_descale=layer._k_scale if self.quantised else None,
            v_descale=layer._v_scale if self.quantised else None,
            block_scales=block_scales,
        )
        latest = run(new, query, key, value, sinks=self.sinks)
        context_parallel.join(self.config, query, earlier, latest, output)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.paged:
            return
        key_cache, value_cache, block_scales = self._views(layer, kv_cache)
        write_kv_cache(
            key,
            value,
            key_cache,
            value_cache,
            slot_mapping,
            k_scale=layer._k_scale if self.quantised else None,
            v_scale=layer._v_scale if self.quantised else None,
            block_scales=block_scales,
            page_limit=self.page_limit,
            saturated=self.saturated,
        )

    def _views(self, layer: Any, kv_cache: Tensor) -> Views:
        """Made again only when vLLM binds another cache, as it does after measuring memory."""
        if self._kv_view_cache is None or self._kv_view_cache[0] is not kv_cache:
            pages = kv_cache.view(self.kv_dtype) if self.quantised else kv_cache  # FP8 is in bytes.
            views = cache_views(self.format.name, pages, self.head_size, layer.head_size_v)
            self._kv_view_cache = kv_cache, views
        return self._kv_view_cache[1]

    def _reserve_workspace(self, device: torch.device) -> None:
        """Have every layer hold its share of a workspace, until the builders allocate them.

        Builders are made after the cache is sized, one per group and microbatch. Each has a
        workspace for every kind of layer in its group.
        """
        if self.kinds or self.reserved is not None:
            return
        config, block_size = self.config, self.config.cache_config.block_size
        groups, kinds = cache_groups(config), {}
        for name, layer in quire_layers(config, sort=QuireImpl).items():
            if layer.impl.kinds:
                continue
            layer.impl.meet(layer)
            group = groups.get(layer.kv_sharing_target_layer_name or name)
            kinds[layer] = (
                group,
                type(layer),
                *layer.impl.parts(layer.head_size_v, block_size, True),
            )
        sharers = Counter(kinds.values())
        for layer, kind in kinds.items():
            size = sum(layer.impl.workspace_sizes(layer.head_size_v, block_size, device))
            size *= max(1, config.parallel_config.num_ubatches)
            share = size // sharers[kind] + drafters_share(config, layer.impl, size)
            layer.impl.reserved = torch.empty(share, dtype=torch.uint8, device=device)
