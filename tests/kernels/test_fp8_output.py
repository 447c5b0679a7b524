"""An output that attention itself quantises."""

import math

import pytest
import torch

from tests import oracle
from tests.cases import E4M3, FP16, Case, Layer, constant, label
from tests.kernels.test_latent import latent
from tests.kernels.test_sharing import FLAT, sharing

BATCH = [(1, 900), (3, 90), (150, 150), (20, 1300), (1, 0)]


def quantised(tier, layer, scale):
    shape = (len(layer.tensors["q"]) + 2, layer.spec.num_heads, layer.spec.head_size_v)
    room = torch.full(shape, math.nan, device=tier.place).to(E4M3)
    out, lse = layer.run(tier, out=room[1:-1], output_scale=torch.tensor(scale, device=tier.place))
    assert room.float()[[0, -1]].isnan().all(), "written outside the output"
    return out.double(), lse


@pytest.mark.parametrize(
    "case",
    [
        Case(BATCH, padding=3, sinks=True, lse=True),
        Case(BATCH, dtype=FP16, head_size=64, head_size_v=40),
        Case(BATCH[1:3], head_size=512, heads=(2, 1)),
        Case(BATCH, kv=E4M3, descales="tensor"),
        sharing(*FLAT),
        latent([(1, 150), (11, 90)]),
    ],
    ids=["sinks", "narrow", "wide", "fp8", "shared", "latent"],
)
def test_each_value_is_the_nearest_to_the_result_over_the_scale(tier, case):
    layer, scale = Layer(case, tier.place), 0.013
    out, lse = quantised(tier, layer, scale)
    expected, expected_lse, spread = layer.expected()
    # Beyond E4M3's half step, a row is allowed only what a 16-bit one is.
    half_step = 2 ** ((expected / scale).abs().clamp(min=2**-6).log2().floor() - 4) * scale
    excess = ((out * scale - expected).abs() - half_step).clamp(min=0).norm(dim=-1)
    assert (excess <= oracle.TOLERANCE[case.dtype] * expected.norm(dim=-1).maximum(spread)).all()
    if case.lse:
        oracle.assert_lse_close(lse, expected_lse)


@pytest.mark.parametrize(("value", "stored"), [(1000, 448), (-1000, -448)], ids=label)
def test_a_large_result_saturates(tier, value, stored):
    layer = Layer(Case([(1, 20), (40, 40)], v=constant(value)), tier.place)
    assert (quantised(tier, layer, 1.0)[0] == stored).all()


def test_a_16_bit_output_takes_no_scale(torch_tier):
    layer = Layer(Case([(1, 20)]), torch_tier.place)
    with pytest.raises(
        ValueError, match=r"out is torch\.bfloat16; it must be torch\.float8_e4m3fn"
    ):
        layer.run(torch_tier, output_scale=torch.ones(1))
