"""The kernel benchmark's results, as they are saved in JSON."""

from typing import Literal, NotRequired, TypedDict


class Outcome(TypedDict):
    """One contender on one row. Only a time whose status is `ok` enters a ratio."""

    status: Literal["ok", "wrong", "failed", "skipped"]
    note: NotRequired[str]
    us: NotRequired[float]  # The median, per call.
    spread: NotRequired[float]  # The interquartile range, over the median.
    plan_us: NotRequired[float]  # From the call until the GPU has finished.
    error: NotRequired[float]
    worst_row_error: NotRequired[float]


class Row(TypedDict):
    group: str
    name: str
    layers: int
    floor_us: float
    outcomes: dict[str, Outcome]
    ratios: dict[str, float]  # Each peer's time over Quire's.
    over_floor: float | None  # Quire's time over the floor.


class Group(TypedDict):
    name: str
    rows: int
    means: dict[str, float]  # Geometric, for each peer that has a ratio in every row.
    peer: str
    target: float
    verdict: Literal["met", "missed", "not judged"]
    reasons: list[str]


class OverheadRow(TypedDict):
    name: str
    measures: str
    peer: str
    budget_us: float | None
    outcomes: dict[str, Outcome]
    verdict: Literal["met", "missed", "not judged"]


class Results(TypedDict):
    machine: dict[str, str]
    model: str | None
    layout: str
    rounds: int
    ceilings: dict[str, float]
    rows: list[Row]
    groups: list[Group]
    overheads: list[OverheadRow]


def good_times(outcomes: dict[str, Outcome]) -> dict[str, float]:
    return {name: each["us"] for name, each in outcomes.items() if each["status"] == "ok"}
