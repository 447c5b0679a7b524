"""One `vllm serve` on the loopback interface, and what a benchmark asks of it over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from http.client import HTTPResponse
from pathlib import Path
from time import monotonic, sleep
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from loads import DEFAULT, Engine
from probe import Probe
from prometheus_client.parser import text_string_to_metric_families
from serve import variables

from vllm_plugin.engine import NAME, VARIABLE

_START_SECONDS, _ANSWER_SECONDS, _SETTLE_SECONDS = 900, 300, 30
_MIB = 1 << 20


class MemoryProbe(Probe):
    def memory_mib(self) -> dict[str, float]:
        """The worker's own, so other processes on the GPU do not count."""
        import torch

        sizes = {"worker_host": _resident(os.getpid())}
        if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
            sizes["gpu_tensors"] = torch.cuda.memory_allocated() / _MIB
            sizes["gpu_reserved"] = torch.cuda.memory_reserved() / _MIB
            sizes |= _as_the_driver_counts(os.getpid())
        return sizes


def _resident(pid: int) -> float:
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    return pages * os.sysconf("SC_PAGE_SIZE") / _MIB


def _as_the_driver_counts(pid: int) -> dict[str, float]:
    """This includes what torch did not allocate. In a container, the driver has other pids."""
    query = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        for line in subprocess.check_output(query, text=True, timeout=5).splitlines():
            if line.startswith(f"{pid},"):
                return {"gpu_process": float(line.split(",")[1])}
    return {}


class Endpoint:
    def __init__(self, engine: Engine, process: subprocess.Popen[bytes], url: str) -> None:
        self.engine, self.url, self._process = engine, url, process
        self._opener = build_opener(ProxyHandler({}))

    def open(self, path: str, body: Mapping[str, Any] | None = None) -> HTTPResponse:
        data = None if body is None else json.dumps(body).encode()
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        try:
            response: HTTPResponse = self._opener.open(request, timeout=_ANSWER_SECONDS)
        except HTTPError as error:
            raise OSError(f"{path} gave {error.code}: {error.read().decode()}") from None
        return response

    def post(self, path: str, **body: Any) -> Any:
        with self.open(path, body) as response:
            return json.load(response)

    def wait(self) -> str:
        """Until it serves. Returns the attention backend."""
        deadline = monotonic() + _START_SECONDS
        while self._process.poll() is None and monotonic() < deadline:
            with suppress(OSError), self.open("/health"):
                break
            sleep(0.5)
        else:
            raise RuntimeError(f"the server '{self.engine}' did not start; its log says why")
        backend = "+".join(self._ask_worker("attention_backends"))
        if (backend == NAME) != self.engine.quire:
            raise RuntimeError(f"vLLM served the engine '{self.engine}' with the backend {backend}")
        return backend

    def metrics(self) -> dict[str, float]:
        """Each summed over its labels."""
        with self.open("/metrics") as response:
            families = text_string_to_metric_families(response.read().decode())
        totals: dict[str, float] = defaultdict(float)
        for sample in (sample for family in families for sample in family.samples):
            totals[sample.name] += sample.value
        return dict(totals)

    def memory_mib(self) -> dict[str, float]:
        return {"server_host": _resident(self._process.pid), **self._ask_worker("memory_mib")}

    def empty_prefix_cache(self) -> None:
        """vLLM refuses while any page is held, so this also waits until the engine is idle."""
        deadline = monotonic() + _SETTLE_SECONDS
        while not self.post("/reset_prefix_cache")["success"]:
            if monotonic() > deadline:
                raise RuntimeError("pages are still held, though every request has ended")
            sleep(0.1)

    def _ask_worker(self, method: str) -> Any:
        return self.post("/collective_rpc", method=method)["results"][0]


@contextmanager
def started(engine: Engine, model: str, flags: Sequence[str]) -> Iterator[Endpoint]:
    """Does not wait, so that several can start side by side. It logs to standard error."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", f"--kv-cache-dtype={engine.cache}"]
    command += ["--enable-prefix-caching", "--disable-uvicorn-access-log"]
    command.append(f"--worker-extension-cls={__name__}.{MemoryProbe.__name__}")
    if engine.backend != DEFAULT and not engine.quire:
        command.append(f"--attention-backend={engine.backend.upper()}")

    environment = {k: v for k, v in os.environ.items() if k != VARIABLE} | variables(engine)
    environment.pop("QUIRE_NO_FALLBACK", None)  # /metrics counts those calls.
    environment["VLLM_SERVER_DEV_MODE"] = "1"  # For /collective_rpc and /reset_prefix_cache.
    folders = os.environ.get("PYTHONPATH"), str(Path(__file__).resolve().parent)
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, folders))

    process = subprocess.Popen(command, env=environment, stdout=2, start_new_session=True)
    try:
        yield Endpoint(engine, process, f"http://127.0.0.1:{port}")
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)  # The engine's process too.
        process.wait()


def unwind_on_sigterm() -> None:
    """So that a run that `timeout` ends still stops its servers and saves its figures."""

    def unwind(number: int, frame: object) -> None:
        signal.signal(number, signal.SIG_IGN)  # `timeout` sends it twice.
        sys.exit(128 + number)

    signal.signal(signal.SIGTERM, unwind)
