"""Which kernels will serve a model, worked out at start-up."""

from vllm import envs
from vllm.config import VllmConfig
from vllm.logger import init_logger

from .. import __version__
from ..catalog.selection import MAX_DECODE_QUERIES, Selection
from ..core.errors import FallbackError
from ..runtime.device import Device
from .impl import quire_layers

logger = init_logger("vllm.quire")  # Only loggers under "vllm" reach vLLM's log.


def _selections(config: VllmConfig) -> list[Selection]:
    """Every selection that a step of any layer can meet."""
    impls = [layer.impl for layer in quire_layers(config).values()]
    specs = {spec: impl.device for impl in impls for spec in impl.specs}
    lengths = (*range(1, MAX_DECODE_QUERIES + 1), config.scheduler_config.max_num_batched_tokens)
    return [device.select(spec, length) for spec, device in specs.items() for length in lengths]


def gaps(config: VllmConfig) -> list[str]:
    """Why some steps will fall back to PyTorch; empty if none will."""
    return list(dict.fromkeys(each.gap for each in _selections(config) if each.gap))


def announce(config: VllmConfig, device: Device) -> None:
    """Once the last layer has its group: log one line, or refuse if fallback is forbidden."""
    layers = quire_layers(config)
    if not all(layer.impl.specs for layer in layers.values()):
        return
    selections = _selections(config)
    parts = [
        *(f"prefill kernel {each.prefill}" for each in selections if each.prefill),
        *(f"decode kernel {each.decode}" for each in selections if each.decode),
        *(f"the PyTorch fallback ({each.gap})" for each in selections if each.gap),
    ]
    for gap in gaps(config):
        if envs.VLLM_BATCH_INVARIANT:
            raise FallbackError(f"VLLM_BATCH_INVARIANT needs Quire's kernels, and {gap}")
        device.allow_fallback(gap)
    served_by = "; ".join(dict.fromkeys(parts))
    logger.info_once("Quire %s serves %d layers with %s", __version__, len(layers), served_by)
