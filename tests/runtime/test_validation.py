"""What validation refuses beyond indices, and what it costs."""

import math

import pytest
import torch

from tests.cases import BF16, E4M3, NVFP4, Case, Layer, empty_cache, label
from tests.runtime.largest import Largest
from vllm_plugin import IndexFault, flash_attn_varlen_func, write_kv_cache

BAD_SCALES = (0.0, -1.0, math.nan, math.inf)


@pytest.mark.parametrize("name", ["q_descale", "k_descale", "v_descale"])
def test_attention_refuses_a_bad_descale(tier, name):
    case = Case([(1, 40), (3, 9)], kv=E4M3, q_dtype=E4M3, descales="request")
    layer = Layer(case, tier.place)
    layer.assert_right(*layer.run(tier, validate=True))
    for value in BAD_SCALES:
        layer.tensors[name][1, 1] = value
        with pytest.raises(ValueError, match=f"{name} holds {value}"):
            layer.run(tier, validate=True)


@pytest.mark.parametrize("kv", [E4M3, NVFP4], ids=label)
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
def test_the_writer_refuses_a_bad_scale(tier, name, kv):
    k, v, scales = empty_cache(kv, 1, 2, 64, tier.place)
    x, slots = torch.ones(2, 2, 64, dtype=BF16, device=tier.place), torch.arange(2).to(tier.place)
    for value in BAD_SCALES:
        scale = {name: torch.tensor([1, value], device=tier.place)}
        with pytest.raises(ValueError, match=f"{name} holds {value}"):
            write_kv_cache(x, x, k, v, slots, block_scales=scales, validate=True, **scale)
    assert (k.view(torch.uint8) == 0x55).all()


def test_a_scale_that_is_not_used_may_hold_anything(tier):
    layer = Layer(Case([(1, 40)]), tier.place)
    zero = torch.zeros((), device=tier.place)
    layer.assert_right(*layer.run(tier, q_descale=zero, k_descale=zero, validate=True))


def test_memory_does_not_grow_with_the_block_table(torch_tier):
    requests, columns = 64, 1 << 16
    table = torch.zeros(requests, columns, dtype=torch.int32)
    table[-1, -1] = 7
    q, cache = torch.zeros(requests, 1, 8), torch.zeros(1, 16, 1, 8)
    starts, lengths = torch.arange(requests + 1).int(), torch.full((requests,), 16 * columns).int()
    with Largest() as largest, pytest.raises(IndexFault, match=r"\[63, 65535\] is 7"):
        flash_attn_varlen_func(q, cache, cache, 1, starts, 0, seqused_k=lengths, block_table=table)
    assert 0 < largest.elements <= columns
