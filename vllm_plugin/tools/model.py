"""Ask vLLM what it makes of a model and the options of `vllm serve`."""

import argparse
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from importlib.util import find_spec
from multiprocessing import get_context
from typing import TYPE_CHECKING

from .. import engine
from ..engine import compatibility

if TYPE_CHECKING:
    from ..engine.dry_run.report import Report

_OPTIONS = ("block_size", "dtype", "kv_cache_dtype", "tensor_parallel_size")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The options that matter most. `main` hands over all that it does not know."""
    parser.set_defaults(serve_options=[])
    add = parser.add_argument_group(
        "after MODEL, any options of `vllm serve`, as you will give them; among them"
    ).add_argument
    add("--block-size", type=int, metavar="N", help="tokens per page")
    add("--dtype", type=str.lower, help="of the queries")
    add("--kv-cache-dtype", type=str.lower, metavar="DTYPE", help="of the cache")
    add("--tensor-parallel-size", "-tp", type=int, metavar="N", help="GPUs that share each layer")
    add("--trust-remote-code", action="store_true", help="run the model's own code")


def serve_options(args: argparse.Namespace) -> list[str]:
    given = {name.replace("_", "-"): getattr(args, name) for name in _OPTIONS}
    options = [f"--{name}={value}" for name, value in given.items() if value is not None]
    return [*options, *(["--trust-remote-code"] * args.trust_remote_code), *args.serve_options]


def enter() -> None:
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout, where the report goes.
    os.environ[engine.VARIABLE] = engine.NAME
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "ERROR")


def start_dry(arguments: Sequence[str]) -> "Report":
    try:
        compatibility.check_vllm()
        with compatibility.naming_what_is_gone():
            from ..engine.dry_run.start import start
    except RuntimeError as error:
        raise ValueError(str(error)) from error
    return start(arguments)


def _child() -> ProcessPoolExecutor:
    """vLLM patches torch, and the dry run patches vLLM: `quire bench` must time neither."""
    return ProcessPoolExecutor(1, get_context("spawn"), enter)


def ask_vllm(args: argparse.Namespace) -> "Report":
    if find_spec("vllm") is None:
        raise ValueError(
            f"a model's layers come from vLLM, which is missing: run {compatibility.REMEDY}"
        )
    with _child() as child:
        try:
            return child.submit(start_dry, [args.model, *serve_options(args)]).result()
        except BrokenProcessPool as error:
            raise ValueError(f"the process in which vLLM built {args.model} died") from error
