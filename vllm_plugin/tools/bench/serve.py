"""Run loads through one vLLM engine, in a process of its own."""

import os
import sys
from collections.abc import Mapping
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from random import Random
from statistics import median
from time import perf_counter
from typing import Any, TypedDict

from ...engine import NAME, VARIABLE
from .loads import Engine, Load

_WARM_UP_TOKENS = 8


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


def serve_apart(
    engine: Engine, options: Mapping[str, Any], loads: Mapping[str, Load], repeats: int
) -> dict[str, Figures]:
    """Only the end of its process makes vLLM give all GPU memory back."""
    with ProcessPoolExecutor(1, get_context("spawn"), _enter, (variables(engine),)) as pool:
        return pool.submit(serve, engine, options, loads, repeats).result()


def serve(
    engine: Engine, options: Mapping[str, Any], loads: Mapping[str, Load], repeats: int
) -> dict[str, Figures]:
    from vllm import LLM

    llm = LLM(
        **options,
        kv_cache_dtype=engine.kv_cache_dtype,
        skip_tokenizer_init=True,
        enable_prefix_caching=False,  # A repeat would find its prompts cached.
        disable_log_stats=False,  # The statistics hold each request's times.
        worker_extension_cls=f"{__name__}.{BackendProbe.__name__}",
    )
    try:
        backends: list[list[str]] = llm.collective_rpc("attention_backends")
        backend = "+".join(backends[0])
        if (backend == NAME) != engine.quire:
            raise RuntimeError(f"vLLM served the engine '{engine}' with the backend {backend}")
        figures = {}
        for name, load in loads.items():
            _generate(llm, [(prompt, _WARM_UP_TOKENS) for prompt, _ in load], backend)
            runs = []
            for repeat in range(repeats):
                runs.append(_generate(llm, load, backend))
                progress = f"{engine}: {name}, {repeat + 1} of {repeats}"
                rate = runs[-1]["tokens_per_s"]
                print(f"{progress}: {rate:.1f} tokens/s", file=sys.stderr, flush=True)
            figures[name] = sorted(runs, key=lambda run: run["tokens_per_s"])[(repeats - 1) // 2]
            figures[name]["all_tokens_per_s"] = [run["tokens_per_s"] for run in runs]
        return figures
    finally:
        llm.llm_engine.engine_core.shutdown()


def _generate(llm: Any, load: Load, backend: str) -> Figures:
    """Submit all requests at once. Every engine gets the same random prompts."""
    from vllm import SamplingParams

    draw, vocabulary = Random(0).choices, range(llm.model_config.get_vocab_size())
    prompts = [{"prompt_token_ids": draw(vocabulary, k=prompt)} for prompt, _ in load]
    counts = [count for _, count in load]
    settings = [SamplingParams(temperature=0, max_tokens=n, ignore_eos=True) for n in counts]
    start = perf_counter()
    outputs = llm.generate(prompts, settings, use_tqdm=False)
    rate = sum(counts) / (perf_counter() - start)

    if [len(each.outputs[0].token_ids) for each in outputs] != counts:
        raise RuntimeError("a request ended before its last token; is max_model_len too small?")
    times = [each.metrics for each in outputs]
    gaps = [
        (t.last_token_ts - t.first_token_ts) / (n - 1) for t, n in zip(times, counts, strict=True)
    ]
    return Figures(
        backend=backend,
        tokens_per_s=rate,
        first_token_ms=1e3 * median(each.first_token_latency for each in times),
        per_token_ms=1e3 * median(gaps),
        preemptions=sum(each.num_preemptions for each in times),
        all_tokens_per_s=[rate],
    )
