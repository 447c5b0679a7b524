"""Loaded models that Quire would answer wrongly, and so refuses at start-up."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ..core.formats import NVFP4
from .coverage import attention_layers
from .layers import quire_layers


def check_scales(config: VllmConfig) -> None:
    for name, layer in quire_layers(config).items():
        for scale in ("k_scale", "v_scale") if layer.impl.quantised else ():
            values = getattr(layer, f"_{scale}")
            if not (values.isfinite() & (values > 0)).all():
                raise ValueError(
                    f"{scale} of {name} is {values.tolist()}, and a quantised cache's scales must "
                    "be positive and finite: repair the checkpoint, or use --kv-cache-dtype "
                    f"{str(layer.impl.dtype).removeprefix('torch.')}"
                )


def check_indexer_can_run(config: VllmConfig) -> None:
    if current_platform.is_cpu() and hasattr(config.model_config.hf_text_config, "index_topk"):
        raise ValueError("a sparse model needs a GPU, for vLLM's indexer that chooses its keys")


def check_nvfp4_is_private(config: VllmConfig) -> None:
    """On these GPUs vLLM's other backends swizzle V's block scales, and a page does not say so."""
    ours = quire_layers(config)
    nvfp4 = {name for name, layer in ours.items() if layer.impl.format is NVFP4}
    if not nvfp4 or not current_platform.is_device_capability_family(100):
        return
    users = [
        f"the layer {name}" if name not in ours else f"the layer {target}"
        for name, layer in attention_layers(config).items()
        if (target := layer.kv_sharing_target_layer_name) and (name in nvfp4) != (target in nvfp4)
    ]
    if config.kv_transfer_config is not None and config.kv_transfer_config.kv_connector:
        users.append(f"the KV connector {config.kv_transfer_config.kv_connector}")
    if users:
        raise ValueError(
            f"Quire cannot share NVFP4 pages with {users[0]} on compute capability 10.x, where "
            "other backends store V's scales in another order: use --kv-cache-dtype fp8"
        )
