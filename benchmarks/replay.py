"""Send a load to a vLLM engine in this process, as its clients would."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import median
from time import perf_counter, sleep
from typing import Any

from loads import DEFAULT, Engine, Load, Request, warm_up
from probe import Probe, Profile
from scores import Figures

from vllm_plugin.core.skimming import SKIM_COUNTS, shares_read
from vllm_plugin.engine import NAME

_RESET_TRIES = 50
_PAGE_SLACK = 256  # Tokens: a request's last page is not full, and vLLM keeps a page to itself.


class Replayer:
    def __init__(self, engine: Engine, options: Mapping[str, Any]) -> None:
        from vllm import LLM

        if engine.backend != DEFAULT and not engine.quire:  # A variable selects Quire.
            options = {**options, "attention_backend": engine.backend.upper()}
        self._llm: Any = LLM(
            **options,
            kv_cache_dtype=engine.cache,
            skip_tokenizer_init=True,
            enable_prefix_caching=True,
            disable_log_stats=False,  # The statistics hold each request's times.
            jit_monitor_verbose=True,
            worker_extension_cls=f"{Probe.__module__}.{Probe.__name__}",
        )
        self._engine: Any = self._llm.llm_engine
        self._config: Any = self._engine.vllm_config
        self._quire, self._sent = engine.quire, 0
        self._running: dict[str, tuple[Request, Iterator[tuple[Request, Any]]]] = {}

    def warm(self) -> None:
        self._backend = "+".join(self._ask("attention_backends"))
        if (self._backend == NAME) != self._quire:
            raise RuntimeError(f"vLLM served it with the backend {self._backend}")
        for load in warm_up(self._config.model_config.max_model_len):
            list(self._steps(load, self._prompts(load)))

    def stop(self) -> None:
        self._engine.engine_core.shutdown()

    def serve(self, load: Load) -> Figures:
        load, prompts = self._prepare(load)
        self._ask("take_compiles")
        before = self._key_counts()
        start = perf_counter()
        answers = [answer for step in self._steps(load, prompts) for answer in step]
        seconds = perf_counter() - start
        counts = zip(self._key_counts(), before, strict=True)
        seen, read, *skimmed = (now - then for now, then in counts)

        times = [answer.metrics for answer in answers]
        gaps = [
            (each.last_token_ts - each.first_token_ts) / (each.num_generation_tokens - 1)
            for each in times
            if each.num_generation_tokens > 1
        ]
        cached = sum(answer.num_cached_tokens for answer in answers)
        return Figures(
            backend=self._backend,
            tokens_per_s=sum(request.output for request in load.requests) / seconds,
            first_token_ms=1e3 * median(each.first_token_latency for each in times),
            per_token_ms=1e3 * median(gaps) if gaps else None,
            requests=len(answers),
            preemptions=sum(each.num_preemptions for each in times),
            cache_hits=cached / sum(request.length for request in load.requests),
            keys_read=read / seen if seen else None,
            skim_keys_read=shares_read(skimmed),
            compiles=self._ask("take_compiles"),
        )

    def profile(self, load: Load, after: float, seconds: float) -> Profile:
        steps = self._steps(*self._prepare(load))

        def run_for(seconds: float) -> None:
            end = perf_counter() + seconds
            while perf_counter() < end and next(steps, None) is not None:
                pass

        run_for(after)
        self._ask("begin_profile")
        run_for(seconds)
        try:
            profile: Profile = self._ask("end_profile")
        finally:
            self._engine.abort_request(list(self._running))
            self._running.clear()
        return profile

    def _ask(self, method: str, *arguments: object) -> Any:
        return self._llm.collective_rpc(method, args=arguments)[0]

    def _key_counts(self) -> list[int]:
        names = "keys_seen", "keys_read", *SKIM_COUNTS
        if not self._quire:
            return [0] * len(names)
        sleep(0.1)  # They reach the host in the empty step that follows the last request.
        counts = self._ask("quire_counts")
        return [counts[name] for name in names]

    def _prompts(self, load: Load) -> Any:
        return load.prompts(self._config.model_config.get_vocab_size())

    def _prepare(self, load: Load) -> tuple[Load, Any]:
        """Leave in the prefix cache only what the load starts with."""
        for _ in range(_RESET_TRIES):
            if self._llm.reset_prefix_cache():  # Refused while a step in flight holds pages.
                break
            sleep(0.1)
        else:
            raise RuntimeError("vLLM did not empty its prefix cache")
        if load.fills:
            held = self._config.cache_config.kv_cache_size_tokens // (load.longest + _PAGE_SLACK)
            load = replace(load, sessions=load.sessions[: max(1, held)])
            firsts = ((Request(r.blocks, len(r.blocks) * load.block, 1),) for r in load.requests)
            fill = Load(tuple(firsts), load.block)
            self._ask("only_write_the_cache", self._config.load_config.load_format == "dummy")
            list(self._steps(fill, self._prompts(fill)))
            self._ask("only_write_the_cache", False)
        return load, self._prompts(load)

    def _steps(self, load: Load, prompts: Any) -> Iterator[list[Any]]:
        """The answers that each step of the engine ends."""
        waiting = map(zip, load.sessions, prompts)

        def client() -> Iterator[tuple[Request, Any]]:
            for session in waiting:
                yield from session

        for _ in range(min(load.clients or len(load.sessions), len(load.sessions))):
            self._send(client())
        while self._running:
            answers = self._engine.step()
            for answer in answers:
                request, turns = self._running.pop(answer.request_id)
                if len(answer.outputs[0].token_ids) != request.output:
                    raise RuntimeError("a request ended early; is max_model_len too small?")
                self._send(turns)
            yield answers

    def _send(self, turns: Iterator[tuple[Request, Any]]) -> None:
        from vllm.sampling_params import RequestOutputKind, SamplingParams

        if (turn := next(turns, None)) is None:
            return
        request, prompt = turn
        settings = SamplingParams(
            temperature=0,
            max_tokens=request.output,
            ignore_eos=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        self._sent += 1
        self._running[str(self._sent)] = request, turns
        tokens = {"type": "token", "prompt_token_ids": prompt.tolist()}
        self._engine.add_request(str(self._sent), tokens, settings)
