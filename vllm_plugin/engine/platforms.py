"""Which of Quire's backends a layer gets. They have one name, so vLLM knows only the first."""

from pkgutil import resolve_name
from typing import Any

from vllm.platforms.interface import DeviceCapability

from . import NAME

_DENSE = f"{__package__}.latent.dense.QuireDenseBackend"
_SPARSE = f"{__package__}.latent.sparse.QuireSparseBackend"


def validated_path(backend: Any, layer: Any) -> str:
    """`backend` is Quire's member of vLLM's enum, and `layer` an AttentionSelectorConfig."""
    path = (_SPARSE if layer.use_sparse else _DENSE) if layer.use_mla else str(backend.get_path())
    served = resolve_name(path)
    reasons = served.validate_configuration(
        device_capability=DeviceCapability(0, 0), **layer._asdict()
    )
    if not served.supports_kv_cache_dtype(layer.kv_cache_dtype):
        names = ", ".join(served.supported_kv_cache_dtypes)
        reasons.append(f"in place of --kv-cache-dtype {layer.kv_cache_dtype}, use one of {names}")
    if reasons:
        raise ValueError(f"{NAME} cannot serve this configuration: {'; '.join(reasons)}")
    return path
