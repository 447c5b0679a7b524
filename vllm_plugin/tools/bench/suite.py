"""One run of the kernel benchmark: choose the rows, and measure each in turn."""

import argparse
import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from typing import Any

import torch

from ...core.spec import AttentionSpec
from ...runtime.device import device_at
from . import output, overheads, ratios, workloads
from .case import Case
from .contender import Contender, Quire
from .floor import Ceilings
from .measure import measure
from .names import FA4
from .overheads import Overhead
from .peers_flashinfer import FlashInfer, Xqa
from .peers_latent import FlashAttention3Latent, FlashMla
from .peers_torch import TorchFlashAttention2
from .peers_vllm import Cascade, FlashAttention2, FlashAttention3, FlashAttention4, Triton
from .results import SPACED, OverheadRow, Results
from .workloads import Workload

_PEERS: tuple[type[Contender], ...] = (
    FlashAttention2,
    TorchFlashAttention2,
    FlashAttention3,
    FlashAttention4,
    Cascade,
    FlashInfer,
    Xqa,
    Triton,
)
_LATENT_PEERS: tuple[type[Contender], ...] = (FlashAttention3Latent, FlashMla)


def choose(
    args: argparse.Namespace, layers: Sequence[AttentionSpec]
) -> tuple[list[Workload], list[Overhead]]:
    """Among the workloads of a model's layers, or with no layers among the standard ones."""
    calls = workloads.for_layers(layers) if layers else workloads.STANDARD
    extras = [] if layers else overheads.STANDARD
    pool = [*calls, *(extra.workload for extra in extras)]
    for group in args.group or ():
        if not any(each.group == group for each in pool):
            raise ValueError(f"the group {group} has no workload for this MODEL: leave MODEL out")
    pool = [each for each in pool if not args.group or each.group in args.group]
    for text in args.name or ():
        if not any(text.lower() in each.name for each in pool):
            raise ValueError(
                f"no workload of the chosen groups has {text!r} in its name; see --list"
            )
    pool = [each for each in pool if any(text.lower() in each.name for text in args.name or [""])]
    return [call for call in calls if call in pool], [x for x in extras if x.workload in pool]


def _peers(args: argparse.Namespace, call: Workload) -> list[type[Contender]]:
    def wanted(name: str) -> bool:
        if name == FA4 and args.fa4_group:
            return call.group in args.fa4_group
        return args.peers is None or name.lower() in args.peers

    return [peer for peer in (_LATENT_PEERS if call.spec.latent else _PEERS) if wanted(peer.name)]


def find_gpu(needs_kernels: bool = True) -> tuple[torch.device, str]:
    """The current GPU and its name."""
    if not torch.cuda.is_available():
        raise ValueError("timing needs an NVIDIA GPU, and torch finds none; --list works without")
    place = torch.device("cuda", torch.cuda.current_device())
    if needs_kernels and (gap := device_at(place).gap):
        raise ValueError(f"Quire has no kernels to time: {gap}")
    return place, torch.cuda.get_device_name(place)


def new_case(workload: Workload, place: torch.device, **options: Any) -> Case:
    try:
        return Case(workload, place, **options)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            f"the caches of {workload.name!r} do not fit in the GPU's free memory; "
            "choose smaller workloads with --group or --name"
        ) from error


def run(
    args: argparse.Namespace,
    calls: Sequence[Workload],
    extras: Sequence[Overhead],
    ceilings: Ceilings,
) -> Results:
    place, gpu = find_gpu()
    os.environ["QUIRE_NO_FALLBACK"] = "1"
    results = Results(
        machine=output.machine(gpu),
        model=args.model,
        layout=args.layout,
        rounds=args.rounds,
        method=SPACED,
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
        return new_case(workload, place, head_major=args.layout == "head")

    # The peers log to standard output, which belongs to the report.
    with output.saving(args.output, results) as save, redirect_stdout(sys.stderr):
        for call in calls:
            case, peers, theirs = begin(call), _peers(args, call), None
            if call.peers_kv and peers:
                theirs = new_case(call.of_peers, place, head_major=case.head_major)
            outcomes = measure(case, [Quire, *peers], args.rounds, peers_case=theirs)
            floor = ceilings.floor_us(call.moved_bytes, call.flops)
            results["rows"].append(
                ratios.row(call.group, call.name, len(case.caches), floor, outcomes)
            )
            if call.peers_kv:
                results["rows"][-1]["peers_kv"] = call.peers_kv
            results["groups"] = ratios.groups(results["rows"])
            save()
            del case, theirs  # Before the next are allocated.
        for extra in extras:
            outcomes = measure(begin(extra.workload), extra.kinds, args.rounds, extra.mode)
            name, peer = extra.workload.name, extra.kinds[1].name
            results["overheads"].append(
                OverheadRow(name=name, measures=extra.mode.value, peer=peer, outcomes=outcomes)
            )
    return results
