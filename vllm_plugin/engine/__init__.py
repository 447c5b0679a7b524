"""Quire as a vLLM attention backend: the two entry points that vLLM calls in every process.

Unless Quire is selected, they only add a name to vLLM's lists of backends and of cache dtypes,
and wrap three methods that then do what they did.
"""

import logging
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from . import compatibility

NAME = "QUIRE"
AUTO = "QUIRE_AUTO"  # Quire, or else what vLLM would choose. See auto.py.
VARIABLE = "VLLM_ATTENTION_BACKEND"

logger = logging.getLogger("vllm.quire")  # Only loggers under "vllm" reach vLLM's log.


@cache
def register() -> None:
    """The `vllm.general_plugins` entry point."""
    from . import selection
    from .patches import engine_args, executor, init_device

    steps = (
        engine_args.apply,
        selection.member,
        lambda: import_module(".cache_dtype", __name__),
        executor.apply,
        init_device.apply,
    )
    # An older vLLM gets only the patch that tells whoever selects Quire why it is refused.
    for step in steps[:1] if compatibility.vllm_age() < 0 else steps:
        try:
            step()
        except Exception as error:  # Quire may never be selected, and then must break nothing.
            compatibility.failures.append(error)
    if selection.requested():
        compatibility.check_vllm()


def cpu_platform() -> str | None:
    """The `vllm.platform_plugins` entry point: the CPU, if Quire is asked for with no device."""
    from .selection import requested

    if not requested() or compatibility.vllm_age() < 0:
        return None
    from vllm.platforms import builtin_platform_plugins

    probes = [probe for name, probe in builtin_platform_plugins.items() if name != "cpu"]
    plugins = entry_points(group="vllm.platform_plugins")
    probes += [plugin.load() for plugin in plugins if plugin.module != __name__]
    return None if any(probe() for probe in probes) else f"{__name__}.cpu.platform.QuireCpuPlatform"
