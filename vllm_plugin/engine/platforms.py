"""What Quire needs on vLLM's platforms other than CUDA, all of which the fallback serves."""

from typing import Any

from vllm.platforms.interface import DeviceCapability, Platform

from . import NAME


def validated_path(backend: Any, layer: Any) -> str:
    """`backend` is Quire's member of vLLM's enum, and `layer` an AttentionSelectorConfig."""
    if reasons := backend.get_class().validate_configuration(
        device_capability=DeviceCapability(0, 0), **layer._asdict()
    ):
        raise ValueError(f"{NAME} cannot serve this configuration: {'; '.join(reasons)}")
    return str(backend.get_path())


def honour_the_choice(platform: Platform) -> None:
    """The XPU platform knows only vLLM's own backends: it refuses any other, or passes it over."""
    if not platform.is_xpu():
        return
    choose = platform.get_attn_backend_cls

    def get_attn_backend_cls(
        selected_backend: Any, attn_selector_config: Any, **others: Any
    ) -> str:
        if getattr(selected_backend, "name", None) == NAME:
            return validated_path(selected_backend, attn_selector_config)
        return choose(selected_backend, attn_selector_config, **others)

    vars(platform)["get_attn_backend_cls"] = get_attn_backend_cls
