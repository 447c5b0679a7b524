"""The tables and sentences that the docs make from the results files, as Markdown."""

import json
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from textwrap import fill
from typing import Any

import scores
from loads import CONTESTS, DEFAULT, Engine

from vllm_plugin.tools.bench.names import (
    BEST_FA,
    BEST_MLA,
    BEST_OF,
    CASCADE,
    FA2,
    FA2_TORCH,
    FA4,
    FLASHINFER,
    MLA,
    MLA_SHARED,
    PEERS,
    QUIRE,
    SPARSE,
)
from vllm_plugin.tools.bench.ratios import best, by_group, mean, opposed, ratio
from vllm_plugin.tools.bench.results import Row, good_times, method

KERNELS, HEAD_MAJOR = "kernels.json", "head-major.json"
PORTABLE, INVARIANT = "portable.json", "batch-invariant.json"
ENGINE, LONG, LATENT_ENGINE = "engine.json", "engine-long.json", "engine-latent.json"
TRACES, ONLINE, REGISTRY = "traces.json", "serve.json", "registry.json"
SKIM, FIRST_TOKEN = "skim.json", "first-token.json"
_HEADLINE = TRACES, ENGINE

Files = Mapping[str, Any]  # What each results file holds, by its name.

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
_TRACES = {
    "conversation": "A chat service's trace",
    "coding-3": "Three coding agents' trace",
    "coding-8": "Eight coding agents' trace",
}
_LOADS = {
    "full": "A cache full of private 64k contexts",
    "agents": "Agents that share a long context",
    "documents": "Questions about a few documents",
    "system": "One system prompt",
    "chat": "A chat mix that shares nothing",
    "one": "One request",
}
TITLES = _TRACES | _LOADS
_UNMEASURED = "Not measured."


def read(folder: Path) -> Files:
    plain = KERNELS, SKIM, HEAD_MAJOR, PORTABLE, INVARIANT, REGISTRY
    files = {name: json.loads((folder / name).read_bytes()) for name in plain}
    served = TRACES, FIRST_TOKEN, ENGINE, LONG, LATENT_ENGINE, ONLINE
    return files | {name: scores.read(folder / name) for name in served}


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int = 1) -> str:
    rule = "|" + "---|" * labels + "--:|" * (len(header) - labels)
    head, *body = (f"| {' | '.join(cells)} |" for cells in (header, *rows))
    return "\n".join([head, rule, *body]) if body else _UNMEASURED


def _times(value: float | None) -> str:
    return f"{value:.2f}x" if value else "-"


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
        rows = results["rows"]
        sizes = {row["setup"].get("cache_gib") for row in rows} - {None}
        parts += [f"{size:g} GiB of cache" for size in sorted(sizes)]
        runs = (run.get("all_tokens_per_s") for row in rows for run in row["engines"].values())
        counts = sorted({len(each) if each else results["repeats"] for each in runs})
        many = f"the median of {' or '.join(map(str, counts))} runs"
        parts += ["prefix caching on", "one run of each load" if counts == [1] else many]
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
    other = next((peer for peer in (FA2, FA2_TORCH, FLASHINFER) if peer in ran), "-")
    return other, other


def _standing(rows: Sequence[Row]) -> tuple[str, str, str]:
    """A group's peer, its mean ratio and its worst row's."""
    peer, name = _main_peer(rows)
    worst = min((ratio(row, peer) or 0 for row in opposed(rows)), default=None)
    return name, _times(mean(rows, peer)), _times(worst)


def groups(files: Files, latent: bool) -> str:
    lines = []
    for group, rows in by_group(files[KERNELS]["rows"]).items():
        if (group in _LATENT_GROUPS) == latent:
            peer, *ratios = _standing(rows)
            floors = [row["over_floor"] for row in rows if row["over_floor"]]
            over = geometric_mean(floors) if len(floors) == len(rows) else None
            lines.append([f"`{group}`", peer, str(len(rows)), *ratios, _times(over)])
    header = ["Group", "Peer", "Rows", "Ratio", "Worst row", "Time over the floor"]
    return f"{_table(header, lines, 2)}\n\n{_source(files, KERNELS)}"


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
    return "\n".join([groups(files, latent=False), *notes])


