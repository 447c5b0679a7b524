"""How vLLM's default backend would do with a model that has been built."""

import inspect
from pathlib import Path
from typing import Any

from vllm.config import VllmConfig
from vllm.model_executor.model_loader import get_model_cls
from vllm.platforms import current_platform
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.kv_cache_interface import is_quantized_kv_cache

from .. import coverage
from ..auto import slower_gpu


def why_better(config: VllmConfig) -> str:
    backends = coverage.backends_of(config)
    if not backends:
        return "the model has no attention layer"
    if others := coverage.others(backends):
        return f"some layers have a backend of their own ({others})"
    # These kernels are passed over with any backend but vLLM's, or read that one's metadata.
    source = Path(inspect.getfile(get_model_cls(config.model_config)))
    if source.with_name("specialized_decode").is_dir():
        return "vLLM has decode kernels of its own for this model"
    return slower_gpu()


def why_unable(config: Any) -> str:
    """Whether vLLM reads a cache such as NVFP4 depends on the GPU, and on what is installed."""
    model, cache = config.model_config, config.cache_config.cache_dtype
    if model.use_mla or not is_quantized_kv_cache(cache):
        return ""
    layer = AttentionSelectorConfig(model.get_head_size(), model.dtype, cache, None)
    try:
        current_platform.get_attn_backend_cls(None, attn_selector_config=layer)  # type: ignore[arg-type]
    except ValueError:
        return f"only Quire reads the {cache} cache on this GPU"
    return ""
