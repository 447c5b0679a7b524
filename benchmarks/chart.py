"""Draw the results of `quire bench --output FILE`: each contender's speed beside the floor."""

import argparse
import json
import sys
from collections.abc import Sequence
from io import BytesIO
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vllm_plugin.tools.bench.output import describe
from vllm_plugin.tools.bench.results import Results, Row, good_times
from vllm_plugin.tools.bench.targets import FA3, FLASHINFER, QUIRE, TRITON, XQA

FORMATS = ("svg", "png", "pdf")
PEER_STYLES = {
    FA3: ("o", "#222222"),
    FLASHINFER: ("s", "#e69f00"),
    XQA: ("D", "#009e73"),
    TRITON: ("^", "#cc79a7"),
}
AHEAD, BEHIND = QUIRE, f"{QUIRE}, behind a peer"
BAR_COLOURS = {AHEAD: "#56b4e9", BEHIND: "#d55e00"}


def speed(row: Row, name: str) -> float | None:
    """As a share of the floor's. None unless the contender ran and was right."""
    time = good_times(row["outcomes"]).get(name)
    return row["floor_us"] / time if time else None


def standing(row: Row) -> str:
    return BEHIND if any(ratio < 1 for ratio in row["ratios"].values()) else AHEAD


def _plot(axes: Axes, rows: dict[int, Row]) -> None:
    for label, colour in BAR_COLOURS.items():
        bars = {y: x for y, r in rows.items() if standing(r) == label and (x := speed(r, QUIRE))}
        if bars:
            axes.barh(list(bars), list(bars.values()), height=0.7, color=colour, label=label)
    for y, row in rows.items():
        if speed(row, QUIRE) is None:
            axes.text(0.01, y, f"{QUIRE}: {row['outcomes'][QUIRE]['status']}", va="center")
    for peer, (marker, colour) in PEER_STYLES.items():
        if dots := {y: x for y, row in rows.items() if (x := speed(row, peer))}:
            axes.scatter(
                list(dots.values()),
                list(dots),
                22,
                colour,
                marker=marker,
                label=peer,
                edgecolors="white",
                linewidths=0.5,
                zorder=3,
            )
    axes.axvline(1, color="grey", linestyle="--", linewidth=1, label="floor")


def draw(results: Results) -> Figure:
    if not results["rows"]:
        raise ValueError("the results hold no attention workload")
    labels: list[str] = []
    rows: dict[int, Row] = {}
    for group in dict.fromkeys(row["group"] for row in results["rows"]):
        labels.append(group)
        for row in results["rows"]:
            if row["group"] == group:
                rows[len(labels)] = row
                labels.append(row["name"])

    figure = Figure(figsize=(9, 1.6 + 0.19 * len(labels)), layout="constrained")
    axes = figure.subplots()
    _plot(axes, rows)
    axes.set_yticks(range(len(labels)), labels, fontsize=8)
    for y, label in enumerate(axes.get_yticklabels()):
        label.set_fontweight("normal" if y in rows else "bold")
    axes.set(xlim=(0, None), ylim=(len(labels) - 0.3, -0.7))
    axes.set_xlabel("Speed as a share of the floor's (further right is faster)")
    axes.set_title(describe(results["machine"]), fontsize=8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=7, frameon=False, fontsize=9)
    return figure


def chart(source: Path, target: Path, force: bool) -> None:
    form = target.suffix[1:].lower()
    if form not in FORMATS:
        raise ValueError(f"the name {target} must end in one of: {', '.join(FORMATS)}")
    if target.exists() and not force:
        raise ValueError(f"{target} exists; name another file, or replace it with --force")
    try:
        figure = draw(json.loads(source.read_bytes()))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{source} holds no results of quire bench to draw: {error!r}") from None
    image = BytesIO()  # So that a failure to render leaves an earlier chart whole.
    figure.savefig(image, format=form, dpi=150)
    target.write_bytes(image.getvalue())


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that quire bench saved")
    parser.add_argument("chart", type=Path, help=f"the file to write: {', '.join(FORMATS)}")
    parser.add_argument("--force", action="store_true", help="replace the chart if it exists")
    args = parser.parse_args(argv)
    try:
        chart(args.results, args.chart, args.force)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
