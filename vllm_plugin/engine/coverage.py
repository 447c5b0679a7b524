"""Which layers Quire will serve, and with which kernels, worked out at start-up."""

from collections import Counter
from functools import cache
from typing import Any

import torch.distributed
from vllm import envs
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.distributed import get_pp_group, get_world_group
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.platforms import current_platform

from .. import __version__
from ..catalog.selection import MAX_DECODE_QUERIES, Selection
from ..core.errors import FallbackError
from ..core.spec import AttentionSpec
from ..runtime.device import Device
from . import AUTO, NAME, VARIABLE, logger
from .layers import quire_layers


def attention_layers(config: VllmConfig) -> dict[str, Any]:
    """This worker's, a drafter's included. vLLM's list also has state-space layers, and the caches
    of the indexers that choose a sparse layer's keys."""
    layers: dict[str, Any] = get_layers_from_vllm_config(config, AttentionLayerBase)
    return {name: layer for name, layer in layers.items() if _attends(layer.get_attn_backend())}


def _attends(backend: Any) -> bool:
    return not (backend.is_ssm() or backend.get_name().endswith(("_INDEXER", "KPOOL_TAIL")))


def _of_all_stages(items: list[str]) -> list[str]:
    """Every pipeline stage must call this, as each holds only its own layers."""
    stages = get_pp_group()
    gathered = [items] * stages.world_size
    if stages.world_size > 1:
        torch.distributed.all_gather_object(gathered, items, stages.cpu_group)
    return [item for stage in gathered for item in stage]


def backends_of(config: VllmConfig) -> Counter[str]:
    """How many of the whole model's attention layers each backend serves."""
    ours = quire_layers(config)
    names = [
        NAME if name in ours else layer.get_attn_backend().get_name()
        for name, layer in attention_layers(config).items()
    ]
    return Counter(_of_all_stages(names))


def others(backends: Counter[str]) -> str:
    return ", ".join(f"{name} serves {count}" for name, count in backends.items() if name != NAME)


def require_a_layer(config: VllmConfig) -> None:
    backends = backends_of(config)
    if not backends[NAME]:
        reason = f"they choose their own backend ({others(backends)})"
        raise ValueError(
            f"Quire was selected, and would serve 0 of {backends.total()} attention layers, as "
            f"{reason if backends else 'the model has none'}: select {AUTO}, which leaves "
            "such a model to vLLM"
        )


@cache
def _select(device: Device, spec: AttentionSpec, shortest: int, longest: int) -> list[Selection]:
    lengths = (*range(shortest, MAX_DECODE_QUERIES + 1), max(shortest, longest))
    return [device.select(spec, length) for length in lengths]


def _selections(config: VllmConfig, names: list[str] | None = None) -> list[Selection]:
    """Every selection that a step of these layers, or of any, can meet."""
    longest = config.scheduler_config.max_num_batched_tokens
    return [
        selection
        for layer in quire_layers(config, names).values()
        for specs, shortest in ((layer.impl.specs, 1), (layer.impl.mask_specs, 2))
        for spec in specs
        for selection in _select(layer.impl.device, spec, shortest, longest)
    ]


def tiers(config: VllmConfig) -> Counter[str]:
    """This worker's attention layers. One that falls back in any step counts as "torch"."""
    ours, counts = quire_layers(config), Counter(hopper=0, portable=0, torch=0, other=0)
    for name in attention_layers(config):
        selections = _selections(config, [name])
        used = {k.tier for each in selections for k in (each.prefill, each.decode) if k}
        if name not in ours:
            counts["other"] += 1
        elif any(each.gap for each in selections):
            counts["torch"] += 1
        else:
            counts["hopper" if "hopper" in used else "portable"] += 1
    return counts


def gaps(config: VllmConfig) -> list[str]:
    """Why some steps will fall back to PyTorch; empty if none will."""
    return list(dict.fromkeys(each.gap for each in _selections(config) if each.gap))


def announce(config: VllmConfig, device: Device) -> None:
    """Once every layer has its group: log one line, or refuse if fallback is forbidden."""
    selections = _selections(config)
    parts = [
        *(f"prefill kernel {each.prefill}" for each in selections if each.prefill),
        *(f"decode kernel {each.decode}" for each in selections if each.decode),
        *(f"the PyTorch fallback ({each.gap})" for each in selections if each.gap),
    ]
    backends, parts = backends_of(config), [*dict.fromkeys(_of_all_stages(parts))]
    missing = [*dict.fromkeys(_of_all_stages(gaps(config)))]
    for gap in missing:
        if envs.VLLM_BATCH_INVARIANT:
            raise FallbackError(f"VLLM_BATCH_INVARIANT needs Quire's kernels, and {gap}")
        device.allow_fallback(gap)
    if get_world_group().is_first_rank:
        rest = others(backends)
        logger.info(
            "Quire %s serves %d of %d attention layers%s with %s",
            __version__,
            backends[NAME],
            backends.total(),
            f" ({rest})" if rest else "",
            "; ".join(parts),
        )
        if missing and not current_platform.is_cpu():
            logger.warning(
                "PyTorch will serve attention, many times slower than vLLM's default backend: %s. "
                "Build the kernels that `quire config MODEL` lists, or set %s=%s, which leaves "
                "such a model to vLLM",
                "; ".join(missing),
                VARIABLE,
                AUTO,
            )
