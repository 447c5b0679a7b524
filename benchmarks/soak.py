"""Keep `vllm serve` with Quire under concurrent chats, and check that it stays sound."""

import argparse
import json
import re
import sys
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from time import monotonic, sleep
from typing import Any

from chats import PASSWORD_WORDS, TURNS, Chat, new_chats
from driver import progress
from endpoint import Endpoint, started, unwind_on_sigterm
from loads import QUIRE, Engine

from vllm_plugin.core.formats import CUSTOM_FORMATS, SKIM
from vllm_plugin.core.skimming import SKIM_COUNTS
from vllm_plugin.tools.bench import output
from vllm_plugin.tools.bench.command import at_least

BLOCK_SIZE = 64
SYSTEM_PROMPTS = 2
LEAST_ROUNDS = 3
LEAST_OWN = 0.9  # Of the answers. The model itself slips now and then.
# The allocators of the host and of torch keep what a rare batch once needed. Tensors are exact.
GROWTH_MIB = {
    "server_host": 64,
    "worker_host": 64,
    "gpu_tensors": 8,
    "gpu_reserved": 64,
    "gpu_process": 64,
}
METRICS = {
    "index_faults": "quire:index_faults_total",
    "fallback_calls": "quire:fallback_calls_total",
    "keys_seen": "quire:keys_seen_total",
    "keys_read": "quire:keys_read_total",
    "saturated_values": "quire:saturated_values_total",
    **{name: f"quire:{name}_total" for name in SKIM_COUNTS},
    "accepted_drafts": "vllm:spec_decode_num_accepted_tokens_total",
    "preemptions": "vllm:num_preemptions_total",
    "generated_tokens": "vllm:generation_tokens_total",
}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="Exits with 1 if a check fails, and with 2 if an input is unusable.",
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or folder")
    add(
        "--kv-cache-dtype",
        choices=("auto", *CUSTOM_FORMATS),
        default="auto",
        help="the cache's format",
    )
    add_limit = parser.add_mutually_exclusive_group().add_argument
    add_limit("--seconds", type=at_least(0), default=600, help="no round starts after this")
    add_limit("--minutes", type=at_least(0, float), help="the same, in minutes")
    add("--chats", type=at_least(2), default=64, help="at once, in each round")
    # With SmolLM2 on an H100, sharing pays from about 100,000 keys spared in a step.
    add("--system-tokens", type=at_least(1), default=4096, help="in each system prompt")
    add("--answer-tokens", type=at_least(16), default=384, help="in the longest answer")
    # A step skims once it has about four of these to decode, with granite-4.0-350m and 30,000.
    add("--long-chats", type=at_least(0), default=0, help="further ones, each with its own prompt")
    add("--long-tokens", type=at_least(1), default=28_000, help="in each of those prompts")
    add("--drafts", type=at_least(0), default=0, help="n-gram draft tokens in a step")
    add("--output", "-o", type=Path, metavar="FILE", help="also save the JSON to this new file")
    add("flags", nargs="*", help="after --, further options of `vllm serve`")
    args = parser.parse_args(argv)
    args.seconds = args.seconds if args.minutes is None else 60 * args.minutes
    return args


def owner(answer: str, password: str, passwords: Collection[str]) -> str:
    words = re.findall("[a-z]+", answer.lower())
    said = {" ".join(words[start : start + PASSWORD_WORDS]) for start in range(len(words))}
    if any(phrase in passwords for phrase in said - {password}):
        return "foreign"
    return "own" if password in said else "neither"


def tally(chats: Sequence[Chat]) -> dict[str, Any]:
    passwords = {chat.password for chat in chats}
    judged = [
        (owner(answer, chat.password, passwords), chat.password, answer)
        for chat in chats
        for answer in chat.answers
    ]
    counts = Counter(kind for kind, _, _ in judged)
    return {
        "chats": len(chats),
        "forked_requests": sum(chat.forked for chat in chats),
        "cancelled_requests": sum(chat.cancelled for chat in chats),
        "asked_tokens": sum(chat.asked_tokens for chat in chats),
        "answers": {kind: counts[kind] for kind in ("own", "foreign", "neither")},
        "flawless_answers": sum(chat.flawless(each) for chat in chats for each in chat.answers),
        "odd_answers": sorted(each for each in judged if each[0] != "own")[:10],
    }


def growth(sizes: Sequence[float]) -> float:
    """From the middle third of the rounds to the last. The first third is the warm-up."""
    third = len(sizes) // 3
    return median(sizes[-third:]) - median(sizes[-2 * third : -third])


def failures(figures: Mapping[str, Any]) -> list[str]:
    answers, grown = figures["answers"], figures["growth_mib"]
    enough = max(1, LEAST_OWN * sum(answers.values()))
    skims = figures["kv_cache_dtype"] == SKIM.name and figures["long_chats"] > 0
    checks = {
        "a kernel met a bad index": figures["index_faults"] > 0,
        "PyTorch served some calls": figures["fallback_calls"] > 0,
        "no prefix was read once for several": figures["keys_read"] >= figures["keys_seen"],
        "no request was preempted": figures["preemptions"] == 0,
        "no prompt was skimmed": skims and figures["skim_prompt_keys_seen"] == 0,
        "no decode was skimmed": skims and figures["skim_decode_keys_seen"] == 0,
        "no draft was accepted": figures["drafts"] > 0 and figures["accepted_drafts"] == 0,
        "no request had n > 1": figures["forked_requests"] == 0,
        "no request was cancelled": figures["cancelled_requests"] == 0,
        "no request was cut short": figures["generated_tokens"] >= figures["asked_tokens"],
        "an answer holds another chat's password": answers["foreign"] > 0,
        "too few answers hold their own password": answers["own"] < enough,
        "GPU memory was not measured": "gpu_tensors" not in grown,
        **{f"{name} grew by {mib:.0f} MiB": mib > GROWTH_MIB[name] for name, mib in grown.items()},
    }
    return [text for text, failed in checks.items() if failed]


