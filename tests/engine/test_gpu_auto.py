"""QUIRE_AUTO on a GPU. All engines start side by side, once for the whole file."""

import fcntl
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

from . import jobs, models
from .conftest import _alone, _holding_the_gpu

PROMPTS = models.prompts(3, 70, 41)
SMALL = dict(
    enforce_eager=True,
    gpu_memory_utilization=0.03,
    max_num_batched_tokens=512,
    enable_prefix_caching=False,
    kernel_config=dict(enable_jit_warmup=False),
)
# The model's style and dtype, and why Quire leaves it to vLLM.
LEFT = {
    "float32": ("llama", "float32", "the kernels take bfloat16 and float16"),
    "head-size": ("bert-512", "bfloat16", "add the line 512,false,false"),
    "mamba": ("mamba", "float32", "the model has no attention layer"),
}


@dataclass
class Answer:
    log: list[str]
    backends: set[str]
    results: list  # A Result for each prompt or, from an encoder, its hidden states.


def answer(folder, encoder, dtype, variable):
    from vllm import SamplingParams
    from vllm.config import PoolerConfig

    run, inputs = jobs.Run(), [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    options = SMALL | dict(
        dtype=dtype, variables={"VLLM_ATTENTION_BACKEND": variable} if variable else {}
    )
    without_fa4 = nullcontext()
    if encoder:
        pooler = PoolerConfig(task="token_embed", use_activation=False)
        options |= dict(runner="pooling", pooler_config=pooler, skip_tokenizer_init=False)
        if torch.cuda.is_available():  # FlashAttention-4 would compile; vLLM then picks Triton.
            interface = "vllm.vllm_flash_attn.flash_attn_interface"
            without_fa4 = mock.patch(f"{interface}.FA4_AVAILABLE", False)
    with without_fa4, jobs.engine(folder, run, **options) as llm:
        layers = llm.llm_engine.vllm_config.compilation_config.static_forward_context.values()
        backends = {layer.get_attn_backend().get_name() for layer in layers}
        if encoder:
            outputs = llm.encode(inputs, pooling_task="token_embed", use_tqdm=False)
            results = [output.outputs.data.tolist() for output in outputs]
        else:
            greedy = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True, logprobs=0)
            results = [*map(jobs.result, llm.generate(inputs, greedy, use_tqdm=False))]
    return Answer(run.log, backends, results)


@pytest.fixture(scope="module")
def answers(common, saved, tmp_path_factory):
    """By case and variable, a future of the engine's answer."""
    cases = [("llama", "llama", "bfloat16", "QUIRE_AUTO")]
    for case, (style, dtype, _) in LEFT.items():
        cases += [(case, style, dtype, variable) for variable in ("QUIRE_AUTO", None)]
    # Tuning Mamba's kernels takes a minute, and two engines might not settle on the same ones.
    variables = common | {"QUIRE_NO_FALLBACK": "1", "VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}
    for _ in _holding_the_gpu(tmp_path_factory, fcntl.LOCK_SH):
        folders, futures = {style: saved(style)[0] for _, style, *_ in cases}, {}
        with ThreadPoolExecutor(len(cases)) as threads:
            for case, style, dtype, variable in cases:
                own = variables | {"VLLM_CACHE_ROOT": str(tmp_path_factory.mktemp("cache"))}
                job = answer, folders[style], style == "bert-512", dtype, variable
                futures[case, variable] = threads.submit(_alone, own, *job)
    return futures


def test_a_llama_runs_on_quires_kernels(answers, saved):
    found = answers["llama", "QUIRE_AUTO"].result()
    print(*found.log, sep="\n")
    assert found.log[0].startswith("QUIRE_AUTO chooses Quire")
    assert "serves 2 of 2 attention layers with prefill kernel" in found.log[1]
    assert found.backends == {"QUIRE"}
    assert models.logprob_error(saved("llama")[1], PROMPTS, found.results) < 0.05


@pytest.mark.parametrize("case", LEFT)
def test_what_quire_does_not_serve_answers_as_without_it(answers, case):
    auto, plain = (answers[case, variable].result() for variable in ("QUIRE_AUTO", None))
    print(*auto.log, auto.backends, sep="\n")
    (line,) = auto.log
    assert line.startswith("QUIRE_AUTO chooses vLLM's default backend") and LEFT[case][2] in line
    assert plain.log == []
    assert auto.backends == plain.backends and "QUIRE" not in auto.backends
    assert auto.results == plain.results
