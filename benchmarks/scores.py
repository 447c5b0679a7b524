"""The engine benchmark's results: as they are saved, joined and printed."""

import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from loads import CONTESTS, DEFAULT, QUIRE, Engine
from probe import Profile

from vllm_plugin.tools.bench import output


class Figures(TypedDict):
    backend: str
    tokens_per_s: float  # Generated tokens, over the time until the last request ends.
    first_token_ms: float  # The median request's, its time in the queue included.
    per_token_ms: float | None  # The median request's, after its first token.
    requests: NotRequired[int]
    preemptions: NotRequired[int]
    cache_hits: NotRequired[float]  # The share of prompt tokens found in the prefix cache.
    keys_read: NotRequired[float | None]  # Of those that the requests see, by Quire's counters.
    skim_keys_read: NotRequired[dict[str, float]]  # The same, of skimmed prompts and decodes.
    compiles: NotRequired[int]  # Kernels compiled during the run, which spoil it.
    all_tokens_per_s: NotRequired[list[float]]  # The other figures are the median run's.
    report: NotRequired[dict[str, Any]]  # Of `vllm bench serve`.


class Row(TypedDict):
    load: str
    layers: int | None
    setup: dict[str, Any]  # What else must be equal for figures to be compared.
    engines: dict[str, Figures]
    profiles: NotRequired[dict[str, Profile]]


class Results(TypedDict):
    machine: dict[str, str]
    rows: list[Row]
    failures: dict[str, str]


def median_run(runs: Sequence[Figures]) -> Figures:
    figures = sorted(runs, key=lambda run: run["tokens_per_s"])[(len(runs) - 1) // 2].copy()
    figures["all_tokens_per_s"] = [run["tokens_per_s"] for run in runs]
    return figures


def ratio(row: Row, engine: str, peer: str) -> float | None:
    ours, theirs = row["engines"].get(engine), row["engines"].get(peer)
    return ours["tokens_per_s"] / theirs["tokens_per_s"] if ours and theirs else None


def engines(rows: Sequence[Row]) -> list[str]:
    """vLLM's own first, and of each backend the exact cache first."""
    found = {Engine.parse(name) for row in rows for name in row["engines"]}
    order = sorted(found, key=lambda e: (e.quire, e.backend != DEFAULT, e.backend, e.lossy, e))
    return [str(engine) for engine in order]


def _from_pair(row: dict[str, Any], results: Mapping[str, Any]) -> Row:
    """Up to 0.2.0, a row had the two sides `default` and `quire`."""
    name = " ".join(filter(None, (row.get("model"), row["load"])))
    pair = CONTESTS[name].engines if name in CONTESTS else (Engine(), Engine(QUIRE))
    figures: dict[str, Any] = {}
    for engine, side in zip(pair, (DEFAULT, QUIRE), strict=True):
        if (run := row[side]) and "output_throughput" in run:
            run = from_report(results["backends"][side], run)
        if run:
            figures[str(engine)] = run
    layers = row.get("layers", results.get("layers"))
    setup = {"cache_gib": 18} if results.get("side_by_side") and layers == 32 else {}
    return Row(load=name, layers=layers, setup=setup, engines=figures)


def from_report(backend: str, report: Mapping[str, Any]) -> Figures:
    return Figures(
        backend=backend,
        tokens_per_s=report["output_throughput"],
        first_token_ms=report["median_ttft_ms"],
        per_token_ms=report["median_tpot_ms"],
        report={key: value for key, value in report.items() if isinstance(value, int | float)},
    )


def read(path: Path) -> Results:
    try:
        results: Any = json.loads(path.read_bytes())
        results["rows"] = [r if "engines" in r else _from_pair(r, results) for r in results["rows"]]
        if isinstance(results["failures"], list):
            results["failures"] = dict(enumerate(results["failures"], 1))
        render(results)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} holds no results of the engine benchmark: {error!r}") from None
    return results  # type: ignore[no-any-return]


def join(results: Results, kept: Results, source: Path) -> None:
    """Add the figures of an earlier run, if it was made alike."""

    def check(what: str, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> None:
        for key, value in ours.items():
            if key not in ("date", "quire") and theirs.get(key) != value:
                raise ValueError(
                    f"{source} cannot be joined: {what} has {key} {theirs.get(key)!r} there, "
                    f"and {value!r} here"
                )

    check("the machine", results["machine"], kept["machine"])
    results["machine"] = kept["machine"] | results["machine"]
    rows = {row["load"]: row for row in results["rows"]}
    for row in kept["rows"]:
        if (ours := rows.get(row["load"])) is None:
            results["rows"].append(row)
            continue
        check(row["load"], *({"layers": r["layers"], **r["setup"]} for r in (ours, row)))
        ours["engines"] |= row["engines"]
        ours["profiles"] = ours.get("profiles", {}) | row.get("profiles", {})


def cell(value: float | None, form: str, unit: str = "") -> str:
    return "-" if value is None else f"{value:{form}}{unit}"


def _profiles(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        for name, profile in row.get("profiles", {}).items():
            lines = [
                [k[:100], str(calls), f"{share:.1%}"] for k, calls, share in profile["kernels"]
            ]
            yield (
                f"{row['load']}, {name}: idle for {profile['idle']:.1%} of "
                f"{profile['seconds']:.2f} s\n{output.table(['Kernel', 'Calls', 'Time'], lines, 1)}"
            )


def render(results: Results) -> str:
    rows = results["rows"]
    peers = [name for name in engines(rows) if not Engine.parse(name).quire]
    lines, notes = [], [f"{name} failed: {why}" for name, why in results["failures"].items()]
    for row in rows:
        for name in engines([row]):
            each = row["engines"][name]
            lines.append(
                [
                    *(row["load"], name, each["backend"]),
                    cell(each["tokens_per_s"], ".1f"),
                    *(cell(ratio(row, name, peer), ".3f", "x") for peer in peers),
                    cell(each["first_token_ms"], ".1f"),
                    cell(each["per_token_ms"], ".3f"),
                    cell(each.get("cache_hits"), ".1%"),
                    cell(each.get("keys_read"), ".1%"),
                    cell(each.get("requests"), "d"),
                    cell(each.get("preemptions"), "d"),
                ]
            )
            if shares := each.get("skim_keys_read"):
                read = ", and ".join(f"{kind}s read {x:.1%}" for kind, x in shares.items())
                notes.append(f"{row['load']}, {name}: of their keys, skimmed {read}")
            if count := each.get("compiles"):
                notes.append(f"{row['load']}, {name}: its time includes compiling {count} kernels")
    header = ["Load", "Engine", "Backend", "Tokens/s", *(f"Over {peer}" for peer in peers)]
    header += ["First token, ms", "Per token, ms", "Hits", "Keys read", "Requests", "Preempted"]
    table = output.table(header, lines, 3)
    return "\n\n".join([output.describe(results["machine"]), *_profiles(rows), table, *notes])
