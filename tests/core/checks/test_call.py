"""Arguments that the host refuses, with a message that names them, before anything is written."""

import math

import pytest
import torch

from tests.cases import BF16, E4M3, FP16, NVFP4, Case, Layer
from tests.core.checks.spoiling import (
    every_other,
    given,
    padded_rows,
    refusals,
    shifted,
    spoiled,
    to,
)
from vllm_plugin import (
    flash_attn_varlen_func,
    run_attention,
)

CASE = Case([(1, 40), (20, 50)], (4, 2), alibi="head", sinks=True, descales="head")


@refusals(
    ("q", lambda q: q[0], r"q has shape \(4, 128\); it must be \(tokens, heads, head size\)"),
    ("q", lambda q: q[:, :3], "3 query heads over 2 KV heads"),
    ("q", lambda q: q[..., :64], r"q has shape \(21, 4, 64\); it must be \(21, 4, 128\)"),
    ("q", to(torch.float64), "q is torch.float64; allowed are"),
    ("q", to("meta"), "q is on meta"),
    ("q", every_other, "q has strides .* the last must be 1"),
    ("q", lambda q: q[:1].expand(2**24 + 1, -1, -1), "q has 16777217 tokens; at most 16777216"),
    ("k", to(FP16), "k is torch.float16; allowed are torch.bfloat16"),
    ("k", to(torch.float8_e4m3fnuz), "k is torch.float8_e4m3fnuz: the fnuz formats"),
    ("k", lambda k: k[:, :8], "block_size is 8; it must be a multiple of 16"),
    ("k", lambda k: k[..., :100], "k's head size is 100"),
    ("k", lambda k: k[0], r"k has shape .* \(pages, block size, KV heads, head size\)"),
    ("v", lambda v: v[1:], "v has shape"),
    ("v", to(E4M3), "v is torch.float8_e4m3fn; it must be torch.bfloat16"),
    ("v", given(None), "v is a NoneType; it must be a tensor"),
    ("out", lambda out: out[1:], "out has shape"),
    ("out", to(FP16), "out is torch.float16"),
    ("cu_seqlens_q", to(torch.int64), "cu_seqlens_q is torch.int64; it must be torch.int32"),
    ("cu_seqlens_q", every_other, "cu_seqlens_q has strides"),
    ("cu_seqlens_q", lambda cu: cu[:0], "cu_seqlens_q has 0 offsets"),
    ("cu_seqlens_q", lambda cu: cu.new_zeros(2**20 + 2), "at most 1048576"),
    ("cu_seqlens_q", given([0, 1, 21]), "cu_seqlens_q is a list; it must be a tensor"),
    ("seqused_k", lambda lengths: lengths[:1], r"seqused_k has shape \(1,\); it must be \(2,\)"),
    ("seqused_k", given(None), "paged keys need seqused_k"),
    ("cu_seqlens_k", given(torch.zeros(3)), "and no cu_seqlens_k"),
    ("block_table", to(torch.int64), "block_table is torch.int64"),
    ("block_table", lambda table: table[:1], "block_table has shape"),
    ("block_table", every_other, "block_table has strides"),
    (
        "block_scales",
        given((torch.zeros(1),) * 2),
        "block_scales are given, but k is torch.bfloat16",
    ),
    ("max_seqlen_q", given(-1), "max_seqlen_q is -1"),
    ("max_seqlen_q", given(torch.tensor(20.5)), "max_seqlen_q is 20.5; it must be an int"),
    ("max_seqlen_k", given(2**24 + 1), "max_seqlen_k is 16777217; it must be from 0 to 16777216"),
    ("num_splits", given(-1), "num_splits is -1"),
    ("softmax_scale", given(math.nan), "softmax_scale is nan"),
    ("softcap", given(math.nan), "softcap is nan"),
    ("softcap", given(None), "softcap is None; it must be a number"),
    ("window_size", given([4]), r"window_size is \[4\]"),
    ("window_size", given((1.5, 0)), r"window_size is \(1.5, 0\)"),
    ("window_size", given(4), "window_size is 4"),
    ("softmax_scale", given("1"), "softmax_scale is '1'"),
    ("alibi_slopes", lambda slopes: slopes[:3], r"alibi_slopes .* must broadcast to \(2, 4\)"),
    ("alibi_slopes", to(BF16), "alibi_slopes is torch.bfloat16; it must be torch.float32"),
    ("s_aux", lambda sinks: sinks[:2], "sinks has shape"),
    ("k_descale", given(0.5), "k_descale is a float; it must be a tensor"),
    ("fa_version", given(1), "fa_version is 1"),
)
def test_attention_refuses(tier, name, spoil, message):
    arguments = Layer(CASE, tier.place).flash_arguments()
    out = arguments["out"] = torch.full_like(arguments["q"], math.nan)
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_varlen_func(**spoiled(arguments, name, spoil))
    assert out.isnan().all()


