"""How a user selects Quire. Every vLLM process imports this."""

import argparse
import os
from typing import Any

from ..core.formats import CUSTOM_FORMATS
from . import AUTO, NAME, VARIABLE


def _name(backend: object) -> str:
    """`backend` is a name, a member of vLLM's enum, or None."""
    return str(getattr(backend, "name", backend)).strip().upper()


def is_quire(backend: object) -> bool:
    return _name(backend) == NAME


def is_auto(backend: object) -> bool:
    return _name(backend) == AUTO


def selected(config: Any) -> bool:
    """Whether a VllmConfig names Quire for the model, for one kind of layer or for the drafter."""
    attention = getattr(config, "attention_config", None)
    backends = (
        getattr(attention, "backend", None),
        *(getattr(attention, "backend_per_kind", None) or {}).values(),
        getattr(getattr(config, "speculative_config", None), "attention_backend", None),
    )
    return any(map(is_quire, backends))


def requested() -> bool:
    """Whether Quire is asked for, as far as that shows before vLLM has parsed its arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--attention-backend", "--attention_backend", nargs="?")
    parser.add_argument("--kv-cache-dtype", "--kv_cache_dtype", nargs="?")
    flags = parser.parse_known_args()[0]
    backend = flags.attention_backend or os.environ.get(VARIABLE)
    return is_quire(backend) or (is_auto(backend) and flags.kv_cache_dtype in CUSTOM_FORMATS)


def member() -> Any:
    """Quire's own member of vLLM's enum, which leaves the one CUSTOM slot to other plugins."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__:
        added: Any = AttentionBackendEnum.register(NAME, f"{__package__}.backend.QuireBackend")
        # A spawned process unpickles its config before it loads plugins.
        added.__reduce_ex__ = lambda protocol: (member, ())
    return AttentionBackendEnum[NAME]


def check_platform() -> None:
    """Other platforms would ignore the choice of backend, or fail without naming the cause."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    ours = any(base.__module__.startswith(f"{__package__}.") for base in platform.__mro__)
    if not (ours or current_platform.is_cuda_alike() or current_platform.is_xpu()):
        raise RuntimeError(
            f"Quire needs a GPU, and vLLM chose {platform.__name__}. To run on the CPU, "
            f"set {VARIABLE}={NAME} before vLLM is imported, and leave VLLM_TARGET_DEVICE unset"
        )
