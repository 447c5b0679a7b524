"""Quire as a vLLM attention backend: the two entry points that vLLM calls in every process.

Unless Quire is selected, they only add a name to vLLM's lists of backends and of cache dtypes,
and wrap three methods that then do what they did.
"""

import argparse
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, wraps
from importlib.metadata import entry_points, version
from typing import Any

from ..core.formats import ANCHORED

NAME = "QUIRE"
VARIABLE = "VLLM_ATTENTION_BACKEND"
VLLM_SERIES = "0.36"
REMEDY = f"pip install 'vllm=={VLLM_SERIES}.*'"

_BACKEND = f"{__name__}.backend.QuireBackend"
_CPU_PLATFORM = f"{__name__}.cpu.platform.QuireCpuPlatform"

logger = logging.getLogger("vllm.quire")  # Only loggers under "vllm" reach vLLM's log.
_failures: list[Exception] = []  # Of `register`, kept until Quire is selected.


def vllm_age() -> int:
    """-1, 0 or 1, as the installed vLLM is older than, of or newer than the tested series."""
    installed, tested = (
        [int(number) for number in re.findall(r"\d+", text)[:2]]
        for text in (version("vllm"), VLLM_SERIES)
    )
    return (installed > tested) - (installed < tested)


@contextmanager
def naming_what_is_gone() -> Iterator[None]:
    """For a block that only looks up vLLM's interfaces."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"vLLM {version('vllm')} lacks an interface that Quire needs ({error}): "
            f"upgrade Quire, run {REMEDY}, or select another attention backend"
        ) from error


def check_vllm() -> None:
    """Raise if this vLLM is too old, or if Quire could not be registered with it."""
    if vllm_age() < 0:
        raise RuntimeError(
            f"Quire needs vLLM {VLLM_SERIES} or newer, and {version('vllm')} is installed: "
            f"run {REMEDY}, or select another attention backend"
        )
    with naming_what_is_gone():
        if _failures:
            raise _failures[0]


@cache
def register() -> None:
    """The `vllm.general_plugins` entry point."""
    # An older vLLM gets only the wrapper that tells whoever selects Quire why it is refused.
    steps = () if vllm_age() < 0 else (_member, _add_cache_dtype, _wrap_executor, _wrap_worker)
    for step in (_wrap_engine_args, *steps):
        try:
            step()
        except Exception as error:  # Quire may never be selected, and then must break nothing.
            _failures.append(error)
    if _requested():
        check_vllm()


def cpu_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: the CPU, if Quire is asked for with no device."""
    if not _requested() or vllm_age() < 0:
        return None
    from vllm.platforms import builtin_platform_plugins

    probes = [probe for name, probe in builtin_platform_plugins.items() if name != "cpu"]
    plugins = entry_points(group="vllm.platform_plugins")
    probes += [plugin.load() for plugin in plugins if plugin.module != __name__]
    return None if any(probe() for probe in probes) else _CPU_PLATFORM


def _is_quire(backend: object) -> bool:
    """`backend` is a name, a member of vLLM's enum, or None."""
    return str(getattr(backend, "name", backend)).strip().upper() == NAME


def selected(config: Any) -> bool:
    """Whether a VllmConfig names Quire for the model, for one kind of layer or for the drafter."""
    attention = getattr(config, "attention_config", None)
    backends = (
        getattr(attention, "backend", None),
        *(getattr(attention, "backend_per_kind", None) or {}).values(),
        getattr(getattr(config, "speculative_config", None), "attention_backend", None),
    )
    return any(map(_is_quire, backends))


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


def _add_cache_dtype() -> None:
    from . import cache_dtype  # noqa: F401


def _wrap_engine_args() -> None:
    """Honour the variable, which vLLM itself no longer reads. An explicit backend wins."""
    from vllm import envs
    from vllm.engine.arg_utils import EngineArgs

    create = EngineArgs.create_engine_config

    @wraps(create)
    def create_engine_config(self: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = getattr(self, "attention_backend", None) or getattr(
            getattr(self, "attention_config", None), "backend", None
        )
        variable = os.environ.get(VARIABLE)
        if _is_quire(chosen or variable):
            check_vllm()
            _check_platform()
            if vllm_age() > 0:
                logger.warning(
                    "Quire is tested with vLLM %s, and untested with %s",
                    VLLM_SERIES,
                    version("vllm"),
                )
            if chosen is None:
                self.attention_backend = _member()
            with naming_what_is_gone():
                from .admission import before_configuring

                before_configuring()
        if _is_quire(variable):
            envs.environment_variables.setdefault(VARIABLE, lambda: os.environ.get(VARIABLE))
        config = create(self, *args, **kwargs)
        if selected(config):
            with naming_what_is_gone():
                from .server import extend_server

                extend_server()
                _choose_for_drafter(config)
        elif getattr(self, "kv_cache_dtype", None) == ANCHORED.name:
            raise ValueError(
                f"only Quire reads an {ANCHORED.name} cache: add --attention-backend {NAME}, "
                "or choose another --kv-cache-dtype"
            )
        return config

    EngineArgs.create_engine_config = create_engine_config  # type: ignore[method-assign]


def _choose_for_drafter(config: Any) -> None:
    """Other drafters inherit the model's backend. DFlash and its kin would get vLLM's default."""
    speculation, backend = config.speculative_config, config.attention_config.backend
    if speculation is None or speculation.attention_backend is not None or not _is_quire(backend):
        return
    from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig

    if isinstance(speculation.speculator_config, DFlashSpeculatorConfig):
        speculation.attention_backend = backend


def _wrap_executor() -> None:
    from vllm.v1.executor.abstract import Executor

    init = Executor.__init__

    @wraps(init)
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        init(self, *args, **kwargs)
        if selected(getattr(self, "vllm_config", None)):
            with naming_what_is_gone():
                from .faults import hear_every_rank

                hear_every_rank(self)

    Executor.__init__ = __init__


def _wrap_worker() -> None:
    """vLLM's settings for a worker's class and its extension each hold one, and stay the user's."""
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    init: Any = WorkerWrapperBase.init_device

    @wraps(init)
    def init_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        result = init(self, *args, **kwargs)
        if selected(getattr(self, "vllm_config", None)):
            with naming_what_is_gone():
                from vllm.platforms import current_platform

                from .platforms import honour_the_choice
                from .worker import extend

                honour_the_choice(current_platform)
                extend(self.worker)
        return result

    WorkerWrapperBase.init_device = init_device  # type: ignore[method-assign]


def _check_platform() -> None:
    """Other platforms would ignore the choice of backend, or fail without naming the cause."""
    from vllm.platforms import current_platform

    platform = type(current_platform)
    ours = any(base.__module__.startswith(__name__) for base in platform.__mro__)
    if not (ours or current_platform.is_cuda_alike() or current_platform.is_xpu()):
        raise RuntimeError(
            f"Quire needs a GPU, and vLLM chose {platform.__name__}. To run on the CPU, "
            f"set {VARIABLE}={NAME} before vLLM is imported, and leave VLLM_TARGET_DEVICE unset"
        )
