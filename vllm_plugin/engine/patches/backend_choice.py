"""Give each layer the right one of Quire's backends.

vLLM has one class for a backend's name, so every platform would give a latent layer the ordinary
one. That for XPUs knows only vLLM's own backends: it refuses any other, or passes it over. No
platform's refusal of a cache dtype says what to use.
"""

from typing import Any

from vllm.platforms.interface import Platform

from ..platforms import validated_path
from ..selection import is_quire


def apply(platform: Platform) -> None:
    if platform.is_cpu():  # It is Quire's own.
        return
    choose = platform.get_attn_backend_cls

    def get_attn_backend_cls(
        selected_backend: Any, attn_selector_config: Any, **others: Any
    ) -> str:
        if is_quire(selected_backend):
            return validated_path(selected_backend, attn_selector_config)
        return choose(selected_backend, attn_selector_config, **others)

    vars(platform)["get_attn_backend_cls"] = get_attn_backend_cls
