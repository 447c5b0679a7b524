"""What tests ask of the engine process. vLLM patches torch, so it stays out of pytest's."""

import logging
import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from unittest import mock

DEFAULTS = dict(
    dtype="float32",
    skip_tokenizer_init=True,
    max_model_len=512,
    max_num_seqs=8,
    kv_cache_memory_bytes=64 << 20,
    disable_log_stats=False,
)
# Compilation, graphs and the extensible cache stay as vLLM has them. For a model with no cache,
# it wants its share of the GPU free.
ON_GPU = dict(
    dtype="bfloat16",
    kv_cache_memory_bytes=None,
    gpu_memory_utilization=0.05,
    worker_cls="tests.engine.workers.Neighbour",
)
# Over those, for a quick start: a cache of fixed size, and no kernel compiled before its first use.
QUICK = dict(kv_cache_memory_bytes=256 << 20, kernel_config=dict(enable_jit_warmup=False))


@dataclass
class Result:
    tokens: list[int]
    logprobs: list[float]
    cached: int


@dataclass
class Run:
    rounds: list = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    steps: list[list[int]] = field(default_factory=list)  # The query lengths of each plan.
    preemptions: int = 0
    accepted_drafts: int = 0
    capacity: int = 0
    layout: str = ""
    launches: int = 0
    modes: tuple = ()  # Of compilation and of graphs, and whether the cache is extensible.
    plans: list[set[str]] = field(default_factory=list)  # As printed, for each round of `serve`.


@contextmanager
def engine(model, run, variables=None, **options):
    from vllm import LLM
    from vllm.distributed import cleanup_dist_env_and_memory
    from vllm.model_executor.models import registry

    from vllm_plugin.engine.metadata import QuireMetadataBuilder

    build = QuireMetadataBuilder.build

    def record_step(*args, **kwargs):
        metadata = build(*args, **kwargs)
        for plan in metadata.plans.values():
            if plan.batch.cu_seqlens_q.is_cpu:
                run.steps.append(plan.batch.cu_seqlens_q.diff().tolist())
        return metadata

    def record_line(record):  # A filter, because the first engine resets every handler.
        run.log.append(record.getMessage())
        return True

    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, variables or {}))
        stack.enter_context(mock.patch.object(QuireMetadataBuilder, "build", record_step))
        quire_logger = logging.getLogger("vllm.quire")
        stack.enter_context(mock.patch.object(quire_logger, "filters", [record_line]))
        # vLLM would import itself again, in another process, to inspect each new architecture.
        stack.enter_context(mock.patch.object(registry, "_run_in_subprocess", lambda job: job()))
        stack.callback(cleanup_dist_env_and_memory)
        llm = LLM(str(model), **DEFAULTS | options)
        stack.callback(llm.llm_engine.engine_core.shutdown)
        yield llm
        cache = llm.llm_engine.vllm_config.cache_config
        run.capacity, run.layout = cache.num_gpu_blocks * cache.block_size, cache.kv_cache_layout
        compilation = llm.llm_engine.vllm_config.compilation_config
        graphs = compilation.cudagraph_mode.name
        run.modes = compilation.mode.name, graphs, cache.enable_extensible_kv_cache
        counters = {metric.name: metric for metric in llm.get_metrics()}
        run.preemptions = counters["vllm:num_preemptions"].value
        if accepted := counters.get("vllm:spec_decode_num_accepted_tokens"):
            run.accepted_drafts = accepted.value


def generate(model, *rounds, tokens=12, prepare=None, **options):
    """Greedy continuations of each round's prompts, on one engine that `prepare` sees first."""
    from vllm import SamplingParams

    run = Run()
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    with engine(model, run, **options) as llm:
        if prepare:
            prepare(llm)
        for prompts in rounds:
            outputs = llm.generate(
                [{"prompt_token_ids": p} for p in prompts], greedy, use_tqdm=False
            )
            run.rounds.append([result(output) for output in outputs])
    return run


def serve(model, *rounds, **options):
    """Each round is prompts and their sampling settings. Its entry has a result for each sample."""
    from vllm import SamplingParams

    run = Run()
    with engine(model, run, **options) as llm:
        builder = type(builders(llm)[0])
        build = builder.build

        def record_plans(*args, **kwargs):
            metadata = build(*args, **kwargs)
            # A latent step has one plan at most, and another backend's has none.
            plans = *getattr(metadata, "plans", {}).values(), getattr(metadata, "plan", None)
            run.plans[-1].update(str(plan) for plan in plans if plan is not None)
            return metadata

        with mock.patch.object(builder, "build", record_plans):
            for prompts, settings in rounds:
                run.plans.append(set())
                inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
                sampling = SamplingParams(ignore_eos=True, logprobs=0, **settings)
                outputs = llm.generate(inputs, sampling, use_tqdm=False)
                samples = range(sampling.n)
                run.rounds.append([result(output, n) for output in outputs for n in samples])
    return run


