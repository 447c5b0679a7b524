"""The compiled module, and what it can run on each device."""

import logging
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch

from ..catalog.selection import Kernel, Selection, select
from ..catalog.variants import KINDS
from ..core import settings
from ..core.errors import FallbackError, IndexFault
from ..core.spec import AttentionSpec

logger = logging.getLogger(__name__)


@cache
def extension() -> Any:
    """The compiled module, or None if the package was installed without one."""
    return import_module("vllm_plugin._C") if find_spec("vllm_plugin._C") else None


def compiled_kernels(module: Any) -> list[Kernel]:
    kernels = []
    for index, (kind, tier, line, dtypes, columns) in enumerate(module.kernels()):
        values = [n if n > 1 else bool(n) for n in line]  # No size is as small as a flag.
        kernels.append(Kernel(index, tier, KINDS[kind](*values), dtypes, columns))
    return kernels


@dataclass(frozen=True, eq=False)
class Device:
    """A torch device and its kernels. With no module, `gap` says why PyTorch serves it."""

    place: torch.device
    module: Any = None
    kernels: tuple[Kernel, ...] = field(default=(), repr=False)
    sm_count: int = 0
    hopper: bool = False  # Whether it runs the Hopper tier.
    gap: str = ""

    @property
    def index(self) -> int:
        return self.place.index or 0

    def stream(self) -> int:
        # As Triton does: torch.cuda.current_stream takes longer than a launch.
        return torch._C._cuda_getCurrentRawStream(self.index)

    def capturing(self) -> bool:
        return self.place.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def synchronize(self) -> None:
        if self.place.type == "cuda":
            torch.cuda.current_stream(self.place).synchronize()

    def select(self, spec: AttentionSpec, max_seqlen_q: int) -> Selection:
        return Selection(gap=self.gap) if self.gap else select(self.kernels, spec, max_seqlen_q)

    def raise_fault(self) -> None:
        """Raise the first fault that kernels have recorded since the last one. Never waits."""
        if self.module is not None and (fault := self.module.take_fault(self.index)):
            error = IndexFault(*fault)
            error.add_note("An earlier call met this on the GPU, and left that entry out.")
            raise error

    def allow_fallback(self, gap: str) -> None:
        if settings.switch("QUIRE_NO_FALLBACK"):
            raise FallbackError(f"QUIRE_NO_FALLBACK is set, and {gap}")
        if self.capturing():
            raise FallbackError(f"the PyTorch fallback cannot be captured in a CUDA graph: {gap}")
        _warn_once(gap)


@cache
def _warn_once(gap: str) -> None:
    logger.warning("Quire falls back to PyTorch: %s", gap)


@cache
def device_at(place: torch.device) -> Device:
    if place.type != "cuda":
        return Device(place, gap=f"the kernels need an NVIDIA GPU, and the tensors are on {place}")
    if torch.version.hip:  # Its devices are called "cuda" too.
        return Device(place, gap="the kernels need an NVIDIA GPU, and this torch is for ROCm")
    if place.index is None:
        raise ValueError("the device needs an index, as in cuda:0")
    tier = settings.best_tier()
    if tier == "torch":
        return Device(place, gap="QUIRE_TIER is torch")
    module = extension()
    if module is None:
        return Device(place, gap="it was installed without nvcc; reinstall with nvcc on PATH")
    capability = torch.cuda.get_device_capability(place)
    if not module.has_code_for(place.index):
        return Device(
            place,
            gap="this build has no code for the GPU; the kernels need compute capability 8.0 or "
            f"more, and a build with TORCH_CUDA_ARCH_LIST={capability[0]}.{capability[1]}",
        )
    hopper = tier == "hopper" and capability == (9, 0)
    kernels = tuple(k for k in compiled_kernels(module) if hopper or k.tier == "portable")
    sm_count = torch.cuda.get_device_properties(place).multi_processor_count
    return Device(place, module, kernels, sm_count, hopper)
