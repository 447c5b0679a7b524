"""Quire: paged attention for vLLM.

vLLM imports this package in every process, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .attention import plan_attention as plan_attention
    from .attention import run_attention as run_attention
    from .attention import workspace_bytes as workspace_bytes
    from .cache import nvfp4_views as nvfp4_views
    from .cache import write_kv_cache as write_kv_cache
    from .errors import FallbackError as FallbackError
    from .errors import IndexFault as IndexFault
    from .flash import flash_attn_varlen_func as flash_attn_varlen_func
    from .flash import get_scheduler_metadata as get_scheduler_metadata
    from .merge import merge_attn_states as merge_attn_states
    from .spec import AttentionSpec as AttentionSpec

__version__ = "0.1.0"

_MODULES = {
    "AttentionSpec": "spec",
    "FallbackError": "errors",
    "IndexFault": "errors",
    "flash_attn_varlen_func": "flash",
    "get_scheduler_metadata": "flash",
    "merge_attn_states": "merge",
    "nvfp4_views": "cache",
    "plan_attention": "attention",
    "run_attention": "attention",
    "workspace_bytes": "attention",
    "write_kv_cache": "cache",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
    return value
