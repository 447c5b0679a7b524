"""Hopper prefill over a quantised cache, whose widely read tiles are dequantised in the pool."""

import pytest

from tests.cases import ANCHORED, E4M3, E5M2, FP16, NVFP4, Case, Layer, label
from tests.kernels.schedule import Schedule
from tests.oracle import assert_same_bits
from vllm_plugin import workspace_bytes
from vllm_plugin.runtime import launch

pytestmark = pytest.mark.parametrize("tier", ["sim-hopper", "cuda-hopper"], indirect=True)

# Two requests that are worth dequantising, among others that are not.
STEP = Case([(1, 200), (70, 420), (5, 300), (0, 0), (66, 150)], (64, 2), kv=E4M3, lse=True)


@pytest.fixture
def limit(monkeypatch):
    """Sets SUMS_LIMIT for the launchers made from then on."""

    def set_limit(size):
        monkeypatch.setattr(launch, "SUMS_LIMIT", size)
        launch._cached_launcher.cache_clear()

    yield set_limit
    launch._cached_launcher.cache_clear()


def dequantised(layer):
    """How many tiles of each request the plan puts into the pool."""
    jobs = Schedule(layer.plan()).prefills
    sizes = {job.rows.first.request: job.dequantised.end - job.dequantised.begin for job in jobs}
    return {index: size for index, size in sizes.items() if size}


@pytest.mark.parametrize(
    "changes",
    [
        dict(descales="request"),
        dict(kv=E5M2, head_size=64, block_size=64, window=(200, -1), sinks=True),
        dict(kv=NVFP4, layout="head", descales="head"),
        dict(kv=ANCHORED, block_size=64),
        dict(kv=NVFP4, dtype=FP16, head_size=256, head_size_v=128),
        dict(head_size=80, block_size=48),
        dict(head_size=192, head_size_v=128),
        dict(block_size=None, causal=False),
        dict(heads=(142, 1), head_size=64),
    ],
    ids=label,
)
def test_dequantised_tiles_against_the_oracle(tier, changes):
    layer = Layer(STEP.but(**changes), tier.place)
    layer.assert_right(*layer.run(tier))
    short = {0, 2} if layer.spec.num_heads > 128 else set()  # Each token then fills two tiles.
    assert dequantised(layer).keys() == {1, 4} | short


@pytest.mark.parametrize("kv", [E4M3, NVFP4], ids=label)
@pytest.mark.parametrize("invariant", ["0", "1"])
def test_any_room_gives_the_same_bits(tier, limit, monkeypatch, kv, invariant):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", invariant)
    layer = Layer(STEP.but(kv=kv, head_size=64), tier.place)
    limit(0)
    expected, _ = layer.run(tier)
    assert dequantised(layer) == {}
    bare = layer.plan().launcher
    for room, tiles in [(3, {1: 3}), (5, {1: 4, 4: 1}), (9, {1: 4, 4: 2})]:
        limit(bare.sums_bytes + 1024 + room * 2 * bare.layer.prefill.dequantised_bytes)
        assert dequantised(layer) == tiles
        assert_same_bits(layer.run(tier)[0], expected)


@pytest.mark.sm_count(132)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_the_pool_keeps_the_workspace_under_64_mib(tier, head_size):
    spec = STEP.but(head_size=head_size).spec
    assert 60 << 20 < workspace_bytes(spec, 4096, tier.place) < 64 << 20
