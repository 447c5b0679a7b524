"""Draw the results of `quire bench --output FILE`, or of `engine.py --output FILE`."""

import argparse
import json
import sys
from collections.abc import Sequence
from io import BytesIO
from itertools import cycle
from pathlib import Path

import figures
import scores
from loads import DEFAULT, Engine
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from vllm_plugin.tools.bench.names import (
    CASCADE,
    FA2,
    FA2_TORCH,
    FA3,
    FA4,
    FLASHINFER,
    FLASHMLA,
    QUIRE,
    TRITON,
    XQA,
)
from vllm_plugin.tools.bench.output import describe
from vllm_plugin.tools.bench.ratios import by_group
from vllm_plugin.tools.bench.results import Results, Row, good_times, method

FORMATS = ("svg", "png", "pdf")
PEER_STYLES = {
    FA2: ("<", "#8c564b"),
    FA2_TORCH: (">", "#8c564b"),
    FA3: ("o", "#222222"),
    FA4: ("P", "#777777"),
    CASCADE: ("X", "#0072b2"),
    FLASHINFER: ("s", "#e69f00"),
    XQA: ("D", "#009e73"),
    TRITON: ("^", "#cc79a7"),
    FLASHMLA: ("v", "#6a3d9a"),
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
    for group, members in by_group(results["rows"]).items():
        labels.append(group)
        for row in members:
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
    axes.set_title(f"{describe(results['machine'])}\n{method(results)}", fontsize=8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    return figure


def draw_engine(rows: Sequence[scores.Row], caption: str) -> Figure:
    """Each load's first engine is its baseline, and the others have a bar."""
    rows = [row for row in rows if len(row["engines"]) > 1]
    if not rows:
        raise ValueError("the results hold no load that two engines served")
    bars: dict[str, dict[float, float]] = {}
    ticks, y = {}, 0.0
    for row in rows:
        first, *others = scores.engines([row])
        over = "" if first == DEFAULT else f"\nover {figures.label(first)}"
        ticks[y + (len(others) - 1) / 2] = figures.TITLES.get(row["load"], row["load"]) + over
        for name in others:
            bars.setdefault(name, {})[y] = scores.ratio(row, name, first) or 0
            y += 1
        y += 0.7

    figure = Figure(figsize=(8, 1.6 + 0.2 * y), layout="constrained")
    axes = figure.subplots()
    ours, theirs = cycle(("#56b4e9", "#0072b2", "#009e73", "#cc79a7")), cycle(("#999", "#555"))
    for name in filter(bars.__contains__, scores.engines(rows)):
        engine = Engine.parse(name)
        drawn = axes.barh(
            list(bars[name]),
            list(bars[name].values()),
            height=0.9,
            color=next(ours if engine.quire else theirs),
            hatch="//" if engine.lossy else None,
            edgecolor="white",
            label=figures.label(name),
        )
        axes.bar_label(drawn, fmt="{:.2f}x", padding=4, fontsize=9)
    axes.axvline(1, color="grey", linestyle="--", linewidth=1)
    axes.set_yticks(list(ticks), list(ticks.values()))
    axes.set(ylim=(y - 0.9, -0.8))
    axes.margins(x=0.1)
    axes.set_xlabel("Tokens a second, over those of vLLM's default backend")
    axes.set_title(caption, fontsize=8)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=4, frameon=False, fontsize=9)
    return figure


def image(figure: Figure, form: str) -> bytes:
    """As SVG, the same figure always gives the same bytes."""
    buffer = BytesIO()
    with rc_context({"svg.hashsalt": "quire"}):
        metadata = {"Date": None} if form == "svg" else None
        figure.savefig(buffer, format=form, dpi=150, metadata=metadata)
    return buffer.getvalue()


def chart(source: Path, target: Path, force: bool) -> None:
    form = target.suffix[1:].lower()
    if form not in FORMATS:
        raise ValueError(f"the name {target} must end in one of: {', '.join(FORMATS)}")
    if target.exists() and not force:
        raise ValueError(f"{target} exists; name another file, or replace it with --force")
    try:
        results = json.loads(source.read_bytes())
        if "failures" in results:
            figure = draw_engine(scores.read(source)["rows"], describe(results["machine"]))
        else:
            figure = draw(results)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{source} holds no benchmark's results to draw: {error!r}") from None
    target.write_bytes(image(figure, form))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that a benchmark saved")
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
