"""The engine on a GPU, with fallback forbidden, and with vLLM's default torch.compile, CUDA graphs
and extensible cache. QUIRE_TEST_MODEL may name a local folder of SmolLM2-135M-Instruct, and
QUIRE_TEST_WHISPER one of a Whisper model."""

from functools import partial
from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers as hf

from . import jobs, models

TEXT = "The quick brown fox jumps over the lazy dog, and the dog sleeps on. "
PAIR = ("QUIRE", "TRITON_ATTN")


def with_each(backends, job, *args, **options):
    return [partial(job, *args, attention_backend=b, **jobs.ON_GPU | options) for b in backends]


def cache_of(blocks):
    return dict(block_size=16, variables={"TEST_CACHE_BLOCKS": str(blocks)})


def beside_triton(on_gpu, folder, model, prompts, **options):
    """Quire's run, once it has proved about as close to float32 as vLLM's Triton backend."""
    runs = on_gpu(*with_each(PAIR, jobs.generate, folder, prompts, **options))
    ours, theirs = (models.logprob_error(model, prompts, run.rounds[0]) for run in runs)
    print(f"mean log-probability error: Quire {ours:.4f}, Triton {theirs:.4f}", *runs[0].log)
    assert ours < 2 * theirs
    return runs[0]


@pytest.fixture
def real(on_gpu, real_model):
    tokens = hf.AutoTokenizer.from_pretrained(real_model)(TEXT * 30).input_ids
    model = hf.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    return real_model, model, [tokens[:length] for length in (5, 60, 61, 300)]


@pytest.mark.parametrize("style", models.DECODERS)
def test_styles(on_gpu, saved, style):
    beside_triton(on_gpu, *saved(style), models.prompts(1, 23, 150), max_num_batched_tokens=64)


def test_bert(on_gpu, saved):
    folder, model = saved("bert")
    prompts = models.prompts(3, 70, 41)
    expected = torch.cat([model(torch.tensor([p])).last_hidden_state[0] for p in prompts])
    errors = []
    for states in on_gpu(*with_each(PAIR, jobs.embed, folder, prompts)):
        errors.append((torch.cat([*map(torch.tensor, states)]) - expected).norm(dim=1).max())
    assert errors[0] < 2 * errors[1]


def test_whisper(on_gpu, whisper):
    audios, prompt, decoders = models.hearing(whisper)
    errors = []
    for results in on_gpu(*with_each(PAIR, jobs.transcribe, whisper, audios, prompt, 16)):
        pairs = zip(decoders, results, strict=True)
        errors.append(np.mean([models.logprob_error(d, [prompt], [r]) for d, r in pairs]))
    assert errors[0] < 2 * errors[1]


def test_real_text_scores_as_with_flash_attention(on_gpu, real_model):
    text = topics["specialnames"]
    prompt = hf.AutoTokenizer.from_pretrained(real_model)(text).input_ids[:2000]
    options = dict(max_model_len=2048, max_num_batched_tokens=512)
    scores = on_gpu(*with_each(("FLASH_ATTN", *PAIR), jobs.score, real_model, prompt, **options))
    flash, ours, triton = map(torch.tensor, scores)
    ours, triton = (float((each - flash).abs().mean()) for each in (ours, triton))
    print(f"mean distance from FLASH_ATTN: Quire {ours:.4f}, Triton {triton:.4f}")
    assert ours < 1.25 * triton


def test_load_with_preemption_cached_prefixes_and_cancellations(on_gpu, saved):
    folder, model = saved("qwen")
    stems, tails = models.prompts(40, 130, 250), models.prompts(*range(1, 97), seed=1)
    prompts = [stems[index % 3] + tail for index, tail in enumerate(tails)]
    options = cache_of(100) | dict(max_num_batched_tokens=128, max_num_seqs=32)
    (run,) = on_gpu(*with_each(["QUIRE"], jobs.endure, folder, prompts, 12, **options))
    finished, cancelled, memory = zip(*run.rounds, strict=True)
    print(f"{run.preemptions} preemptions, {sum(cancelled)} cancelled, bytes {memory}")
    assert run.preemptions > 0
    assert set(cancelled) == {32}
    assert any(result.cached for _, result in finished[0])
    assert max(memory[2:]) <= max(memory[:2])
    for prompt, result in finished[0] + finished[-1]:
        assert models.logprob_error(model, [prompt], [result]) < 0.05


def test_defaults_compile_capture_and_extend_the_cache_without_a_fault(on_gpu, real):
    run = beside_triton(on_gpu, *real, max_num_batched_tokens=128, tokens=32)
    assert run.modes == ("VLLM_COMPILE", "FULL_AND_PIECEWISE", True)
    (line,) = run.log
    assert "serves 30 of 30 attention layers" in line


@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL"])
def test_other_graph_modes(on_gpu, real, mode):
    graphs = {"cudagraph_mode": mode}
    beside_triton(on_gpu, *real, compilation_config=graphs, max_num_batched_tokens=128, tokens=32)


def test_ngram_speculation(on_gpu, real):
    ngram = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=3)
    assert beside_triton(on_gpu, *real, speculative_config=ngram, tokens=32).accepted_drafts > 0


def test_preemption(on_gpu, real):
    assert beside_triton(on_gpu, *real, tokens=128, **cache_of(36)).preemptions > 0


@pytest.mark.parametrize("cache", ["fp8", "fp8_e5m2", "nvfp4", "anchored"])
def test_quantised_cache(on_gpu, real, cache):
    """The kernels lose no more than PyTorch does over the same format."""
    folder, model, prompts = real
    (job,) = with_each(["QUIRE"], jobs.generate, folder, prompts, kv_cache_dtype=cache, tokens=32)
    in_torch = {"QUIRE_TIER": "torch", "QUIRE_NO_FALLBACK": "0"}
    runs = on_gpu(job, partial(job, variables=in_torch))
    kernels, pytorch = (models.logprob_error(model, prompts, run.rounds[0]) for run in runs)
    print(f"mean log-probability error: kernels {kernels:.4f}, PyTorch {pytorch:.4f}")
    assert kernels < 2 * pytorch


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_parallel(on_gpu, saved):
    beside_triton(on_gpu, *saved("llama"), models.prompts(70, 9), tensor_parallel_size=2)
