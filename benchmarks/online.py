"""Compare Quire with vLLM's default attention backend over HTTP, with `vllm bench serve`."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from endpoint import Endpoint, started, unwind_on_sigterm
from engine import find_gpu, progress
from loads import CONTESTS, MODEL, WARM_UP, Engine, Load

from vllm_plugin.tools.bench import output
from vllm_plugin.tools.bench.command import at_least

LOADS = {name: contest.load for name, contest in CONTESTS.items() if contest.load.prefix}
# The cache holds every load whole.
ENGINES = {"default": Engine(False, cache_gib=12), "quire": Engine(True, cache_gib=12)}
TIMES = [f"{of}_{time}_ms" for time in ("ttft", "itl", "tpot") for of in ("median", "p99")]


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Both servers are up at once, in about 62 GiB of GPU memory. Exits with 1 if one "
        "fails, and with 2 if an input is unusable.",
    )
    add = parser.add_argument
    add("--load", action="append", choices=LOADS, help="only this load; may be repeated")
    add(
        "--repeats",
        type=at_least(1),
        default=3,
        metavar="N",
        help="timed runs of each load (default: %(default)s)",
    )
    add("--output", "-o", type=Path, metavar="FILE", help="also save the JSON to this new file")
    add("flags", nargs="*", help="after --, further options of `vllm serve`, for both servers")
    return parser.parse_args(argv)


def save_model(folder: Path) -> None:
    """A token is a word, so a prompt has the same length after its trip through text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    config: dict[str, Any] = MODEL | {"num_hidden_layers": ENGINES["quire"].layers}
    (folder / "config.json").write_text(json.dumps(config))
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config["vocab_size"])}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)  # type: ignore[no-untyped-call]
    tokenizer.save_pretrained(folder)


def bench_flags(load: Load) -> list[str]:
    ((own, generated),) = set(load.requests)
    sizes = {"prefix-len": load.prefix, "suffix-len": own, "output-len": generated}
    sizes["num-prefixes"] = load.copies
    return [
        "--dataset-name=prefix_repetition",
        *(f"--prefix-repetition-{name}={size}" for name, size in sizes.items()),
        f"--num-prompts={len(load.requests)}",
        "--ignore-eos",
        "--temperature=0",
    ]


def bench(server: Endpoint, model: Path, load: Load) -> dict[str, Any]:
    """All requests at once, to an empty prefix cache. The command is called in this process, as
    importing vLLM anew would take longer than a run."""
    from vllm.benchmarks import serve as command
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    parser = FlexibleArgumentParser()  # type: ignore[no-untyped-call]
    command.add_cli_args(parser)
    flags = [f"--base-url={server.url}", f"--model={model}", "--disable-tqdm", *bench_flags(load)]
    server.empty_prefix_cache()
    report = command.main(parser.parse_args(flags))
    if report["total_output_tokens"] != sum(count for _, count in load.requests):
        raise RuntimeError(f"'{server.engine}' left tokens out; {report['failed']} requests failed")
    counts = ["total_input_tokens", "total_output_tokens", "output_throughput", "duration"]
    return {name: report[name] for name in (*counts, *TIMES)}


def row(name: str, runs: Mapping[str, Sequence[dict[str, Any]]]) -> dict[str, Any]:
    """Each server's figures are those of its run with the median throughput."""
    middle = {
        side: sorted(each, key=lambda run: run["output_throughput"])[(len(each) - 1) // 2]
        for side, each in runs.items()
    }
    ratio = middle["quire"]["output_throughput"] / middle["default"]["output_throughput"]
    return {"load": name, "flags": bench_flags(LOADS[name]), **middle, "ratio": ratio}


def measure(args: argparse.Namespace, model: Path, results: dict[str, Any]) -> None:
    names = list(dict.fromkeys(args.load or LOADS))
    longest = max(load.longest for load in (*WARM_UP, *(LOADS[name] for name in names)))
    # vLLM bounds a prompt's characters by its longest token's, and forgets the spaces.
    flags = [f"--max-model-len={2 * longest}", "--load-format=dummy", "--max-num-seqs=128"]
    # With the cache's size given, the share is only what vLLM insists on finding free.
    flags += [f"--kv-cache-memory-bytes={ENGINES['quire'].cache_gib << 30}"]
    flags += ["--gpu-memory-utilization=0.1", *args.flags]
    results["server_flags"] = flags
    save_model(model)
    with ExitStack() as stack:
        servers = {
            side: stack.enter_context(started(engine, str(model), flags))
            for side, engine in ENGINES.items()
        }
        import vllm.benchmarks.serve  # noqa: F401  While the servers start.

        results["backends"] = {side: server.wait() for side, server in servers.items()}
        for load, server in product(WARM_UP, servers.values()):
            bench(server, model, load)
        for name in names:
            runs: dict[str, list[dict[str, Any]]] = {side: [] for side in servers}
            for _, side in product(range(args.repeats), servers):
                runs[side].append(bench(servers[side], model, LOADS[name]))
                progress(f"{name}, {side}: {runs[side][-1]}")
            results["rows"].append(row(name, runs))
        if calls := servers["quire"].metrics()["quire:fallback_calls_total"]:
            raise RuntimeError(f"PyTorch served {calls:.0f} of Quire's calls")


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        output.check_new(args.output)
        machine = output.machine(find_gpu()[0])
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    results: dict[str, Any] = {"machine": machine, "layers": ENGINES["quire"].layers}
    results |= {"repeats": args.repeats, "rows": [], "failures": []}
    with output.saving(args.output, results), TemporaryDirectory() as folder:
        try:
            with redirect_stdout(sys.stderr):  # vLLM prints its own reports.
                measure(args, Path(folder), results)
        except (RuntimeError, OSError) as error:
            results["failures"].append(str(error))
    print(output.as_json(results))
    return int(bool(results["failures"]))


if __name__ == "__main__":
    unwind_on_sigterm()
    sys.exit(main())