def prompt_lengths(args: argparse.Namespace) -> list[int]:
    """Of the shared system prompts, and then of the long chats' own."""
    return [*[args.system_tokens] * SYSTEM_PROMPTS, *[args.long_tokens] * args.long_chats]


def server_flags(args: argparse.Namespace) -> list[str]:
    """Beside the system prompts, the cache holds about half of what the chats need."""
    prompts = prompt_lengths(args)
    longest = max(prompts) + TURNS * (args.answer_tokens * 5 // 4 + 96)
    chats = args.chats + args.long_chats
    tokens = sum(prompts) + chats * args.answer_tokens
    drafts = {"method": "ngram", "num_speculative_tokens": args.drafts}
    return [
        f"--max-model-len={longest}",
        f"--max-num-seqs={2 * chats}",
        f"--block-size={BLOCK_SIZE}",
        f"--num-gpu-blocks-override={max(tokens, longest) // BLOCK_SIZE + 2}",
        # Otherwise vLLM measures the whole GPU's free memory, which other processes change.
        f"--kv-cache-memory-bytes={1 << 30}",
        "--gpu-memory-utilization=0.05",
        *[f"--speculative-config={json.dumps(drafts)}"] * (args.drafts > 0),
        *args.flags,
    ]


def system_prompts(server: Endpoint, lengths: Sequence[int]) -> list[str]:
    """Each starts at another place in the text."""
    from vllm_plugin.tools.quality.tasks import read_text  # Loads torch.

    tokens = server.post("/tokenize", prompt=read_text(None))["tokens"]
    starts = (n * len(tokens) // len(lengths) for n in range(len(lengths)))
    excerpts = (islice(cycle(tokens), at, at + n) for at, n in zip(starts, lengths, strict=True))
    return [server.post("/detokenize", tokens=list(each))["prompt"] for each in excerpts]


def soak(server: Endpoint, args: argparse.Namespace, results: dict[str, Any]) -> None:
    """Memory is read between rounds, when the engine is idle and so always holds the same."""
    systems = system_prompts(server, prompt_lengths(args))
    shared, long = systems[:SYSTEM_PROMPTS], systems[SYSTEM_PROMPTS:]
    at_once = args.chats + args.long_chats
    chats: list[Chat] = []
    memory: dict[str, list[float]] = results["memory_mib"]
    start, threads = monotonic(), ThreadPoolExecutor(at_once)
    try:
        while results["rounds"] < LEAST_ROUNDS or results["seconds"] < args.seconds:
            chats += new_chats(args.long_chats, long, chats)
            chats += new_chats(args.chats, shared, chats)
            list(threads.map(lambda c: c.hold(server, args.answer_tokens), chats[-at_once:]))
            server.empty_prefix_cache()
            for name, size in server.memory_mib().items():
                memory.setdefault(name, []).append(round(size, 2))
            results["rounds"] += 1
            results["seconds"] = round(monotonic() - start, 1)
            read_metrics(server, results)
            progress(f"round {results['rounds']} ended after {results['seconds']} s")
    finally:
        threads.shutdown(wait=False)  # They end with the server, if not before.
        results |= tally(chats)
        results["growth_mib"] = {
            name: round(growth(sizes), 2)
            for name, sizes in memory.items()
            if len(sizes) >= LEAST_ROUNDS
        }
    sleep(1.5)  # For a second, a scrape gets the workers' last answer again.
    read_metrics(server, results)


def read_metrics(server: Endpoint, results: dict[str, Any]) -> None:
    metrics = server.metrics()
    results |= {name: int(metrics[key]) for name, key in METRICS.items() if key in metrics}


def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    from vllm_plugin.tools.bench.suite import find_gpu  # Loads torch, which --help does without.

    try:
        output.check_new(args.output)
        machine = output.machine(find_gpu()[1])
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    engine, flags = Engine(QUIRE, args.kv_cache_dtype), server_flags(args)
    results: dict[str, Any] = {"machine": machine, "model": args.model, "server_flags": flags}
    results |= {"kv_cache_dtype": args.kv_cache_dtype, "system_tokens": args.system_tokens}
    results |= {name: getattr(args, name) for name in ("long_chats", "long_tokens", "drafts")}
    results |= {"rounds": 0, "seconds": 0, "memory_mib": {}, "failures": ["it did not finish"]}
    with output.saving(args.output, results), started(engine, args.model, flags) as server:
        try:
            server.wait()
            soak(server, args, results)
            results["failures"] = failures(results)
        except Exception as error:  # A server that dies fails its clients in any way.
            results["failures"] = [f"{type(error).__name__}: {error}"]
    print(output.as_json(results))
    return int(bool(results["failures"]))


if __name__ == "__main__":
    unwind_on_sigterm()
    sys.exit(main())
