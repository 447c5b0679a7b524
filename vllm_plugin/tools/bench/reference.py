"""What each contender's output is checked with: exact attention, or the others' outputs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...core.skimming import Choice
from .. import exact
from .case import Case

_ROWS_PER_REQUEST = 64
_KEYS = 1 << 22  # Of all checked requests together, which bounds the time that this takes.


@dataclass(frozen=True)
class Errors:
    """Relative to the exact norm: of all rows together, and of the worst head of any token."""

    overall: float
    worst_row: float


def compare(got: Tensor, want: Tensor) -> Errors:
    misses, norms = (got.double() - want).norm(dim=-1), want.norm(dim=-1)
    if not misses.isfinite().all():
        return Errors(math.inf, math.inf)
    return Errors(float(misses.norm() / norms.norm()), float((misses / norms).max()))


class Agreement:
    """Holds every row of each output against the first output that was finite."""

    first: Tensor | None = None

    def errors(self, out: Tensor) -> Errors:
        if self.first is None and out.isfinite().all():
            self.first = out.double()
        return compare(out, out.double() if self.first is None else self.first)


class Reference:
    """The last layer's output in float64, for rows spread evenly over the requests."""

    def __init__(self, case: Case, choices: Sequence[Choice] = ()) -> None:
        rows, outputs = [], []
        stride = math.ceil(sum(keys for _, keys in case.requests) / _KEYS)
        for request, (queries, _) in list(enumerate(case.requests))[::stride]:
            count = min(queries, _ROWS_PER_REQUEST)
            picked = torch.arange(count, device=case.place) * (queries - 1) // max(1, count - 1)
            rows.append(case.starts[request] + picked)
            own = [choice for choice in choices if choice.request == request]
            outputs.append(_attend(case, request, picked, own))
        self.rows, self.output = torch.cat(rows), torch.cat(outputs)

    def errors(self, out: Tensor) -> Errors:
        """Infinite if any element, in the sample or not, is not finite."""
        if not out.isfinite().all():
            return Errors(math.inf, math.inf)
        return compare(out[self.rows], self.output)


Check = Agreement | Reference


def _attend(case: Case, request: int, picked: Tensor, choices: list[Choice]) -> Tensor:
    queries, keys = case.requests[request]
    first = case.workload.first_key(keys - queries)
    k, v = case.caches[-1].read(*case.slots(request, first, keys))
    rows = slice(case.starts[request], case.starts[request + 1])
    q = case.q[rows] if case.q_v is None else torch.cat((case.q[rows], case.q_v[rows]), -1)
    return exact.attention(case.spec, q, k, v, choices, picked, case.sinks)
