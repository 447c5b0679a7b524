"""`quire bench --compare`: builds of Quire in turns, with the last held against the others."""

import argparse
import os
import sys
from collections.abc import Sequence
from statistics import geometric_mean
from typing import Literal, TypedDict

import torch

from . import builds, output, report, suite
from .builds import Build
from .contender import Unsupported
from .floor import Ceilings
from .measure import measure
from .reference import Agreement
from .results import Outcome, good_times
from .workloads import Workload

NOISE = 0.03
# Of a row's floor. Long prompts would otherwise take minutes, and L2 matters little to them.
_REPLAY_US, _ROW_US = 2_000, 30_000
_LEAST_ROUNDS, _MOST_ROUNDS = 3, 15

Verdict = Literal["ok", "slower", "broken", "skipped"]
BAD: tuple[Verdict, ...] = ("slower", "broken")


class Row(TypedDict):
    group: str
    name: str
    floor_us: float
    outcomes: dict[str, Outcome]
    ratios: dict[str, float]  # Each earlier build's time over the last one's.
    verdict: Verdict


class Comparison(TypedDict):
    machine: dict[str, str]
    builds: list[str]
    rows: list[Row]


def _judge(call: Workload, floor_us: float, outcomes: dict[str, Outcome], last: str) -> Row:
    times = good_times(outcomes)
    ours = times.pop(last, None)
    ratios = {name: time / ours for name, time in times.items()} if ours else {}
    verdict: Verdict = "ok" if ratios else "skipped"
    if any(ratio * (1 + NOISE) < 1 for ratio in ratios.values()):
        verdict = "slower"
    if any(outcome["status"] in ("wrong", "failed") for outcome in outcomes.values()):
        verdict = "broken"
    return Row(
        group=call.group,
        name=call.name,
        floor_us=floor_us,
        outcomes=outcomes,
        ratios=ratios,
        verdict=verdict,
    )


def _row(
    args: argparse.Namespace,
    call: Workload,
    floor_us: float,
    kinds: Sequence[type[Build]],
    place: torch.device,
) -> Row:
    able, skipped, last = [], {}, kinds[-1].name
    for kind in kinds:
        try:
            kind.spec_for(call)
            able.append(kind)
        except Unsupported as error:
            skipped[kind.name] = Outcome(status="skipped", note=str(error))
    if not able:
        return _judge(call, floor_us, skipped, last)

    try:
        case = suite.new_case(
            call,
            place,
            head_major=args.layout == "head",
            max_layers=int(_REPLAY_US // floor_us) + 1,
            write=able[-1].package.write_kv_cache,
        )
    except able[-1].package.FallbackError as error:
        unwritten = Outcome(status="skipped", note=str(error))
        return _judge(call, floor_us, {kind.name: unwritten for kind in kinds}, last)

    def timed(rounds: int) -> Row:
        outcomes = skipped | measure(case, able, rounds, check=Agreement())
        return _judge(call, floor_us, outcomes, last)

    affordable = int(_ROW_US / floor_us / len(case.caches))
    rounds = args.rounds or min(_MOST_ROUNDS, max(_LEAST_ROUNDS, affordable))
    row = timed(rounds)
    # With new graphs and workspaces, in case their place in memory was the cause.
    return timed(2 * rounds + 1) if row["verdict"] == "slower" else row


def run(args: argparse.Namespace, calls: Sequence[Workload], ceilings: Ceilings) -> Comparison:
    if len(args.compare) < 2:
        raise ValueError("--compare needs two builds or more, with the one to judge last")
    if not calls:
        raise ValueError("--compare times attention, and only overheads were chosen")
    place, gpu = suite.find_gpu(needs_kernels=False)
    os.environ["QUIRE_NO_FALLBACK"] = "1"
    names = [folder.resolve().name for folder in args.compare]
    if len(set(names)) < len(names):
        names = [f"{number}:{name}" for number, name in enumerate(names, 1)]
    kinds = [builds.load(*each, place) for each in zip(args.compare, names, strict=True)]
    results = Comparison(machine=output.machine(gpu), builds=names, rows=[])
    with output.saving(args.output, results) as save:
        for number, call in enumerate(calls, 1):
            floor_us = ceilings.floor_us(call.moved_bytes, call.flops)
            results["rows"].append(row := _row(args, call, floor_us, kinds, place))
            save()
            print(f"[{number}/{len(calls)}]", *_cells(row, names), file=sys.stderr, flush=True)
    if all(row["verdict"] == "skipped" for row in results["rows"]):
        raise ValueError(f"no row was served by the last build and another\n{_notes(results)}")
    return results


def _cells(row: Row, names: Sequence[str]) -> list[str]:
    return [
        row["group"],
        row["name"],
        *(report.time_text(row["outcomes"][name]) for name in names),
        f"{row['floor_us']:.1f}",
        report.ratio_text(min(row["ratios"].values(), default=None)),
        row["verdict"].upper() if row["verdict"] in BAD else "",
    ]


def _notes(results: Comparison) -> str:
    return report.notes((f"{r['group']} {r['name']}", r["outcomes"]) for r in results["rows"])


def render(results: Comparison) -> str:
    rows, names = results["rows"], results["builds"]
    *earlier, last = names

    def mean(group: str, name: str) -> str:
        found = [r["ratios"][name] for r in rows if r["group"] == group and name in r["ratios"]]
        return report.ratio_text(geometric_mean(found) if found else None)

    groups = dict.fromkeys(row["group"] for row in rows)
    verdicts = [row["verdict"] for row in rows]
    parts = [
        f"{output.describe(results['machine'])}\n"
        f"Microseconds per call. A ratio is the fastest earlier build's time over that of {last}.",
        output.table(
            ["Group", "Workload", *names, "Floor", "Ratio", ""], [_cells(r, names) for r in rows], 2
        ),
        output.table(
            ["Geometric mean", *earlier], [[g, *(mean(g, n) for n in earlier)] for g in groups], 1
        ),
        _notes(results),
        f"Of {len(rows)} rows, {verdicts.count('slower')} are over {NOISE:.0%} slower, "
        f"{verdicts.count('broken')} failed or disagree, and {verdicts.count('skipped')} were "
        "not compared.",
    ]
    return "\n\n".join(filter(None, parts))
