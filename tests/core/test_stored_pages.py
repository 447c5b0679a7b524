"""Version 1 of the quantised pages, as the first release wrote them."""

from pathlib import Path

import pytest
import torch

from tests.cases import E4M3, E5M2, NVFP4, empty_cache, read_back
from tests.oracle import assert_rows_close, assert_same_bits, nvfp4_values
from vllm_plugin import nvfp4_views, write_kv_cache

FORMATS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "nvfp4": NVFP4}
K_SCALE, V_SCALE = torch.tensor(0.75), torch.tensor([0.5, 3.0])


def stored(name, place):
    """One page of 16 tokens and 2 heads of 64, as (k, v, block scales)."""
    data = (Path(__file__).parent / f"version1/{name}.page").read_bytes()
    pool = torch.tensor(list(data), dtype=torch.uint8, device=place).view(1, 16, 4, -1)
    if name == "nvfp4":
        return nvfp4_views(pool.transpose(1, 2))
    return *pool.view(FORMATS[name]).view(1, 16, 2, 128).split(64, -1), None


@pytest.mark.parametrize("name", FORMATS)
def test_the_writer_makes_the_same_bytes(tier, name):
    i = torch.arange(2 * 16 * 2 * 64)
    x = ((i * 7919 % 509 - 254) / 64 * 2.0 ** (i // 16 % 5 - 2)).view(2, 16, 2, 64).bfloat16()
    k, v, scales = empty_cache(FORMATS[name], 1, 2, 64, tier.place)
    with tier.serving():
        write_kv_cache(
            *(*x.to(tier.place), k, v, torch.arange(16, device=tier.place)),
            k_scale=K_SCALE.to(tier.place),
            v_scale=V_SCALE.to(tier.place),
            block_scales=scales,
        )
    old_k, old_v, old_scales = stored(name, tier.place)
    for new, old in zip((k, v, *(scales or ())), (old_k, old_v, *(old_scales or ())), strict=True):
        assert_same_bits(new, old)


@pytest.mark.parametrize("name", FORMATS)
def test_attention_reads_them(tier, name):
    k, v, scales = stored(name, tier.place)
    descale = V_SCALE.to(tier.place)
    values = nvfp4_values(v, scales[1]) if scales else v.double()
    out = read_back(tier, k, v, 16, block_scales=scales, v_descale=descale)
    assert_rows_close(out, values[0] * descale[:, None])
