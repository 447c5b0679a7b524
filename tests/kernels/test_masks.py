"""Ranges of keys that are each query's own, and square-root ALiBi."""

import pytest
import torch

from tests.cases import ANCHORED, E4M3, Case, Layer, constant, label, one_hot
from tests.kernels.test_latent import latent
from tests.kernels.test_sharing import EVERYONE, FLAT, check, sharing

BATCH = [(1, 300), (3, 90), (150, 150), (70, 333), (1, 1)]
NONE = (0, 0)


def images(at):
    """Causal, but tokens 20 to 139 see each other."""
    return (0, at + 1), (20, 140) if 20 <= at < 140 else NONE


def prompt_and_window(at):
    return (0, 37), (at - 20, at + 1)


def chunks(at):
    return (at // 48 * 48 - 48, at + 1), NONE


def extremes(at):
    low, high = -(2**31), 2**31 - 1
    return [((low, high), NONE), ((high, low), (low, low)), ((9, 3), (at, high))][at % 3]


@pytest.mark.parametrize(
    "features",
    [
        dict(key_ranges=images, causal=False, lse=True, padding=2),
        dict(key_ranges=images, causal=False, block_size=None),
        dict(key_ranges=images, causal=False, window=(130, 128)),
        dict(key_ranges=prompt_and_window, block_size=64, sinks=True, lse=True),
        dict(key_ranges=prompt_and_window, softcap=5.0, alibi="head", head_size=64),
        dict(key_ranges=chunks, window=(95, -1), kv=E4M3),
        dict(key_ranges=chunks, kv=ANCHORED),
        dict(key_ranges=extremes, lse=True),
    ],
    ids=label,
)
def test_a_query_sees_only_its_own_ranges(tier, features):
    Case(BATCH + tier.size([(1, 20000), (700, 5000)], []), **features).check(tier)


def test_exactly_the_keys_in_the_ranges_are_counted(tier):
    case = Case([(1, 100), (40, 120)], q=constant(0), v=one_hot, key_ranges=prompt_and_window)
    out = case.check(tier)
    assert out[0, 0].nonzero().flatten().tolist() == [*range(37), *range(79, 100)]


def test_ranges_hide_keys_of_a_shared_prefix(kernel_tier):
    assert check(kernel_tier, sharing(*FLAT, key_ranges=prompt_and_window)) == EVERYONE


def test_ranges_hide_keys_of_a_latent_cache(tier):
    latent([(1, 150), (11, 90)], key_ranges=prompt_and_window).check(tier)


@pytest.mark.parametrize("features", [{}, dict(causal=False, lse=True)], ids=label)
def test_alibi_may_take_the_square_root_of_the_distance(tier, features):
    Case(BATCH, alibi="head", alibi_sqrt=True, **features).check(tier)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda ranges: ranges[1:], r"key_ranges has shape \(4, 2, 2\)"),
        (torch.Tensor.long, "key_ranges is torch.int64"),
        (lambda ranges: ranges.transpose(1, 2), "must be dense"),
    ],
)
def test_unusable_ranges_are_refused(torch_tier, change, message):
    layer = Layer(Case([(5, 9)], key_ranges=chunks), torch_tier.place)
    with pytest.raises(ValueError, match=message):
        layer.run(torch_tier, key_ranges=change(layer.tensors["key_ranges"]))
