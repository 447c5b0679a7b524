"""What Quire adds to vLLM's HTTP server: its metrics, and an exit status.

`vllm serve` exits with 0 when its engine dies, so nothing would restart it after a fault. An
endpoint plugin is loaded only if the user names it, and has no say in the status.
"""

from collections.abc import Awaitable
from functools import cache, wraps
from importlib import import_module
from typing import Any

from ..metrics import Workers
from . import metrics_route


def apply() -> None:
    """Does nothing unless this process is an HTTP server."""
    if metrics_route.in_server():
        _wrap_serve_http()


@cache
def _wrap_serve_http() -> None:
    entry: Any = import_module("vllm.entrypoints.launchers.api_server.entry")
    serve, workers = entry.serve_http, Workers()
    metrics_route.join_registry(workers)

    @wraps(serve)
    async def serve_http(app: Any, *args: Any, **kwargs: Any) -> Awaitable[None]:
        metrics_route.refresh_when_scraped(app, workers)
        shutdown: Awaitable[None] = await serve(app, *args, **kwargs)
        # A signal drains the server, and stops the engine on purpose.
        died = app.state.engine_client.errored and not app.state.draining
        return _then_fail(shutdown) if died else shutdown

    entry.serve_http = serve_http


async def _then_fail(shutdown: Awaitable[None]) -> None:
    await shutdown
    raise SystemExit("The engine died; the cause is logged above.")