def modes(files: Files) -> str:
    settings = {
        HEAD_MAJOR: "`--layout head`",
        PORTABLE: "`QUIRE_TIER=portable`",
        INVARIANT: "`VLLM_BATCH_INVARIANT=1`",
    }
    lines = [
        [setting, f"`{name}`, {_gpu(files, name)}", f"`{group}`", *_standing(rows)]
        for name, setting in settings.items()
        for group, rows in by_group(files[name]["rows"]).items()
    ]
    return _table(["With", "From", "Group", "Peer", "Ratio", "Worst row"], lines, 4)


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
    gains = {}
    for row in by_group(files[KERNELS]["rows"]).get("anchored", []):
        ours, fp8 = (_time(files, KERNELS, group, row["name"]) for group in ("anchored", "fp8"))
        gains[row["name"]] = fp8 / ours if ours and fp8 else 0
    if not gains or not all(gains.values()):
        return _UNMEASURED
    worst, fastest = (pick(gains, key=gains.__getitem__) for pick in (min, max))
    return _wrapped(
        f"Over {len(gains)} calls, the anchored cache's speed over FP8's is "
        f"{_times(geometric_mean(gains.values()))}: from {_times(gains[worst])} on `{worst}` to "
        f"{_times(gains[fastest])} on `{fastest}`. {_source(files, KERNELS)}"
    )


def skim_speeds(files: Files) -> str:
    lines = []
    for group, rows in by_group(files[SKIM]["rows"]).items():
        for row in rows:
            ours = row["outcomes"][QUIRE]
            read = ", ".join(f"{share:.0%}" for share in ours["keys_read"].values())
            cells = f"{ours['us']:,.0f}", read, _times(ratio(row, BEST_FA))
            lines.append([f"`{group}`", f"`{row['name']}`", *cells])
        lines.append([f"`{group}`", "**Geometric mean**", "", "", _times(mean(rows, BEST_FA))])
    header = ["Group", "Call", "Microseconds", "Keys read", "Ratio"]
    return f"{_table(header, lines, 2)}\n\n{_source(files, SKIM)}"


def first_token(files: Files) -> str:
    rows = files[FIRST_TOKEN]["rows"]
    names = scores.engines(rows)
    lines = [
        [f"`{row['load']}`", *(f"{row['engines'][n]['first_token_ms'] / 1e3:.2f}" for n in names)]
        for row in rows
    ]
    return f"{_table(['Prompt', *map(label, names)], lines)}\n\n{_source(files, FIRST_TOKEN)}"


def label(name: str) -> str:
    """Of an engine, in print."""
    engine = Engine.parse(name)
    backend = {DEFAULT: "vLLM", "quire": QUIRE}.get(engine.backend, engine.backend.upper())
    cache = "" if engine.cache == "auto" else f" {engine.cache.replace('fp8', 'FP8')}"
    return f"{backend}{cache}{' (lossy)' if engine.lossy else ''}"


def headline_rows(files: Files) -> list[scores.Row]:
    """The traces, and then the made-up loads. Of a load in both files, the traces' file counts."""
    rows: dict[str, scores.Row] = {}
    for name in _HEADLINE:
        for row in files[name]["rows"]:
            if DEFAULT in row["engines"] and len(row["engines"]) > 1:
                rows.setdefault(row["load"], row)
    order = dict.fromkeys([*_TRACES, *(name for name in rows if name not in CONTESTS), *_LOADS])
    return [rows[name] for name in order if name in rows]


def engine_headline(files: Files) -> str:
    rows = headline_rows(files)
    if not rows:
        return _UNMEASURED
    gpus = list(dict.fromkeys(f"an {_gpu(files, name)}" for name in _HEADLINE))
    versions = list(dict.fromkeys(files[name]["machine"]["vllm"] for name in _HEADLINE))
    text = (
        f"Tokens generated a second, over those of vLLM {_listed(versions)}'s default backend, on "
        f"{_listed(gpus)} with {rows[0]['layers']} layers of Llama 3.1 8B's shape and dummy "
        "weights."
    )
    if any(Engine.parse(name).lossy for name in scores.engines(rows)):
        text += " A lossy cache changes the model's output; the other columns are exact."
        text += " A dash was not measured."
    return f"{_wrapped(text)}\n\n{_over_default(rows)}"


def _over_default(rows: Sequence[scores.Row]) -> str:
    others = [name for name in scores.engines(rows) if name != DEFAULT]
    lines = [
        [
            TITLES.get(row["load"], f"`{row['load']}`"),
            f"{row['engines'][DEFAULT]['tokens_per_s']:,.0f}",
            *(_times(scores.ratio(row, name, DEFAULT)) for name in others),
        ]
        for row in rows
    ]
    return _table(["Load", "vLLM, tokens a second", *map(label, others)], lines)


