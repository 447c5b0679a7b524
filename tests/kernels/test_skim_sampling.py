"""Skimming against exact attention, on inputs that would show up a bad sampler."""

import math
from dataclasses import replace

import pytest
import torch

from tests import oracle
from tests.cases import SKIM, Case, Layer, constant, label
from tests.kernels.test_anchored import normal
from tests.kernels.test_skim import assert_skimmed

KEYS = 2048
DECODE = Case([(1, KEYS)], (4, 1), 64, kv=SKIM, block_size=64, skim=8.0, lse=True)
PROMPT = DECODE.but(requests=[(32, KEYS)], skim=4.0)
both_phases = pytest.mark.parametrize("case", [DECODE, PROMPT], ids=["decode", "prompt"])


def regions(keys, heads, size):
    """With these values, an output is the weight that lies on each eighth of the keys."""
    return torch.eye(size)[torch.arange(keys) * 8 // keys, None].expand(keys, heads, size)


def pointing(places, score):
    """Queries and keys by which head h gives this score to each key in `places[h]`."""

    def q(tokens, heads, size):
        return (8 * torch.eye(size))[:heads].expand(tokens, heads, size)

    def k(*shape):
        keys = 0.3 * normal(*shape)
        for head, own in enumerate(places):
            keys[own, :, head] = score
        return keys

    return dict(q=q, k=k)


def skimmed_and_exact(tier, case, **changes):
    layer = Layer(case, tier.place)
    exact = layer.expected()[0]
    out, _ = layer.run(tier, **changes)
    assert_skimmed(layer, [0])
    return out.double(), exact


@both_phases
def test_even_attention_gives_each_region_its_weight(tier, case):
    out, exact = skimmed_and_exact(tier, case.but(q=constant(0), v=regions))
    # A region has about 4 picks in decode and 1.6 in a prompt, and is off by less than one.
    step = 0.032 if case is DECODE else 0.08
    assert ((out - exact)[..., :8].abs() < 1.5 * step).all()
    assert (out[..., :8] > 0).all()


@both_phases
def test_one_heavy_key_is_found_at_each_place_in_a_page(tier, case):
    """A request for each four places, with one for each head."""
    places = iter(range(0, 64, 4))

    def k(*shape):
        first = 320 + next(places)
        return pointing([first + 64 * head + head for head in range(4)], 16)["k"](*shape)

    requests = [(case.requests[0][0], 1024)] * 16
    case = case.but(requests=requests, q=pointing([], 0)["q"], k=k, skim=4 * case.skim)
    out, exact = skimmed_and_exact(tier, case)
    assert ((out - exact).norm(dim=-1) < 0.02 * exact.norm(dim=-1)).all()


@both_phases
def test_heads_that_want_different_keys_all_get_theirs(tier, case):
    out, exact = skimmed_and_exact(tier, case.but(**pointing([[99, 1300], 500, 777, 1111], 14)))
    assert ((out - exact).norm(dim=-1) < 0.02 * exact.norm(dim=-1)).all()


def test_many_middling_keys_keep_their_weight(tier):
    """Each has a third of the threshold, so a cut would drop them all, and 90% of the weight."""
    middling = torch.arange(40, 1700, 20)

    def v(*shape):
        return torch.zeros(shape).index_fill(0, middling, 1)

    out, exact = skimmed_and_exact(tier, DECODE.but(**pointing([middling] * 4, 5.5), v=v))
    assert exact.min() > 0.85
    assert (out - exact).abs().max() < 0.03


@both_phases
def test_both_sums_are_right_on_average(tier, case):
    case = case.but(requests=[(case.requests[0][0], 1024)], v=regions, skim=4 * case.skim)
    layer = Layer(case, tier.place)
    out, lse, _ = layer.expected()

    def sums(out, lse):
        total = lse.T.double().exp()[-1, :, None]
        return torch.cat([total, total * out[-1, :, :8]], 1)

    seeds = range(tier.size(1000, 24))
    samples = torch.stack([sums(*layer.run(tier, seed=seed)) for seed in seeds])
    exact, spread = sums(out, lse), samples.std(0)
    assert (spread[:, 0] > 0.02 * exact[:, 0]).all(), "nothing was sampled"
    error = 4 * spread / math.sqrt(len(seeds)) + 0.005 * exact
    assert ((samples.mean(0) - exact).abs() < error).all()


@pytest.mark.parametrize(
    ("features", "reuse_keys", "boundary"),
    [
        ({}, 0, 960),
        (dict(heads=(1, 1), requests=[(200, 1100)]), 0, 1024),
        (dict(heads=(7, 1)), 0, 960),
        (dict(block_size=16), 0, 976),
        (dict(block_size=48, heads=(2, 1)), 0, 1008),
        (dict(block_size=128), 16, 976),
        (dict(requests=[(4, 1026), (1, 900)], skim=16.0), 0, 1024),
        (dict(requests=[(4, 1042), (1, 900)], skim=16.0), 16, 1040),
    ],
    ids=label,
)
def test_a_row_depends_on_no_token_past_a_place_where_a_prefix_is_reused(
    tier, features, reuse_keys, boundary
):
    """Those rows are the next layer's keys, whose page another user may be given."""
    case = PROMPT.but(**{"requests": [(123, 1050)], "skim": 8.0} | features)
    queries, keys = case.requests[0]
    before = boundary - (keys - queries)

    def run(ending):
        def changed(first, seed):
            def make(*shape):
                x = normal(*shape, seed=seed)
                x[first:] = 3 * normal(*shape, seed=seed + ending)[first:]
                return x

            return make

        layer = Layer(
            case.but(q=changed(before, 10), k=changed(boundary, 20), v=changed(boundary, 30)),
            tier.place,
        )
        layer.spec = replace(layer.spec, reuse_keys=reuse_keys)
        out, _ = layer.run(tier)
        assert_skimmed(layer, [len(case.requests) - 1])
        return out

    first, second = run(1), run(2)
    oracle.assert_same_bits(first[:before], second[:before])
    assert not torch.equal(first[before], second[before])
