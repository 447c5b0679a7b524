"""When PyTorch takes a call over, and what it costs."""

import logging

import pytest

from tests.cases import FP32, Case, Layer
from tests.runtime.largest import Largest
from vllm_plugin import (
    FallbackError,
    flash_attn_varlen_func,
)
from vllm_plugin.runtime import device

CASE = Case([(1, 300), (20, 50), (2, 90)], (4, 2))


def test_the_fallback_is_announced_once_or_forbidden(torch_tier, caplog, monkeypatch):
    device._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, logger="vllm_plugin"):
        CASE.check(torch_tier)
        CASE.check(torch_tier)
    assert caplog.text.count("falls back to PyTorch") == 1
    monkeypatch.setenv("QUIRE_NO_FALLBACK", "1")
    with pytest.raises(FallbackError, match="need an NVIDIA GPU"):
        CASE.check(torch_tier)


def test_a_call_that_no_kernel_covers_falls_back(kernel_tier, monkeypatch):
    layer = Layer(CASE.but(dtype=FP32), kernel_tier.place)
    with pytest.raises(FallbackError, match="float32"):
        flash_attn_varlen_func(**layer.flash_arguments())
    monkeypatch.setenv("QUIRE_NO_FALLBACK", "0")
    layer.assert_right(flash_attn_varlen_func(**layer.flash_arguments()))


def test_the_fallback_never_builds_a_full_score_matrix(torch_tier):
    sizes = []
    for tokens in (4096, 12288):
        arguments = Layer(Case([(tokens, tokens)], (1, 1), 8), torch_tier.place).flash_arguments()
        with Largest() as largest:
            flash_attn_varlen_func(**arguments)
        sizes.append(largest.elements)
    assert 0 < sizes[1] == sizes[0] < 4096**2 / 2
