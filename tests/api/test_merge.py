"""merge_attn_states."""

import math

import pytest
import torch

from tests.cases import E4M3
from tests.oracle import assert_lse_close, assert_rows_close, assert_same_bits
from vllm_plugin import (
    merge_attn_states,
)


def test_merge_ignores_empty_parts_and_may_overwrite_its_input():
    torch.manual_seed(0)
    (prefix, suffix), (prefix_lse, suffix_lse) = torch.randn(2, 6, 2, 64), torch.randn(2, 2, 6) * 3
    lse = torch.logaddexp(prefix_lse.double(), suffix_lse.double())
    share = (prefix_lse - lse).exp().T[..., None]
    expected = share * prefix + (1 - share) * suffix
    for token in (1, 2, 5):
        expected[token], lse[:, token] = suffix[token], suffix_lse[:, token]
    expected[3], lse[:, 3] = 0, -math.inf
    prefix_lse[:, 1:4] = torch.tensor([-math.inf, math.inf, -math.inf])
    suffix_lse[:, 3] = -math.inf
    prefix[1:4] = suffix[3] = math.nan

    fp8 = torch.empty(6, 2, 64, dtype=E4M3)
    merge_attn_states(fp8, prefix, prefix_lse, suffix, suffix_lse, None, 5, torch.tensor(0.5))
    torch.testing.assert_close(fp8.double() / 2, expected, rtol=1 / 16, atol=1e-3)
    merge_attn_states(prefix, prefix, prefix_lse, suffix, suffix_lse, prefix_lse, 5)
    assert_rows_close(prefix, expected)
    assert_lse_close(prefix_lse, lse)
    with pytest.raises(ValueError, match="prefix_lse has shape"):
        merge_attn_states(prefix, prefix, prefix_lse.T, suffix, suffix_lse)


@pytest.mark.parametrize("joined", [0, 2, torch.tensor(2)])
def test_tokens_without_context_take_the_suffix_whatever_its_lse(joined):
    torch.manual_seed(0)
    (prefix, suffix), (prefix_lse, suffix_lse) = torch.randn(2, 6, 2, 64), torch.randn(2, 2, 6)
    suffix_lse[:, 2:5] = torch.tensor([math.inf, -math.inf, math.nan])
    prefix[joined:], prefix_lse[:, joined:] = math.nan, math.nan
    out, lse = torch.empty_like(suffix), torch.empty_like(suffix_lse)
    merge_attn_states(out, prefix, prefix_lse, suffix, suffix_lse, lse, joined)
    assert_same_bits(out[joined:], suffix[joined:])
    assert_same_bits(lse[:, joined:], suffix_lse[:, joined:])
