"""What Quire adds to /metrics. The workers' counters are fetched when it is scraped."""

import asyncio
import time
from collections.abc import Iterator
from typing import Any

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from . import AUTO, logger
from .auto import Choice

_COUNTERS = {
    "fallback_calls": "Calls of attention or of the cache writer that PyTorch served.",
    "index_faults": "Bad indices that a kernel met. The first stops the engine.",
    "keys_seen": "Keys that the requests of each plan see.",
    "keys_read": "Keys that are read for them, a shared prefix counting once.",
    "skim_prompt_keys_seen": "Keys that skimmed prompts see, for each token, KV head and layer.",
    "skim_prompt_keys_read": "Those of them that are read.",
    "skim_decode_keys_seen": "Keys that skimmed decodes see, for each token, KV head and layer.",
    "skim_decode_keys_read": "Those of them that are read.",
    "saturated_values": "Values that were too large for a quantised cache.",
}
_LABELS = "model_name", "engine", "rank"
_FRESH_SECONDS = 1.0  # However often anyone scrapes, the engine is asked no more than this.
_PATIENCE_SECONDS = 2.0  # It answers between steps. After this, a scrape gets the last answer.


class AutoChoice(Collector):
    choice: Choice | None = None

    def collect(self) -> Iterator[Metric]:
        text = f"1, for the backend that {AUTO} chose."
        family = GaugeMetricFamily("quire:auto_choice", text, labels=("backend", "reason"))
        if self.choice:
            family.add_metric([self.choice.backend, self.choice.reason], 1)
        yield family


class Workers(Collector):
    def __init__(self) -> None:
        self._answers: list[dict[str, Any]] = []
        self._asking: asyncio.Task[None] | None = None
        self._answered_at = -_FRESH_SECONDS

    def collect(self) -> Iterator[Metric]:
        layers = GaugeMetricFamily(
            "quire:layers", "Attention layers, by what serves them.", labels=(*_LABELS, "tier")
        )
        counters = {
            name: CounterMetricFamily(f"quire:{name}", text, labels=_LABELS)
            for name, text in _COUNTERS.items()
        }
        for answer in self._answers:
            labels = [str(answer[label]) for label in _LABELS]
            for tier, count in answer["layers"].items():
                layers.add_metric([*labels, tier], count)
            for name, counter in counters.items():
                counter.add_metric(labels, answer[name])
        yield layers
        yield from counters.values()

    async def refresh(self, client: Any) -> None:
        if self._asking is None and time.monotonic() - self._answered_at >= _FRESH_SECONDS:
            self._asking = asyncio.create_task(self._ask(client))
        if self._asking is not None:
            await asyncio.wait([self._asking], timeout=_PATIENCE_SECONDS)

    async def _ask(self, client: Any) -> None:
        try:
            # The client's own `collective_rpc` drops the answers of all engines but the first.
            ask = client.engine_core.call_utility_all_async
            if any(await ask("is_sleeping")):  # Workers may be checkpointed, and count nothing.
                return
            engines = await ask("collective_rpc", "quire_counts")
            self._answers = [answer for workers in engines for answer in workers]
        except Exception as error:  # vLLM's own metrics must outlive its engine.
            logger.warning("Quire's metrics are stale, as the workers did not answer: %s", error)
        finally:
            self._asking, self._answered_at = None, time.monotonic()
