"""Latent models on a GPU, with fallback forbidden, beside the backend that vLLM would choose."""

from functools import partial

import pytest
import torch

from . import jobs, models
from .test_gpu import with_each

OPTIONS = dict(max_model_len=4096, max_num_batched_tokens=1024, tokens=24)
# The longest has chunks, and more keys than a sparse layer chooses.
LENGTHS = (1, 23, 150, 1500, 2600)


@pytest.fixture
def sparse(saved):
    if not torch.cuda.is_available() or torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("vLLM's indexer needs a GPU of compute capability 9.0 or more")
    return saved("glm-sparse-wide")


def beside_vllm(on_gpu, folder, model, prompts, **options):
    """Quire's run, once it has proved about as close to float32 as vLLM's own backend."""
    runs = on_gpu(*with_each(("QUIRE", None), jobs.generate, folder, prompts, **OPTIONS | options))
    ours, theirs = (models.logprob_error(model, prompts, run.rounds[0]) for run in runs)
    print(f"mean log-probability error: Quire {ours:.4f}, vLLM {theirs:.4f}", *runs[0].log)
    assert ours < 2 * theirs
    layers = model.config.num_hidden_layers
    assert any(f"serves {layers} of {layers} attention layers with" in x for x in runs[0].log)
    return runs[0]


@pytest.mark.parametrize("cache", ["auto", "fp8"])
def test_dense(on_gpu, saved, cache):
    prompts = models.prompts(*LENGTHS)
    run = beside_vllm(on_gpu, *saved("deepseek-wide"), prompts, kv_cache_dtype=cache)
    assert run.modes[1:] == ("FULL_AND_PIECEWISE", True)


@pytest.mark.parametrize("cache", ["auto", "fp8_ds_mla"])
def test_sparse(on_gpu, sparse, cache):
    run = beside_vllm(on_gpu, *sparse, models.prompts(*LENGTHS), kv_cache_dtype=cache)
    assert run.modes[1].startswith("FULL")


def test_dense_drafts(on_gpu, saved):
    """Each prompt has every token, so that whichever comes next has a draft."""
    ngram = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_min=1, prompt_lookup_max=3)
    prompts = [[*range(models.VOCABULARY), *tail] for tail in models.prompts(1, 40, 300)]
    beside_vllm(on_gpu, *saved("deepseek-wide"), prompts, speculative_config=ngram)


def test_a_dense_prefix_is_read_once(on_gpu, saved):
    folder, model = saved("deepseek-wide")
    (stem,) = models.prompts(3900)
    prompts = [stem + tail for tail in models.prompts(*range(1, 65), seed=1)]
    greedy = dict(temperature=0, max_tokens=16)
    rounds = ([stem], greedy), (prompts, greedy)
    options = dict(max_model_len=4096, max_num_seqs=64)
    (job,) = with_each(["QUIRE"], jobs.serve, folder, *rounds, **options)
    runs = on_gpu(job, partial(job, variables={"QUIRE_SHARE_PREFIXES": "0"}))
    shared = [any("shared by" in plan for plan in run.plans[1]) for run in runs]
    assert shared == [True, False]
    errors = [models.logprob_error(model, prompts[::16], run.rounds[1][::16]) for run in runs]
    assert errors[0] < 2 * errors[1]
