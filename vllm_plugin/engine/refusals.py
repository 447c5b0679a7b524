"""What Quire would answer wrongly, and so refuses at start-up."""

from vllm.config import VllmConfig
from vllm.platforms import current_platform

from ..core.formats import NVFP4
from ..core.spec import FP8_DTYPES
from . import connectors, drafters
from .coverage import attention_layers, require_a_layer
from .latent.impl import LatentImpl
from .layers import quire_layers


def check_config(config: VllmConfig) -> None:
    """Before a model is built. The dry run asks this and `check_layers` too."""
    drafters.check(config)
    connectors.check_packed_pages_stay_whole(config)


def check_layers(config: VllmConfig) -> None:
    require_a_layer(config)
    check_sinks_are_kept(config)
    check_fp8_is_private(config)
    check_nvfp4_is_private(config)


def check_sinks_are_kept(config: VllmConfig) -> None:
    """HY V4 looks for a backend with sinks, and drops them if it finds none."""
    sinks = getattr(config.model_config.hf_text_config, "learnable_sink", False)
    if sinks and quire_layers(config, sort=LatentImpl):
        raise ValueError("Quire does not support this model's sinks in latent attention")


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


def _sharer(config: VllmConfig, layers: set[str]) -> str:
    """Who else would read the pages of these layers, if anyone."""
    ours = quire_layers(config)
    for name, layer in attention_layers(config).items():
        target = layer.kv_sharing_target_layer_name
        if target and (name in layers) != (target in layers):
            return f"the layer {target if name in ours else name}"
    connector = config.kv_transfer_config and config.kv_transfer_config.kv_connector
    return f"the KV connector {connector}" if connector else ""


def check_fp8_is_private(config: VllmConfig) -> None:
    """Quire's FP8 pages are the same on every GPU. Where vLLM's other backends use the fnuz
    dtypes, they would read each byte as half its value, and a page does not say so."""
    fp8 = {name for name, each in quire_layers(config).items() if each.impl.kv_dtype in FP8_DTYPES}
    if fp8 and current_platform.is_fp8_fnuz() and (sharer := _sharer(config, fp8)):
        raise ValueError(
            f"Quire cannot share FP8 pages with {sharer} on this GPU, where other backends "
            "store the fnuz formats: use --kv-cache-dtype bfloat16"
        )


def check_nvfp4_is_private(config: VllmConfig) -> None:
    """On these GPUs vLLM's other backends swizzle V's block scales, and a page does not say so."""
    nvfp4 = {name for name, layer in quire_layers(config).items() if layer.impl.format is NVFP4}
    swizzled = nvfp4 and current_platform.is_device_capability_family(100)
    if swizzled and (sharer := _sharer(config, nvfp4)):
        raise ValueError(
            f"Quire cannot share NVFP4 pages with {sharer} on compute capability 10.x, where "
            "other backends store V's scales in another order: use --kv-cache-dtype fp8"
        )
