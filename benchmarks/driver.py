"""Start each engine once, in turn, and have it serve all its loads."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from time import monotonic
from typing import Any, NamedTuple

import scores
from loads import LLAMA, Contest, Engine
from scores import Results, Row
from serve import Server

from vllm_plugin.tools.bench import output
from vllm_plugin.tools.bench.command import at_least
from vllm_plugin.tools.bench.lengths import K

_BESIDE_CACHE_GIB = 24  # The weights, activations and graphs of the standard model.
_BEGAN = monotonic()

# What makes the engines differ, or what the measurement rests on.
RESERVED = {
    "model",
    "attention_backend",
    "kv_cache_dtype",
    "skip_tokenizer_init",
    "enable_prefix_caching",
    "disable_log_stats",
    "jit_monitor_verbose",
    "worker_extension_cls",
}


class Start(NamedTuple):
    """Loads that agree in this are served by one process."""

    engine: Engine
    config: str  # As JSON.
    cache_gib: float | None  # None leaves it to vLLM.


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


def new_parser(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description,
        epilog="Exits with 1 if an engine fails, and with 2 if an input is unusable.",
    )
    parser.set_defaults(model=None, profile=None, flags=[])
    add = parser.add_argument
    add(
        "--engine",
        action="append",
        type=Engine.parse,
        metavar="BACKEND[:CACHE]",
        help="as in default, default:fp8, quire:anchored or triton_attn; may be repeated "
        "(default: vLLM's choice, and Quire)",
    )
    add(
        "--engine-options",
        type=engine_options,
        default={},
        metavar="JSON",
        help="further arguments of vllm.LLM, for every engine",
    )
    add("--cache-gib", type=at_least(0.001, float), metavar="X", help="the size of the KV cache")
    add(
        "--repeats",
        type=at_least(0),
        metavar="N",
        help="timed runs of each load (default: 3, and 1 of a trace or of full)",
    )
    add(
        "--join",
        action="append",
        type=Path,
        default=[],
        metavar="FILE",
        help="keep the figures of this earlier run, but for those measured now; may be repeated",
    )
    add("--json", action="store_true", help="report as JSON")
    add("--output", "-o", type=Path, metavar="FILE", help="also save the JSON to this new file")
    return parser


def find_gpu() -> tuple[str, float]:
    """Its name, and its memory in GiB. This takes none of it."""
    import torch  # Which --help does without.

    if not torch.cuda.is_available():
        return "no GPU", 0
    gpu = torch.cuda.get_device_properties(0)
    return gpu.name, gpu.total_memory / 2**30


def progress(text: str) -> None:
    print(f"[{monotonic() - _BEGAN:.0f} s] {text}", file=sys.stderr, flush=True)


def _cache_gib(contest: Contest, args: argparse.Namespace, gpu_gib: float) -> float | None:
    known = not (args.model or "gpu_memory_utilization" in args.engine_options)
    fits = known and contest.cache_gib + _BESIDE_CACHE_GIB <= gpu_gib
    return args.cache_gib or (contest.cache_gib if fits else None)


def _options(start: Start, longest: int, args: argparse.Namespace, folder: Path) -> dict[str, Any]:
    length = max(longest, 2 * K)  # The warm-up needs that.
    options = {"model": args.model, "max_model_len": length, "max_num_seqs": 128}
    if args.model is None:
        config = json.loads(start.config) | {"max_position_embeddings": max(length, 128 * K)}
        (folder / "config.json").write_text(json.dumps(config))
        options |= {"model": str(folder), "load_format": "dummy"}
    if start.cache_gib:
        # With the cache's size given, the share is only what vLLM insists on finding free.
        size = int(start.cache_gib * 2**30)
        options |= {"kv_cache_memory_bytes": size, "gpu_memory_utilization": 0.1}
    return {**options, **args.engine_options}


def _plan(
    args: argparse.Namespace, contests: Mapping[str, Contest], results: Results
) -> dict[Start, list[tuple[Contest, Row]]]:
    starts: dict[Start, list[tuple[Contest, Row]]] = {}
    if contests:
        gpu, gpu_gib = find_gpu()
        results["machine"] = output.machine(gpu)
    for name, contest in contests.items():
        if args.repeats is not None:
            contest = replace(contest, repeats=args.repeats)
        config, cache_gib = contest.config or LLAMA, _cache_gib(contest, args, gpu_gib)
        setup = {"requests": contest.load.digest, "model": args.model, "cache_gib": cache_gib}
        setup |= {"engine_options": args.engine_options, "flags": args.flags}
        layers: Any = None if args.model else config["num_hidden_layers"]
        results["rows"].append(row := Row(load=name, layers=layers, setup=setup, engines={}))
        for engine in dict.fromkeys(args.engine or contest.engines):
            start = Start(engine, "" if args.model else json.dumps(config), cache_gib)
            starts.setdefault(start, []).append((contest, row))
    for path in args.join:
        scores.join(results, scores.read(path), path)
    for start, loads in starts.items():  # A failure must not leave earlier figures in their place.
        for contest, row in loads:
            if contest.repeats:
                row["engines"].pop(str(start.engine), None)
    return starts


def _measure(
    args: argparse.Namespace,
    starts: Mapping[Start, list[tuple[Contest, Row]]],
    new_server: Callable[[Engine], Any],
    results: Results,
    save: Callable[[], None],
) -> None:
    @contextmanager
    def attempt(what: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # vLLM fails in any way, and the other engines still count.
            results["failures"][what] = f"{type(error).__name__}: {error}"
            progress(f"{what} failed: {error}")
        save()

    with TemporaryDirectory() as folder, ExitStack() as stack:
        servers = (new_server(start.engine) for start in starts)

        def prepare() -> Any:
            if server := next(servers, None):
                stack.callback(server.close)
            return server

        following = prepare()
        for start, loads in starts.items():
            server, following, name = following, prepare(), str(start.engine)
            with attempt(f"{name} on {', '.join(row['load'] for _, row in loads)}"):
                progress(f"starting {name}")
                longest = max(contest.load.longest for contest, _ in loads)
                server.start(_options(start, longest, args, Path(folder)))
                progress(f"{name} is warm")
                for contest, row in loads:
                    runs = []
                    for _ in range(contest.repeats):
                        runs.append(server.serve(contest.load))
                        row["engines"][name] = scores.median_run(runs)
                        save()
                        progress(f"{row['load']}, {name}: {runs[-1]}")
                # Last, because the profiler slows every launch after it.
                for contest, row in loads if args.profile else ():
                    with attempt(f"the profile of {name} on {row['load']}"):
                        profile = server.profile(contest.load, args.profile_from, args.profile)
                        row.setdefault("profiles", {})[name] = profile
            with attempt(f"stopping {name}"):
                server.close()


def run(
    args: argparse.Namespace,
    contests: Callable[[argparse.Namespace], Mapping[str, Contest]],
    new_server: Callable[[Engine], Any] = Server,
) -> int:
    results = Results(machine={}, rows=[], failures={})
    try:
        if args.repeats == 0 and not args.profile:
            raise ValueError("--repeats 0 measures nothing without --profile")
        output.check_new(args.output)
        starts = _plan(args, contests(args), results)
        with output.saving(args.output, results) as save:
            _measure(args, starts, new_server, results, save)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(output.as_json(results) if args.json else scores.render(results))
    return int(bool(results["failures"]))
