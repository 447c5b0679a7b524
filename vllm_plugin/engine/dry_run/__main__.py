"""QUIRE_AUTO's dry run: pickled EngineArgs come in, and its choice goes out as JSON."""

import json
import os
import pickle
import sys
from dataclasses import astuple


def main() -> None:
    answer = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # vLLM logs to stdout.

    from vllm.plugins import load_general_plugins

    from ..auto import Choice
    from .gaps import installed_gaps
    from .start import start_with

    load_general_plugins()  # type: ignore[no-untyped-call]
    try:
        report = start_with(pickle.load(sys.stdin.buffer))
        choice = report.auto(installed_gaps(report.layers))
    except ValueError as error:
        choice = Choice(False, f"with Quire, {error}")
    with answer:
        json.dump(astuple(choice), answer)


if __name__ == "__main__":
    main()
    os._exit(0)  # The engine is waiting, and unloading torch takes seconds.
