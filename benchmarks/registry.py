"""Ask `quire config`'s question of every architecture in vLLM's registry, and save the answers.

An architecture is built from transformers' default config for it, with no weights and no GPU.
"""

import argparse
import re
import signal
import sys
from collections.abc import Sequence
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any

from vllm_plugin.catalog import config_file
from vllm_plugin.catalog.selection import Kernel
from vllm_plugin.catalog.variants import KINDS
from vllm_plugin.engine.dry_run.gaps import gaps
from vllm_plugin.tools import model
from vllm_plugin.tools.bench import output

SECONDS = 45  # Of the processor, for one architecture.
OPTIONS = ("--dtype=bfloat16", "--skip-tokenizer-init")


def default_kernels() -> list[Kernel]:
    presets = (config_file.load(each, config_file.PRESETS / each.preset) for each in KINDS.values())
    variants = [variant for preset in presets for variant in preset.variants]
    return [Kernel(index, "portable", variant, "bf16") for index, variant in enumerate(variants)]


def _give_up(number: int, frame: FrameType | None) -> None:
    raise TimeoutError(f"it took more than {SECONDS} s")


def judge(architecture: str) -> dict[str, str]:
    """For a process of its own, as building a model patches vLLM."""
    import transformers

    def row(outcome: str, detail: object = "") -> dict[str, str]:
        return {"architecture": architecture, "outcome": outcome, "detail": str(detail)}

    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    with TemporaryDirectory() as folder:
        try:
            config = getattr(transformers, architecture).config_class()
            config.architectures = [architecture]
            config.save_pretrained(folder)
            report = model.start_dry([folder, *OPTIONS])
        except Exception as error:  # A model's code may raise anything.
            return row("unbuilt", str(error).replace(folder, "the model"))
    if report.refusal:
        # vLLM also refuses default configs that make no sense, whatever the backend.
        about_attention = re.search(r"\b(quire|backend|attention)\b", report.refusal, re.IGNORECASE)
        return row("refused" if about_attention else "unbuilt", report.refusal)
    if missing := gaps(default_kernels(), report.layers):
        return row("needs a line", "; ".join(missing))
    if report.served < report.total:
        return row("served in part", f"{report.served} of {report.total} attention layers")
    return row("served")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the new JSON file")
    parser.add_argument("--only", nargs="+", metavar="ARCHITECTURE")
    parser.add_argument("--jobs", type=int, default=2, help="processes (default: %(default)s)")
    args = parser.parse_args(argv)
    output.check_new(args.output)

    model.enter()
    import transformers
    from vllm.model_executor.models.registry import ModelRegistry

    import vllm_plugin.engine.dry_run.start  # noqa: F401  Once, and not in each process.

    registered = sorted(ModelRegistry.get_supported_archs())
    names = args.only or sorted(set(registered) & set(dir(transformers)))
    results: dict[str, Any] = {name: version(name) for name in ("vllm", "transformers")}
    results |= {"registered": len(registered), "rows": []}
    pool = get_context("fork").Pool(args.jobs, maxtasksperchild=1)
    with output.saving(args.output, results), pool:
        for row in pool.imap(judge, names):
            results["rows"].append(row)
            progress = f"[{len(results['rows'])}/{len(names)}]"
            print(progress, row["architecture"], row["outcome"], file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
