"""`quire config`: whether Quire serves a model, and the smallest build that does."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...catalog import config_file
from ...catalog.config_file import V
from ...catalog.variants import KINDS
from ...engine.auto import Choice
from .. import model
from ..rebuild import UNKNOWN_SOURCE, rebuild_command
from .check import check_files

if TYPE_CHECKING:
    from ...core.spec import AttentionSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Exits with 1 if this build does not cover the model or --check finds a mistake, and with "
        "2 if the model is refused or an input is unusable."
    )
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face name or folder")
    what.add_argument(
        "--check", nargs="+", metavar="FILE", help="list the variants and mistakes of config files"
    )
    parser.add_argument("--json", action="store_true", help="report as JSON")

    files = parser.add_argument_group("with MODEL")
    files.add_argument(
        "--output-dir",
        "-o",
        type=Path,
        default=Path("quire-config"),
        metavar="DIR",
        help="where prefill.conf, decode.conf and latent.conf go (default: quire-config)",
    )
    files.add_argument("--force", action="store_true", help="replace files there that differ")
    model.add_arguments(parser)

    parser.add_argument_group("with --check").add_argument(
        "--kind",
        type=str.lower,
        choices=KINDS,
        help="what the files list (default: told from each file's name, or else its lines)",
    )


def _pending(path: Path, kind: type[V], variants: list[V], force: bool) -> dict[Path, str]:
    """What is to be written. A file that already yields these variants keeps its comments."""
    if path.exists() and not force:
        if config_file.parse(kind, path) != config_file.Config(variants, []):
            raise ValueError(
                f"{path} exists and differs from what the model needs, so nothing was written; "
                "choose another --output-dir, or replace it with --force"
            )
        return {}
    return {path: "".join(f"{line}\n" for line in (f"# {config_file.header(kind)}", *variants))}


def _describe(layer: "AttentionSpec") -> str:
    sizes = "/".join(map(str, dict.fromkeys((layer.head_size, layer.head_size_v))))
    parts = (
        f"{layer.num_heads}:{layer.num_kv_heads} heads of {sizes}",
        "sparse" if layer.sparse else "",
        "latent" if layer.latent else "",
        "causal" if layer.causal else "not causal",
        f"window {layer.window[0] + 1}" if layer.window[0] >= 0 else "",
        "sinks" if layer.sinks else "",
        f"block size {layer.block_size}" if layer.block_size else "no cache",
        f"{layer.format.name} keys and values",
    )
    return ", ".join(filter(None, parts))


def _print_lines(title: str, lines: Sequence[object]) -> None:
    print(title, *(f"  {line}" for line in lines), sep="\n")


def _write_files(args: argparse.Namespace, layers: "list[AttentionSpec]") -> dict[str, Any]:
    """Returns the report's part about them."""
    from . import coverage

    needed, folder = coverage.minimal(layers), args.output_dir.expanduser().absolute()
    files: dict[Path, str] = {}
    variables = {}
    for kind, variants in needed.items():
        path = folder / f"{kind}.conf"
        files |= _pending(path, KINDS[kind], variants, args.force)
        variables[KINDS[kind].variable] = str(path)
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text)
    variables["QUIRE_DTYPES"] = ",".join(sorted({layer.dtype_entry for layer in layers}))
    lines = {kind: list(map(str, variants)) for kind, variants in needed.items()}
    return {**lines, "environment": variables, "command": rebuild_command(variables)}


def _print_report(report: dict[str, Any], choice: Choice) -> None:
    served = f"{report['served']} of {report['attention_layers']} attention layers"
    _print_lines(f"Quire serves {served} of {report['model']}:", report["layers"])
    gaps = report["gaps"]
    _print_lines(f"This build {'does not cover the model:' if gaps else 'covers the model.'}", gaps)
    print(choice)
    if report["assumes"]:
        print(report["assumes"])
    if not (command := report["command"]):
        return
    print()
    for kind, each in KINDS.items():
        _print_lines(f"{report['environment'][each.variable]}:", report[kind] or ["(no lines)"])
    _print_lines("\nTo build these kernels, in place of any that are installed:", [command])
    if UNKNOWN_SOURCE in command:
        print(f"A wheel holds no sources: replace {UNKNOWN_SOURCE} with the path of a checkout.")


def _configure(args: argparse.Namespace) -> int:
    # This loads torch, which --check and --help do without.
    from ...engine.dry_run.gaps import installed_gaps

    found = model.ask_vllm(args)
    gaps = [] if found.refusal else installed_gaps(found.layers)
    choice = found.auto(gaps)
    report = {
        "model": args.model,
        "layers": list(dict.fromkeys(map(_describe, found.layers))),
        "served": found.served,
        "attention_layers": found.total,
        "covered": not gaps and not found.refusal,
        "gaps": gaps,
        "refusal": found.refusal or None,
        "auto": {"backend": choice.backend, "reason": choice.reason},
        "assumes": found.assumes or None,
        **{kind: [] for kind in KINDS},
        "environment": {},
        "command": None,
    }
    # No line gives a kernel for float32.
    if layers := [layer for layer in found.layers if layer.dtype.itemsize == 2]:
        report |= _write_files(args, layers)
    if args.json:
        print(json.dumps(report, indent=2))
    elif found.refusal:
        print(choice)
    found.raise_refusal(args.model)
    if not args.json:
        _print_report(report, choice)
    return int(bool(gaps))


def run(args: argparse.Namespace) -> int:
    return check_files(args.check, args.kind, args.json) if args.check else _configure(args)