def load_scales(k_scale, v_scale, llm):
    """As a calibrated checkpoint leaves them: one number, or one for each KV head."""
    import torch

    for layer in llm.llm_engine.vllm_config.compilation_config.static_forward_context.values():
        layer._k_scale, layer._v_scale = torch.tensor(k_scale), torch.tensor(v_scale)


def worker(llm):
    return llm.llm_engine.model_executor.driver_worker.worker


def builders(llm):
    runner = worker(llm).model_runner
    return [group.get_metadata_builder() for groups in runner.attn_groups for group in groups]


def result(output, sample=0):
    chosen = output.outputs[sample]
    pairs = zip(chosen.token_ids, chosen.logprobs, strict=True)
    logprobs = [step[token].logprob for token, step in pairs]
    return Result(list(chosen.token_ids), logprobs, output.num_cached_tokens)


def generate_simulated(tier, *args, **options):
    from tests import simulator

    with simulator.installed(tier) as device:
        before = device.module.launch_count()
        run = generate(*args, variables={"QUIRE_NO_FALLBACK": "1"}, **options)
        run.launches = device.module.launch_count() - before
        device.raise_fault()
    return run


def embed(model, prompts, **options):
    """The last hidden state of every token."""
    from vllm.config import PoolerConfig

    pooler = PoolerConfig(task="token_embed", use_activation=False)
    options |= dict(runner="pooling", pooler_config=pooler, skip_tokenizer_init=False)
    with engine(model, Run(), **options) as llm:
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        outputs = llm.encode(inputs, pooling_task="token_embed", use_tqdm=False)
    return [output.outputs.data.tolist() for output in outputs]


def transcribe(model, audios, prompt, tokens, **options):
    from vllm import SamplingParams

    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    inputs = [
        {
            "encoder_prompt": {"prompt": "", "multi_modal_data": {"audio": (audio, 16000)}},
            "decoder_prompt": {"prompt_token_ids": prompt},
        }
        for audio in audios
    ]
    with engine(model, Run(), skip_tokenizer_init=False, max_model_len=448, **options) as llm:
        return [result(output) for output in llm.generate(inputs, greedy, use_tqdm=False)]


def look(model, requests, tokens=6, **options):
    """Each request is tokens and images. The run's one round has each prompt, as vLLM expands it,
    and its result."""
    from vllm import SamplingParams

    run = Run()
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    inputs = [
        {"prompt_token_ids": ids} | ({"multi_modal_data": {"image": images}} if images else {})
        for ids, images in requests
    ]
    with engine(model, run, skip_tokenizer_init=False, **options) as llm:
        outputs = llm.generate(inputs, greedy, use_tqdm=False)
    run.rounds.append([(output.prompt_token_ids, result(output)) for output in outputs])
    return run


def sample(model, prompt, *settings):
    """The tokens for one prompt under each of the sampling settings, in one batch."""
    from vllm import SamplingParams

    with engine(model, Run()) as llm:
        inputs = [{"prompt_token_ids": prompt}] * len(settings)
        outputs = llm.generate(inputs, [SamplingParams(**s) for s in settings], use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def score(model, prompt, **options):
    """The log-probability of each token of a prompt, after the first."""
    from vllm import SamplingParams

    with engine(model, Run(), **options) as llm:
        settings = SamplingParams(max_tokens=1, prompt_logprobs=0)
        (output,) = llm.generate([{"prompt_token_ids": prompt}], settings, use_tqdm=False)
    pairs = zip(prompt[1:], output.prompt_logprobs[1:], strict=True)
    return [step[token].logprob for token, step in pairs]


def endure(model, prompts, rounds, **options):
    """Serves the prompts again and again, cancelling a third of them midway. A round's entry is
    the finished requests' (prompt, result), the number cancelled, and the GPU memory in use."""
    import random

    import torch
    from vllm import SamplingParams

    run, draw = Run(), random.Random(0)
    with engine(model, run, **options) as llm:
        core = llm.llm_engine
        for number in range(rounds):
            names = {f"{number}-{index}": prompt for index, prompt in enumerate(prompts)}
            doomed = {name: draw.randint(1, 15) for name in draw.sample([*names], len(names) // 3)}
            for name, prompt in names.items():
                tokens = draw.randint(16, 64)
                greedy = SamplingParams(
                    temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0
                )
                core.add_request(name, {"prompt_token_ids": prompt}, greedy)
            finished = []
            while core.has_unfinished_requests():
                for output in core.step():
                    name = output.request_id
                    if output.finished:
                        finished.append((names[name], result(output)))
                    elif len(output.outputs[0].token_ids) >= doomed.get(name, 1 << 30):
                        core.abort_request([name])
            torch.cuda.synchronize()
            run.rounds.append((finished, len(names) - len(finished), torch.cuda.memory_allocated()))
    return run
