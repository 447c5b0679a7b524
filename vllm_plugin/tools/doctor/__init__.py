"""`quire doctor`: whether this installation will serve, and what to do if not."""

import argparse
import json
import logging
from dataclasses import asdict
from textwrap import indent

from ... import __version__


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if it finds a problem. A note needs no action."
    parser.add_argument("--variants", action="store_true", help="list every compiled variant")
    parser.add_argument("--json", action="store_true", help="report as JSON, variants included")


def run(args: argparse.Namespace) -> int:
    from . import checks  # Loads torch, which --help does without.

    # The report already says when the fallback serves.
    logging.getLogger("vllm_plugin.runtime.device").addHandler(logging.NullHandler())
    results = checks.run_all()
    healthy = all(result.status != "problem" for result in results.values())
    if args.json:
        report = {
            "version": __version__,
            "healthy": healthy,
            "checks": {name: asdict(result) for name, result in results.items()},
            "variants": checks.variants(),
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"Quire {__version__}")
        for name, result in results.items():
            print(f"{result.status:<8}{name:<10} {result.detail}")
            if result.remedy:
                print(indent(f"-> {result.remedy}", " " * 19))
        for row in checks.variants() if args.variants else ():
            print("{phase:<8}{line:<40}{tier:<9}{dtypes}".format(**row))
    return 0 if healthy else 1
