"""The kernel benchmark's results as text."""

from collections.abc import Iterable, Iterator, Mapping

from .names import BEST_OF, PEERS, QUIRE
from .output import describe, table
from .results import Outcome, Results, Row, good_times, method


def time_text(outcome: Outcome) -> str:
    if outcome["status"] == "ok":
        return f"{outcome['us']:.1f}"
    return "-" if outcome["status"] == "skipped" else outcome["status"]


def ratio_text(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _shares_text(outcome: Outcome) -> str:
    shares = outcome.get("keys_read", {})
    return ", ".join(f"{name} {share:.1%}" for name, share in shares.items()) or "all"


def _row(row: Row, peers: list[str]) -> Iterator[str]:
    ours = row["outcomes"][QUIRE]
    yield from (row["group"], row["name"], time_text(ours))
    for peer in peers:
        ratio = f" ({ratio_text(row['ratios'][peer])})" if peer in row["ratios"] else ""
        yield time_text(row["outcomes"][peer]) + ratio if peer in row["outcomes"] else "-"
    yield from (f"{row['floor_us']:.1f}", ratio_text(row["over_floor"]))
    yield f"{ours['error']:.2%}" if "error" in ours else "-"


def _attention(results: Results) -> Iterator[str]:
    rows, ceilings = results["rows"], results["ceilings"]
    peers = [peer for peer in PEERS if any(peer in good_times(row["outcomes"]) for row in rows)]
    yield (
        "Microseconds per call, and in brackets the peer's time over Quire's.\n"
        f"The floor assumes {ceilings['tb_per_s']:g} TB/s and {ceilings['tflops']:g} TFLOP/s."
    )
    header = ["Group", "Workload", QUIRE, *peers, "Floor", "Over floor", "Error"]
    cells = [list(_row(row, peers)) for row in rows]
    if skims := any("keys_read" in row["outcomes"][QUIRE] for row in rows):
        header.append("Keys read")
        for line, row in zip(cells, rows, strict=True):
            line.append(_shares_text(row["outcomes"][QUIRE]))
    yield table(header, cells, labels=2)
    if skims:
        yield (
            "Keys read are a share of those that skimmed requests see. The error is over the keys "
            "read,\nand the floor is that of reading all. Random keys draw even attention."
        )
    if own := {row["group"]: row["peers_kv"] for row in rows if "peers_kv" in row}:
        yield f"The peers' cache is {', and '.join(f'{kv} in {g}' for g, kv in own.items())}."

    note = "Geometric means, against the peers that ran every row."
    pairs = {name: pair for name, pair in BEST_OF.items() if pair[1] in peers}
    for name, pair in pairs.items():
        note += f"\n{name} is the faster of {' and '.join(pair)} on each row, or the one that ran."
    peers = [*pairs, *peers]
    yield note
    lines = [
        [
            group["name"],
            str(group["rows"]),
            *(ratio_text(group["means"].get(peer)) for peer in peers),
        ]
        for group in results["groups"]
    ]
    yield table(["Group", "Rows", *peers], lines, labels=1)

    plans: dict[str, list[float]] = {}
    for row in rows:
        for name, outcome in row["outcomes"].items():
            if "plan_us" in outcome:
                plans.setdefault(name, []).append(outcome["plan_us"])
    if plans:
        ranges = (f"{name} {min(times):.0f} to {max(times):.0f}" for name, times in plans.items())
        yield f"Planning, not included above, in microseconds per step: {', '.join(ranges)}."


def _overheads(results: Results) -> str:
    lines = [
        [
            row["name"],
            row["peer"],
            time_text(row["outcomes"][QUIRE]),
            time_text(row["outcomes"][row["peer"]]),
        ]
        for row in results["overheads"]
    ]
    return table(["Overhead", "Peer", "Quire, us", "Peer, us"], lines, labels=2)


def notes(named: Iterable[tuple[str, Mapping[str, Outcome]]]) -> str:
    """Each distinct reason for a missing time, once."""
    places: dict[tuple[str, str, str], list[str]] = {}
    for place, outcomes in named:
        for name, outcome in outcomes.items():
            if "note" in outcome:
                first_line = outcome["note"].partition("\n")[0]
                places.setdefault((name, outcome["status"], first_line), []).append(place)
    return "\n".join(
        f"{name}, {status} on {rows[0] if len(rows) == 1 else f'{len(rows)} rows'}: {note}"
        for (name, status, note), rows in places.items()
    )


def render(results: Results) -> str:
    setting = filter(None, (results["model"], f"{results['layout']}-major pages", method(results)))
    parts = [f"{describe(results['machine'])}\n{', '.join(setting)}, {results['rounds']} rounds"]
    if results["rows"]:
        parts += _attention(results)
    if results["overheads"]:
        parts.append(_overheads(results))
    named = [(f"{row['group']} {row['name']}", row["outcomes"]) for row in results["rows"]]
    named += [(row["name"], row["outcomes"]) for row in results["overheads"]]
    return "\n\n".join(filter(None, [*parts, notes(named)]))
