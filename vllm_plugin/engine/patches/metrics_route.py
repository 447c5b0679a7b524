"""Put the workers' counters on vLLM's /metrics.

A stat logger plugin hears nothing from workers, and turns statistics on for whoever installs it.
Prometheus's multiprocess mode would change vLLM's own metrics, and stops at the machine's edge.
"""

from importlib import import_module
from typing import Any

from ..metrics import Workers


class _BeforeScrape:
    """ASGI middleware: a collector is called synchronously, and cannot wait for the engine."""

    def __init__(self, app: Any, workers: Workers, client: Any) -> None:
        self.app, self.workers, self.client = app, workers, client

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http" and scope["path"].endswith(("/metrics", "/metrics/")):
            await self.workers.refresh(self.client)
        await self.app(scope, receive, send)


def join_registry() -> Workers:
    """Before the app is built. With several API servers, each makes a registry of its own then."""
    route: Any = import_module("vllm.entrypoints.serve.instrumentator.metrics")
    get, workers = route.get_prometheus_registry, Workers()
    joined: set[object] = set()

    def get_prometheus_registry() -> Any:
        registry = get()
        if registry not in joined:
            registry.register(workers)
            joined.add(registry)
        return registry

    route.get_prometheus_registry = get_prometheus_registry
    return workers


def refresh_when_scraped(app: Any, workers: Workers) -> None:
    """vLLM has built the app's stack by now, so `add_middleware` would raise."""
    stack = app.middleware_stack or app.build_middleware_stack()
    app.middleware_stack = _BeforeScrape(stack, workers, app.state.engine_client)
