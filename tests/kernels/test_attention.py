"""Shapes and features against the oracle, the same on every tier."""

import math
from unittest import mock

import pytest
import torch

from tests import oracle
from tests.cases import BF16, E4M3, FP16, FP32, NVFP4, Case, Layer, constant, label
from vllm_plugin import merge_attn_states
from vllm_plugin.runtime import launch

MIXED = [(1, 1328), (5, 18), (129, 463)]
DECODES = [(1, 523), (1, 37), (1, 2011)]
# One of each: decode, speculative decode, a chunk over a context, a whole prompt, an empty one.
EVERY_KIND = [(1, 300), (3, 141), (37, 200), (0, 0), (70, 70), (1, 1)]


@pytest.mark.parametrize("requests", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("block_size", [16, 32, 64, 512])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
@pytest.mark.parametrize("head_size", [64, 128])
def test_mixed_lengths_are_right_at_each_block_size(tier, requests, block_size, dtype, head_size):
    heads = tier.size((32, 8), (4, 2))
    Case(requests, heads, head_size, dtype=dtype, block_size=block_size).check(tier)


@pytest.mark.parametrize("requests", [MIXED, DECODES], ids=["mixed", "decodes"])
@pytest.mark.parametrize("heads", [(1, 1), (4, 4), (8, 2), (16, 2), (9, 3)], ids=label)
def test_each_head_count_is_right(tier, requests, heads):
    Case(requests, heads, head_size=64, block_size=64).check(tier)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_keys_without_pages_are_right(tier, causal, dtype):
    case = Case([(1, 150), (5, 18), (129, 263)], (4, 2), dtype=dtype, block_size=None)
    case.but(causal=causal, lse=True).check(tier)


FEATURES = [
    {},
    {"causal": False},
    {"window": (0, -1)},
    {"window": (45, -1)},
    {"window": (45, 9)},
    {"causal": False, "window": (20, 7)},
    {"causal": False, "window": (-1, 3)},
    {"causal": False, "window": (33, -1)},
    {"causal": False, "window": (-1, 0)},
    {"window": (2**31 - 1, -1)},
    {"sinks": True},
    {"sinks": -math.inf},
    {"softcap": 1.5},
    {"alibi": "head"},
    {"alibi": "request", "causal": False},
    {"scale": 0.31},
    {"padding": 5, "sinks": True},
    {"window": (70, -1), "sinks": True, "softcap": 4.0, "alibi": "head", "num_splits": 3},
]


@pytest.mark.parametrize("block_size", [16, 64, None])
@pytest.mark.parametrize("features", FEATURES, ids=label)
def test_each_feature_is_right_in_a_mixed_step(tier, features, block_size):
    Case(EVERY_KIND, (4, 2), block_size=block_size, lse=True, **features).check(tier)


@pytest.mark.parametrize("features", FEATURES, ids=label)
def test_each_feature_is_right_in_a_step_of_decodes(tier, features):
    Case([(1, 700), (1, 46), (0, 9), (1, 1)], lse=True, **features).check(tier)


@pytest.mark.parametrize("features", FEATURES, ids=label)
def test_the_fallback_is_right_in_float32(torch_tier, features):
    Case([*EVERY_KIND, (700, 4500)], (4, 2), 32, dtype=FP32, lse=True, **features).check(torch_tier)


@pytest.mark.parametrize(
    "sizes",
    [(size, size) for size in (8, 40, 64, 80, 96, 120, 192, 256, 320, 512)]
    + [(192, 128), (64, 128)],
    ids=label,
)
def test_all_head_sizes_are_right(tier, sizes):
    Case([(1, 200), (2, 77), (67, 130)], (4, 2), *sizes, block_size=64, lse=True).check(tier)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("size_v", "columns"), [(128, 128), (72, 128), (136, 192)])
