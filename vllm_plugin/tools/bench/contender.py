"""What the benchmark asks of an implementation, and Quire's answer."""

from abc import ABC, abstractmethod
from dataclasses import replace
from typing import Any, ClassVar

import torch

import vllm_plugin

from ...core.skimming import Choice, shares_read
from .case import Cache, Case
from .names import QUIRE
from .reference import Check, Errors, Reference
from .workloads import Workload

# Of a row's norm. Rounding weights and output to bfloat16 gives about 0.003, and rounding
# queries and weights to FP8 about 0.04.
TOLERANCE, FP8_TOLERANCE = 0.02, 0.25


class Unsupported(Exception):
    """The contender is not meant for this call or this GPU."""


class Contender(ABC):
    name: ClassVar[str]
    plans: ClassVar[bool] = False
    tolerance = TOLERANCE

    def __init__(self, case: Case) -> None:
        self.case = case
        self.out = case.q.new_empty((*case.q.shape[:2], case.spec.head_size_v))

    def plan(self) -> None:  # noqa: B027
        """What an engine does once per step, if `plans` is set."""

    @abstractmethod
    def call(self, cache: Cache) -> None:
        """What an engine does once per layer."""

    def step(self) -> None:
        for cache in self.case.caches:
            self.call(cache)

    def poison(self) -> None:
        self.out.fill_(torch.nan)

    def errors(self, check: Check) -> Errors:
        return check.errors(self.out)

    def keys_read(self) -> dict[str, float]:
        """The share of their keys that skimmed prompts and decodes have read."""
        return {}


class Quire(Contender):
    """Called as the vLLM backend calls it, through the public functions alone."""

    name, plans = QUIRE, True
    package: ClassVar[Any] = vllm_plugin

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.spec = self.spec_for(case.workload)
        size = self.package.workspace_bytes(self.spec, len(case.requests), case.place)
        self.planning = {
            "seqused_k": case.seqused_k,
            "block_table": case.block_table,
            "workspace": torch.empty(size, dtype=torch.uint8, device=case.place),
        }
        self.running = {"block_table": case.block_table, "out": self.out, "sinks": case.sinks}
        if case.spec.format.quantised:
            self.running |= {"k_descale": case.unit_scale, "v_descale": case.unit_scale}
        self.skim_counts = torch.zeros(4, dtype=torch.int64, device=case.place)
        if case.spec.skims:
            self.planning["skim_counts"] = self.skim_counts
        if case.spec.latent:
            self.running["q_v"] = case.q_v

    @classmethod
    def spec_for(cls, workload: Workload) -> Any:
        room: dict[str, Any] = workload.room
        return replace(workload.spec, **room)

    def plan(self) -> None:
        step = self.spec, self.case.cu_seqlens_q, self.case.max_seqlen_q
        self.planned = self.package.plan_attention(*step, **self.planning)

    def call(self, cache: Cache) -> None:
        self._run(cache, self.running)

    def _run(self, cache: Cache, options: dict[str, Any]) -> None:
        tensors = self.case.q, cache.k, cache.v
        self.package.run_attention(
            self.planned, *tensors, block_scales=cache.block_scales, **options
        )

    def errors(self, check: Check) -> Errors:
        """Skimmed rows are held against exact attention over the keys that were chosen."""
        choices: list[Choice] = []
        if self.case.spec.skims:  # The same call chooses the same keys.
            again = {"out": torch.empty_like(self.out), "choices": choices}
            self._run(self.case.caches[-1], self.running | again)
        return super().errors(Reference(self.case, choices) if choices else check)

    def keys_read(self) -> dict[str, float]:
        return shares_read(self.skim_counts.tolist())
