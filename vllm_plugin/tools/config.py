"""`quire config`: the smallest build that serves a model."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from ..catalog import config_file
from ..catalog.config_file import V
from ..catalog.variants import QUANTISED_FORMATS, DecodeVariant, PrefillVariant
from .check import check_files
from .rebuild import UNKNOWN_SOURCE, rebuild_command

if TYPE_CHECKING:
    from ..core.spec import AttentionSpec


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Exits with 1 if --check finds a mistake, and with 2 if an input is unusable."
    what = parser.add_mutually_exclusive_group(required=True)
    what.add_argument("model", nargs="?", metavar="MODEL", help="a Hugging Face name or folder")
    what.add_argument(
        "--check", nargs="+", metavar="FILE", help="list the variants and mistakes of config files"
    )
    parser.add_argument("--json", action="store_true", help="report as JSON")

    model = parser.add_argument_group("with MODEL; the first five as you will give them to vLLM")
    model.add_argument(
        "--block-size", type=int, default=64, metavar="N", help="tokens per page (default: 64)"
    )
    model.add_argument(
        "--dtype",
        type=str.lower,
        choices=("auto", "bfloat16", "float16"),
        default="auto",
        help="of the queries (default: auto, the checkpoint's)",
    )
    model.add_argument(
        "--kv-cache-dtype",
        type=str.lower,
        choices=("auto", "fp8", *QUANTISED_FORMATS),
        default="auto",
        help="of the cache (default: auto, the queries')",
    )
    model.add_argument(
        "--tensor-parallel-size",
        "-tp",
        type=int,
        default=1,
        metavar="N",
        help="GPUs that share each layer (default: 1)",
    )
    model.add_argument(
        "--trust-remote-code", action="store_true", help="run the model's own config code"
    )
    model.add_argument(
        "--output-dir",
        "-o",
        type=Path,
        default=Path("quire-config"),
        metavar="DIR",
        help="where prefill.conf and decode.conf go (default: quire-config)",
    )
    model.add_argument("--force", action="store_true", help="replace files there that differ")

    parser.add_argument_group("with --check").add_argument(
        "--kind",
        type=str.lower,
        choices=("prefill", "decode"),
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


def _describe(layer: "AttentionSpec", block_size: int) -> str:
    pages = {None: "no cache", block_size: f"block size {block_size}"}
    sizes = "/".join(map(str, dict.fromkeys((layer.head_size, layer.head_size_v))))
    parts = (
        f"{layer.num_heads}:{layer.num_kv_heads} heads of {sizes}",
        "causal" if layer.causal else "not causal",
        f"window {layer.window[0] + 1}" if layer.window[0] >= 0 else "",
        "sinks" if layer.sinks else "",
        pages.get(layer.block_size, f"a multiple of block size {block_size}"),
    )
    return ", ".join(filter(None, parts))


def _print_lines(title: str, lines: Sequence[object]) -> None:
    print(title, *(f"  {line}" for line in lines), sep="\n")


def _configure(args: argparse.Namespace) -> int:
    # These load torch, which --check and --help do without.
    from ..runtime.device import compiled_kernels, extension
    from . import coverage, model

    if args.tensor_parallel_size < 1:
        raise ValueError(f"--tensor-parallel-size is {args.tensor_parallel_size}; the least is 1")
    layers = model.attention_layers(
        model.load_config(args.model, args.trust_remote_code),
        block_size=args.block_size,
        dtype=args.dtype,
        kv_cache_dtype=args.kv_cache_dtype,
        ranks=args.tensor_parallel_size,
    )
    prefill, decode = coverage.minimal_prefill(layers), coverage.minimal_decode(layers)
    dtypes = coverage.minimal_dtypes(layers)
    gaps = ["Quire was installed without kernels"]
    if module := extension():
        gaps = coverage.gaps(compiled_kernels(module), layers)

    folder = args.output_dir.expanduser().absolute()
    prefill_path, decode_path = folder / "prefill.conf", folder / "decode.conf"
    files = _pending(prefill_path, PrefillVariant, prefill, args.force)
    files |= _pending(decode_path, DecodeVariant, decode, args.force)
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in files.items():
        path.write_text(text)
    variables = {
        config_file.PREFILL_VARIABLE: str(prefill_path),
        config_file.DECODE_VARIABLE: str(decode_path),
        "QUIRE_DTYPES": ",".join(dtypes),
    }
    command = rebuild_command(variables)

    described = [_describe(layer, args.block_size) for layer in layers]
    if args.json:
        report = {
            "model": args.model,
            "layers": described,
            "covered": not gaps,
            "gaps": gaps,
            "prefill": [str(variant) for variant in prefill],
            "decode": [str(variant) for variant in decode],
            "environment": variables,
            "command": command,
        }
        print(json.dumps(report, indent=2))
        return 0
    _print_lines(f"Attention layers of {args.model}:", described)
    _print_lines(f"This build {'does not cover the model:' if gaps else 'covers the model.'}", gaps)
    _print_lines(f"\n{prefill_path}:", prefill)
    _print_lines(f"{decode_path}:", decode or ["(no lines)"])
    _print_lines("\nTo build these kernels, in place of any that are installed:", [command])
    if UNKNOWN_SOURCE in command:
        print(f"A wheel holds no sources: replace {UNKNOWN_SOURCE} with the path of a checkout.")
    return 0


def run(args: argparse.Namespace) -> int:
    return check_files(args.check, args.kind, args.json) if args.check else _configure(args)
