"""Version 1 of the quantised pages, as the first release of each wrote them."""

from pathlib import Path

import pytest
import torch

from tests.cases import ANCHORED, E4M3, E5M2, NVFP4, SKIM, empty_cache, read_back
from tests.oracle import (
    WIDE_SCALES,
    anchored_keys,
    assert_rows_close,
    assert_same_bits,
    nvfp4_values,
    rotated,
    skim_keys,
)
from vllm_plugin import anchored_views, cache_views, nvfp4_views, write_kv_cache

FORMATS = {"fp8_e4m3": E4M3, "fp8_e5m2": E5M2, "nvfp4": NVFP4, "anchored": ANCHORED, "skim": SKIM}
K_SCALE, V_SCALE = torch.tensor(0.75), torch.tensor([0.5, 3.0])


def stored(name, place):
    """One page of 16 tokens and 2 heads of 64, as (k, v, block scales)."""
    data = (Path(__file__).parent / f"version1/{name}.page").read_bytes()
    pool = torch.tensor(list(data), dtype=torch.uint8, device=place).view(1, 16, 4, -1)
    if name == "anchored":
        return anchored_views(pool.view(ANCHORED).view(1, 2, 16, -1), 64)
    if name == "skim":
        return cache_views(name, pool.view(ANCHORED).view(1, 2, 16, -1), 64)
    if name == "nvfp4":
        return nvfp4_views(pool.transpose(1, 2))
    return *pool.view(FORMATS[name]).view(1, 16, 2, 128).split(64, -1), None


def written():
    """The pages' keys and values."""
    i = torch.arange(2 * 16 * 2 * 64)
    return ((i * 7919 % 509 - 254) / 64 * 2.0 ** (i // 16 % 5 - 2)).view(2, 16, 2, 64).bfloat16()


@pytest.mark.parametrize("name", FORMATS)
def test_the_writer_makes_the_same_bytes(tier, name):
    k, v, scales = empty_cache(FORMATS[name], 1, 2, 64, tier.place)
    with tier.serving():
        write_kv_cache(
            *(*written().to(tier.place), k, v, torch.arange(16, device=tier.place)),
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
    table = [WIDE_SCALES] if name in ("anchored", "skim") else []
    values = nvfp4_values(v, scales[1], *table) if scales else v.double()
    out = read_back(tier, k, v, 16, block_scales=scales, v_descale=descale)
    assert_rows_close(out, values[0] * descale[:, None])


def test_an_anchored_page_has_its_keys_where_the_manual_says():
    data = (Path(__file__).parent / "version1/anchored.page").read_bytes()
    runs = torch.tensor(list(data), dtype=torch.uint8).view(2, -1)
    anchors, codes, factors, _, _ = runs.split([128, 16 * 48, 16 * 4, 16 * 32, 16 * 4], 1)
    codes, factors = (part.unflatten(1, (16, -1)) for part in (codes, factors))
    keys = anchored_keys(codes, factors, anchors.view(torch.float16)[:, None])
    missed = rotated(keys - written()[0].transpose(0, 1).float() / K_SCALE) / 64
    steps = factors.view(torch.float16)[..., :1, None].abs()
    assert (missed.abs() <= 2 * steps + 1e-6).all()  # The largest may be cut short.


def test_a_skim_page_has_the_anchored_pages_numbers_where_the_manual_says():
    k, v, (factors, value_scales, anchors) = stored("anchored", "cpu")
    parts = anchors, *skim_keys(k, factors), v, value_scales
    runs = [part[0].view(torch.uint8).transpose(0, 1).flatten(1) for part in parts]
    data = (Path(__file__).parent / "version1/skim.page").read_bytes()
    assert list(data) == torch.cat(runs, 1).flatten().tolist()
