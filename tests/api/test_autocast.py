"""torch.autocast changes no bit of any result."""

import pytest
import torch

from tests.cases import BF16, FP16, FP32, NVFP4, Case, Layer, empty_cache, label
from tests.oracle import assert_same_bits
from vllm_plugin import flash_attn_varlen_func, merge_attn_states, write_kv_cache


def assert_unmoved(function, place):
    expected = function()
    for dtype in (BF16, FP16):
        with torch.autocast(place.type, dtype):
            results = function()
        for actual, plain in zip(results, expected, strict=True):
            assert_same_bits(actual, plain)


@pytest.mark.parametrize(
    "features", [{}, {"dtype": FP16}, {"kv": NVFP4}, {"dtype": FP32}], ids=label
)
def test_attention_ignores_autocast(tier, features, monkeypatch):
    layer = Layer(Case([(1, 70), (20, 50)], (4, 2), lse=True, sinks=True, **features), tier.place)

    def attend():
        if layer.case.dtype == FP32:  # PyTorch serves it on every device.
            monkeypatch.setenv("QUIRE_NO_FALLBACK", "0")
            return flash_attn_varlen_func(**layer.flash_arguments())
        return layer.run(tier)

    layer.assert_right(*attend())
    assert_unmoved(attend, tier.place)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_the_writer_ignores_autocast(tier, dtype):
    x = torch.randn(5, 2, 64, generator=torch.Generator().manual_seed(0)).to(tier.place, dtype)

    def write():
        k, v, scales = empty_cache(NVFP4, 1, 2, 64, tier.place)
        with tier.serving():
            write_kv_cache(x, x, k, v, torch.arange(5, device=tier.place), block_scales=scales)
        return k, v, *scales

    assert_unmoved(write, tier.place)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=label)
def test_the_merge_ignores_autocast(tier, dtype):
    torch.manual_seed(0)
    parts, lses = (
        torch.randn(2, 6, 2, 64).to(tier.place, dtype),
        torch.randn(2, 2, 6).to(tier.place),
    )

    def merge():
        out, lse = torch.empty_like(parts[0]), torch.empty_like(lses[0])
        merge_attn_states(out, parts[0], lses[0], parts[1], lses[1], lse)
        return out, lse

    assert_unmoved(merge, tier.place)
