"""Put Quire's metrics on vLLM's /metrics.

A stat logger plugin hears nothing from workers, and turns statistics on for whoever installs it.
Prometheus's multiprocess mode would change vLLM's own metrics, and stops at the machine's edge.
"""

import sys
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any
from weakref import WeakSet

from prometheus_client.registry import Collector

from ..auto import Choice
from ..metrics import AutoChoice, Workers


class _BeforeScrape:
    """ASGI middleware: a collector is called synchronously, and cannot wait for the engine."""

    def __init__(self, app: Any, workers: Workers, client: Any) -> None:
        self.app, self.workers, self.client = app, workers, client

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].endswith(("/metrics", "/metrics/")):
            await self.workers.refresh(self.client)
        await self.app(scope, receive, send)


def in_server() -> bool:
    return "vllm.entrypoints.launchers.launcher" in sys.modules


def _joining(make: Callable[[], Any], collector: Collector) -> Callable[[], Any]:
    joined: WeakSet[Any] = WeakSet()

    def make_and_join() -> Any:
        if (registry := make()) not in joined:
            registry.register(collector)
            joined.add(registry)
        return registry

    return make_and_join


def join_registry(collector: Collector) -> None:
    """Before the app is built. With several API servers, each makes a registry of its own then,
    and the library that serves the route makes yet another for each scrape."""
    route: Any = import_module("vllm.entrypoints.serve.instrumentator.metrics")
    route.get_prometheus_registry = _joining(route.get_prometheus_registry, collector)
    library: Any = import_module("prometheus_fastapi_instrumentator.instrumentation")
    library.CollectorRegistry = _joining(library.CollectorRegistry, collector)


@cache
def _auto_choice() -> AutoChoice:
    join_registry(collector := AutoChoice())
    return collector


def show(choice: Choice) -> None:
    if in_server():
        _auto_choice().choice = choice


def refresh_when_scraped(app: Any, workers: Workers) -> None:
    """vLLM has built the app's stack by now, so `add_middleware` would raise."""
    stack = app.middleware_stack or app.build_middleware_stack()
    app.middleware_stack = _BeforeScrape(stack, workers, app.state.engine_client)
