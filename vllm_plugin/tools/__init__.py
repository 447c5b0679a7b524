"""The `quire` command."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from .. import __version__

# Each module has add_arguments(parser) and run(args) -> int. Only the chosen one is imported,
# so that help comes without loading torch.
_COMMANDS = {
    "doctor": ("doctor", "check the GPU, the build and vLLM, and run a numerical self-test"),
    "config": ("config", "write the kernel configs that a model needs, or check config files"),
    "quality": ("quality", "measure what each cache format costs a model in accuracy"),
    "bench": ("bench.command", "time Quire beside other attention kernels on this GPU"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="quire", description="Paged attention for vLLM.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (module, summary) in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"Quire: {summary}.")
        if name in argv[:1]:
            chosen = import_module(f"{__name__}.{module}")
            chosen.add_arguments(command)
    args, unknown = parser.parse_known_args(argv)
    if unknown:
        # Before MODEL, an unknown option's value would have been taken for the model.
        model = getattr(args, "model", None)
        if not model or argv.index(model) > argv.index(unknown[0]):
            hint = "; vLLM's options go after a MODEL" if "model" in args else ""
            parser.error(f"unrecognized arguments: {' '.join(unknown)}{hint}")
        args.serve_options = unknown
    try:
        return int(chosen.run(args))
    except (ValueError, OSError) as error:
        print(f"quire {args.command}: error: {error}", file=sys.stderr)
        return 2
