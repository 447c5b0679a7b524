"""What the worker knows of any layer that Quire serves, ordinary or latent."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs

from ..core.formats import Format
from ..core.spec import AttentionSpec
from ..runtime.device import Device


class Served:
    """The `impl` of such a layer."""

    paged: bool
    dtype: torch.dtype
    kv_dtype: torch.dtype
    format: Format
    quantised: bool  # Whether the layer's scales apply to its cache.

    page_limit: Tensor | None = None  # Set by the worker, for an extensible cache.
    reserved: Tensor | None = None  # Stands for workspaces while vLLM measures memory.
    key_counts: Tensor | None = None  # These three are the worker's counters.
    skim_counts: Tensor | None = None
    saturated: Tensor | None = None

    # Set by the metadata builder, once vLLM has settled the layer's group and block size.
    specs: tuple[AttentionSpec, ...] = ()
    mask_specs: tuple[AttentionSpec, ...] = ()  # Never planned for a single query.
    device: Device | None = None


def quire_layers(
    config: VllmConfig, names: list[str] | None = None, sort: type[Served] = Served
) -> dict[str, Any]:
    """The attention layers of this worker that Quire serves."""
    layers: dict[str, Any] = get_layers_from_vllm_config(config, AttentionLayerBase, names)
    return {name: x for name, x in layers.items() if isinstance(getattr(x, "impl", None), sort)}


def cache_groups(config: VllmConfig) -> dict[str, int]:
    """The group in which vLLM will put each of this worker's layers that has a cache of its own."""
    groups = get_global_kv_cache_groups(config, [get_kv_cache_layer_configs(config)])
    return {name: index for index, group in enumerate(groups) for name in group.kv_cache_specs}


def reuse_keys(config: VllmConfig) -> int:
    """A prefix that another request is given ends at a multiple of this. 0 is any block's end.

    vLLM settles its two sizes once it has the cache. Connectors look pages up by their hashes.
    """
    cache = config.cache_config
    settled = (
        cache.hash_block_size if config.kv_transfer_config else cache.cache_hit_alignment_tokens
    )
    return settled or cache.prefix_match_unit or 0


def drafters_share(config: VllmConfig, impl: Served, size: int) -> int:
    """A drafter has builders of its own besides the model's, and so a further workspace of `size`
    bytes. Each of its layers stands for a share of that."""
    drafting = [layer.impl for layer in quire_layers(config).values() if layer.is_draft_layer]
    return size // len(drafting) if impl in drafting else 0
