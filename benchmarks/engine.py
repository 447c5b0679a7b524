"""Compare Quire with vLLM's default attention backend, in the whole engine."""

import argparse
import json
import sys
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from vllm_plugin.tools.bench import output
from vllm_plugin.tools.bench.command import at_least
from vllm_plugin.tools.bench.loads import CONTESTS, LOADS, MODEL, Contest, Engine, Load
from vllm_plugin.tools.bench.serve import Figures, serve_apart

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
        epilog="Exits with 1 if an engine fails, and with 2 if an input is unusable. "
        "A missed target is only reported.",
    )
    add = parser.add_argument
    add("--load", action="append", choices=CONTESTS, help="only this load; may be repeated")
    add(
        "--model",
        help="a Hugging Face name or folder (default: 8 layers of Llama 3.1 8B's shape, with "
        "dummy weights)",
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


def find_gpu() -> str:
    if find_spec("vllm") is None:
        raise ValueError("vLLM is not installed")
    from vllm_plugin.tools.bench import suite  # Loads torch, which --help does without.

    return suite.find_gpu()[1]


def schedule(contests: Sequence[Contest]) -> dict[Engine, dict[str, Load]]:
    """The loads of each engine, so that it starts only once."""
    engines: dict[Engine, dict[str, Load]] = {}
    for contest in contests:
        for engine in (contest.theirs, contest.ours):
            engines.setdefault(engine, {})[contest.load] = LOADS[contest.load]
    return engines


def row(name: str, served: Mapping[Engine, Mapping[str, Figures]], judged: bool) -> dict[str, Any]:
    contest = CONTESTS[name]
    ours, theirs = (served.get(e, {}).get(contest.load) for e in (contest.ours, contest.theirs))
    ratio = ours["tokens_per_s"] / theirs["tokens_per_s"] if ours and theirs else None
    verdict = "not judged"
    if judged and ratio is not None:
        verdict = "met" if ratio >= contest.target else "missed"
    return {
        "load": name,
        "quire": ours,
        "default": theirs,
        "ratio": ratio,
        "target": contest.target,
        "verdict": verdict,
    }


def measure(args: argparse.Namespace, folder: Path, results: dict[str, Any]) -> None:
    names = list(dict.fromkeys(args.load or CONTESTS))
    engines = schedule([CONTESTS[name] for name in names])
    longest = max(sum(request) for name in names for request in LOADS[CONTESTS[name].load])
    options = {"model": args.model, "max_model_len": longest}
    if args.model is None:
        (folder / "config.json").write_text(json.dumps(MODEL))
        options |= {"model": str(folder), "load_format": "dummy"}

    served = {}
    for number, (engine, loads) in enumerate(engines.items(), 1):
        print(f"[{number}/{len(engines)}] starting {engine}", file=sys.stderr, flush=True)
        try:
            served[engine] = serve_apart(engine, options | args.engine_options, loads, args.repeats)
        except Exception as error:  # vLLM fails in any way, and the other engines still count.
            results["failures"][str(engine)] = f"{type(error).__name__}: {error}"
        results["rows"] = [row(name, served, judged=args.model is None) for name in names]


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
        lines.append([each["load"], *cells(each["default"], contest.theirs), "", "", ""])
        lines.append(
            ["", *cells(each["quire"], contest.ours), ratio, f"{each['target']}x", each["verdict"]]
        )
    header = ["Load", "Backend", "Cache", "Tokens/s", "First token, ms", "Per token, ms"]
    header += ["Preempted", "Ratio", "Target", "Verdict"]
    failures = [f"{engine} failed: {why}" for engine, why in results["failures"].items()]
    return "\n\n".join(
        [output.describe(results["machine"]), output.table(header, lines, 3), *failures]
    )


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    try:
        output.check_new(args.output)
        results = {
            "machine": output.machine(find_gpu()),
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
