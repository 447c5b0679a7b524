"""Compare attention backends and caches in the whole engine, on traces and on made-up loads."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import driver
import traces
from loads import CONTESTS, Contest

from vllm_plugin.tools.bench.command import at_least


def contests(args: argparse.Namespace) -> dict[str, Contest]:
    chosen: dict[str, Contest] = {}
    only_join = args.join and not args.engine
    for each in dict.fromkeys(args.loads or (() if only_join else CONTESTS)):
        if isinstance(each, str):
            name, contest = each, CONTESTS[each]
        elif each.stem in CONTESTS or each.stem in chosen:
            raise ValueError(f"{each} would be called {each.stem}, as another load is: rename it")
        else:
            name, contest = each.stem, Contest(traces.read(each, args.trace_block), repeats=1)
        chosen[name] = replace(contest, load=replace(contest.load, clients=args.clients))
    return chosen


def main(argv: Sequence[str] | None = None) -> int:
    parser = driver.new_parser(__doc__)
    add = parser.add_argument
    add(
        "--load",
        dest="loads",
        action="append",
        type=str.lower,
        choices=CONTESTS,
        help="may be repeated (default: all, unless a trace is given or files are only joined)",
    )
    add(
        "--trace",
        dest="loads",
        action="append",
        type=Path,
        metavar="FILE",
        help="replay this file in Mooncake's JSONL format; may be repeated",
    )
    add(
        "--trace-block",
        type=at_least(1),
        metavar="N",
        help="the tokens that a trace's id stands for (default: the power of two that fits)",
    )
    add("--clients", type=at_least(1), metavar="N", help="sessions at a time (default: all)")
    add(
        "--model",
        help="a Hugging Face name or folder (default: Llama 3.1 8B's shape, with dummy weights)",
    )
    add(
        "--profile",
        type=at_least(0.001, float),
        metavar="SECONDS",
        help="after the timed runs, profile so much of each load: its top kernels and idle time",
    )
    add(
        "--profile-from",
        type=at_least(0, float),
        default=0,
        metavar="SECONDS",
        help="how far into the load the profile starts (default: %(default)s)",
    )
    return driver.run(parser.parse_args(argv), contests)


if __name__ == "__main__":
    sys.exit(main())
