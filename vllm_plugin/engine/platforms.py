"""Which of Quire's backends a layer gets. They have one name, so vLLM knows only the first."""

from pkgutil import resolve_name
from typing import Any

from vllm.platforms.interface import DeviceCapability, Platform

from . import NAME

_DENSE = f"{__package__}.latent.dense.QuireDenseBackend"
_SPARSE = f"{__package__}.latent.sparse.QuireSparseBackend"


def validated_path(backend: Any, layer: Any) -> str:
    """`backend` is Quire's member of vLLM's enum, and `layer` an AttentionSelectorConfig."""
    path = (_SPARSE if layer.use_sparse else _DENSE) if layer.use_mla else str(backend.get_path())
    if reasons := resolve_name(path).validate_configuration(
        device_capability=DeviceCapability(0, 0), **layer._asdict()
    ):
        raise ValueError(f"{NAME} cannot serve this configuration: {'; '.join(reasons)}")
    return path


def honour_the_choice(platform: Platform) -> None:
    """Every platform would give a latent layer the ordinary backend. That for XPUs knows only
    vLLM's own backends: it refuses any other, or passes it over."""
    if platform.is_cpu():  # It is Quire's own.
        return
    choose = platform.get_attn_backend_cls

    def get_attn_backend_cls(
        selected_backend: Any, attn_selector_config: Any, **others: Any
    ) -> str:
        ours = getattr(selected_backend, "name", None) == NAME
        if ours and (attn_selector_config.use_mla or platform.is_xpu()):
            return validated_path(selected_backend, attn_selector_config)
        return choose(selected_backend, attn_selector_config, **others)

    vars(platform)["get_attn_backend_cls"] = get_attn_backend_cls
