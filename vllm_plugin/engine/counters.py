"""What a worker counts for metrics.py. Neither counting nor reading waits for the device."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.utils.torch_utils import PIN_MEMORY

from ..core.skimming import SKIM_COUNTS
from ..runtime.device import Device
from . import coverage
from .layers import quire_layers

_COPY_SECONDS = 1.0


class Counters:
    """Make it outside vLLM's memory pools, which are unmapped in sleep mode."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self._live = torch.zeros(7, dtype=torch.int64, device=device.place)
        self._copy = torch.zeros(7, dtype=torch.int64, device="cpu", pin_memory=PIN_MEMORY)
        self._copied_at = 0.0
        self._fallback_calls = 0
        self._tiers: Counter[str] = Counter()
        vars(device)["allow_fallback"] = self._count_fallback

    def close(self) -> None:
        vars(self.device).pop("allow_fallback", None)

    def _count_fallback(self, gap: str) -> None:
        Device.allow_fallback(self.device, gap)
        self._fallback_calls += 1

    def attach(self, config: VllmConfig) -> None:
        """Before any graph is captured, as graphs keep the addresses."""
        for layer in quire_layers(config).values():
            layer.impl.key_counts = self._live[:2]
            if layer.impl.quantised:
                layer.impl.saturated = self._live[2:3]
            if layer.impl.format.skims:
                layer.impl.skim_counts = self._live[3:]

    @contextmanager
    def warming_up(self, config: VllmConfig) -> Iterator[None]:
        """It is not counted, and neither is anything before the first."""
        live, calls = (self._live.clone(), self._fallback_calls) if self._tiers else (0, 0)
        yield
        self._live[:], self._fallback_calls = live, calls
        self._copy.copy_(self._live)
        self._tiers = coverage.tiers(config)

    def after_step(self, idle: bool) -> None:
        """vLLM follows its last request with a step of no tokens, so an idle copy is complete."""
        now = time.monotonic()
        if idle or now - self._copied_at >= _COPY_SECONDS:
            self._copy.copy_(self._live, non_blocking=True)
            self._copied_at = now

    def read(self) -> dict[str, Any]:
        seen, read, saturated, *skimmed = self._copy.tolist()
        return {
            "layers": dict(self._tiers),
            "fallback_calls": self._fallback_calls,
            "keys_seen": seen,
            "keys_read": read,
            "saturated_values": saturated,
            **dict(zip(SKIM_COUNTS, skimmed, strict=True)),
        }
