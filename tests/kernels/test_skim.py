"""Skimming: the estimates, the chances, and the output given a choice."""

import math
from dataclasses import replace

import pytest
import torch

from tests import oracle
from tests.cases import ANCHORED, BF16, FP16, SKIM, Case, Layer, empty_cache, label
from tests.kernels.schedule import Schedule
from tests.kernels.test_anchored import MIXED, normal, offset
from tests.kernels.test_sharing import on_few_sms, sharing
from vllm_plugin import IndexFault, flash_attn_varlen_func, run_attention, write_kv_cache

# Thresholds this large leave most of a few thousand keys unread.
DECODES = Case([(1, 1500), (1, 40), (0, 0), (1, 900)], kv=SKIM, block_size=64, skim=16.0)
PROMPT = DECODES.but(requests=[(150, 1100)], heads=(4, 1), skim=8.0)
THRESHOLDS = {16: 0.004, 64: 0.02}  # By the keys of a strip.


def sharp(*shape):
    return 2 * normal(*shape, seed=3)


def checked(tier, case, **changes):
    layer = Layer(case, tier.place)
    layer.assert_right(*layer.run(tier, **changes))
    return layer


def seen_strips(layer, choice):
    queries, keys = layer.case.requests[choice.request]
    return -(-(keys - queries + choice.tokens.stop) // choice.strip_keys)


def assert_skimmed(layer, requests):
    """Every row of these requests has one choice, and some strips of each were left unread."""
    for request in requests:
        own = [each for each in layer.choices if each.request == request]
        rows = sorted((token, head) for c in own for token in c.tokens for head in c.heads)
        queries, heads = layer.case.requests[request][0], layer.spec.num_heads
        assert rows == [(token, head) for token in range(queries) for head in range(heads)]
        assert any(len(each.strips) < seen_strips(layer, each) for each in own)


@pytest.mark.parametrize(
    "features",
    [
        {},
        dict(head_size=64, block_size=64, heads=(16, 1)),
        dict(head_size=192, head_size_v=128, block_size=48, descales="request"),
        dict(head_size=256, dtype=FP16, lse=True),
        dict(head_size=512, heads=(4, 1), skim=16.0),
        dict(block_size=64, window=(21, -1), sinks=True, skim=16.0),
        dict(causal=False, block_size=32, skim=16.0),
        dict(skim=0.0),
    ],
    ids=label,
)
def test_short_requests_and_other_layers_are_read_whole(tier, features):
    assert checked(tier, Case(MIXED, kv=SKIM, **features)).choices == []


@pytest.mark.parametrize(("size", "dtype"), [(64, BF16), (128, FP16), (192, BF16)], ids=label)
def test_the_writer_stores_the_anchored_caches_numbers(tier, size, dtype):
    keys, values = (x.to(tier.place, dtype) for x in (offset(50, 3, size), normal(50, 3, size)))
    slots = torch.arange(32, 96, device=tier.place)
    caches = [empty_cache(kv, 3, 3, size, tier.place, 32) for kv in (ANCHORED, SKIM)]
    for k, v, views in caches:
        with tier.serving():
            write_kv_cache(keys[:14], values[:14], k, v, slots[50:], block_scales=views)
            write_kv_cache(keys, values, k, v, slots[:50], block_scales=views)
            write_kv_cache(keys[:14], values[:14], k, v, slots[50:], block_scales=views)
    (k, v, (factors, *others)), (skim_k, skim_v, skim_views) = caches
    coarse, fine = oracle.skim_keys(k, factors)
    for new, old in zip((skim_k, skim_v, *skim_views), (coarse, v, fine, *others), strict=True):
        oracle.assert_same_bits(new[1:], old[1:])
        assert (new[0].view(torch.uint8) == 0x55).all()


@pytest.mark.parametrize(
    "features",
    [
        {},
        dict(head_size=64, block_size=16, heads=(7, 1), lse=True),
        dict(head_size=256, block_size=48, heads=(2, 2), descales="request"),
        dict(head_size=192, head_size_v=128, dtype=FP16),
        dict(heads=(40, 1), block_size=32),
        dict(sinks=True, softcap=5.0, alibi="head", padding=2),
        dict(num_splits=1),
        dict(key_ranges=lambda at: [[0, 100], [at - 700, at + 1]]),
        dict(requests=[(4, 1500), (1, 700), (3, 1027)]),
        dict(requests=[(8, 1500), (5, 700)]),
    ],
    ids=label,
)
def test_decodes_are_exact_over_what_they_chose(tier, features):
    case = DECODES.but(q=sharp, **features)
    case = case.but(requests=case.requests + tier.size([(1, 70_000)], []))
    layer = checked(tier, case)
    assert_skimmed(layer, [i for i, (_, keys) in enumerate(case.requests) if keys > 600])


@pytest.mark.parametrize(
    "features",
    [
        {},
        dict(head_size=64, block_size=16, heads=(7, 1), lse=True, q=None),
        dict(heads=(2, 2), requests=[(200, 900)], descales="head"),
        dict(head_size=256, heads=(2, 1), block_size=128),
        dict(head_size=192, head_size_v=128, dtype=FP16, requests=[(70, 800)], q=None),
        dict(heads=(40, 1), head_size=64, requests=[(37, 900)]),
        dict(sinks=True, softcap=5.0, alibi="head", padding=2),
        dict(head_size=64, requests=[(700, 700)], skim=30.0),
        dict(requests=[(1, 1500), (40, 900), (0, 0), (1, 700), (33, 1000)], skim=24.0),
    ],
    ids=label,
)
def test_prompts_are_exact_over_what_they_chose(tier, features):
    """Among thousands of sharp rows, rounding the operands takes a few to the tolerance, skimmed or
    not. So queries are of unit size in the long prompt, in fp16, and where the LSE is judged."""
    small = PROMPT.but(q=sharp).but(**features)
    long = PROMPT.but(**features).but(requests=[*small.requests, (4400 // small.heads[0], 9000)])
    for case in [small, *tier.size([long], [])]:
        layer = checked(tier, case)
        assert_skimmed(layer, [i for i, (queries, _) in enumerate(case.requests) if queries])


@pytest.mark.parametrize("tier", ["sim-hopper", "cuda-hopper"], indirect=True)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_a_prompt_follows_its_choice_through_dequantised_tiles(tier, head_size):
    case = PROMPT.but(requests=[(270, 850)], heads=(8, 1), head_size=head_size, skim=7.0)
    layer = checked(tier, case)
    assert_skimmed(layer, [0])
    assert Schedule(layer.last_plan).prefills[0].dequantised.end > 0


@pytest.mark.sm_count(132)
@pytest.mark.parametrize("case", [DECODES, PROMPT], ids=["decode", "prompt"])
def test_a_choice_may_have_fewer_tiles_than_it_has_pieces(kernel_tier, case):
    """One key takes all the weight, where the plan expects even attention."""

    def keys(*shape):
        return normal(*shape).index_fill(0, torch.tensor([700]), 3.0)

    queries = case.requests[0][0] // 4 + 1
    case = case.but(requests=[(queries, 3000)], skim=1.0, k=keys, q=lambda *s: torch.ones(s))
    layer = checked(kernel_tier, case.but(heads=(4, 1), head_size=64))
    assert "skimmed, in up to" in str(layer.last_plan)


def expected_estimates(layer, choice):
    """Decodes estimate from the keys' high bits, and prompts from whole keys."""
    start, stop = layer.key_starts[choice.request : choice.request + 2]
    keys = oracle.anchored_keys(*layer.stored_keys, coarse=choice.strip_keys == 16)[start:stop]
    queries, size, estimates = layer.case.requests[choice.request][0], choice.strip_keys, []
    for token, head in choice.rows:
        q = layer.tensors["q"][layer.starts[choice.request] + token, head].double()
        seen = keys[: len(keys) - queries + token + 1, head // layer.spec.group]
        scores = seen @ q / math.sqrt(len(q))
        if cap := layer.case.softcap:
            scores = cap * (scores / cap).tanh()
        scores = torch.cat([scores, scores.new_full((-len(scores) % size,), -math.inf)])
        estimates.append(scores.view(-1, size).logsumexp(1))
    return torch.stack(estimates)


CHOOSING = [
    DECODES.but(q=sharp, k=offset),
    DECODES.but(requests=[(2, 1000)], heads=(3, 1), head_size=64, block_size=16, softcap=2.0),
    DECODES.but(requests=[(1, 40_000)], heads=(2, 1), head_size=64, sinks=8.0, skim=1.0),
    PROMPT.but(q=sharp, sinks=True),
    PROMPT.but(requests=[(99, 1001)], heads=(7, 1), head_size=64, softcap=2.0),
]


@pytest.mark.parametrize("case", CHOOSING, ids=range(len(CHOOSING)))
def test_estimates_and_chances_follow_their_definitions(tier, case):
    layer = checked(tier, case)
    assert layer.choices
    for choice in layer.choices:
        assert {head for _, head in choice.rows} == set(choice.heads)
        assert {token for token, _ in choice.rows} <= set(choice.tokens)
        estimates = choice.estimates.double()
        expected = expected_estimates(layer, choice)
        # Decode's kernel rounds queries to bytes, which is 0.7% of scores that reach 8.
        rounded = tier.kernels and choice.strip_keys == 16
        torch.testing.assert_close(estimates, expected, atol=0.08 if rounded else 0.03, rtol=1e-3)

        totals = estimates.logsumexp(1)
        if "sinks" in layer.tensors:
            totals = totals.logaddexp(layer.tensors["sinks"][[head for _, head in choice.rows]])
        shares = (estimates - totals[:, None]).exp().amax(0).clamp(min=1 / 8 / estimates.shape[1])
        chances = (shares / (case.skim * THRESHOLDS[choice.strip_keys])).clamp(max=1)
        queries, keys = case.requests[choice.request]
        recent = max(0, keys - queries + choice.tokens.start - 256) // choice.strip_keys
        chances[0] = chances[recent:] = 1
        torch.testing.assert_close(
            choice.chances.double(), chances[choice.strips], atol=1 / 4096, rtol=1e-3
        )
        # Picks at even steps: at every strip, their count is within one of the sum of the chances.
        picks = torch.zeros_like(chances).index_fill(0, choice.strips, 1)
        slack = 1.01 + torch.arange(len(chances), device=tier.place) / 4096
        assert ((picks - chances).cumsum(0).abs() <= slack).all()
        assert (picks[chances == 1] == 1).all()


def test_a_prompts_last_tokens_estimate_with_all_their_rows(tier):
    layer = checked(tier, PROMPT)
    rows = {row for choice in layer.choices for row in choice.rows}
    assert rows >= {(token, head) for token in range(134, 150) for head in range(4)}
    assert len([token for token, _ in rows if 10 <= token < 74]) == 64 * 4 // 8


@pytest.mark.parametrize("case", [DECODES, PROMPT], ids=["decode", "prompt"])
def test_a_seed_gives_the_same_bits_and_another_gives_another_sample(tier, case):
    layer = Layer(case, tier.place)
    first, again, other = (layer.run(tier, seed=seed)[0] for seed in (5, 5, 6))
    oracle.assert_same_bits(first, again)
    assert not torch.equal(first, other)


def test_only_requests_that_gain_are_skimmed_and_they_are_counted(tier):
    case = Case([(1, 300), (1, 60_000)], (4, 1), 64, kv=SKIM, block_size=64)
    layer = on_few_sms(tier, case)
    counts = layer.lengths["skim_counts"] = torch.zeros(4, dtype=torch.int64, device=tier.place)
    layer.assert_right(*layer.run(tier))
    (choice,) = layer.choices
    assert choice.request == 1
    assert counts.tolist() == [0, 0, 60_000, 16 * len(choice.strips)]
    assert counts[3] < 0.12 * counts[2]
    if tier.kernels:
        assert "request 1: 1 token against keys 0 to 60000, skimmed" in str(layer.last_plan)


def test_the_functions_skim_a_long_request_unasked(tier, monkeypatch):
    keys, kv_heads = (200_000, 8) if tier.gpu else (60_000, 2)  # Less would not be worth it there.
    layer = Layer(Case([(1, keys)], (8, kv_heads), 64, kv=SKIM, block_size=64), tier.place)
    with tier.serving():
        skimmed = flash_attn_varlen_func(**layer.flash_arguments())
        monkeypatch.setenv("QUIRE_SKIM", " 0 ")
        whole = flash_attn_varlen_func(**layer.flash_arguments())
    layer.assert_right(whole)
    assert not torch.equal(skimmed, whole)
    monkeypatch.delenv("QUIRE_SKIM")
    layer = Layer(layer.case, tier.place)
    layer.run(tier)
    layer.assert_right(skimmed)


def test_a_shared_prefix_is_read_once_and_the_rest_is_skimmed(kernel_tier):
    members = [(1, own, ("system", 768)) for own in (900, 17, 1200, *[40] * 9)]
    layer = on_few_sms(kernel_tier, sharing(*members, kv=SKIM, skim=8.0, q=sharp))
    layer.assert_right(*layer.run(kernel_tier))
    assert Schedule(layer.last_plan).groups() == {(tuple(range(12)), 0, 768)}
    assert_skimmed(layer, [0, 2])


@pytest.mark.parametrize("tier", ["cuda-hopper", "sim-hopper"], indirect=True)
def test_the_longest_requests_are_skimmed_when_room_runs_out(tier):
    lengths = [100_000] * 60 + [600_000] + [30_000] * 50
    spec = DECODES.but(heads=(32, 8)).spec
    layer = Layer(DECODES.but(requests=[(1, 1)] * len(lengths), heads=(32, 8)), tier.place)
    layer.lengths["seqused_k"].copy_(torch.tensor(lengths))

    def skimmed(spec):
        layer.spec = spec
        return [bool(job.skimmed) for job in Schedule(layer.plan()).decodes]

    taken = skimmed(spec)
    count = sum(taken[:60])
    assert 20 < count < 60
    assert taken == [True] * count + [False] * (60 - count) + [True] + [False] * 50
    layer.lengths["seqused_k"][60] = 1 << 24
    assert not skimmed(spec)[60]
    assert skimmed(replace(spec, max_seqlen_k=1 << 24))[60]


@pytest.mark.parametrize("queries", [1, 40])
def test_a_request_whose_queries_are_nan_harms_no_other(tier, queries):
    layer = Layer(DECODES.but(requests=[(queries, 900)] * 3, heads=(4, 1), skim=8.0), tier.place)
    sound, _ = layer.run(tier)
    layer.tensors["q"][queries : 2 * queries] = math.nan
    out, _ = layer.run(tier)
    for rows in (slice(queries), slice(2 * queries, None)):
        oracle.assert_same_bits(out[rows], sound[rows])


@pytest.mark.parametrize("queries", [1, 40])
def test_an_estimate_reports_a_bad_page_that_is_not_chosen(tier, queries):
    layer = Layer(DECODES.but(requests=[(queries, 2000)] * 2, heads=(4, 1), skim=1e4), tier.place)
    sound, _ = layer.run(tier)
    size = layer.choices[-1].strip_keys
    assert all(5 not in choice.strips * size // 64 for choice in layer.choices)
    layer.tensors["block_table"][1, 5] = -7
    out = torch.zeros_like(sound)
    with pytest.raises(IndexFault) as caught:
        run_attention(layer.plan(), **layer.tensors, out=out)
        tier.synchronize()
        oracle.assert_same_bits(out[:queries], sound[:queries])
        tier.device.raise_fault()
    assert (caught.value.kind, caught.value.request, caught.value.position) == ("block_id", 1, 5)


def test_misuse_is_named(torch_tier, monkeypatch):
    with pytest.raises(ValueError, match="not batch invariant"):
        replace(DECODES.spec, batch_invariant=True)
    assert not replace(DECODES.spec, batch_invariant=True, skim=0).skims
    with pytest.raises(ValueError, match="skim is -1"):
        replace(DECODES.spec, skim=-1)
    layer = Layer(DECODES, torch_tier.place)
    with pytest.raises(ValueError, match="must follow each other"):
        layer.run(torch_tier, k=layer.tensors["k"].contiguous())
    for text in ("half", "-1", "nan", "0,5"):
        monkeypatch.setenv("QUIRE_SKIM", text)
        with pytest.raises(ValueError, match="QUIRE_SKIM is"):
            Case(MIXED, kv=SKIM).check(torch_tier)
