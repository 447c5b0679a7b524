"""One run of the kernel benchmark: choose the rows, and measure each in turn."""

import argparse
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict

import torch

from ...runtime.device import device_at
from ..model import attention_layers, load_config
from . import judge, output, overheads, workloads
from .case import Case
from .contender import Contender, Quire
from .measure import measure
from .overheads import Overhead
from .peers_flashinfer import FlashInfer, Xqa
from .peers_vllm import FlashAttention3, Triton
from .results import Results
from .targets import Ceilings
from .workloads import Workload

_PEERS: tuple[type[Contender], ...] = (FlashAttention3, FlashInfer, Xqa, Triton)


def _model_workloads(args: argparse.Namespace) -> list[Workload]:
    block_size = args.block_size or 64
    layers = attention_layers(
        load_config(args.model, bool(args.trust_remote_code)),
        block_size=block_size,
        dtype=args.dtype or "auto",
        kv_cache_dtype=args.kv_cache_dtype or "auto",
        ranks=args.tensor_parallel_size or 1,
    )
    decoders = [layer for layer in layers if layer.causal and layer.block_size == block_size]
    if not decoders:
        raise ValueError(f"{args.model} has no causal layer with a cache, and only those are timed")
    return workloads.for_layers(decoders)


def choose(args: argparse.Namespace) -> tuple[list[Workload], list[Overhead]]:
    calls = _model_workloads(args) if args.model else workloads.STANDARD
    extras = [] if args.model else overheads.STANDARD
    pool = [*calls, *(extra.workload for extra in extras)]
    for group in args.group or ():
        if not any(each.group == group for each in pool):
            raise ValueError(f"the group {group} has standard shapes only: leave MODEL out")
    pool = [each for each in pool if not args.group or each.group in args.group]
    for text in args.name or ():
        if not any(text.lower() in each.name for each in pool):
            raise ValueError(
                f"no workload of the chosen groups has {text!r} in its name; see --list"
            )
    pool = [each for each in pool if any(text.lower() in each.name for text in args.name or [""])]
    return [call for call in calls if call in pool], [x for x in extras if x.workload in pool]


def find_gpu() -> tuple[torch.device, str]:
    """The current GPU and its name, if Quire's kernels can run there."""
    if not torch.cuda.is_available():
        raise ValueError("timing needs an NVIDIA GPU, and torch finds none; --list works without")
    place = torch.device("cuda", torch.cuda.current_device())
    if gap := device_at(place).gap:
        raise ValueError(f"Quire has no kernels to time: {gap}")
    return place, torch.cuda.get_device_name(place)


def run(
    args: argparse.Namespace,
    calls: Sequence[Workload],
    extras: Sequence[Overhead],
    ceilings: Ceilings,
) -> Results:
    place, gpu = find_gpu()
    os.environ["QUIRE_NO_FALLBACK"] = "1"
    peers = [peer for peer in _PEERS if args.peers is None or peer.name.lower() in args.peers]
    sizes = Counter(() if args.model else (each.group for each in workloads.STANDARD))
    results = Results(
        machine=output.machine(gpu),
        model=args.model,
        layout=args.layout,
        rounds=args.rounds,
        ceilings=asdict(ceilings),
        rows=[],
        groups=[],
        overheads=[],
    )

    def begin(workload: Workload) -> Case:
        number = len(results["rows"]) + len(results["overheads"]) + 1
        total = len(calls) + len(extras)
        print(f"[{number}/{total}] {workload.group} {workload.name}", file=sys.stderr, flush=True)
        torch.cuda.empty_cache()
        try:
            return Case(workload, place, head_major=args.layout == "head")
        except torch.OutOfMemoryError as error:
            raise ValueError(
                f"the caches of {workload.name!r} do not fit in the GPU's free memory; "
                "choose smaller workloads with --group or --name"
            ) from error

    # The peers log to standard output, which belongs to the report.
    with output.saving(args.output, results), redirect_stdout(sys.stderr):
        for call in calls:
            case = begin(call)
            outcomes = measure(case, [Quire, *peers], args.rounds)
            floor = ceilings.floor_us(call.moved_bytes, call.flops)
            results["rows"].append(
                judge.row(call.group, call.name, len(case.caches), floor, outcomes)
            )
            results["groups"] = judge.groups(results["rows"], sizes)
            del case  # Before the next is allocated.
        for extra in extras:
            outcomes = measure(begin(extra.workload), extra.kinds, args.rounds, extra.mode)
            name, peer = extra.workload.name, extra.kinds[1].name
            results["overheads"].append(
                judge.overhead(name, extra.mode.value, peer, extra.budget_us, outcomes)
            )
    return results
