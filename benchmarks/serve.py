"""One vLLM engine in a process of its own, which serves a load when asked."""

import os
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partialmethod
from multiprocessing import get_context
from typing import Any

from loads import Engine
from replay import Replayer

from vllm_plugin.engine import NAME, VARIABLE


def variables(engine: Engine) -> dict[str, str]:
    """The environment of an engine's process, which starts with no backend selected."""
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return local | ({VARIABLE: NAME} if engine.quire else {})


class Server:
    """It imports vLLM at once, and leaves the GPU alone until it is started."""

    def __init__(self, engine: Engine) -> None:
        self._engine, self._closed = engine, False
        self._pool = ProcessPoolExecutor(1, get_context("spawn"), _enter, (variables(engine),))
        self._pool.submit(_import)

    def start(self, options: Mapping[str, Any]) -> None:
        self._pool.submit(_start, self._engine, options).result()
        self._call("warm")

    def close(self) -> None:
        """Only the end of its process makes vLLM give all GPU memory back."""
        if not self._closed:
            self._closed = True
            with self._pool, suppress(BrokenProcessPool):
                self._call("stop")

    def _call(self, method: str, *arguments: object) -> Any:
        return self._pool.submit(_call, method, *arguments).result()

    serve = partialmethod(_call, "serve")  # These two are the Replayer's.
    profile = partialmethod(_call, "profile")


_replayer: Replayer | None = None  # This and all below are of an engine's process.


def _enter(variables: Mapping[str, str]) -> None:
    os.environ.pop(VARIABLE, None)
    os.environ.update(variables)
    os.environ.setdefault("QUIRE_NO_FALLBACK", "1")
    os.dup2(2, 1)  # vLLM logs to standard output, which belongs to the report.


def _import() -> None:
    """No more than vLLM loads before it forks: its worker's modules may start CUDA."""
    from vllm import LLM  # noqa: F401


def _start(engine: Engine, options: Mapping[str, Any]) -> None:
    global _replayer
    _replayer = Replayer(engine, options)


def _call(method: str, *arguments: object) -> Any:
    try:
        return _replayer and getattr(_replayer, method)(*arguments)
    except Exception as error:  # Some of vLLM's errors cannot be unpickled.
        raise RuntimeError(f"{type(error).__name__}: {error}") from error