def test_latent_prompts_take_the_narrowest_sums_that_hold_them(tier, causal, size_v, columns):
    requests = [(1, 90), (150, 150), (20, 700), *tier.size([(2000, 3000), (64, 9000)], [])]
    case = Case(requests, (2, 2), 192, size_v, block_size=None, causal=causal, lse=True)
    if tier.device.hopper:
        assert tier.device.select(case.spec, 150).prefill.columns == columns
    case.check(tier)


@pytest.mark.parametrize(
    "features",
    [{}, dict(window=(70, -1), sinks=True, dtype=FP16, block_size=48), dict(head_size_v=128)],
    ids=label,
)
def test_head_size_512_over_several_rounds_of_pieces(tier, features):
    requests = [(1, 90), (33, 33), (70, 200), *tier.size([(2000, 3000)], [])]
    Case(requests, (8, 2), 512, lse=True, **features).check(tier)


@pytest.mark.parametrize("block_size", [48, 80, 528, 1056])
def test_odd_block_sizes_of_hybrid_models(tier, block_size):
    Case([(1, 1200), (40, 1100)], (4, 2), 64, block_size=block_size).check(tier)


@pytest.mark.parametrize("layout", ["token", "head", "fused"])
@pytest.mark.parametrize("block_size", [16, 64, None])
def test_each_cache_layout_is_right(tier, layout, block_size):
    Case([(1, 200), (40, 150)], (4, 2), block_size=block_size, layout=layout).check(tier)


@pytest.mark.parametrize("block_size", [16, None])
@pytest.mark.parametrize("features", [{}, {"causal": False}, {"sinks": True}], ids=label)
def test_more_queries_than_keys(tier, features, block_size):
    """Cross attention, and causal rows that see nothing."""
    case = Case([(5, 2), (2, 1), (150, 9), (3, 0), (40, 0)], (4, 2), block_size=block_size)
    case.but(lse=True, **features).check(tier)


@pytest.mark.parametrize("queries", [[2] * 3, [8] * 3, [16] * 3, [1, 16, 7], [17, 1, 4]], ids=label)
@pytest.mark.parametrize("heads", [(2, 2), (8, 2)], ids=label)
def test_speculative_decodes_are_right(tier, queries, heads):
    Case(list(zip(queries, (600, 64, 131), strict=True)), heads, block_size=64).check(tier)


@pytest.mark.parametrize("queries", [17, 32, 33, 100])
def test_long_queries_are_right_beside_a_decode_tile_of_32_tokens(kernel_tier, queries):
    """With only that tile compiled, at a GQA ratio of 1."""
    device = kernel_tier.device
    wide = [k for k in device.kernels if getattr(k.variant, "qgroup", 32) == 32]
    case = Case([(queries, 300), (1, 40)], (2, 2), block_size=32, window=(20, -1))
    launch._cached_launcher.cache_clear()
    with mock.patch.dict(vars(device), kernels=tuple(wide)):
        case.check(kernel_tier)
    launch._cached_launcher.cache_clear()


def test_scores_far_from_zero_are_right(tier):
    """Scores run over hundreds and rise with the key, so every tile moves the maximum."""

    def rising(keys, heads, size):
        return torch.linspace(-20, 20, keys)[:, None, None] + torch.randn(keys, heads, size)

    torch.manual_seed(0)
    case = Case([(1, 900), (33, 400)], (4, 2), q=torch.rand, k=rising, lse=True)
    case.check(tier)


@pytest.mark.parametrize(
    ("dtype", "size"), [(FP16, 3584), (FP16, 65504), (BF16, 3584), (BF16, 1e17)], ids=label
)
@pytest.mark.parametrize("sign", [1, -1])
def test_equal_huge_scores_average_the_values(tier, dtype, size, sign):
    case = Case([(1, 300), (40, 90)], dtype=dtype, q=constant(size), k=constant(sign * size))
    out, _ = Layer(case.but(v=constant(1)), tier.place).run(tier)
    oracle.assert_rows_close(out, torch.ones_like(out, dtype=torch.float64))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_one_huge_score_takes_all_the_weight_of_its_own_row(tier, dtype):
    """It comes after ordinary tiles, and in a tile whose other rows stay ordinary."""

    def spiked(keys, heads, size):
        k = torch.randn(keys, heads, size)
        k[..., 0], k[200, :, 0] = 0, 30000
        return k

    def first_head(tokens, heads, size):
        q = torch.randn(tokens, heads, size)
        q[..., 0], q[:, 0, 0] = 0, 30000
        return q

    torch.manual_seed(0)
    Case([(1, 700), (40, 400)], dtype=dtype, q=first_head, k=spiked).check(tier)


