"""What the benchmark asks of an implementation, and Quire's answer."""

from abc import ABC, abstractmethod
from typing import ClassVar

import torch

from ...api.attention import plan_attention, run_attention, workspace_bytes
from .case import Cache, Case
from .names import QUIRE
from .reference import Errors, Reference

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

    def errors(self, reference: Reference) -> Errors:
        return reference.errors(self.out)


class Quire(Contender):
    """Called as the vLLM backend calls it."""

    name, plans = QUIRE, True

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        size = workspace_bytes(case.spec, len(case.requests), case.place)
        self.workspace = torch.empty(size, dtype=torch.uint8, device=case.place)
        self.descale = case.unit_scale if case.spec.kv_dtype != case.spec.dtype else None

    def plan(self) -> None:
        case = self.case
        self.planned = plan_attention(
            case.spec,
            case.cu_seqlens_q,
            case.max_seqlen_q,
            seqused_k=case.seqused_k,
            block_table=case.block_table,
            workspace=self.workspace,
        )

    def call(self, cache: Cache) -> None:
        run_attention(
            self.planned,
            self.case.q,
            cache.k,
            cache.v,
            q_v=self.case.q_v,
            block_table=self.case.block_table,
            out=self.out,
            sinks=self.case.sinks,
            k_descale=self.descale,
            v_descale=self.descale,
            block_scales=cache.block_scales,
        )
