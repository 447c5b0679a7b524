"""The checks of `quire doctor`. Each says what it found and, where something can be done, what."""

import os
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata
from typing import Literal

import torch

from ...builder import skipped
from ...builder.architectures import visible_gpus
from ...builder.errors import BuildError
from ...builder.toolkit import find_toolkit
from ...catalog.selection import Kernel
from ...catalog.variants import LatentVariant
from ...core import settings
from ...engine import AUTO, NAME, VARIABLE
from ...engine.compatibility import REMEDY, VLLM_SERIES, vllm_age
from ...runtime.device import compiled_kernels, device_at, extension
from ..rebuild import rebuild_command
from . import self_test


@dataclass(frozen=True)
class Result:
    status: Literal["ok", "note", "problem"]
    detail: str
    remedy: str = ""


def _places() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(torch.cuda.device_count())]


def _capability(place: torch.device) -> str:
    return "{}.{}".format(*torch.cuda.get_device_capability(place))


def _rebuild() -> str:
    capabilities = " ".join(sorted({_capability(place) for place in _places()}))
    return rebuild_command({"TORCH_CUDA_ARCH_LIST": capabilities} if capabilities else {})


def kernel_list() -> list[Kernel]:
    return compiled_kernels(module) if (module := extension()) else []


def gpu() -> Result:
    if not torch.cuda.is_available():
        if not visible_gpus():
            return Result("note", "none; the PyTorch fallback serves on the CPU, slowly")
        return Result(
            "problem",
            f"nvidia-smi shows a GPU, but torch {torch.__version__} cannot use it",
            "check CUDA_VISIBLE_DEVICES, that torch is a CUDA build, and that the driver is new "
            "enough for it",
        )
    names = Counter(f"{torch.cuda.get_device_name(p)} ({_capability(p)})" for p in _places())
    detail = ", ".join(f"{count} x {name}" for name, count in names.items())
    if any(torch.cuda.get_device_capability(place) < (8, 0) for place in _places()):
        return Result("problem", detail, "the kernels need a GPU of compute capability 8.0 or more")
    return Result("ok", detail)


def toolkit() -> Result:
    try:
        found = find_toolkit()
    except BuildError as error:
        return Result("note", f"only a build needs one, but {error}")
    if found is None:
        return Result("note", "no nvcc; only a build needs one", "install CUDA 12.8 or newer")
    return Result("ok", str(found))


