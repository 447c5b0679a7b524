"""The kernel benchmark's results, as they are saved in JSON."""

from typing import Literal, NotRequired, TypedDict

SPACED, BACK_TO_BACK = "a small kernel between calls", "calls back to back"


class Outcome(TypedDict):
    """One contender on one row. Only a time whose status is `ok` enters a ratio."""

    status: Literal["ok", "wrong", "failed", "skipped"]
    note: NotRequired[str]
    us: NotRequired[float]  # The median, per call.
    spread: NotRequired[float]  # The interquartile range, over the median.
    plan_us: NotRequired[float]  # From the call until the GPU has finished.
    error: NotRequired[float]
    worst_row_error: NotRequired[float]
    keys_read: NotRequired[dict[str, float]]  # The share, by skimmed prompts and skimmed decodes.


class Row(TypedDict):
    group: str
    name: str
    layers: int
    floor_us: float
    outcomes: dict[str, Outcome]
    ratios: dict[str, float]  # Each peer's time over Quire's.
    over_floor: float | None  # Quire's time over the floor, which is that of reading every key.
    peers_kv: NotRequired[str]  # The format of the peers' cache, if it is not Quire's.


class Group(TypedDict):
    name: str
    rows: int
    means: dict[str, float]  # Geometric, for each peer that has a ratio in every row.


class OverheadRow(TypedDict):
    name: str
    measures: str
    peer: str
    outcomes: dict[str, Outcome]


class Results(TypedDict):
    machine: dict[str, str]
    model: str | None
    layout: str
    rounds: int
    method: NotRequired[str]  # A file without it was timed back to back.
    ceilings: dict[str, float]
    rows: list[Row]
    groups: list[Group]
    overheads: list[OverheadRow]


def method(results: Results) -> str:
    return results.get("method", BACK_TO_BACK)


def good_times(outcomes: dict[str, Outcome]) -> dict[str, float]:
    return {name: each["us"] for name, each in outcomes.items() if each["status"] == "ok"}
