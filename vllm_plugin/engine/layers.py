"""What the worker knows of any layer that Quire serves, ordinary or latent."""

from typing import Any

import torch
from torch import Tensor
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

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
    key_counts: Tensor | None = None  # These two are the worker's counters.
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


def drafters_share(config: VllmConfig, impl: Served, size: int) -> int:
    """A drafter has builders of its own besides the model's, and so a further workspace of `size`
    bytes. Each of its layers stands for a share of that."""
    drafting = [layer.impl for layer in quire_layers(config).values() if layer.is_draft_layer]
    return size // len(drafting) if impl in drafting else 0
