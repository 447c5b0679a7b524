"""The tables and sentences that the docs make from the results files, as Markdown."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from textwrap import fill
from typing import Any

from vllm_plugin.tools.bench.names import (
    BEST_FA,
    BEST_MLA,
    BEST_OF,
    CASCADE,
    FA4,
    FLASHINFER,
    MLA,
    MLA_SHARED,
    PEERS,
    QUIRE,
    SPARSE,
)
from vllm_plugin.tools.bench.ratios import best, by_group, mean, ratio
from vllm_plugin.tools.bench.results import Row, good_times, method

KERNELS, HEAD_MAJOR = "kernels.json", "head-major.json"
PORTABLE, INVARIANT = "portable.json", "batch-invariant.json"
ENGINE, LONG, LATENT_ENGINE = "engine.json", "engine-long.json", "engine-latent.json"
REGISTRY, ONLINE = "registry.json", "serve.json"

Files = Mapping[str, Any]  # What each results file holds, by its name.
Columns = Mapping[str, tuple[str, str]]  # A heading, and its figure's key and format.

_GROUPS = {
    "shared": "where requests share a prefix",
    "short": "on small decode batches",
    "long": "on large decode batches",
    "prefill": "on prefill",
    "mixed": "on mixed batches",
    "fp8": "over an FP8 cache",
    "head512": "at head size 512",
}
_LATENT_GROUPS = {
    MLA: "on dense decodes",
    MLA_SHARED: "where they share a prefix",
    SPARSE: "on sparse ones",
}
_LOADS = {
    "agents": "for agents that share a long context",
    "documents": "for questions about a few documents",
    "system": "under one system prompt",
    "chat": "for a chat mix that shares nothing",
    "one": "for one request",
}
_ENGINE_COLUMNS = {
    "Tokens a second": ("tokens_per_s", ",.0f"),
    "First token, ms": ("first_token_ms", ",.0f"),
    "Per token, ms": ("per_token_ms", ".2f"),
}
_UNMEASURED = "Not measured."


def read(folder: Path) -> Files:
    names = KERNELS, HEAD_MAJOR, PORTABLE, INVARIANT, ENGINE, LONG, LATENT_ENGINE, ONLINE, REGISTRY
    return {name: json.loads((folder / name).read_bytes()) for name in names}


def _only(files: Files, wanted: Callable[[str], bool]) -> Files:
    """With only some groups of the kernel benchmark."""
    rows = [row for row in files[KERNELS]["rows"] if wanted(row["group"])]
    return {**files, KERNELS: files[KERNELS] | {"rows": rows}}


def _ordinary(files: Files) -> Files:
    """Without the groups that have a table on their own page."""
    return _only(files, lambda group: group not in (*_LATENT_GROUPS, "anchored"))


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = "|" + "---|" * labels + "--:|" * (len(header) - labels)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, rule, *body]) if body else _UNMEASURED


def _times(value: float | None) -> str:
    return f"{value:.2f}x" if value else "-"


def _us(value: float | None) -> str:
    return f"{value:,.1f}" if value else "-"


def _listed(parts: Sequence[str]) -> str:
    return " and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def _source(files: Files, name: str) -> str:
    results, machine = files[name], files[name]["machine"]
    packages = {"vllm": "vLLM", "torch": "torch", "flashinfer-python": "FlashInfer"}
    parts = [machine["gpu"], machine["date"], f"Quire {machine['quire']}"]
    parts += [f"{label} {machine[key]}" for key, label in packages.items() if key in machine]
    if "rounds" in results:
        parts += [f"{results['layout']}-major pages", method(results)]
        parts.append(f"the median of {results['rounds']} rounds")
    else:
        parts.append("prefix caching on")
        repeats = results["repeats"]
        parts.append(f"the median of {repeats} runs" if repeats > 1 else "one run of each load")
    return f"From `{name}`: {', '.join(parts)}."


def _gpu(files: Files, name: str) -> str:
    """H100, of NVIDIA H100 80GB HBM3."""
    return str(files[name]["machine"]["gpu"].split()[1])


def _peers(rows: Sequence[Row]) -> list[str]:
    return [peer for peer in PEERS if any(peer in good_times(row["outcomes"]) for row in rows)]


def _main_peer(rows: Sequence[Row]) -> tuple[str, str]:
    """The peer that counts, and its name in print. FlashAttention reads no NVFP4."""
    ran, pair = _peers(rows), best(rows[0]["group"])
    if versions := [peer for peer in BEST_OF[pair] if peer in ran]:
        return pair, " or ".join(versions)
    return FLASHINFER, FLASHINFER if FLASHINFER in ran else "-"


def groups(files: Files, name: str = KERNELS) -> str:
    lines = []
    for group, rows in by_group(files[name]["rows"]).items():
        peer, label = _main_peer(rows)
        average = mean(rows, peer)
        worst = min(ratio(row, peer) or 0 for row in rows)
        floors = [row["over_floor"] for row in rows if row["over_floor"]]
        over = _times(geometric_mean(floors) if len(floors) == len(rows) else None)
        lines.append([f"`{group}`", label, str(len(rows)), _times(average), _times(worst), over])
    header = ["Group", "Peer", "Rows", "Ratio", "Worst row", "Time over the floor"]
    return f"{_table(header, lines, 2)}\n\n{_source(files, name)}"


def kernels(files: Files) -> str:
    rows: list[Row] = files[KERNELS]["rows"]
    notes = []
    if cascaded := [row for row in rows if ratio(row, CASCADE)]:
        worst = min(row["ratios"][CASCADE] for row in cascaded)
        notes.append(
            f"Against the cascade, on the {len(cascaded)} rows that it served, the ratio is "
            f"{_times(mean(cascaded, CASCADE))} and the worst row's {_times(worst)}."
        )
    outcomes = [row["outcomes"][QUIRE] for row in rows]
    if errors := [outcome["error"] for outcome in outcomes if "error" in outcome]:
        notes.append(f"Quire's largest error against float64 is {max(errors):.2%}.")
    if missing := sum(outcome["status"] != "ok" for outcome in outcomes):
        notes.append(f"It has no valid time on {missing} of the {len(rows)} rows.")
    return "\n".join([groups(_ordinary(files)), *notes])


def every_row(files: Files, name: str = KERNELS) -> str:
    rows: list[Row] = files[name]["rows"]
    names = [QUIRE, *_peers(rows)]
    lines = [
        [
            f"`{row['group']}`",
            row["name"],
            *(_us(good_times(row["outcomes"]).get(each)) for each in names),
            _us(row["floor_us"]),
            _times(ratio(row, _main_peer([row])[0])),
        ]
        for row in rows
    ]
    header = ["Group", "Workload", *names, "Floor", "Ratio"]
    return f"{_table(header, lines, 2)}\n\n{_source(files, name)}"


def overheads(files: Files) -> str:
    lines = [
        [row["name"], row["peer"]]
        + [_us(good_times(row["outcomes"]).get(each)) for each in (QUIRE, row["peer"])]
        for row in files[KERNELS]["overheads"]
    ]
    return _table(["Overhead", "Peer", "Quire, us", "Peer, us"], lines, 2)


def _time(files: Files, name: str, group: str, workload: str) -> float | None:
    rows = (r for r in files[name]["rows"] if (r["group"], r["name"]) == (group, workload))
    return next((good_times(row["outcomes"]).get(QUIRE) for row in rows), None)


def cache_speeds(files: Files) -> str:
    def speeds(name: str, group: str) -> Iterable[str]:
        for plain, workload in (("long", "llama 64x4k"), ("prefill", "llama 8k")):
            base, ours = _time(files, KERNELS, plain, workload), _time(files, name, group, workload)
            yield _times(base / ours if base and ours else None)

    lines = [
        ["`fp8`", *speeds(KERNELS, "fp8")],
        ["`nvfp4`, head-major pages as in vLLM", *speeds(HEAD_MAJOR, "nvfp4")],
        ["`nvfp4`, token-major pages", *speeds(KERNELS, "nvfp4")],
    ]
    return (
        f"{_table(['Cache', 'Decode', 'Prefill'], lines)}\n\n{_source(files, KERNELS)}\n"
        f"The head-major times are from another run. {_source(files, HEAD_MAJOR)}"
    )


def anchored_speeds(files: Files) -> str:
    lines = []
    for row in by_group(files[KERNELS]["rows"]).get("anchored", []):
        ours, fp8 = (_time(files, KERNELS, group, row["name"]) for group in ("anchored", "fp8"))
        lines.append([row["name"], _us(ours), _us(fp8), _times(ours and fp8 and fp8 / ours)])
    header = ["Workload", "Anchored, us", "FP8, us", "Ratio"]
    return f"{_table(header, lines)}\n\n{_source(files, KERNELS)}"


def latent(files: Files) -> str:
    own = _only(files, lambda group: group in _LATENT_GROUPS)
    return groups(own).removesuffix(_source(own, KERNELS)) + every_row(own)


def served(files: Files, name: str) -> list[dict[str, Any]]:
    """The loads that both engines finished."""
    return [row for row in files[name]["rows"] if row["ratio"]]


def _compared(row: Mapping[str, Any], columns: Columns) -> list[str]:
    pairs = (f"{row['quire'][k]:{f}} / {row['default'][k]:{f}}" for k, f in columns.values())
    return [_times(row["ratio"]), *pairs]


def engine(files: Files, name: str = ENGINE) -> str:
    lines = [
        [f"`{row['load']}`", str(row["layers"]), *_compared(row, _ENGINE_COLUMNS)]
        for row in served(files, name)
    ]
    header = ["Load", "Layers", "Ratio", *_ENGINE_COLUMNS]
    return f"{_table(header, lines)}\n\n{_source(files, name)}"


def latent_engine(files: Files) -> str:
    lines = [
        [row["model"], row["load"], row["default"]["backend"], *_compared(row, _ENGINE_COLUMNS)]
        for row in files[LATENT_ENGINE]["rows"]
    ]
    header = ["Model", "Load", "Default", "Ratio", *_ENGINE_COLUMNS]
    return f"{_table(header, lines, 3)}\n\n{_source(files, LATENT_ENGINE)}"


def online(files: Files) -> str:
    if not files[ONLINE]["rows"]:
        return _UNMEASURED
    results = files[ONLINE]
    columns = {
        "Tokens a second": ("output_throughput", ",.0f"),
        "First token, ms": ("median_ttft_ms", ",.0f"),
        "Its 99th percentile": ("p99_ttft_ms", ",.0f"),
        "Between tokens, ms": ("median_itl_ms", ".1f"),
        "Their 99th percentile": ("p99_itl_ms", ".1f"),
    }
    lines = [[f"`{row['load']}`", *_compared(row, columns)] for row in results["rows"]]
    return (
        f"{_table(['Load', 'Ratio', *columns], lines)}\n\n"
        f"Each pair is Quire / {results['backends']['default']}, and a time is the median unless "
        f"said. The model has {results['layers']} layers of Llama 3.1 8B's shape, and dummy "
        f"weights.\n{_source(files, ONLINE)}"
    )


def engine_headline(files: Files) -> str:
    rows = served(files, ENGINE)
    if not rows:
        return _UNMEASURED
    gains = [f"{_times(row['ratio'])} {_LOADS[row['load']]}" for row in rows]
    return _wrapped(
        f"On an {_gpu(files, ENGINE)}, with {rows[0]['layers']} layers of Llama 3.1 8B's shape and "
        f"dummy weights, Quire's tokens a second over those of vLLM "
        f"{files[ENGINE]['machine']['vllm']}'s default backend are {_listed(gains)}."
    )


def kernel_headline(files: Files) -> str:
    grouped = by_group(files[KERNELS]["rows"])

    def gains(phrases: Mapping[str, str], peer: str) -> list[str]:
        means = {name: mean(grouped.get(name, []), peer) for name in phrases}
        return [f"{_times(value)} {phrases[name]}" for name, value in means.items() if value]

    sentences = []
    if plain := gains(_GROUPS, BEST_FA):
        peer = "FlashAttention-3's"
        if FA4 in _peers(files[KERNELS]["rows"]):
            peer += ", or FlashAttention-4's where that was timed and is faster,"
        sentences.append(
            f"On an {_gpu(files, KERNELS)}, the kernels' speed over {peer} is {_listed(plain)}."
        )
        if nvfp4 := mean(grouped.get("nvfp4", []), FLASHINFER):
            sentences.append(
                f"Over an NVFP4 cache they are {_times(nvfp4)} as fast as FlashInfer's."
            )
    if latent := gains(_LATENT_GROUPS, BEST_MLA):
        ran = _peers([row for name in _LATENT_GROUPS for row in grouped.get(name, [])])
        peer = f"the faster of {_listed(ran)}" if len(ran) > 1 else ran[0]
        sentences.append(f"Latent attention's speed over {peer} is {_listed(latent)}.")
    return _wrapped(" ".join(sentences)) or _UNMEASURED


def architectures(files: Files) -> str:
    results = files[REGISTRY]
    names: dict[tuple[str, str], list[str]] = {}
    for row in results["rows"]:
        cause = "" if row["outcome"] == "unbuilt" else " ".join(row["detail"].split())
        names.setdefault((row["outcome"], cause), []).append(row["architecture"])
    lines = [[*key, ", ".join(names[key]), str(len(names[key]))] for key in sorted(names)]
    return (
        f"{_table(['Outcome', 'Cause', 'Architectures', 'Count'], lines, 3)}\n\n"
        f"From `{REGISTRY}`: the {len(results['rows'])} of vLLM {results['vllm']}'s "
        f"{results['registered']} architectures that transformers {results['transformers']} has."
    )


def _wrapped(text: str) -> str:
    return fill(text, 120, break_on_hyphens=False)


REGIONS: dict[str, Callable[[Files], str]] = {
    "engine-headline": engine_headline,
    "kernel-headline": kernel_headline,
    "engine": engine,
    "engine-long": partial(engine, name=LONG),
    "engine-latent": latent_engine,
    "serve": online,
    "anchored": anchored_speeds,
    "latent": latent,
    "architectures": architectures,
    "kernels": kernels,
    "every-row": lambda files: every_row(_ordinary(files)),
    "overheads": overheads,
    "flashinfer": partial(groups, name=HEAD_MAJOR),
    "portable": partial(groups, name=PORTABLE),
    "batch-invariant": partial(every_row, name=INVARIANT),
    "cache-speeds": cache_speeds,
}
