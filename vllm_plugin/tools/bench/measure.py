"""Time several contenders on one case, and check what the timed calls wrote."""

import math
from collections.abc import Sequence
from enum import Enum
from statistics import median, quantiles

from ...core.errors import FallbackError
from ...runtime.device import device_at
from . import timing
from .case import Case
from .contender import Contender, Unsupported
from .reference import Check, Reference
from .results import Outcome

_PLAN_SAMPLES = 5
_PLANS_PER_GRAPH = 50  # Enough that launching the graph does not show.
_SPACER = "spacer"
_SPACER_VALUES = 4096  # One token's hidden state.


class Mode(Enum):
    GRAPH = "GPU time of a layer's call, in a CUDA graph"
    EAGER = "host time of a layer's call, with no graph"
    PLAN = "GPU time of a step's plan, in a CUDA graph"


class _Spacer:
    """An ordinary small kernel, as a model has between its attention calls.

    Without it each of Quire's calls would start under the last, which no model allows.
    """

    def __init__(self, case: Case) -> None:
        self.values, self.layers = case.q.new_zeros(_SPACER_VALUES), len(case.caches)
        self()  # Loads the kernel, before any capture.

    def __call__(self) -> None:
        self.values.add_(1)

    def alone(self) -> None:
        for _ in range(self.layers):
            self()


def _work(contender: Contender, mode: Mode, spacer: _Spacer) -> timing.Work:
    def layers() -> None:
        for cache in contender.case.caches:
            spacer()
            contender.call(cache)

    def plans() -> None:
        for _ in range(_PLANS_PER_GRAPH):
            contender.plan()

    if mode is Mode.EAGER:
        return contender.step
    return timing.capture(plans if mode is Mode.PLAN else layers)


def measure(
    case: Case,
    kinds: Sequence[type[Contender]],
    rounds: int,
    mode: Mode = Mode.GRAPH,
    check: Check | None = None,
    peers_case: Case | None = None,
) -> dict[str, Outcome]:
    """With a `peers_case`, all kinds but the first run over that."""
    checks = {each: check or Reference(each) for each in (case, peers_case) if each}
    spacer = _Spacer(case)
    outcomes: dict[str, Outcome] = {}
    contenders, works = {}, {}
    for kind in kinds:
        outcome = outcomes[kind.name] = Outcome(status="ok")
        try:
            contender = kind(case if kind is kinds[0] else peers_case or case)
            contender.plan()
            contender.step()
            # Before the capture: a new plan may free the tensors of the last one.
            if kind.plans:
                plan_times = [timing.wall_us(contender.plan) for _ in range(_PLAN_SAMPLES)]
                outcome["plan_us"] = median(plan_times)
            contenders[kind.name], works[kind.name] = contender, _work(contender, mode, spacer)
        except (ImportError, Unsupported, FallbackError) as error:
            outcomes[kind.name] = Outcome(status="skipped", note=str(error))
        except Exception as error:  # Libraries fail in any way, and the others still count.
            outcomes[kind.name] = Outcome(status="failed", note=f"{type(error).__name__}: {error}")

    clock = timing.host_us if mode is Mode.EAGER else timing.device_us
    if mode is Mode.GRAPH:
        works[_SPACER] = timing.capture(spacer.alone)
    timed = timing.alternate(clock, works, rounds)
    spacing = median(timed.pop(_SPACER, [0.0])) / len(case.caches)
    for name, samples in timed.items():
        contender, outcome = contenders[name], outcomes[name]
        low, middle, high = quantiles(samples, method="inclusive")
        calls = _PLANS_PER_GRAPH if mode is Mode.PLAN else len(contender.case.caches)
        outcome["us"], outcome["spread"] = middle / calls - spacing, (high - low) / middle

        contender.poison()
        works[name]()
        if mode is Mode.PLAN:
            contender.step()
        if shares := contender.keys_read():
            outcome["keys_read"] = shares
        errors = contender.errors(checks[contender.case])
        if math.isinf(errors.worst_row):
            outcome["status"], outcome["note"] = "wrong", "its output is unwritten or not finite"
            continue
        outcome["error"], outcome["worst_row_error"] = errors.overall, errors.worst_row
        if errors.worst_row > contender.tolerance:
            outcome["status"] = "wrong"
            outcome["note"] = f"a row of its output is off by {errors.worst_row:.1%}"
    device_at(case.place).raise_fault()
    return outcomes
