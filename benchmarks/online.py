"""The engine benchmark over HTTP: `vllm serve`, loaded by `vllm bench serve`."""

import argparse
import json
import sys
from collections.abc import Mapping
from contextlib import ExitStack, redirect_stdout
from pathlib import Path
from typing import Any

import driver
from endpoint import started, unwind_on_sigterm
from loads import CONTESTS, LLAMA, Contest, Engine, Load, batch
from scores import Figures, from_report

from vllm_plugin.tools.bench.lengths import K

LOADS = ("agents", "documents", "system")  # `vllm bench serve` can make these.


def save_tokenizer(folder: Path) -> None:
    """A token is a word, so a prompt has the same length after its trip through text."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    size: Any = LLAMA["vocab_size"]
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words)  # type: ignore[no-untyped-call]
    tokenizer.save_pretrained(folder)


def bench_flags(load: Load) -> list[str]:
    (_, length, generated), *_ = prefixes = set(load.requests)
    sizes = {"prefix-len": load.block, "suffix-len": length - load.block, "output-len": generated}
    sizes["num-prefixes"] = len(prefixes)
    return [
        "--dataset-name=prefix_repetition",
        *(f"--prefix-repetition-{name}={size}" for name, size in sizes.items()),
        f"--num-prompts={len(load.requests)}",
        "--ignore-eos",
        "--temperature=0",
    ]


class HttpServer(ExitStack):
    def __init__(self, engine: Engine, flags: list[str]) -> None:
        super().__init__()
        self._engine, self._flags = engine, flags

    def start(self, options: Mapping[str, Any]) -> None:
        # vLLM bounds a prompt's characters by its longest token's, and forgets the spaces.
        options = {**options, "max_model_len": 2 * options["max_model_len"]}
        self._model, flags = options.pop("model"), []
        for name, value in options.items():
            if isinstance(value, bool):
                flags.append(f"--{name}" if value else f"--no-{name.replace('_', '-')}")
            else:
                flags.append(f"--{name}={value if isinstance(value, str) else json.dumps(value)}")
        save_tokenizer(Path(self._model))
        self._server = self.enter_context(started(self._engine, self._model, flags + self._flags))
        import vllm.benchmarks.serve  # noqa: F401  While the server starts.

        self._backend = self._server.wait()
        for load in (batch([(64, 8)], prefix=K), batch(128 * [(64, 8)], prefix=K)):
            self.serve(load)

    def serve(self, load: Load) -> Figures:
        """The command is called in this process: importing vLLM anew takes longer than a run."""
        from vllm.benchmarks import serve as command
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        parser = FlexibleArgumentParser()  # type: ignore[no-untyped-call]
        command.add_cli_args(parser)
        flags = [f"--base-url={self._server.url}", f"--model={self._model}", "--disable-tqdm"]
        self._server.empty_prefix_cache()
        with redirect_stdout(sys.stderr):  # vLLM prints its own reports.
            report = command.main(parser.parse_args([*flags, *bench_flags(load)]))
        if report["total_output_tokens"] != sum(request.output for request in load.requests):
            raise RuntimeError(f"it left tokens out; {report['failed']} requests failed")
        if calls := self._server.metrics().get("quire:fallback_calls_total"):
            raise RuntimeError(f"PyTorch served {calls:.0f} of Quire's calls")
        return from_report(self._backend, report)


def contests(args: argparse.Namespace) -> dict[str, Contest]:
    return {name: CONTESTS[name] for name in args.load or LOADS}


if __name__ == "__main__":
    unwind_on_sigterm()
    parser = driver.new_parser(__doc__)
    parser.add_argument("--load", action="append", choices=LOADS, help="may be repeated")
    parser.add_argument("flags", nargs="*", help="after --, further options of `vllm serve`")
    args = parser.parse_args()
    sys.exit(driver.run(args, contests, lambda engine: HttpServer(engine, args.flags)))
