"""Kinds of fault that have been reported against paged-attention kernels, with their right values.

Indices out of range are in test_guards.py, and CUDA graphs and streams in test_graphs.py.
"""

import math

import pytest
import torch

from tests.cases import (
    BF16,
    E4M3,
    FP16,
    NVFP4,
    QUANTISED,
    Case,
    Layer,
    constant,
    empty_cache,
    label,
    one_hot,
    read_back,
)
from tests.oracle import assert_rows_close, assert_same_bits
from vllm_plugin import run_attention, workspace_bytes, write_kv_cache

both_page_sizes = pytest.mark.parametrize("block_size", [16, 64])
PROBE = {"q": constant(0), "v": one_hot}


def assert_everywhere(out, value):
    assert_rows_close(out, torch.full_like(out, value, dtype=torch.float64))


def write_keys(tier, layer, k, v, pages):
    """Write the layer's one request into `pages` of another cache, and return its table."""
    key, value = (exact.to(BF16) for exact in layer.exact)
    table, size = torch.tensor([pages], dtype=torch.int32, device=tier.place), k.shape[1]
    position = torch.arange(len(key), device=tier.place)
    with tier.serving():
        write_kv_cache(key, value, k, v, table[0, position // size].long() * size + position % size)
    return table


@pytest.mark.parametrize("queries", [1, 64])
def test_page_offsets_may_pass_32_bits(tier, queries):
    layer = Layer(Case([(queries, 64)], (32, 8), layout="fused"), tier.place)
    # 8 GiB of address space, of which four pages are ever touched.
    pool = torch.empty(131080, 16, 8, 256, dtype=BF16, device=tier.place)
    k, v = pool.split(128, -1)
    table = write_keys(tier, layer, k, v, [1, 32768, 65536, 131072])
    assert_same_bits(layer.run(tier, k=k, v=v, block_table=table)[0], layer.case.check(tier))


@both_page_sizes
@pytest.mark.parametrize("queries", [1, 17])
@pytest.mark.parametrize("table", [{"spare_columns": 0}, {}, {"unused_id": -1}], ids=label)
def test_table_entries_past_the_request_are_ignored(tier, block_size, queries, table):
    case = Case([(queries, 17)], block_size=block_size, spare_columns=6).but(**table)
    layer = Layer(case, tier.place)
    layer.assert_right(*layer.run(tier, validate=True))


def test_requests_may_outnumber_a_grid_dimension(tier):
    count = tier.size(65536, 1100)
    layer = Layer(Case([(1, 1)], (1, 1), 64), tier.place)
    layer.case = layer.case.but(requests=[(1, 1)] * count)
    layer.lengths["cu_seqlens_q"] = torch.arange(count + 1, dtype=torch.int32, device=tier.place)
    layer.lengths["seqused_k"] = layer.lengths["seqused_k"].repeat(count)
    q, table = layer.tensors["q"].repeat(count, 1, 1), layer.tensors["block_table"].repeat(count, 1)
    out, _ = layer.run(tier, q=q, block_table=table)
    assert torch.equal(out.double(), layer.exact[1].expand_as(out))


def test_tokens_may_outnumber_a_grid_dimension(tier):
    """Without a GPU a window keeps the work linear."""
    window = tier.size((-1, -1), (3, -1))
    tokens = tier.size(65536, 4200)
    Case([(tokens, tokens)], (1, 1), 64, window=window).check(tier)


@pytest.mark.parametrize("requests", [[(1, 40)] * 4, [(1, 40)], [(40, 40)]], ids=label)
def test_queries_and_output_may_be_strided(tier, requests):
    layer = Layer(Case(requests, (32, 8)), tier.place)
    q = layer.tensors["q"]
    qkv, wide = torch.full((2, len(q), 48, 128), math.nan, dtype=BF16, device=tier.place)
    qkv[:, :32] = q
    sliced = qkv[:, :32] if len(q) > 1 else qkv.as_strided(q.shape, (3, 128, 1))
    out, _ = layer.run(tier, q=sliced, out=wide[:, 16:])
    assert_same_bits(out, layer.case.check(tier))
    assert wide[:, :16].isnan().all()


@pytest.mark.parametrize("order", ["PLTHD", "PLHTD", "LHPTD", "PHLTD"])
@pytest.mark.parametrize("kv_heads", [4, 16])
@pytest.mark.parametrize("queries", [1, 5, 37])
def test_a_layer_of_an_interleaved_pool_touches_no_other(tier, order, kv_heads, queries):
    layer = Layer(Case([(queries, 37)], (16, kv_heads)), tier.place)
    sizes = {"L": 3, "P": 5, "T": 16, "H": kv_heads, "D": 256}
    pool = torch.full([sizes[axis] for axis in order], math.nan, dtype=BF16, device=tier.place)
    pool = pool.permute([order.index(axis) for axis in sizes])
    k, v = pool[1].split(128, -1)
    table = write_keys(tier, layer, k, v, [4, 1, 2])
    layer.assert_right(*layer.run(tier, k=k, v=v, block_table=table))
    assert pool[[0, 2]].isnan().all()


@both_page_sizes
@pytest.mark.parametrize("garbage", [math.nan, math.inf, 3e38])
def test_garbage_in_the_last_page_changes_no_bit(tier, block_size, garbage):
    requests = [(queries, keys) for keys in (1, 15, 17, 65, 129) for queries in (1, keys)]
    case = Case(requests, (2, 1), block_size=block_size)
    assert_same_bits(case.but(garbage=garbage).check(tier), case.but(garbage=0).check(tier))


@both_page_sizes
@pytest.mark.parametrize("kv", [None, E4M3, NVFP4], ids=label)
@pytest.mark.parametrize("unused_id", [0, 2147480000])
def test_expired_pages_change_no_bit(tier, block_size, kv, unused_id):
    case = Case([(1, 100), (4, 100), (40, 300)], (4, 2), kv=kv, block_size=block_size)
    case = case.but(window=(31, -1), unused_id=unused_id)
    assert_same_bits(case.check(tier), case.but(garbage=0).check(tier))


def test_one_expired_key_at_the_front_of_a_page_is_ignored(tier):
    Case([(1, 4352)], (4, 1), block_size=32, window=(4094, -1), unused_id=0).check(tier)


@both_page_sizes
@pytest.mark.parametrize("num_splits", [1, 4])
@pytest.mark.parametrize("padding", [0, 1])
def test_graph_padding_gives_zeros(tier, block_size, num_splits, padding):
    case = Case([(1, 5), (1, 300), (1, 17), (1 - padding, 0)], block_size=block_size, lse=True)
    case = case.but(num_splits=num_splits, padding=padding, unused_id=0)
    assert not case.check(tier)[3].any()


@pytest.mark.parametrize("requests", [[(1, 0)] * 3, [(0, 0)] * 3, [(40, 0)]], ids=label)
def test_a_batch_of_nothing_but_padding_gives_zeros(tier, requests):
    assert not Case(requests, padding=2, lse=True).check(tier).any()


def test_workspace_is_bounded_by_the_configuration(tier):
    """Layer.run gives exactly `workspace_bytes`, with a canary behind."""
    count, length, longest = tier.size((528, 3072, 131072), (12, 200, 3000))
    case = Case([(1, length)] * count, (32, 2), 256)
    assert workspace_bytes(case.spec, 528, tier.place) < 64 << 20
    case.check(tier)
    case.but(requests=[(1, longest)] + [(1, 1)] * (count - 1)).check(tier)


def test_a_workspace_is_planned_again_and_again(tier):
    case = Case([(1, 1)] * 8, (4, 1))
    size = workspace_bytes(case.spec, 8, tier.place)
    workspace = torch.empty(size, dtype=torch.uint8, device=tier.place)
    for lengths in ([1] * 8, [tier.size(32768, 3000), 1] + [0] * 6, [700] * 8, [1] * 8):
        layer = Layer(case.but(requests=[(1, length) for length in lengths]), tier.place)
        plan = layer.plan(workspace)
        with tier.serving():
            first, second = (run_attention(plan, **layer.tensors)[0] for _ in range(2))
        layer.assert_right(first)
        assert_same_bits(second, first)


@pytest.mark.parametrize("num_splits", [1, 2, 8])
@pytest.mark.parametrize("visible", [1024, 64])
@pytest.mark.parametrize("features", [{}, {"softcap": 30.0}, {"kv": E4M3}], ids=label)
def test_a_sink_counts_once(tier, num_splits, visible, features):
    case = Case([(1, 1024)], q=constant(0), v=constant(1), sinks=math.log(visible), **features)
    window = (visible - 1 if visible < 1024 else -1, -1)
    assert_everywhere(case.but(window=window, num_splits=num_splits).check(tier), 0.5)


@pytest.mark.parametrize("num_splits", [1, 8])
def test_a_sink_counts_once_in_a_split_prefill(tier, num_splits):
    case = Case([(24, 1024)], (2, 1), q=constant(0), v=constant(1), sinks=math.log(1024))
    assert_everywhere(case.but(causal=False, num_splits=num_splits).check(tier), 0.5)


def test_lengths_and_scales_are_read_when_the_call_runs(tier):
    case = Case([(1, 50), (3, 50)], kv=E4M3, v=constant(1), descales="tensor")
    layer = Layer(case, tier.place)
    for step in range(4):
        layer.lengths["cu_seqlens_q"][1] = layer.starts[1] = (1, 3)[step % 2]
        layer.tensors["v_descale"].fill_(1 + step % 2)
        out, _ = layer.run(tier)
        assert_everywhere(out, 1 + step % 2)


@both_page_sizes
@pytest.mark.parametrize("width", [1, 4, 15, 16, 17])
def test_a_window_shows_exactly_its_keys(tier, block_size, width):
    case = Case([(1, 10), (10, 10), (1, 40), (40, 40)], (4, 1), block_size=block_size, **PROBE)
    out = case.but(window=(width - 1, -1)).check(tier)
    for row, position in ((0, 9), (10, 9), (11, 39), (51, 39)):
        seen = out[row, 0].nonzero().flatten().tolist()
        assert seen == list(range(max(0, position - width + 1), position + 1))


@pytest.mark.parametrize("queries", [2, 4, 8, 9])
@pytest.mark.parametrize("group", [4, 8])
@pytest.mark.parametrize("mask", [{"window": (31, -1)}, {"causal": False}], ids=label)
def test_each_draft_token_has_its_own_mask(tier, queries, group, mask):
    requests = [(queries, keys) for keys in range(30, 141, tier.size(1, 11))]
    Case(requests, (group, 1), kv=E4M3, **PROBE, **mask).check(tier)


@pytest.mark.timeout(300)
@pytest.mark.parametrize(
    "types", [{}, {"dtype": FP16}, *({"kv": kv} for kv in QUANTISED)], ids=label
)
@pytest.mark.parametrize("width", [1, 64, 128])
def test_windowed_prefill_ends(tier, types, width):
    requests = [(n, n) for n in tier.size((256, 257, 513, 1025), (256, 257, 513))]
    Case(requests, tier.size((8, 2), (1, 1)), window=(width - 1, -1), **types).check(tier)


@pytest.mark.parametrize("heads", [(40, 8), (24, 4), (28, 4), (64, 4), (71, 1)], ids=label)
def test_odd_gqa_ratios_keep_each_head_with_its_kv_head(tier, heads):
    def head_index(keys, kv_heads, size):
        return torch.arange(kv_heads).float()[:, None].expand(keys, kv_heads, size)

    case = Case([(1, 33), (3, 70), (19, 150)], heads, tier.size(128, 64))
    case.check(tier)
    out = case.but(v=head_index).check(tier)
    owner = torch.arange(heads[0], device=tier.place) // (heads[0] // heads[1])
    assert (out.round() == owner[:, None]).all()


@pytest.mark.parametrize("kv", [None, E4M3], ids=label)
@pytest.mark.parametrize("q_dtype", [None, E4M3], ids=label)
@pytest.mark.parametrize("descales", ["tensor", "head"])
def test_each_scale_acts_once_and_only_on_quantised_data(tier, kv, q_dtype, descales):
    case = Case([(1, 40), (1, 700), (30, 60)], (4, 2), kv=kv, q_dtype=q_dtype, num_splits=4)
    case.but(descales=descales).check(tier)
    assert_everywhere(case.but(descales="tensor", v=constant(1)).check(tier), 0.5 if kv else 1)


@pytest.mark.parametrize("queries", [1, 128])
def test_small_weights_survive_a_long_fp8_context(tier, queries):
    keys = tier.size(131072, 131072 if queries == 1 else 2048)

    def first_is(first, rest):
        return lambda *shape: torch.full(shape, rest).index_fill(0, torch.tensor(0), first)

    case = Case([(queries, keys)], (1, 1), 64, kv=E4M3, block_size=64, num_splits=1)
    if tier.gpu or queries > 1:
        assert_everywhere(case.but(q=constant(0), v=constant(1)).check(tier), 1)
    for first in (1.0, 2.0):  # The others' weights are e^-8 and e^-16 of the first key's.
        out = case.but(q=constant(1), k=first_is(first, 0.0), v=first_is(0.0, 1.0)).check(tier)
        assert_everywhere(out[-1:], (keys - 1) / (keys - 1 + math.exp(8 * first)))


@pytest.mark.parametrize("kv", [None, E4M3], ids=label)
@pytest.mark.parametrize("keys", [96, 97, 192, 193])
def test_decode_agrees_with_the_last_row_of_prefill(tier, kv, keys):
    prefill = Layer(Case([(keys, keys)], (2, 1), kv=kv), tier.place)
    decode = Layer(prefill.case.but(requests=[(1, keys)]), tier.place)
    decode.tensors = prefill.tensors | {"q": prefill.tensors["q"][-1:]}
    expected, _, spread = prefill.expected()
    for layer in (prefill, decode):
        assert_rows_close(layer.run(tier)[0][-1:], expected[-1:], spread[-1:])


def test_batch_mates_do_not_matter(tier):
    mates = [(1, 16)] * 63 + [tier.size((512, 512), (130, 130))]
    batch = Layer(Case([(1, 4096), *mates], (4, 1)), tier.place)
    alone = Layer(batch.case.but(requests=[(1, 4096)]), tier.place)
    alone.tensors = batch.tensors | {"q": batch.tensors["q"][:1]}
    expected, _, spread = batch.expected()
    for layer in (batch, alone):
        assert_rows_close(layer.run(tier)[0][:1], expected[:1], spread[:1])


@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("queries", [1, 33])
def test_nvfp4_is_right_at_every_head_size(tier, head_size, queries):
    Case([(queries, 97)], head_size=head_size, kv=NVFP4).check(tier)


@pytest.mark.parametrize("kv", [BF16, E4M3, NVFP4], ids=label)
@pytest.mark.parametrize("queries", [1, 32])
def test_values_on_the_grid_come_back_exactly(tier, kv, queries):
    """A writer and a reader that order the scales differently would give plausible values."""
    token, block = torch.arange(32)[:, None, None], torch.arange(8)
    x = (6 * 2.0 ** ((3 * token + block) % 7 - 3)).expand(32, 2, 8).repeat_interleave(16, -1)
    x[5, 1, 32:48] = 0
    x = x.to(BF16).to(tier.place)
    k, v, scales = empty_cache(kv, 2, 2, 128, tier.place)
    with tier.serving():
        write_kv_cache(x, x, k, v, torch.arange(32, device=tier.place), block_scales=scales)
    assert torch.equal(read_back(tier, k, v, queries, block_scales=scales), x)
