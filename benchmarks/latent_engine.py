"""Compare Quire with vLLM's default backends on dense and sparse latent models, in the engine."""

import argparse
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine import find_gpu, median_run, progress
from loads import Engine, Load
from serve import Figures, Server

from vllm_plugin.tools.bench import output
from vllm_plugin.tools.bench.command import at_least
from vllm_plugin.tools.bench.lengths import K

LAYERS, CACHE_GIB = 8, 4
# The heads that one of eight GPUs has of DeepSeek V3. With no experts and dummy weights,
# attention is a larger part of a step than in a real model.
SHAPE = {
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_hidden_layers": LAYERS,
    "first_k_dense_replace": LAYERS,
    "vocab_size": 32000,
    "max_position_embeddings": 16 * K,
}
MODELS = {
    "dense": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "sparse": {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"]},
}
LOADS = {"batch": Load(32 * ((8 * K, 512),)), "one": Load(((8 * K, 256),))}
OPTIONS = {
    "load_format": "dummy",
    "max_model_len": max(load.longest for load in LOADS.values()),
    "max_num_seqs": max(len(load.requests) for load in LOADS.values()),
    "kv_cache_memory_bytes": CACHE_GIB << 30,
    "gpu_memory_utilization": 0.1,  # With the cache's size given, only what must be free.
}
SIDES = {"default": Engine(False), "quire": Engine(True)}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="All engines start side by side, and are timed in turn. "
        "Exits with 1 if an engine fails, and with 2 if an input is unusable.",
    )
    add = parser.add_argument
    add("--model", action="append", choices=MODELS, help="only this model; may be repeated")
    add(
        "--repeats",
        type=at_least(1),
        default=3,
        metavar="N",
        help="timed runs of each load (default: %(default)s)",
    )
    add("--json", action="store_true", help="report as JSON")
    add("--output", "-o", type=Path, metavar="FILE", help="also save the JSON to this new file")
    return parser.parse_args(argv)


def contest(model: str, load: str, servers: Mapping[str, Server], repeats: int) -> dict[str, Any]:
    runs: dict[str, list[Figures]] = {side: [] for side in servers}
    for _, side in product(range(repeats), servers):
        runs[side].append(servers[side].serve(LOADS[load]))
        progress(f"{model}, {load}, {side}: {runs[side][-1]['tokens_per_s']:.1f} tokens/s")
    ours, theirs = (median_run(runs[side], repeats) for side in ("quire", "default"))
    assert ours and theirs
    ratio = ours["tokens_per_s"] / theirs["tokens_per_s"]
    return {"model": model, "load": load, "quire": ours, "default": theirs, "ratio": ratio}


def measure(args: argparse.Namespace, folder: Path, results: dict[str, Any]) -> None:
    pairs: dict[str, dict[str, Server]] = {model: {} for model in args.model or MODELS}
    failures = results["failures"]

    def fail(model: str, error: Exception) -> None:
        failures[model] = f"{type(error).__name__}: {error}"
        progress(f"{model} failed: {error}")

    with ExitStack() as stack:
        for model, servers in pairs.items():
            (folder / model).mkdir()
            (folder / model / "config.json").write_text(output.as_json(SHAPE | MODELS[model]))
            for side, engine in SIDES.items():
                servers[side] = Server(engine, OPTIONS | {"model": str(folder / model)})
                stack.callback(servers[side].close)
        for model, side in product(pairs, SIDES):  # Nothing is timed while an engine starts.
            try:
                pairs[model][side].wait()
            except Exception as error:  # vLLM fails in any way, and the other model still counts.
                fail(model, error)
        for model, load in product(pairs, LOADS):
            try:
                if model not in failures:
                    results["rows"].append(contest(model, load, pairs[model], args.repeats))
            except Exception as error:
                fail(model, error)


def render(results: Mapping[str, Any]) -> str:
    lines = [
        [
            row["model"],
            row["load"],
            row[side]["backend"],
            f"{row[side]['tokens_per_s']:.1f}",
            f"{row[side]['first_token_ms']:.1f}",
            f"{row[side]['per_token_ms']:.3f}",
            f"{row['ratio']:.3f}x" if side == "quire" else "",
        ]
        for row, side in product(results["rows"], SIDES)
    ]
    header = ["Model", "Load", "Backend", "Tokens/s", "First token, ms", "Per token, ms", "Ratio"]
    failures = [f"{model} failed: {why}" for model, why in results["failures"].items()]
    return "\n\n".join(
        [output.describe(results["machine"]), output.table(header, lines, 3), *failures]
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        output.check_new(args.output)
        results: dict[str, Any] = {
            "machine": output.machine(find_gpu()[0]),
            "layers": LAYERS,
            "repeats": args.repeats,
            "rows": [],
            "failures": {},
        }
        with output.saving(args.output, results), TemporaryDirectory() as folder:
            measure(args, Path(folder), results)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(output.as_json(results) if args.json else render(results))
    return int(bool(results["failures"]))


if __name__ == "__main__":
    sys.exit(main())
