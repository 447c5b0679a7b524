"""Numbers as callers give them."""

import numpy as np
import pytest
import torch

from tests.cases import Case, Layer
from vllm_plugin import (
    flash_attn_varlen_func,
    get_scheduler_metadata,
    plan_attention,
    run_attention,
)
from vllm_plugin.api import varlen

CASE = Case([(1, 100), (20, 50)], (4, 2))


@pytest.mark.parametrize("kind", ["tensor", "numpy"])
def test_lengths_may_be_tensors_or_numpy_numbers(tier, kind):
    def given(number):
        return (
            torch.tensor(number, device=tier.place) if kind == "tensor" else np.array([number])[0]
        )

    layer = Layer(CASE.but(window=(30, -1), softcap=4.0, scale=0.125), tier.place)
    arguments = layer.flash_arguments()
    for name in ("max_seqlen_q", "max_seqlen_k", "num_splits", "softcap", "softmax_scale"):
        arguments[name] = given(arguments[name])
    window = arguments["window_size"] = given(30), given(-1)
    metadata = get_scheduler_metadata(
        *map(given, (2, 20, 100, 4, 2, 128)),
        arguments["seqused_k"],
        cu_seqlens_q=arguments["cu_seqlens_q"],
        page_size=given(16),
        causal=True,
        window_size=window,
    )
    with tier.serving():
        layer.assert_right(flash_attn_varlen_func(**arguments, scheduler_metadata=metadata))
    with tier.serving():
        plan = plan_attention(layer.spec, **layer.lengths | {"max_seqlen_q": given(20)})
        layer.assert_right(*run_attention(plan, **layer.tensors))


@pytest.mark.parametrize("causal", [False, True])
def test_a_negative_window_or_softcap_means_none(tier, causal):
    layer = Layer(CASE.but(causal=causal), tier.place)
    off = {"window_size": (-2, -2), "softcap": -1}
    with tier.serving():
        layer.assert_right(flash_attn_varlen_func(**layer.flash_arguments() | off))
    assert layer.case.but(window=[-7, -2]).spec == layer.spec


def test_a_schedule_names_its_own_arguments():
    with pytest.raises(ValueError, match="headdim is 100"):
        get_scheduler_metadata(1, 1, 9, 4, 2, 100, torch.ones(1).int())


def test_batch_invariance_is_read_at_every_call(torch_tier, monkeypatch):
    seen = []

    def run(plan, *tensors, **options):
        seen.append(plan.spec.batch_invariant)
        return run_attention(plan, *tensors, **options)

    monkeypatch.setattr(varlen, "run_attention", run)
    for value in "010":
        monkeypatch.setenv("VLLM_BATCH_INVARIANT", value)
        flash_attn_varlen_func(**Layer(CASE, "cpu").flash_arguments())
    assert seen == [False, True, False]