def engine_long(files: Files) -> str:
    return f"{_over_default(files[LONG]['rows'])}\n\n{_source(files, LONG)}"


def engine(files: Files) -> str:
    """What lies behind the headline."""
    rows = headline_rows(files)
    names = scores.engines(rows)

    def cell(run: scores.Figures | None) -> str:
        if run is None:
            return "-"
        times = f"{run['first_token_ms']:,.0f}", scores.cell(run["per_token_ms"], ".1f")
        skimmed = run.get("skim_keys_read", {}).values()
        shares = run.get("cache_hits"), *(skimmed or [run.get("keys_read")])
        return " / ".join([*times, *(f"{share:.0%}" for share in shares if share is not None)])

    lines = [[f"`{row['load']}`", *(cell(row["engines"].get(n)) for n in names)] for row in rows]
    sources = [_source(files, name) for name in _HEADLINE]
    return "\n".join([_table(["Load", *map(label, names)], lines), "", *sources])


def gains(files: Files, name: str) -> str:
    """Of each load that two engines served."""
    found = [
        f"{_times(scores.ratio(row, names[-1], names[0]))} on `{row['load']}`"
        for row in files[name]["rows"]
        if len(names := scores.engines([row])) > 1
    ]
    if not found:
        return _UNMEASURED
    return _wrapped(
        f"Quire's tokens a second over the default backend's are {_listed(found)}. "
        f"{_source(files, name)}"
    )


def kernel_headline(files: Files) -> str:
    grouped = by_group(files[KERNELS]["rows"])

    def means(phrases: Mapping[str, str], peer: str) -> list[str]:
        found = {name: mean(grouped.get(name, []), peer) for name in phrases}
        return [f"{_times(value)} {phrases[name]}" for name, value in found.items() if value]

    sentences = []
    if plain := means(_GROUPS, BEST_FA):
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
    if latent := means(_LATENT_GROUPS, BEST_MLA):
        ran = _peers([row for name in _LATENT_GROUPS for row in grouped.get(name, [])])
        peer = f"the faster of {_listed(ran)}" if len(ran) > 1 else ran[0]
        sentences.append(f"Latent attention's speed over {peer} is {_listed(latent)}.")
    return _wrapped(" ".join(sentences)) or _UNMEASURED


# Short forms of the registry's details. The first pattern that is found counts.
_CAUSES = {
    r"add the line (\S+) to VLLM_CHUNK_PREFILL": r"Prefill: `\1`",
    "choose their own backend|requires FlashInfer": "The layers choose their own backend",
    "as the model has none": "No attention layer",
    "failed to be inspected": "vLLM's code for it cannot be imported without a GPU",
    "speculative_config is not None": "A drafter, which needs its target",
    "Config' object has no attribute|with a loop_config": "vLLM reads a config of another layout",
}
_CAVEATS = {
    "language_model_only": ("†", "Language model only"),
    "filled": ("‡", "Fields filled in"),
}
_MOST_NAMES = 15


def _cause(row: Mapping[str, str]) -> str:
    detail = " ".join(row["detail"].split())
    for pattern, short in _CAUSES.items():
        if found := list(re.finditer(pattern, detail)):
            return "; ".join(dict.fromkeys(match.expand(short) for match in found))
    return detail or next((text for key, (_, text) in _CAVEATS.items() if key in row), "")


def architectures(files: Files) -> str:
    results = files[REGISTRY]
    names: dict[tuple[str, str], list[str]] = {}
    for row in results["rows"]:
        marks = "".join(mark for key, (mark, _) in _CAVEATS.items() if key in row)
        names.setdefault((row["outcome"], _cause(row)), []).append(row["architecture"] + marks)
    lines = [
        [*key, ", ".join(each) if len(each) <= _MOST_NAMES else f"See `{REGISTRY}`", str(len(each))]
        for key, each in sorted(names.items())
    ]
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
    "engine-long": engine_long,
    "engine-latent": partial(gains, name=LATENT_ENGINE),
    "serve": partial(gains, name=ONLINE),
    "anchored": anchored_speeds,
    "skim": skim_speeds,
    "first-token": first_token,
    "latent": partial(groups, latent=True),
    "architectures": architectures,
    "kernels": kernels,
    "modes": modes,
    "cache-speeds": cache_speeds,
}
