"""Some models' layers bring a backend of their own, and vLLM does not check their cache's dtype."""

from vllm.config import VllmConfig
from vllm.v1.kv_cache_interface import AttentionSpec as PageSpec
from vllm.v1.kv_cache_interface import KVCacheLayerConfig

from ..core.spec import dtype_of
from .connectors import packed_formats
from .coverage import attention_layers
from .layers import quire_layers


def check_formats(config: VllmConfig, caches: dict[str, KVCacheLayerConfig]) -> None:
    """Refuse such a layer a format that only Quire reads. It would take the bytes for numbers."""
    ours = quire_layers(config)
    for format in packed_formats(config):
        if not format.custom:
            continue
        for name, layer in attention_layers(config).items():
            cache = caches.get(layer.kv_sharing_target_layer_name or name)
            spec = cache.spec if cache and name not in ours else None
            if isinstance(spec, PageSpec) and spec.dtype == dtype_of(format):
                raise ValueError(
                    f"only Quire reads --kv-cache-dtype {format.name}, and the layer {name} has "
                    f"the backend {layer.get_attn_backend().get_name()}: use --kv-cache-dtype fp8 "
                    "or auto"
                )
