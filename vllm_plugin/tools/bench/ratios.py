"""Ratios and their means. A ratio is the peer's time over Quire's."""

from collections.abc import Sequence
from statistics import geometric_mean

from .names import BEST_FA, BEST_MLA, BEST_OF, LATENT_GROUPS, PEERS, QUIRE
from .results import Group, Outcome, Row, good_times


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


def best(group: str) -> str:
    """The peers that a group is held against, as a key of BEST_OF."""
    return BEST_MLA if group in LATENT_GROUPS else BEST_FA


def ratio(row: Row, peer: str) -> float | None:
    names = BEST_OF.get(peer, (peer,))
    return min((row["ratios"][name] for name in names if name in row["ratios"]), default=None)


def opposed(rows: Sequence[Row]) -> list[Row]:
    """Without the rows that Quire served and every peer sat out."""

    def tried(row: Row) -> int:
        return sum(outcome["status"] != "skipped" for outcome in row["outcomes"].values())

    return [each for each in rows if tried(each) > 1 or each["over_floor"] is None]


def mean(rows: Sequence[Row], peer: str) -> float | None:
    """Geometric. None unless every row that some peer tried has a ratio: no bad row drops out."""
    rows = opposed(rows)
    found = [value for each in rows if (value := ratio(each, peer))]
    return geometric_mean(found) if found and len(found) == len(rows) else None


def by_group(rows: Sequence[Row]) -> dict[str, list[Row]]:
    grouped: dict[str, list[Row]] = {}
    for each in rows:
        grouped.setdefault(each["group"], []).append(each)
    return grouped


def groups(rows: Sequence[Row]) -> list[Group]:
    return [
        Group(
            name=name,
            rows=len(members),
            means={peer: value for peer in (best(name), *PEERS) if (value := mean(members, peer))},
        )
        for name, members in by_group(rows).items()
    ]
