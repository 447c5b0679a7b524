"""QUIRE_AUTO: Quire serves a whole model with its kernels, or vLLM runs as it does without it.

The choice is made before vLLM makes its config, since models set much else by the backend. Only
building a model shows what its layers need, so a dry run does that, in a process of its own.
"""

import json
import os
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from multiprocessing import current_process
from typing import Any

from ..core.formats import CUSTOM_FORMATS
from . import AUTO, NAME, VARIABLE, compatibility, logger

_DRY_RUN_SECONDS = 300
_INHERITED = "_QUIRE_AUTO_CHOICE"


@dataclass(frozen=True)
class Choice:
    quire: bool
    reason: str

    @property
    def backend(self) -> str:
        return NAME if self.quire else "default"

    def __str__(self) -> str:
        who = "Quire" if self.quire else "vLLM's default backend"
        return f"{AUTO} chooses {who}: {' '.join(self.reason.split())}"


def own_cache(caches: Iterable[object]) -> str:
    """Why no other backend can serve these values of --kv-cache-dtype. Empty if one may."""
    return next((f"only Quire reads the {x} cache" for x in caches if x in CUSTOM_FORMATS), "")


def slower_gpu() -> str:
    """Why vLLM's default is expected to be faster on this machine. Empty if it is not."""
    from vllm.platforms import current_platform

    others = current_platform.is_rocm() or current_platform.is_xpu()
    if others or (capability := current_platform.get_device_capability()) is None:
        return "Quire's kernels need an NVIDIA GPU"
    if capability.major < 8:
        return "Quire's kernels need compute capability 8.0"
    if capability.major in (10, 11):  # The portable kernels do not use their tensor memory.
        return "on datacentre Blackwell, its kernels are expected to be faster than Quire's"
    return ""


def choose(args: Any) -> Choice:
    """`args` is vLLM's EngineArgs. Logs the choice, and never raises."""
    # Each of several API servers makes the config again, while the engines fill the GPUs.
    if current_process().name.startswith("ApiServer") and _INHERITED in os.environ:
        return Choice(*json.loads(os.environ[_INHERITED]))
    try:
        choice = _choose(args)
    except Exception as error:  # vLLM may well start without Quire.
        choice = Choice(False, f"Quire could not be tried ({type(error).__name__}: {error})")
    os.environ[_INHERITED] = json.dumps(astuple(choice))
    logger.info("%s", choice)
    return choice


def _choose(args: Any) -> Choice:
    drafter = args.speculative_config or {}
    if reason := own_cache((args.kv_cache_dtype, drafter.get("kv_cache_dtype"))):
        return Choice(True, reason)
    if compatibility.vllm_age():
        return Choice(False, compatibility.untested())
    compatibility.check_vllm()
    from vllm.v1.kv_cache_interface import is_quantized_kv_cache

    # On some GPUs vLLM cannot read a quantised cache, which the dry run finds out.
    if (reason := slower_gpu()) and not is_quantized_kv_cache(args.kv_cache_dtype):
        return Choice(False, reason)
    return _dry_run(args)


def _dry_run(args: Any) -> Choice:
    """Not by multiprocessing, which would run the user's script again, or fork its threads."""
    import cloudpickle  # type: ignore[import-untyped]

    variables = {VARIABLE: NAME, "PYTHONPATH": os.pathsep.join(sys.path)}
    child = subprocess.run(
        [sys.executable, "-P", "-m", f"{__package__}.dry_run"],
        input=cloudpickle.dumps(args),
        env=os.environ | variables,
        capture_output=True,
        timeout=_DRY_RUN_SECONDS,
    )
    log = child.stderr.decode(errors="replace").strip()
    logger.debug("The dry run of %s logged:\n%s", AUTO, log)
    if not child.stdout:
        last = log.rpartition("\n")[2]
        raise RuntimeError(f"its dry run exited with {child.returncode}: {last}")
    return Choice(*json.loads(child.stdout))