@pytest.mark.parametrize("softcap", [1e-3, 8.0, 300.0, 1e4, 1e6, 1e30])
def test_a_softcap_of_any_size_is_right(tier, softcap):
    Case([(1, 300), (40, 90)], dtype=FP16, softcap=softcap, lse=True).check(tier)


def test_a_sink_that_leaves_the_keys_almost_nothing(tier):
    """The outputs run from 1e-28 down past the least normal number."""
    case = Case([(1, 700), (20, 300)], (16, 2), sinks=True, lse=True, q=constant(0), v=constant(96))
    layer = Layer(case, tier.place)
    layer.tensors["sinks"] = torch.linspace(75, 105, 16, device=tier.place)
    layer.assert_right(*layer.run(tier))


def test_sinks_in_the_dtype_of_the_queries(tier):
    layer = Layer(Case([(1, 90), (20, 20)], sinks=True, lse=True), tier.place)
    layer.tensors["sinks"] = layer.tensors["sinks"].to(BF16)
    layer.assert_right(*layer.run(tier))


@pytest.mark.parametrize("num_splits", [0, 1, 2, 7, 10_000])
def test_splits_are_right_and_repeatable(tier, num_splits):
    case = Case([(1, 1500), (1, 3), (20, 900)], (4, 1), num_splits=num_splits, lse=True)
    oracle.assert_same_bits(case.check(tier), case.check(tier))


@pytest.mark.sm_count(24)
@pytest.mark.parametrize("budget", [20, 1])
@pytest.mark.parametrize("length", [256, 257, 320, 729, 33001])
def test_kv_heads_outnumber_the_sms(tier, budget, length):
    if length > 1000:
        length = tier.size(length, 1501)
    margin = max(0, tier.device.sm_count - budget)
    Case([(1, length)], (32, 32), 256, softcap=1.0, sm_margin=margin).check(tier)


def test_a_margin_of_every_sm_still_leaves_one(tier):
    Case([(1, 400), (30, 90)], (4, 2), sm_margin=10_000).check(tier)


@pytest.mark.parametrize("kv", [None, E4M3, NVFP4], ids=label)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_one_sm_goes_round_its_rings(tier, head_size, kv):
    requests = [(1, 300), *[(1, 20)] * 6, (70, 420), *[(20, 30)] * 4]
    Case(requests, (8, 2), head_size, kv=kv, sm_margin=10_000).check(tier)


def test_one_long_request_among_short_ones(tier):
    requests = [(1, 20)] * 9 + [(1, tier.size(1 << 20, 9000))] + [(1, 33)] * 9
    Case(requests, (4, 1), 64, block_size=64).check(tier)


def test_a_thousand_requests_are_right(tier):
    Case([(1, 1 + index % 19) for index in range(1024)], (2, 1), 64).check(tier)


def test_merged_halves_equal_the_whole(tier):
    """As cascade attention does it: a shared prefix without a mask, then the causal rest."""
    whole = Layer(Case([(9, 200)], (4, 2), lse=True, sinks=True), tier.place)
    halves = []
    for causal, keys, pages in ((False, 128, slice(8)), (True, 72, slice(8, None))):
        half = Layer(whole.case.but(causal=causal, requests=[(9, keys)]), tier.place)
        half.tensors = whole.tensors | {"block_table": whole.tensors["block_table"][:, pages]}
        halves += half.run(tier, **({} if causal else {"sinks": None}))
    out, lse = torch.empty_like(halves[0]), torch.empty_like(halves[1])
    merge_attn_states(out, *halves, lse)
    whole.assert_right(out, lse)
