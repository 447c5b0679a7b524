"""`quire bench`: Quire beside the other attention kernels that are installed."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from .. import model
from . import output, report
from .floor import Ceilings
from .names import GROUPS, HEAD512, LATENT_GROUPS, OVERHEADS, PEERS, QUIRE
from .results import Results

if TYPE_CHECKING:
    from ...core.spec import AttentionSpec

_OPTIONAL = (HEAD512, *LATENT_GROUPS)  # Most models need none of their kernels.
_ROUNDS = 25


def at_least(least: float, kind: Callable[[str], float] = int) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not least <= kind(text) < math.inf:
            raise argparse.ArgumentTypeError(f"{text} is not a finite number of {least} or more")
        return kind(text)

    return number


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 1 if Quire cannot run a workload or gets it wrong, and with 2 if an input is "
        f"unusable. A build without the kernels of {', '.join(_OPTIONAL)} passes over that group, "
        "unless it is asked for."
    )
    add = parser.add_argument
    add(
        "model",
        nargs="?",
        metavar="MODEL",
        help="a Hugging Face name or folder whose layers to time (default: the standard shapes)",
    )
    add("--list", action="store_true", help="list the workloads and their floors; needs no GPU")
    add("--json", action="store_true", help="report as JSON")
    add("--output", "-o", type=Path, metavar="FILE", help="also save the JSON to this new file")

    add = parser.add_argument_group("what to time").add_argument
    groups, peers = [*GROUPS, OVERHEADS], [peer.lower() for peer in PEERS]
    add(
        "--group",
        action="append",
        type=str.lower,
        choices=groups,
        help="only this group; may be repeated",
    )
    add(
        "--name", action="append", metavar="TEXT", help="only names that hold this; may be repeated"
    )
    add(
        "--peers",
        nargs="*",
        type=str.lower,
        choices=peers,
        help="of the attention rows (default: all installed; FlashInfer and XQA compile for "
        "minutes on first use, and FA4 for seconds a shape)",
    )
    add(
        "--fa4-group",
        action="append",
        type=str.lower,
        choices=GROUPS,
        help="time FA4 on this group and no other, whatever --peers says; may be repeated",
    )
    add(
        "--compare",
        nargs="+",
        type=Path,
        metavar="BUILD",
        help="in place of the peers, time these builds of Quire, and exit with 1 if the last is "
        "slower than another beyond noise. A build is a folder with a compiled vllm_plugin in it",
    )

    add = parser.add_argument_group("method").add_argument
    add(
        "--rounds",
        type=at_least(3),
        metavar="N",
        help=f"timed replays of each contender (default: {_ROUNDS}; with --compare, 3 to 15 as "
        "the row's length allows)",
    )
    add(
        "--layout",
        choices=("token", "head"),
        default="token",
        help="the outer dimension of a page, for every contender (default: %(default)s)",
    )
    add(
        "--tb-per-s",
        type=at_least(0.001, float),
        default=Ceilings.tb_per_s,
        metavar="X",
        help="the floor's memory bandwidth (default: %(default)s, an H100's)",
    )
    add(
        "--tflops",
        type=at_least(0.001, float),
        default=Ceilings.tflops,
        metavar="X",
        help="the floor's arithmetic rate (default: %(default)s, an H100's)",
    )

    model.add_arguments(parser)


def _model_layers(args: argparse.Namespace) -> "list[AttentionSpec]":
    verdict = model.ask_vllm(args)
    verdict.raise_refusal(args.model)
    decoders = [
        layer for layer in verdict.layers if layer.latent or (layer.causal and layer.block_size)
    ]
    if not decoders:
        raise ValueError(f"{args.model} has no causal layer with a cache, and only those are timed")
    return decoders


def _failed(args: argparse.Namespace, results: Results) -> bool:
    statuses = {(row["group"], row["outcomes"][QUIRE]["status"]) for row in results["rows"]}
    statuses |= {(OVERHEADS, row["outcomes"][QUIRE]["status"]) for row in results["overheads"]}
    if not (args.group or args.name or args.model):
        statuses -= {(group, "skipped") for group in _OPTIONAL}
    return any(status != "ok" for _, status in statuses)


def run(args: argparse.Namespace) -> int:
    if not args.model and (options := model.serve_options(args)):
        raise ValueError(f"{options[0]} describes a MODEL, and none was given")
    if args.list and args.output:
        raise ValueError("--list measures nothing, so there is nothing for --output to save")
    if args.compare and (args.peers or args.fa4_group):
        raise ValueError("--compare times only builds of Quire, and no peer")
    output.check_new(args.output)
    from . import comparison, suite  # Loads torch, which --help does without.

    calls, extras = suite.choose(args, _model_layers(args) if args.model else [])
    ceilings = Ceilings(args.tb_per_s, args.tflops)
    if args.list:
        floors = [(call, ceilings.floor_us(call.moved_bytes, call.flops)) for call in calls]
        entries = [*floors, *((extra.workload, None) for extra in extras)]
        if args.json:
            rows = [{"group": w.group, "name": w.name, "floor_us": us} for w, us in entries]
            print(output.as_json({"workloads": rows}))
        else:
            lines = [[w.group, w.name, f"{us:.1f}" if us else "-"] for w, us in entries]
            print(output.table(["Group", "Workload", "Floor, us"], lines, labels=2))
        return 0

    if args.compare:
        compared = comparison.run(args, calls, ceilings)
        print(output.as_json(compared) if args.json else comparison.render(compared))
        return int(any(row["verdict"] in comparison.BAD for row in compared["rows"]))

    args.rounds = args.rounds or _ROUNDS
    results = suite.run(args, calls, extras, ceilings)
    print(output.as_json(results) if args.json else report.render(results))
    return int(_failed(args, results))