def kernels() -> Result:
    try:
        module = extension()
    except ImportError as error:
        return Result("problem", f"the compiled module does not load: {error}", _rebuild())
    if module is None:
        status: Literal["note", "problem"] = "problem" if torch.cuda.is_available() else "note"
        return Result(status, "none are compiled; PyTorch serves every call", _rebuild())
    held = kernel_list()
    variants = {kernel.variant for kernel in held}
    latent = sum(isinstance(variant, LatentVariant) for variant in variants)
    major, minor = divmod(module.CUDA_VERSION // 10, 100)
    detail = (
        f"{len(variants)} variants ({latent} latent) for "
        f"{', '.join(sorted({kernel.dtypes for kernel in held}))}, built with CUDA {major}.{minor}"
    )
    if not held:
        return Result("problem", "the build's config files listed no variant", _rebuild())
    if settings.best_tier() == "torch":
        return Result("note", f"{detail}; unused, as QUIRE_TIER is torch", "unset QUIRE_TIER")
    for place in _places():
        if gap := device_at(place).gap:
            return Result("problem", f"{place}: {gap}", _rebuild())
    return Result("ok", detail)


def config_lines() -> Result:
    try:
        module = extension()
    except ImportError:
        module = None  # The check of the kernels reports it.
    if module is None or not (lines := skipped.read(module.__file__)):
        return Result("ok", "the build skipped no line")
    return Result(
        "problem",
        f"the build skipped {'; '.join(lines)}",
        "correct or remove those lines, and build again",
    )


def environment() -> Result:
    names = ("QUIRE_TIER", "QUIRE_SKIM", "QUIRE_NO_FALLBACK", "QUIRE_VALIDATE")
    try:
        settings.best_tier()
        settings.skim_scale()
        for name in names[2:]:
            settings.switch(name)
    except ValueError as error:
        return Result("problem", str(error), "correct or unset it")
    given = [f"{name}={os.environ[name]}" for name in names if os.environ.get(name)]
    return Result("ok", " ".join(given) or "defaults")


def vllm() -> Result:
    try:
        age, installed = vllm_age(), metadata.version("vllm")
    except metadata.PackageNotFoundError:
        return Result("problem", "not installed; only the public functions can be used", REMEDY)
    if age < 0:
        return Result("problem", f"{installed}, older than {VLLM_SERIES}", REMEDY)
    if age > 0:
        return Result("note", f"{installed}, untested; Quire is tested with {VLLM_SERIES}", REMEDY)
    return Result("ok", f"{installed}, with torch {torch.__version__}")


def plugin() -> Result:
    needed = {"quire": "vllm.general_plugins"}
    if not torch.cuda.is_available():
        needed["quire_cpu"] = "vllm.platform_plugins"
    allowed = os.environ.get("VLLM_PLUGINS")
    for name, group in needed.items():
        if not metadata.entry_points(group=group, name=name):
            return Result(
                "problem",
                f"vLLM cannot find the entry point {name}",
                "install Quire with pip; a checkout on PYTHONPATH declares no entry points",
            )
        if allowed is not None and name not in allowed.split(","):
            return Result(
                "problem", f"VLLM_PLUGINS leaves out {name}", f"add {name} to it, or unset it"
            )
    backend = os.environ.get(VARIABLE, "").strip()
    if backend.upper() == NAME:
        return Result("ok", f"selected by {VARIABLE}")
    if backend.upper() == AUTO:
        return Result("ok", f"offered by {VARIABLE}; `quire config MODEL` says who would serve")
    return Result(
        "note",
        f"installed, but not selected: {VARIABLE} is {backend or 'not set'}",
        f"set {VARIABLE}={NAME}, or pass --attention-backend {NAME}",
    )


def numerics() -> Result:
    device = device_at(torch.device("cuda:0" if torch.cuda.is_available() else "cpu"))
    cases = self_test.cases(device)
    worst = 0.0
    for spec, queries in cases:
        error = self_test.worst_error(device, spec, queries)
        if error > self_test.TOLERANCE:
            layer = f"at head size {spec.head_size}"
            if spec.skims:
                layer += ", skimmed"
            if spec.latent:
                layer = f"of {'sparse' if spec.sparse else 'dense'} latent attention"
            return Result(
                "problem",
                f"relative error {error:.2g} for {queries} queries in {spec.dtype_entry} {layer}",
                "do not serve with this build; see whether QUIRE_TIER=portable passes, and report "
                "the output of `quire doctor --json`",
            )
        worst = max(worst, error)
    server = "the PyTorch fallback" if device.gap else "the kernels"
    return Result(
        "ok", f"{len(cases)} calls through {server} on {device.place}, worst error {worst:.2g}"
    )


def _attempt(check: Callable[[], Result]) -> Result:
    """A broken installation can fail anywhere, and the other checks still have to report."""
    try:
        return check()
    except Exception as error:
        remedy = "mend any other problem first; docs/troubleshooting.md lists the usual causes"
        return Result("problem", f"{type(error).__name__}: {error}", remedy)


def run_all() -> dict[str, Result]:
    checks = {
        "GPU": gpu,
        "toolkit": toolkit,
        "kernels": kernels,
        "configs": config_lines,
        "settings": environment,
        "vLLM": vllm,
        "plugin": plugin,
        "self-test": numerics,
    }
    return {name: _attempt(check) for name, check in checks.items()}


def variants() -> list[dict[str, str]]:
    try:
        held = kernel_list()
    except ImportError:
        return []  # The check of the kernels reports it.
    rows: dict[tuple[str, str, str], list[str]] = {}
    for kernel in held:
        row = kernel.variant.kind, str(kernel.variant), kernel.tier
        rows.setdefault(row, []).append(kernel.dtypes)
    return [
        {"phase": phase, "line": line, "tier": tier, "dtypes": ",".join(dtypes)}
        for (phase, line, tier), dtypes in rows.items()
    ]
