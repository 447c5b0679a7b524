"""The engine on a GPU, with CUDA graphs and fallback forbidden. QUIRE_TEST_MODEL may name a
local folder of SmolLM2-135M-Instruct, and QUIRE_TEST_WHISPER one of a Whisper model."""

from pydoc_data.topics import topics

import numpy as np
import pytest
import torch
import transformers as hf

from . import jobs, models

# vLLM wants that share of the GPU free, although the size of the cache is given.
BF16 = dict(dtype="bfloat16", gpu_memory_utilization=0.02, kv_cache_memory_bytes=1 << 30)
TEXT = "The quick brown fox jumps over the lazy dog, and the dog sleeps on. "


def beside_triton(on_gpu, folder, model, prompts, **options):
    """Quire's run, once it has proved about as close to float32 as vLLM's Triton backend."""
    runs = [
        on_gpu(jobs.generate, folder, prompts, attention_backend=backend, **BF16 | options)
        for backend in ("QUIRE", "TRITON_ATTN")
    ]
    ours, theirs = (models.logprob_error(model, prompts, run.rounds[0]) for run in runs)
    print(f"mean log-probability error: Quire {ours:.4f}, Triton {theirs:.4f}")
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
    for backend in ("QUIRE", "TRITON_ATTN"):
        states = on_gpu(jobs.embed, folder, prompts, attention_backend=backend, **BF16)
        errors.append((torch.cat([*map(torch.tensor, states)]) - expected).norm(dim=1).max())
    assert errors[0] < 2 * errors[1]


def test_whisper(on_gpu, whisper):
    audios, prompt, decoders = models.hearing(whisper)
    errors = []
    for backend in ("QUIRE", "TRITON_ATTN"):
        options = BF16 | dict(attention_backend=backend)
        results = on_gpu(jobs.transcribe, whisper, audios, prompt, 16, **options)
        pairs = zip(decoders, results, strict=True)
        errors.append(np.mean([models.logprob_error(d, [prompt], [r]) for d, r in pairs]))
    assert errors[0] < 2 * errors[1]


def test_real_text_scores_as_with_flash_attention(on_gpu, real_model):
    text = topics["specialnames"]
    prompt = hf.AutoTokenizer.from_pretrained(real_model)(text).input_ids[:2000]
    options = BF16 | dict(max_model_len=2048, max_num_batched_tokens=512, enforce_eager=True)
    flash, ours, triton = (
        torch.tensor(on_gpu(jobs.score, real_model, prompt, attention_backend=backend, **options))
        for backend in ("FLASH_ATTN", "QUIRE", "TRITON_ATTN")
    )
    ours, triton = (float((each - flash).abs().mean()) for each in (ours, triton))
    print(f"mean distance from FLASH_ATTN: Quire {ours:.4f}, Triton {triton:.4f}")
    assert ours < 1.25 * triton


def test_load_with_preemption_cached_prefixes_and_cancellations(on_gpu, saved):
    folder, model = saved("qwen")
    stems, tails = models.prompts(40, 130, 250), models.prompts(*range(1, 97), seed=1)
    prompts = [stems[index % 3] + tail for index, tail in enumerate(tails)]
    small = dict(block_size=16, num_gpu_blocks_override=100, max_num_batched_tokens=128)
    options = BF16 | small | dict(attention_backend="QUIRE", max_num_seqs=32)
    run = on_gpu(jobs.endure, folder, prompts, 12, **options)
    finished, cancelled, memory = zip(*run.rounds, strict=True)
    print(f"{run.preemptions} preemptions, {sum(cancelled)} cancelled, bytes {memory}")
    assert run.preemptions > 0
    assert set(cancelled) == {32}
    assert any(result.cached for _, result in finished[0])
    assert max(memory[2:]) <= max(memory[:2])
    for prompt, result in finished[0] + finished[-1]:
        assert models.logprob_error(model, [prompt], [result]) < 0.05


@pytest.mark.parametrize("mode", ["NONE", "PIECEWISE", "FULL_AND_PIECEWISE", "FULL"])
def test_graph_modes(on_gpu, real, mode):
    graphs = {"cudagraph_mode": mode}
    beside_triton(on_gpu, *real, compilation_config=graphs, max_num_batched_tokens=128, tokens=32)


def test_ngram_speculation(on_gpu, real):
    ngram = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=3)
    assert beside_triton(on_gpu, *real, speculative_config=ngram, tokens=32).accepted_drafts > 0


def test_preemption(on_gpu, real):
    small = dict(block_size=16, num_gpu_blocks_override=36)
    assert beside_triton(on_gpu, *real, tokens=128, **small).preemptions > 0


@pytest.mark.parametrize("cache", ["fp8", "fp8_e5m2", "nvfp4"])
def test_quantised_cache(on_gpu, real, cache):
    """The kernels lose no more than PyTorch does over the same format."""
    folder, model, prompts = real
    options = BF16 | dict(attention_backend="QUIRE", kv_cache_dtype=cache, tokens=32)
    in_torch = {"QUIRE_TIER": "torch", "QUIRE_NO_FALLBACK": "0"}
    fallback = dict(variables=in_torch, enforce_eager=True)
    runs = [on_gpu(jobs.generate, folder, prompts, **options, **more) for more in ({}, fallback)]
    kernels, pytorch = (models.logprob_error(model, prompts, run.rounds[0]) for run in runs)
    print(f"mean log-probability error: kernels {kernels:.4f}, PyTorch {pytorch:.4f}")
    assert kernels < 2 * pytorch


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tensor_parallel(on_gpu, saved):
    beside_triton(on_gpu, *saved("llama"), models.prompts(70, 9), tensor_parallel_size=2)
