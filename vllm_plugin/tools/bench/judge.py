"""Ratios and means, and whether they reach the targets."""

from collections.abc import Iterator, Mapping, Sequence
from statistics import geometric_mean

from .results import Group, Outcome, OverheadRow, Row, good_times
from .targets import PEERS, QUIRE, TARGETS, Target


def row(group: str, name: str, layers: int, floor_us: float, outcomes: dict[str, Outcome]) -> Row:
    times = good_times(outcomes)
    ours = times.pop(QUIRE, None)
    return Row(
        group=group,
        name=name,
        layers=layers,
        floor_us=floor_us,
        outcomes=outcomes,
        ratios={peer: time / ours for peer, time in times.items()} if ours else {},
        over_floor=ours / floor_us if ours else None,
    )


def overhead(
    name: str, measures: str, peer: str, budget_us: float | None, outcomes: dict[str, Outcome]
) -> OverheadRow:
    times = good_times(outcomes)
    limit = budget_us or times.get(peer)
    met = QUIRE in times and limit is not None and times[QUIRE] <= limit
    return OverheadRow(
        name=name,
        measures=measures,
        peer=peer,
        budget_us=budget_us,
        outcomes=outcomes,
        verdict="met" if met else "not judged" if QUIRE in times and not limit else "missed",
    )


def groups(rows: Sequence[Row], sizes: Mapping[str, int]) -> list[Group]:
    """`sizes` has the row count of each group whose target applies to these shapes."""
    names = dict.fromkeys(each["group"] for each in rows)
    return [_group(n, [each for each in rows if each["group"] == n], sizes.get(n)) for n in names]


def _group(name: str, rows: Sequence[Row], size: int | None) -> Group:
    target = TARGETS[name]
    means = {
        peer: geometric_mean(each["ratios"][peer] for each in rows)
        for peer in PEERS
        if all(peer in each["ratios"] for each in rows)
    }
    group = Group(
        name=name,
        rows=len(rows),
        means=means,
        peer=target.peer,
        target=target.mean,
        verdict="not judged",
        reasons=[],
    )
    if size is None:
        return group
    misses = [f"{each['name']}: {miss}" for each in rows for miss in _misses(each, target)]
    if len(rows) < size:
        unknown = [f"only {len(rows)} of its {size} rows ran"]
    elif target.peer not in means:
        unknown = [f"a row has no ratio to {target.peer}"]
    else:
        unknown = []
        if means[target.peer] < target.mean:
            misses.insert(0, f"the mean is under {target.mean}x")
    group["verdict"] = "missed" if misses else "not judged" if unknown else "met"
    group["reasons"] = misses + unknown
    return group


def _misses(row: Row, target: Target) -> Iterator[str]:
    ratios, over_floor = row["ratios"], row["over_floor"]
    if over_floor is None:
        yield f"{QUIRE} has no valid time"
        return
    for peer, ratio in ratios.items():
        least = max(target.least_ratio_to_best, target.least_ratio if peer == target.peer else 0)
        if ratio < least:
            yield f"{ratio:.3f}x {peer}, under {least}x"
    if over_floor > target.most_over_floor:
        yield f"{over_floor:.3f}x the floor, over {target.most_over_floor}x"
    if (error := row["outcomes"][QUIRE]["error"]) >= target.most_error:
        yield f"an error of {error:.2%}, not under {target.most_error:.1%}"
