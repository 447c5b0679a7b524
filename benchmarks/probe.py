"""What the benchmarks ask of vLLM's worker, into which vLLM mixes this class."""

import logging
from collections import Counter
from collections.abc import Iterable
from logging.handlers import BufferingHandler
from typing import Any, TypedDict

_TOP_KERNELS = 25
_compiles = BufferingHandler(1 << 20)


class Profile(TypedDict):
    seconds: float  # From the start of the first kernel to the end of the last.
    idle: float  # The share of that in which none ran.
    kernels: list[tuple[str, int, float]]  # Name, calls and share of that time, largest first.


def summarise(events: Iterable[tuple[int, int, str]]) -> Profile:
    """Of (start, end, name) in nanoseconds.

    A kernel that starts under the one before waits there, so that time counts for the earlier.
    """
    ordered = sorted(events)
    if not ordered:
        raise RuntimeError("the profiler saw no kernel; had the load ended by --profile-from?")
    times: Counter[str] = Counter()
    first = reached = ordered[0][0]
    for start, end, name in ordered:
        times[name] += max(0, end - max(start, reached))
        reached = max(reached, end)
    span, calls = reached - first, Counter(name for *_, name in ordered)
    top = [(name, calls[name], time / span) for name, time in times.most_common(_TOP_KERNELS)]
    return Profile(seconds=span / 1e9, idle=1 - times.total() / span, kernels=top)


class Probe:
    vllm_config: Any
    device: Any

    def _layers(self) -> dict[str, Any]:
        layers = self.vllm_config.compilation_config.static_forward_context
        return {name: layer for name, layer in layers.items() if hasattr(layer, "attn_backend")}

    def attention_backends(self) -> list[str]:
        return sorted({layer.attn_backend.get_name() for layer in self._layers().values()})

    def take_compiles(self) -> int:
        """How many kernels vLLM has seen compiled since the last call."""
        logging.getLogger("vllm.utils.jit_monitor").addHandler(_compiles)
        count = sum(record.levelno >= logging.WARNING for record in _compiles.buffer)
        _compiles.flush()
        return count

    def only_write_the_cache(self, on: bool) -> None:
        """While on, a prompt runs no model: each layer's own writer stores random keys and values.

        With dummy weights those are as good as any, and a context of 64k takes seconds less.
        """
        import torch
        from vllm.model_executor.layers.attention.attention import (
            Attention,
            unified_kv_cache_update,
        )

        model, layers = self.get_model(), self._layers()  # type: ignore[attr-defined]
        config = self.vllm_config.model_config

        def forward(positions: torch.Tensor, **_: object) -> torch.Tensor:
            tokens, like = positions.shape[-1], {"dtype": config.dtype, "device": self.device}
            for name, layer in layers.items():
                sizes = layer.head_size, layer.head_size_v
                key, value = (torch.randn(tokens, layer.num_kv_heads, n, **like) for n in sizes)
                unified_kv_cache_update(key, value, name)
            return torch.zeros(tokens, config.get_hidden_size(), **like)

        vars(model).pop("forward", None)
        if on and all(
            isinstance(layer, Attention) and not layer.attn_backend.forward_includes_kv_cache_update
            for layer in layers.values()
        ):
            model.forward = forward

    def begin_profile(self) -> None:
        """Of the device alone, since tracing the host would slow it and leave the GPU idle."""
        from torch.profiler import ProfilerActivity, profile

        self._traced = profile(activities=[getattr(ProfilerActivity, self.device.type.upper())])
        self._traced.start()

    def end_profile(self) -> Profile:
        self._traced.stop()
        # The raw events: building torch's own list of them takes longer than the run.
        events = self._traced.profiler.kineto_results.events()  # type: ignore[union-attr]
        return summarise(
            (each.start_ns(), each.start_ns() + each.duration_ns(), each.name())
            for each in events
            if each.device_type().name == self.device.type.upper()
        )
