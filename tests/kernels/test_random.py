"""Seeded random shapes, strides and features against the oracle. `--cases` sets how many."""

import math

import pytest
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

from tests.cases import (
    ANCHORED,
    BF16,
    DS_MLA,
    E4M3,
    FP16,
    FP32,
    NVFP4,
    QUANTISED,
    SKIM,
    Case,
    Layer,
)
from tests.kernels.test_latent import Sparse, latent


def draw_case(draw, tier):
    def one_of(*values):
        return draw(st.sampled_from(values))

    def near_a_tile_edge(limit):
        edges = st.builds(lambda n, d: 16 * n + d, st.integers(1, limit // 16), st.integers(-1, 1))
        return st.integers(0, limit) | edges

    kv = one_of(None, None, *QUANTISED, SKIM)
    step = {None: 8, NVFP4: 64, ANCHORED: 64, SKIM: 64}.get(kv, 16)
    sizes = st.sampled_from([128, 64, 256]) | st.integers(1, 512 // step).map(lambda n: n * step)
    kv_heads, head_size = draw(st.integers(1, tier.size(8, 3))), draw(sizes)
    side = st.just(-1) | near_a_tile_edge(200)
    layer = Case(
        [],
        heads=(kv_heads * one_of(1, 2, 3, 4, 7, 8, tier.size(71, 9)), kv_heads),
        head_size=head_size,
        head_size_v=draw(st.none() | st.none() | sizes),
        dtype=one_of(BF16, BF16, FP16, *(() if tier.kernels else (FP32,))),
        kv=kv,
        block_size=one_of(16, 64, 32, 48, 128, 528, *(() if kv in (ANCHORED, SKIM) else (None,))),
        causal=one_of(True, True, False),
        window=(draw(side), draw(side)),
        sinks=draw(st.booleans()),
        lse=draw(st.booleans()),
    )
    if kv == SKIM and one_of(True, True, False):
        layer = layer.but(causal=True, window=(-1, -1), skim=one_of(1.0, 8.0, 100.0))
    most_queries = one_of(1, 4, 16, tier.size(600, 140))
    # Before the other draws, so that a layer which the build does not cover costs little.
    assume(not tier.kernels or not tier.device.select(layer.spec, most_queries).gap)

    queries = st.integers(0, most_queries)
    requests = st.tuples(queries, near_a_tile_edge(tier.size(6000, 400)))
    requests = draw(st.lists(requests, min_size=1, max_size=tier.size(12, 4)))
    longest = max(queries for queries, _ in requests)
    assume(longest and not (tier.kernels and tier.device.select(layer.spec, longest).gap))
    return layer.but(
        requests=requests,
        scale=one_of(None, 0.05),
        softcap=one_of(0.0, 0.0, 1.0, 30.0),
        alibi=one_of(None, None, "head", "request"),
        descales=one_of(None, "tensor", "head", "request"),
        q_dtype=one_of(None, None, None, E4M3),
        layout=one_of("token", "head", "fused"),
        garbage=one_of(math.nan, math.inf),
        unused_id=one_of(2147480000, -1, 0),
        spare_columns=one_of(1, 0, 5) if any(keys for _, keys in requests) else 1,
        padding=one_of(0, 0, 3),
        num_splits=one_of(0, 1, 2, 5),
        sm_margin=one_of(0, 0, 1, 1000),
        seed=draw(st.integers(0, 1000)),
    )


def draw_latent(draw, tier):
    def one_of(*values):
        return draw(st.sampled_from(values))

    sparse = draw(st.booleans())
    dtype, kv = one_of((BF16, None), (FP16, None), (BF16, E4M3), *[(BF16, DS_MLA)] * sparse)
    queries = st.integers(0, 1 if sparse else one_of(1, 2, 4, tier.size(40, 9)))
    requests = st.tuples(queries, st.integers(0, tier.size(6000, 200)))
    requests = draw(st.lists(requests, min_size=1, max_size=tier.size(40, 3)))
    assume(any(queries for queries, _ in requests))
    case = latent(
        requests,
        heads=(one_of(1, 8, 16, 20, 32, tier.size(128, 40)), 1),
        dtype=dtype,
        kv=kv,
        block_size=one_of(16, 64, 48),
        lse=draw(st.booleans()),
        garbage=one_of(math.nan, math.inf),
        padding=one_of(0, 0, 3),
        num_splits=one_of(0, 0, 1, 5),
        sm_margin=one_of(0, 0, 1, 1000),
        seed=draw(st.integers(0, 1000)),
    )
    return Sparse if sparse else Layer, case


def for_random(draw_one, tier, config, share, check):
    options = settings(
        max_examples=max(1, config.getoption("--cases") // share),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    cases = given(st.composite(lambda draw: draw_one(draw, tier))())
    seed(config.getoption("--case-seed"))(options(cases(check)))()


@pytest.mark.timeout(0)
def test_random_cases(tier, pytestconfig):
    def check(case):
        case.check(tier)

    for_random(draw_case, tier, pytestconfig, 1, check)


@pytest.mark.timeout(0)
def test_random_latent_cases(tier, pytestconfig):
    """A quarter as many."""

    def check(drawn):
        kind, case = drawn
        layer = kind(case, tier.place)
        layer.assert_right(*layer.run(tier))

    for_random(draw_latent, tier, pytestconfig, 4, check)
