"""One vLLM engine in a process of its own, which serves a load when asked."""

import os
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from multiprocessing import get_context
from statistics import median
from time import perf_counter, sleep
from typing import Any, TypedDict

from loads import WARM_UP, Engine, Load

from vllm_plugin.engine import NAME, VARIABLE

_RESET_TRIES = 50


class Figures(TypedDict):
    backend: str
    tokens_per_s: float  # Generated tokens, over the time until the last request ends.
    first_token_ms: float  # The median request's, its time in the queue included.
    per_token_ms: float  # The median request's, after its first token.
    preemptions: int
    all_tokens_per_s: list[float]  # Of every repeat. The other figures are the median one's.


class BackendProbe:
    """vLLM mixes this into its worker, where the layers are."""

    vllm_config: Any

    def attention_backends(self) -> list[str]:
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        return sorted({x.attn_backend.get_name() for x in layers if hasattr(x, "attn_backend")})


def variables(engine: Engine) -> dict[str, str]:
    """The environment of an engine's process, which starts with no backend selected."""
    local = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    return local | ({VARIABLE: NAME, "QUIRE_NO_FALLBACK": "1"} if engine.quire else {})


def _enter(variables: Mapping[str, str]) -> None:
    os.environ.pop(VARIABLE, None)
    os.environ.update(variables)
    os.dup2(2, 1)  # vLLM logs to standard output, which belongs to the report.


class Server:
    """Starts at once, without waiting. Between loads, vLLM sleeps on its queue of requests."""

    def __init__(self, engine: Engine, options: Mapping[str, Any]) -> None:
        self._pool = ProcessPoolExecutor(1, get_context("spawn"), _enter, (variables(engine),))
        self._started = self._pool.submit(_start, engine, options)

    def wait(self) -> None:
        self._started.result()

    def serve(self, load: Load) -> Figures:
        return self._pool.submit(_serve, load).result()

    def close(self) -> None:
        """Only the end of its process makes vLLM give all GPU memory back."""
        with self._pool, suppress(BrokenProcessPool):
            self._pool.submit(_stop).result()


_llm: Any = None  # In an engine's process.


def _start(engine: Engine, options: Mapping[str, Any]) -> None:
    from vllm import LLM

    global _llm
    _llm = LLM(
        **options,
        kv_cache_dtype=engine.kv_cache_dtype,
        skip_tokenizer_init=True,
        enable_prefix_caching=True,
        disable_log_stats=False,  # The statistics hold each request's times.
        worker_extension_cls=f"{__name__}.{BackendProbe.__name__}",
    )
    if (_backend() == NAME) != engine.quire:
        raise RuntimeError(f"vLLM served the engine '{engine}' with the backend {_backend()}")
    for load in WARM_UP:
        _serve(load)


def _stop() -> None:
    if _llm is not None:
        _llm.llm_engine.engine_core.shutdown()


def _backend() -> str:
    return "+".join(_llm.collective_rpc("attention_backends")[0])


def _empty_prefix_cache() -> None:
    """vLLM refuses while a step that is still in flight holds pages."""
    for _ in range(_RESET_TRIES):
        if _llm.reset_prefix_cache():
            return
        sleep(0.1)
    raise RuntimeError("vLLM did not empty its prefix cache")


def _serve(load: Load) -> Figures:
    """Submit all requests at once, to an empty prefix cache."""
    from vllm import SamplingParams

    vocabulary = _llm.model_config.get_vocab_size()
    prompts = [{"prompt_token_ids": tokens} for tokens in load.prompts(vocabulary)]
    counts = [count for _, count in load.requests]
    settings = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in counts]
    _empty_prefix_cache()
    start = perf_counter()
    outputs = _llm.generate(prompts, settings, use_tqdm=False)
    rate = sum(counts) / (perf_counter() - start)

    if [len(each.outputs[0].token_ids) for each in outputs] != counts:
        raise RuntimeError("a request ended before its last token; is max_model_len too small?")
    times = [each.metrics for each in outputs]
    gaps = [
        (t.last_token_ts - t.first_token_ts) / (n - 1) for t, n in zip(times, counts, strict=True)
    ]
    return Figures(
        backend=_backend(),
        tokens_per_s=rate,
        first_token_ms=1e3 * median(each.first_token_latency for each in times),
        per_token_ms=1e3 * median(gaps),
        preemptions=sum(each.num_preemptions for each in times),
        all_tokens_per_s=[rate],
    )
