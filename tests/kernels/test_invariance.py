"""VLLM_BATCH_INVARIANT: a token's bits depend on its query and its keys, and on nothing else."""

import pytest
import torch

from tests.cases import ANCHORED, E4M3, FP16, NVFP4, Case, Layer, label
from tests.kernels.schedule import Schedule
from tests.oracle import assert_same_bits
from vllm_plugin import flash_attn_varlen_func, plan_attention, run_attention

LONG = Case([(70, 8200)], (2, 1), lse=True)  # Its queries lie across the start of a segment.


@pytest.fixture(autouse=True)
def invariant(monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")


def step(tier, layer, first, stop, copies=1, **options):
    """The queries from `first` to `stop` of a layer's one request, as a step of their own."""
    ((queries, keys),) = layer.case.requests
    starts = torch.arange(copies + 1, dtype=torch.int32, device=tier.place) * (stop - first)
    lengths = torch.full_like(starts[1:], keys - queries + stop)
    plan = plan_attention(layer.spec, starts, stop - first, seqused_k=lengths, **options)
    tensors = layer.tensors | {
        "q": layer.tensors["q"][first:stop].repeat(copies, 1, 1),
        "block_table": layer.tensors["block_table"].repeat(copies, 1),
    }
    with tier.serving():
        out, lse = run_attention(plan, **tensors)
    return out[first - stop :], lse[:, first - stop :], Schedule(plan).prefills[0].splits


@pytest.mark.parametrize(
    "changes",
    [
        {},
        dict(block_size=64, dtype=FP16, sinks=True, softcap=30.0, alibi="head"),
        dict(head_size=64, window=(4150, -1)),
        dict(head_size=256),
        dict(head_size=512, window=(4150, -1)),
        dict(kv=E4M3, descales="head", sinks=True),
        dict(kv=NVFP4, descales="head", head_size=64),
        dict(kv=ANCHORED),
    ],
    ids=label,
)
def test_a_token_is_the_same_split_or_whole_and_in_any_chunk(kernel_tier, changes):
    layer = Layer(LONG.but(num_splits=1, **changes), kernel_tier.place)
    out, lse = layer.run(kernel_tier)
    layer.assert_right(out, lse)
    splits = set()
    for first, stop, options in [
        (0, 70, {}),
        (69, 70, {}),
        (3, 4, dict(copies=2)),
        (60, 64, dict(num_splits=1, sm_margin=1000)),
    ]:
        part, part_lse, count = step(kernel_tier, layer, first, stop, **options)
        assert_same_bits(part, out[first:stop])
        assert_same_bits(part_lse, lse[:, first:stop])
        splits.add(count)
    assert min(splits) == 1 < max(splits)


@pytest.mark.parametrize("kv", [None, E4M3], ids=label)
@pytest.mark.parametrize("keys", [96, 97, 192, 193])
def test_decode_is_the_last_row_of_prefill(kernel_tier, kv, keys):
    layer = Layer(LONG.but(requests=[(keys, keys)], kv=kv), kernel_tier.place)
    assert_same_bits(step(kernel_tier, layer, keys - 1, keys)[0], layer.run(kernel_tier)[0][-1:])


def test_batch_mates_do_not_matter(tier):
    mates = [(1, 16)] * tier.size(63, 9) + [tier.size((512, 512), (130, 130))]
    batch = Layer(Case([(1, 9000), *mates], (4, 1)), tier.place)
    alone = Layer(batch.case.but(requests=[(1, 9000)]), tier.place)
    alone.tensors = batch.tensors | {"q": batch.tensors["q"][:1]}
    with tier.serving():
        together, apart = (flash_attn_varlen_func(**x.flash_arguments()) for x in (batch, alone))
    batch.assert_right(together)
    assert_same_bits(together[:1], apart)


def test_units_that_miss_a_segment_of_their_request(kernel_tier):
    """With a short window, the first queries see only one segment and the last only the next."""
    layer = Layer(Case([(900, 4550)], (1, 1), 64, window=(400, -1), lse=True), kernel_tier.place)
    out, lse = layer.run(kernel_tier)
    layer.assert_right(out, lse)
    assert Schedule(layer.plan()).prefills[0].splits == 2
    assert_same_bits(step(kernel_tier, layer, 0, 900, num_splits=1)[0], out)
