"""Drafters with their own weights on a GPU, with fallback forbidden. Each test has one engine."""

from copy import deepcopy

import pytest
import torch

from . import drafters, jobs, models
from .test_gpu import with_each

# Five requests leave padding in a graph for eight, and the longest comes in chunks.
LENGTHS, OPTIONS = (2, 5, 14, 61, 150), dict(max_num_batched_tokens=96)
# Rounding only swaps logits that nearly tie: within so many of its mean errors, or about 0.15.
# A token at random lies 3 below the best.
NEAR_TIE = 16


@pytest.fixture
def drafting(on_gpu, tmp_path):
    """Runs a style, checks what holds for all, and returns the pair, the run and its drafts."""

    def check(style, layers, **options):
        pair, prompts = drafters.Pair(style, tmp_path), models.prompts(*LENGTHS)
        options = OPTIONS | pair.options | options
        ((run, drafts),) = on_gpu(
            *with_each(["QUIRE"], drafters.generate, pair.folder, prompts, **options)
        )
        (results,), regrets = run.rounds, pair.regrets(drafts)
        error = models.logprob_error(pair.model, prompts, results)
        rounded = deepcopy(pair.model).bfloat16()
        yardstick = models.rounding_error(pair.model, rounded, prompts, results)
        print(*run.log, run.modes, sep="\n")
        print(f"mean log-probability error: Quire {error:.4f}, bfloat16 {yardstick:.4f}")
        print(f"{regrets.numel()} drafts, {run.accepted_drafts} accepted")
        print(f"{int((regrets > 0).sum())} differ from float32's, by up to {regrets.max():.3f}")

        assert any(f"serves {layers} of {layers} attention layers with" in x for x in run.log)
        assert not any("fallback" in line for line in run.log)
        assert error < 2 * yardstick
        assert regrets.max() < NEAR_TIE * yardstick
        assert any(draft.replayed for draft in drafts)
        return pair, run, drafts

    return check


def assert_some_accepted_and_some_not(_, run, drafts):
    assert 0 < run.accepted_drafts < drafters.DRAFTS * len(drafts)


def test_eagle(drafting):
    assert_some_accepted_and_some_not(*drafting("eagle", 3))


def test_dflash_sees_ahead(drafting):
    pair, _, drafts = drafting("dflash", 3, **jobs.QUICK)
    assert pair.regrets(drafts, causal=True).sum() > 3 * pair.regrets(drafts).sum()


def test_mtp_of_a_hybrid_model(drafting, monkeypatch):
    # Tuning the kernels of linear attention would compile dozens of variants of them.
    monkeypatch.setenv("VLLM_TRITON_FORCE_FIRST_CONFIG", "1")
    options = jobs.QUICK | dict(gdn_prefill_backend="triton", enable_prefix_caching=False)
    assert_some_accepted_and_some_not(*drafting("hybrid-mtp", 2, **options))


def test_mtp_of_a_dense_latent_model(drafting):
    assert_some_accepted_and_some_not(*drafting("latent-mtp", 3, **jobs.QUICK))


def test_mtp_of_a_sparse_model(drafting):
    if torch.cuda.get_device_capability()[0] < 9:
        pytest.skip("vLLM's indexer needs a GPU of compute capability 9.0 or more")
    assert_some_accepted_and_some_not(*drafting("sparse-mtp", 3, **jobs.QUICK))
