"""Quire as a vLLM attention backend: the two entry points that vLLM calls in every process.

Unless Quire is selected, they only add its name to vLLM's list of backends.
"""

import argparse
import os
from functools import cache, wraps
from importlib.metadata import entry_points, version
from typing import Any

NAME = "QUIRE"
VARIABLE = "VLLM_ATTENTION_BACKEND"
VLLM_SERIES = "0.35"

_BACKEND = f"{__name__}.backend.QuireBackend"
_CPU_PLATFORM = f"{__name__}.cpu.platform.QuireCpuPlatform"


def check_vllm_version() -> None:
    """Raise unless the installed vLLM has the backend interface that Quire was written for."""
    installed = version("vllm")
    if installed.split(".")[:2] != VLLM_SERIES.split("."):
        raise RuntimeError(
            f"Quire needs vLLM {VLLM_SERIES}.x, and {installed} is installed: "
            f"run pip install 'vllm=={VLLM_SERIES}.*', or select another attention backend"
        )


@cache
def register() -> None:
    """The `vllm.general_plugins` entry point."""
    try:
        check_vllm_version()
    except RuntimeError:
        if _requested():
            raise
        return  # Another vLLM's internals are left alone.
    _member()
    _wrap_engine_args()


def cpu_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: the CPU, if Quire is asked for with no device."""
    if not _requested():
        return None
    check_vllm_version()
    from vllm.platforms import builtin_platform_plugins

    probes = [probe for name, probe in builtin_platform_plugins.items() if name != "cpu"]
    plugins = entry_points(group="vllm.platform_plugins")
    probes += [plugin.load() for plugin in plugins if plugin.module != __name__]
    return None if any(probe() for probe in probes) else _CPU_PLATFORM


def _is_quire(name: str | None) -> bool:
    return name is not None and name.strip().upper() == NAME


def _requested() -> bool:
    """Whether Quire is asked for, as far as that shows before vLLM has parsed its arguments."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--attention-backend", "--attention_backend", nargs="?")
    return _is_quire(parser.parse_known_args()[0].attention_backend or os.environ.get(VARIABLE))


def _member() -> Any:
    """Quire's own member of vLLM's enum, which leaves the one CUSTOM slot to other plugins."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if NAME not in AttentionBackendEnum.__members__:
        member: Any = AttentionBackendEnum.register(NAME, _BACKEND)
        # A spawned process unpickles its config before it loads plugins.
        member.__reduce_ex__ = lambda protocol: (_member, ())
    return AttentionBackendEnum[NAME]


def _wrap_engine_args() -> None:
    """Honour the variable, which vLLM itself no longer reads. An explicit backend wins."""
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _is_quire(os.environ.get(VARIABLE)):
            envs.environment_variables.setdefault(VARIABLE, lambda: os.environ.get(VARIABLE))
            if self.attention_backend is None and self.attention_config.backend is None:
                self.attention_backend = _member()
        chosen = self.attention_backend or self.attention_config.backend
        if _is_quire(getattr(chosen, "name", chosen)):
            _check_platform()
        return create(self, *args, **kwargs)

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _check_platform() -> None:
    """Other platforms would ignore the choice of backend, or fail without naming the cause."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    if not current_platform.is_cuda() and not platform.__module__.startswith(__name__):
        raise RuntimeError(
            f"Quire needs an NVIDIA GPU, and vLLM chose {platform.__name__}. To run on the CPU, "
            f"set {VARIABLE}={NAME} before vLLM is imported, and leave VLLM_TARGET_DEVICE unset"
        )
