"""Compare Quire with vLLM's default attention backend, in the whole engine."""

import argparse
import json
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any

from loads import CONTESTS, MODEL, Engine
from serve import Figures, Server

from vllm_plugin.tools.bench import output
from vllm_plugin.tools.bench.command import at_least

PAIR_GIB = 76  # Two engines, each with 15 GiB of weights, 18 of cache and its activations.

# What makes the engines differ, or what the measurement rests on.
RESERVED = {
    "model",
    "attention_backend",
    "kv_cache_dtype",
    "skip_tokenizer_init",
    "enable_prefix_caching",
    "disable_log_stats",
    "worker_extension_cls",
}


def engine_options(text: str) -> dict[str, Any]:
    try:
        options = json.loads(text)
    except json.JSONDecodeError as error:
        raise argparse.ArgumentTypeError(f"it is not JSON: {error}") from None
    if not isinstance(options, dict):
        raise argparse.ArgumentTypeError('it must be a JSON object, as in {"block_size": 16}')
    if taken := sorted(RESERVED & options.keys()):
        raise argparse.ArgumentTypeError(f"the benchmark sets {', '.join(taken)} itself")
    return options


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Exits with 1 if an engine fails, and with 2 if an input is unusable.",
    )
    add = parser.add_argument
    add("--load", action="append", choices=CONTESTS, help="only this load; may be repeated")
    add(
        "--model",
        help="a Hugging Face name or folder (default: Llama 3.1 8B's shape, with dummy weights)",
    )
    add(
        "--engine-options",
        type=engine_options,
        default={},
        metavar="JSON",
        help="further arguments of vllm.LLM, for every engine",
    )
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


def find_gpu() -> tuple[str, float]:
    """Its name, and its free memory in GiB."""
    if find_spec("vllm") is None:
        raise ValueError("vLLM is not installed")
    import torch  # Which --help does without.

    from vllm_plugin.tools.bench import suite

    place, name = suite.find_gpu()
    return name, torch.cuda.mem_get_info(place)[0] / 2**30


def schedule(names: Sequence[str], paired: bool) -> dict[tuple[Engine, ...], list[str]]:
    """The engines that are up at one time, and their loads."""
    turns: dict[tuple[Engine, ...], list[str]] = {}
    for name in names:
        pair = CONTESTS[name].theirs, CONTESTS[name].ours
        for engines in [pair] if paired else [pair[:1], pair[1:]]:
            turns.setdefault(engines, []).append(name)
    return turns


def options_for(
    engine: Engine, names: Sequence[str], args: argparse.Namespace, folder: Path, paired: bool
) -> dict[str, Any]:
    longest = max(CONTESTS[name].load.longest for name in names)
    options = {"model": args.model, "max_model_len": longest, "max_num_seqs": 128}
    if args.model is None:
        model = Path(mkdtemp(dir=folder))
        (model / "config.json").write_text(json.dumps(MODEL | {"num_hidden_layers": engine.layers}))
        options |= {"model": str(model), "load_format": "dummy"}
    if paired:
        # With the cache's size given, the share is only what vLLM insists on finding free.
        options |= {"kv_cache_memory_bytes": engine.cache_gib << 30, "gpu_memory_utilization": 0.1}
    return {**options, **args.engine_options}


def median_run(runs: Sequence[Figures], repeats: int) -> Figures | None:
    if len(runs) < repeats:
        return None
    figures = sorted(runs, key=lambda run: run["tokens_per_s"])[(repeats - 1) // 2].copy()
    figures["all_tokens_per_s"] = [run["tokens_per_s"] for run in runs]
    return figures


def row(
    name: str, runs: Mapping[Engine, list[Figures]], args: argparse.Namespace
) -> dict[str, Any]:
    contest = CONTESTS[name]
    ours, theirs = (
        median_run(runs.get(e, []), args.repeats) for e in (contest.ours, contest.theirs)
    )
    return {
        "load": name,
        "layers": None if args.model else contest.ours.layers,
        "quire": ours,
        "default": theirs,
        "ratio": ours["tokens_per_s"] / theirs["tokens_per_s"] if ours and theirs else None,
    }


def progress(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def measure(args: argparse.Namespace, folder: Path, results: dict[str, Any]) -> None:
    names = list(dict.fromkeys(args.load or CONTESTS))
    paired = results["side_by_side"]
    runs: dict[str, dict[Engine, list[Figures]]] = {name: {} for name in names}
    servers: dict[Engine, Server] = {}

    @contextmanager
    def dropping(engine: Engine) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # vLLM fails in any way, and the other engines still count.
            results["failures"][str(engine)] = f"{type(error).__name__}: {error}"
            progress(f"{engine} failed: {error}")
            del servers[engine]

    for engines, loads in schedule(names, paired).items():
        with ExitStack() as stack:
            servers.clear()
            for engine in engines:
                progress(f"starting {engine}")
                servers[engine] = Server(engine, options_for(engine, loads, args, folder, paired))
                stack.callback(servers[engine].close)
            for engine in engines:  # Nothing is timed while another engine starts.
                with dropping(engine):
                    servers[engine].wait()
            for name, _, engine in product(loads, range(args.repeats), engines):
                if engine in servers:
                    with dropping(engine):
                        figures = servers[engine].serve(CONTESTS[name].load)
                        runs[name].setdefault(engine, []).append(figures)
                        progress(f"{name}, {engine}: {figures['tokens_per_s']:.1f} tokens/s")
                results["rows"] = [row(each, runs[each], args) for each in names]


def render(results: Mapping[str, Any]) -> str:
    def cells(figures: Figures | None, engine: Engine) -> list[str]:
        if figures is None:
            return ["failed", engine.kv_cache_dtype, *"----"]
        return [
            figures["backend"],
            engine.kv_cache_dtype,
            f"{figures['tokens_per_s']:.1f}",
            f"{figures['first_token_ms']:.1f}",
            f"{figures['per_token_ms']:.3f}",
            str(figures["preemptions"]),
        ]

    lines = []
    for each in results["rows"]:
        contest = CONTESTS[each["load"]]
        ratio = "-" if each["ratio"] is None else f"{each['ratio']:.3f}x"
        lines.append([each["load"], *cells(each["default"], contest.theirs), ""])
        lines.append(["", *cells(each["quire"], contest.ours), ratio])
    header = ["Load", "Backend", "Cache", "Tokens/s", "First token, ms", "Per token, ms"]
    header += ["Preempted", "Ratio"]
    failures = [f"{engine} failed: {why}" for engine, why in results["failures"].items()]
    return "\n\n".join(
        [output.describe(results["machine"]), output.table(header, lines, 3), *failures]
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        output.check_new(args.output)
        gpu, free_gib = find_gpu()
        # Only then is it known that two engines fit.
        standard = args.model is None and "gpu_memory_utilization" not in args.engine_options
        results = {
            "machine": output.machine(gpu),
            "side_by_side": standard and free_gib >= PAIR_GIB,
            "model": args.model,
            "engine_options": args.engine_options,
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
