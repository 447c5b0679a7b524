"""`quire doctor`: whether this installation will serve, and what to do if not."""

import argparse
import json
import logging
from collections.abc import Callable
from dataclasses import asdict
from textwrap import indent
from typing import TYPE_CHECKING

from .. import __version__

if TYPE_CHECKING:
    from .findings import Finding


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if it finds a problem. A note needs no action."
    parser.add_argument("--variants", action="store_true", help="list every compiled variant")
    parser.add_argument("--json", action="store_true", help="report as JSON, variants included")


def _attempt(check: Callable[[], "Finding"]) -> "Finding":
    """A broken installation can fail anywhere, and the other checks still have to report."""
    from .findings import Finding

    try:
        return check()
    except Exception as error:
        remedy = "mend any other problem first; docs/troubleshooting.md lists the usual causes"
        return Finding("problem", f"{type(error).__name__}: {error}", remedy)


def _variants() -> list[dict[str, str]]:
    from .findings import kernel_list

    try:
        kernels = kernel_list()
    except ImportError:
        return []  # The check of the kernels reports it.
    rows: dict[tuple[str, str, str], list[str]] = {}
    for kernel in kernels:
        phase = type(kernel.variant).__name__.removesuffix("Variant").lower()
        rows.setdefault((phase, str(kernel.variant), kernel.tier), []).append(kernel.dtypes)
    return [
        {"phase": phase, "line": line, "tier": tier, "dtypes": ",".join(dtypes)}
        for (phase, line, tier), dtypes in rows.items()
    ]


def run(args: argparse.Namespace) -> int:
    from . import findings  # Loads torch, which --help does without.

    # The report already says when the fallback serves.
    logging.getLogger("vllm_plugin.runtime.device").addHandler(logging.NullHandler())
    checks = {
        "GPU": findings.gpu,
        "toolkit": findings.toolkit,
        "kernels": findings.kernels,
        "configs": findings.config_lines,
        "settings": findings.environment,
        "vLLM": findings.vllm,
        "plugin": findings.plugin,
        "self-test": findings.numerics,
    }
    results = {name: _attempt(check) for name, check in checks.items()}
    healthy = all(finding.status != "problem" for finding in results.values())
    if args.json:
        report = {
            "version": __version__,
            "healthy": healthy,
            "checks": {name: asdict(finding) for name, finding in results.items()},
            "variants": _variants(),
        }
        print(json.dumps(report, indent=2))
    else:
        print(f"Quire {__version__}")
        for name, finding in results.items():
            print(f"{finding.status:<8}{name:<10} {finding.detail}")
            if finding.remedy:
                print(indent(f"-> {finding.remedy}", " " * 19))
        for row in _variants() if args.variants else ():
            print("{phase:<8}{line:<40}{tier:<9}{dtypes}".format(**row))
    return 0 if healthy else 1