@refusals(
    ("q", shifted, "q starts 2 bytes past a multiple of 16"),
    ("out", shifted, "out starts 2 bytes"),
    ("k", padded_rows, r"k has strides .* multiples of 8 \(16 bytes\)"),
)
def test_kernels_refuse_what_they_cannot_load(kernel_tier, name, spoil, message):
    arguments = Layer(CASE, kernel_tier.place).flash_arguments()
    arguments["out"] = torch.empty_like(arguments["q"])
    with pytest.raises(ValueError, match=message):
        flash_attn_varlen_func(**spoiled(arguments, name, spoil))


@refusals(
    ("block_scales", given(None), "means NVFP4 and needs block_scales"),
    ("block_scales", lambda pair: pair[0], "block_scales must be a pair"),
    ("block_scales", lambda pair: (pair[0], pair[1][..., :4]), r"block_scales\[1\] has shape"),
    ("block_scales", lambda pair: [s.view(torch.float8_e4m3fnuz) for s in pair], "e4m3fnuz"),
)
def test_nvfp4_refuses(tier, name, spoil, message):
    arguments = Layer(CASE.but(kv=NVFP4), tier.place).flash_arguments()
    with pytest.raises((ValueError, TypeError), match=message):
        flash_attn_varlen_func(**spoiled(arguments, name, spoil))


def test_a_call_must_fit_its_plan(tier):
    layer = Layer(CASE.but(sinks=False), tier.place)
    plan = layer.plan()
    for changes, message in (
        ({"sinks": torch.zeros(4, device=tier.place)}, "the plan's spec has sinks=False"),
        ({"block_table": None}, "block_table is missing"),
        ({"k": layer.tensors["k"].repeat(1, 2, 1, 1)}, "k has shape"),
    ):
        with pytest.raises(ValueError, match=message):
            run_attention(plan, **layer.tensors | changes)


@refusals(
    ("q", shifted, "q starts 2 bytes past a multiple of 16"),
    ("k", to(FP16), "k is torch.float16"),
    ("v", padded_rows, "v has strides"),
    ("block_table", lambda table: table[:1], "block_table has shape"),
    ("sinks", given([0.0] * 4), "sinks is a list"),
    ("softcap", given(math.nan), "softcap is nan"),
    ("softcap", given(None), "softcap is None; it must be a number"),
)
def test_a_good_layer_does_not_vouch_for_the_next(kernel_tier, name, spoil, message):
    layer = Layer(CASE, kernel_tier.place)
    plan = layer.plan()
    with kernel_tier.serving():
        run_attention(plan, **layer.tensors)
    with pytest.raises((ValueError, TypeError), match=message):
        run_attention(plan, **spoiled(layer.tensors, name, spoil))


def test_layers_of_one_layout_read_their_own_tensors(kernel_tier):
    case = CASE.but(kv=NVFP4, lse=True, q_dtype=E4M3)
    for layer in [Layer(case.but(seed=seed), kernel_tier.place) for seed in (1, 2)]:
        layer.assert_right(*layer.run(kernel_tier))
