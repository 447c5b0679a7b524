"""Another library's kernel may follow any call, and start as soon as its last kernel lets it."""

import pytest
import torch

from tests import simulator
from tests.cases import BF16, Case, empty_cache
from vllm_plugin import write_kv_cache

pytestmark = pytest.mark.parametrize("tier", ["sim-hopper", "sim-portable"], indirect=True)


@pytest.mark.parametrize("requests", [[(1, 20)], [(1, 900)], [(1, 900), (40, 900)]])
def test_attention_releases_its_successor_only_after_waiting(tier, requests):
    Case(requests, padding=2).check(tier)
    assert not simulator.released_early()


def test_an_early_release_shows(tier):
    """Decode makes one, since Quire's own merge follows it."""
    Case([(1, 900)]).check(tier)
    assert simulator.released_early(back=1)


def test_the_writer_releases_its_successor_only_after_waiting(tier):
    k, v, _ = empty_cache(BF16, 1, 2, 128, tier.place)
    x = torch.ones(2, 2, 128, dtype=BF16)
    with tier.serving():
        write_kv_cache(x, x, k, v, torch.tensor([3, -1]))
    assert not simulator.released_early()
