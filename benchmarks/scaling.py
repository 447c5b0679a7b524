"""Time Quire on usual jobs and on jobs ten times their size, with the workspace of each."""

import argparse
import os
import sys
from collections.abc import Sequence

import torch

from vllm_plugin import workspace_bytes
from vllm_plugin.tools.bench import output, suite
from vllm_plugin.tools.bench.case import Case
from vllm_plugin.tools.bench.contender import Quire
from vllm_plugin.tools.bench.lengths import K
from vllm_plugin.tools.bench.measure import Mode, measure
from vllm_plugin.tools.bench.workloads import LLAMA, Requests, Workload, decodes, prompts

ROUNDS = 5

# What is timed, the usual requests, and the tenfold ones.
JOBS: dict[str, tuple[Mode, Requests, Requests]] = {
    "decode, 32 requests of 2k": (Mode.GRAPH, decodes(32, 2 * K), decodes(320, 2 * K)),
    "decode, 100k keys": (Mode.GRAPH, decodes(1, 100 * K), decodes(1, 1000 * K)),
    "prefill, 8 prompts of 1k": (Mode.GRAPH, prompts(8, K), prompts(80, K)),
    "prefill, 512 over 16k keys": (Mode.GRAPH, ((512, 16 * K),), ((512, 160 * K),)),
    "plan, 256 requests": (Mode.PLAN, decodes(256, 256), decodes(2560, 256)),
}


def cost(mode: Mode, requests: Requests, place: torch.device) -> tuple[float, float]:
    """Microseconds, and MiB of workspace."""
    case = Case(Workload("scaling", "", LLAMA, requests), place)
    outcome = measure(case, [Quire], ROUNDS, mode)[Quire.name]
    if outcome["status"] != "ok":
        raise ValueError(f"Quire failed on {len(requests)} requests: {outcome['note']}")
    return outcome["us"], workspace_bytes(LLAMA, len(requests), place) / 2**20


def main(argv: Sequence[str] | None = None) -> int:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    os.environ["QUIRE_NO_FALLBACK"] = "1"
    lines = []
    try:
        place, gpu = suite.find_gpu()
        for name, (mode, *sizes) in JOBS.items():
            (time, memory), (more_time, more_memory) = (cost(mode, size, place) for size in sizes)
            figures = (time, more_time, more_time / time, memory, more_memory)
            lines.append([name, *(f"{figure:.1f}" for figure in figures)])
    except ValueError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    header = ["Usual job", "Time, us", "Tenfold", "Growth", "Workspace, MiB", "Tenfold"]
    print(output.describe(output.machine(gpu)), output.table(header, lines, 1), sep="\n\n")
    return 0


if __name__ == "__main__":
    sys.exit(main())
