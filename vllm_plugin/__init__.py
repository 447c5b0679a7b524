"""Quire: paged attention for vLLM.

vLLM imports this package in every process, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api.attention import plan_attention as plan_attention
    from .api.attention import run_attention as run_attention
    from .api.attention import workspace_bytes as workspace_bytes
    from .api.cache import anchored_bytes as anchored_bytes
    from .api.cache import anchored_views as anchored_views
    from .api.cache import cache_views as cache_views
    from .api.cache import latent_views as latent_views
    from .api.cache import nvfp4_views as nvfp4_views
    from .api.cache import page_shape as page_shape
    from .api.cache import write_kv_cache as write_kv_cache
    from .api.flash import flash_attn_varlen_func as flash_attn_varlen_func
    from .api.flash import get_scheduler_metadata as get_scheduler_metadata
    from .api.flash_batch import flash_attn_func as flash_attn_func
    from .api.flash_cache import flash_attn_with_kvcache as flash_attn_with_kvcache
    from .api.merge import merge_attn_states as merge_attn_states
    from .api.transformers_layer import register_transformers as register_transformers
    from .core.errors import FallbackError as FallbackError
    from .core.errors import IndexFault as IndexFault
    from .core.spec import AttentionSpec as AttentionSpec

__version__ = "0.3.0"

_MODULES = {
    "AttentionSpec": "core.spec",
    "FallbackError": "core.errors",
    "IndexFault": "core.errors",
    "anchored_bytes": "api.cache",
    "anchored_views": "api.cache",
    "cache_views": "api.cache",
    "flash_attn_func": "api.flash_batch",
    "flash_attn_varlen_func": "api.flash",
    "flash_attn_with_kvcache": "api.flash_cache",
    "get_scheduler_metadata": "api.flash",
    "latent_views": "api.cache",
    "merge_attn_states": "api.merge",
    "nvfp4_views": "api.cache",
    "page_shape": "api.cache",
    "plan_attention": "api.attention",
    "register_transformers": "api.transformers_layer",
    "run_attention": "api.attention",
    "workspace_bytes": "api.attention",
    "write_kv_cache": "api.cache",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value
