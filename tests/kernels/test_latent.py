"""Latent attention, dense and sparse."""

from dataclasses import replace

import pytest
import torch

from tests import oracle
from tests.cases import BF16, DS_MLA, E4M3, FP16, NVFP4, Case, Layer, constant, label
from tests.kernels.test_sharing import EVERYONE, FLAT, SYSTEM, check, sharing
from vllm_plugin import (
    IndexFault,
    flash_attn_varlen_func,
    latent_views,
    plan_attention,
    run_attention,
    workspace_bytes,
    write_kv_cache,
)

LATENT = dict(latent=True, heads=(16, 1), head_size=64, head_size_v=512, layout="fused")
DECODES = [(1, 150), (1, 1), (1, 33), (0, 20), (1, 0), (1, 16)]


def latent(requests, **features):
    return Case(requests, **LATENT).but(**features)


def uneven(keys, heads, size):
    """Values whose size differs from key to key and from one 128 columns to the next."""
    random = torch.Generator().manual_seed(keys)
    sizes = 2 ** (3 * torch.rand(keys, heads, size // 128, 1, generator=random) - 2)
    return (sizes * torch.randn(keys, heads, size // 128, 128, generator=random)).flatten(-2)


class Sparse(Layer):
    """A layer whose requests list their keys' slots, in any order and with gaps."""

    def __init__(self, case, place):
        super().__init__(case, place)
        self.spec = replace(self.spec, sparse=True)
        table, size = self.tensors["block_table"].cpu(), case.block_size
        lengths = [keys + keys // 3 + 20 for _, keys in case.requests]
        lists = torch.full((len(lengths), max(lengths) + 3), case.unused_id, dtype=torch.int32)
        for row, (_, keys) in enumerate(case.requests):
            key = torch.arange(keys)
            places = torch.randperm(lengths[row] - 20, generator=self._random)[:keys]
            lists[row, : lengths[row]] = -1  # The first tile has no key.
            lists[row, 20 + places] = (table[row, key // size] * size + key % size).int()
        self.tensors["block_table"] = lists.to(place)
        self.lengths["seqused_k"] = self._int32(lengths)


@pytest.mark.parametrize("heads", [1, 8, 16, 20, 32, 64, 128])
def test_any_count_of_heads(tier, heads):
    latent(DECODES + tier.size([(1, 9000)], []), heads=(heads, 1), lse=True).check(tier)


@pytest.mark.parametrize(
    "features",
    [
        dict(dtype=FP16, padding=3),
        dict(block_size=64, layout="token"),
        dict(block_size=48, heads=(12, 2), layout="head"),
        dict(kv=E4M3, descales="tensor", lse=True),
        dict(kv=E4M3, dtype=FP16, descales="request", heads=(20, 1)),
        dict(kv=E4M3, q_dtype=E4M3, descales="request", heads=(32, 1)),
        dict(head_size=32, head_size_v=200),
        dict(head_size=16, head_size_v=272, kv=E4M3),
        dict(causal=False, scale=0.1),
        dict(window=(21, -1), sinks=True, softcap=5.0, alibi="head", lse=True),
        dict(num_splits=1),
    ],
    ids=label,
)
def test_decodes_drafts_and_a_chunk(tier, features):
    requests = [*DECODES, (2, 70), (4, 4), (11, 90), *tier.size([(3, 5000), (200, 900)], [])]
    latent(requests, **features).check(tier)


@pytest.mark.parametrize(("heads", "queries"), [(4, 2), (8, 3), (16, 2), (16, 4), (2, 16)])
def test_a_draft_sees_only_the_keys_up_to_its_own(tier, heads, queries):
    latent([(queries, 100), (1, 40), (queries, queries)], heads=(heads, 1)).check(tier)


def test_one_long_request_is_split(kernel_tier):
    layer = Layer(latent([(1, kernel_tier.size(131072, 1500))], lse=True), kernel_tier.place)
    layer.assert_right(*layer.run(kernel_tier))
    assert "pieces" in str(layer.last_plan)


def test_huge_scores_weigh_equal_keys_equally(tier):
    huge = constant(3584)
    out = latent([(1, 300), (5, 40)], dtype=FP16, q=huge, k=huge, v=huge).check(tier)
    assert (out == 3584).all()


@pytest.mark.parametrize(
    "features",
    [{}, dict(heads=(8, 1), lse=True), dict(kv=E4M3, descales="request", heads=(4, 1))],
    ids=label,
)
def test_a_common_prefix_is_read_once(tier, features):
    assert check(tier, sharing(*FLAT, **LATENT | features)) in (None, EVERYONE)


def test_drafts_share_a_prefix(kernel_tier):
    members = [(1 + own % 2, own + 1, SYSTEM) for _, own, _ in FLAT]
    assert check(kernel_tier, sharing(*members, **LATENT | dict(heads=(4, 1)))) == EVERYONE


@pytest.mark.parametrize(
    "features",
    [
        dict(lse=True),
        dict(heads=(8, 1), dtype=FP16, padding=2),
        dict(heads=(64, 1), block_size=64),
        dict(kv=E4M3, descales="tensor", block_size=48),
        dict(kv=DS_MLA, v=uneven, lse=True),
        dict(kv=E4M3, heads=(20, 1), head_size=32, head_size_v=400),
        dict(kv=DS_MLA, v=uneven, heads=(64, 1), block_size=64),
        dict(sinks=True, softcap=5.0, lse=True),
    ],
    ids=label,
)
def test_a_sparse_query_sees_the_slots_of_its_list(tier, features):
    layer = Sparse(
        latent(DECODES + tier.size([(1, 2048)] * 40, [(1, 400)]), **features), tier.place
    )
    layer.assert_right(*layer.run(tier))


def test_a_sparse_prompt_is_a_request_for_each_query(kernel_tier):
    requests = [(1, 1 + index % 7) for index in range(kernel_tier.size(3000, 530))]
    layer = Sparse(latent(requests, heads=(2, 1)), kernel_tier.place)
    layer.assert_right(*layer.run(kernel_tier))


def fault_of(tier, layer, **changes):
    with pytest.raises(IndexFault) as caught:
        layer.run(tier, **changes)
        tier.device.raise_fault()
    fault = caught.value
    return fault.kind, fault.request, fault.position, fault.value


@pytest.mark.parametrize("slot", [-2, -(2**31), 2**31 - 1, "end"])
def test_a_slot_outside_the_cache_is_a_fault(tier, slot):
    layer = Sparse(latent([(1, 30), (1, 50)]), tier.place)
    slot = len(layer.tensors["k"]) * 16 if slot == "end" else slot
    layer.tensors["block_table"][1, 7] = slot
    assert fault_of(tier, layer) == ("slot", 1, 7, slot)


def test_a_slot_past_the_page_limit_is_a_fault(tier):
    layer = Sparse(latent([(1, 5)]), tier.place)
    last = len(layer.tensors["k"])
    layer.tensors["k"], layer.tensors["v"] = (torch.cat([layer.tensors[x]] * 2) for x in "kv")
    layer.tensors["block_table"][0, 3] = last * 16
    layer.lengths["page_limit"] = layer._int32([last])
    assert fault_of(tier, layer) == ("slot", 0, 3, last * 16)


def test_a_length_past_the_list_is_a_fault(tier):
    layer = Sparse(latent([(1, 30)]), tier.place)
    width = layer.tensors["block_table"].shape[1]
    layer.lengths["seqused_k"][0] = width + 1
    assert fault_of(tier, layer) == ("kv_length", 0, -1, width + 1)


def test_a_page_outside_the_cache_is_a_fault(tier):
    layer = Layer(latent([(1, 30), (2, 50)]), tier.place)
    layer.tensors["block_table"][1, 2] = 10**6
    assert fault_of(tier, layer) == ("block_id", 1, 2, 10**6)


@pytest.mark.parametrize("kind", [Layer, Sparse])
def test_lengths_that_change_after_planning_are_a_fault(kernel_tier, kind):
    layer = kind(latent([(1, 30), (1, 50)]), kernel_tier.place)
    plan = layer.plan()
    kernel_tier.synchronize()
    layer.lengths["seqused_k"][1] -= 9
    with pytest.raises(IndexFault, match="plan"):
        run_attention(plan, **layer.tensors)
        kernel_tier.synchronize()
        kernel_tier.device.raise_fault()


@pytest.mark.parametrize("kind", [Layer, Sparse])
def test_a_captured_call_follows_a_later_plan(gpu_tier, kind):
    layer = kind(latent([(1, 3000), (1, 50), (1, 700)]), gpu_tier.place)
    size = workspace_bytes(layer.spec, 3, gpu_tier.place)
    workspace = torch.empty(size, dtype=torch.uint8, device=gpu_tier.place)
    lengths, real = layer.lengths["seqused_k"], layer.lengths["seqused_k"].clone()
    lengths.fill_(1)
    plan, graph = layer.plan(workspace), torch.cuda.CUDAGraph()
    with gpu_tier.serving(), torch.cuda.graph(graph):
        out, _ = run_attention(plan, **layer.tensors)
    lengths.copy_(real)
    layer.plan(workspace)
    graph.replay()
    layer.assert_right(out)


def test_flash_attn_varlen_func_scores_values_against_q_v(tier):
    layer = Layer(latent([(1, 150), (3, 40)], lse=True), tier.place)
    with tier.serving():
        layer.assert_right(*flash_attn_varlen_func(**layer.flash_arguments()))


def test_a_traced_call_takes_q_v(torch_tier):
    layer = Layer(latent([(1, 150), (3, 40)]), torch_tier.place)
    traced = torch.compile(flash_attn_varlen_func, backend="aot_eager", fullgraph=True)
    layer.assert_right(traced(**layer.flash_arguments()))


@pytest.mark.parametrize("kv", [BF16, E4M3], ids=label)
def test_the_writer_fills_vllms_rows(tier, kv):
    rows = torch.randn(5, 576).to(kv).to(BF16).to(tier.place)
    slots = torch.tensor([3, 17, 0, 31, 16], device=tier.place)
    cache = torch.zeros(2, 16, 576, device=tier.place).to(kv)
    with tier.serving():
        write_kv_cache(rows[:, None, 512:], rows[:, None, :512], *latent_views(cache), slots)
    oracle.assert_same_bits(cache.to(BF16).flatten(0, 1)[slots], rows)


def test_the_views_of_deepseeks_fp8_rows():
    cache = torch.arange(656).to(torch.uint8).expand(2, 16, 656)
    k, v = latent_views(cache)
    assert (k.shape, v.shape) == ((2, 16, 1, 128), (2, 16, 1, 528))
    assert (k.data_ptr(), v.data_ptr()) == (cache.data_ptr() + 528, cache.data_ptr())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(block_size=None), "must be paged"),
        (dict(head_size=128), "rotary part of a key, and at most 64"),
        (dict(kv_dtype=torch.int8), "cannot be anchored"),
        (dict(kv_dtype=NVFP4, head_size_v=256), r"fp8_ds_mla has \(64, 512\)"),
        (dict(sparse=True, window=(5, 0)), "takes no window"),
        (dict(sparse=True, latent=False), "sparse needs latent"),
    ],
    ids=label,
)
def test_a_spec_that_cannot_be_served_names_the_cause(changes, message):
    with pytest.raises(ValueError, match=message):
        replace(latent([]).spec, **changes)


def test_a_call_that_does_not_suit_its_spec_names_the_cause(torch_tier):
    layer = Sparse(latent([(1, 30)]), torch_tier.place)
    with pytest.raises(ValueError, match="q_v is missing"):
        layer.run(torch_tier, q_v=None)
    with pytest.raises(ValueError, match="out overlaps q_v"):
        layer.run(torch_tier, out=layer.tensors["q_v"])
    with pytest.raises(ValueError, match="no positions"):
        layer.run(torch_tier, alibi_slopes=torch.ones(16))
    with pytest.raises(ValueError, match="a request of its own"):
        plan_attention(layer.spec, **layer.lengths | {"max_seqlen_q": 2})
