"""Writes that share a layout, and layouts that the writer takes or refuses."""

import pytest
import torch

from tests.cases import BF16, E4M3, FP16, NVFP4, empty_cache, label
from tests.oracle import assert_same_bits, nvfp4_values
from vllm_plugin import write_kv_cache
from vllm_plugin.core import checks


@pytest.mark.parametrize("kv", [BF16, E4M3, NVFP4], ids=label)
def test_layers_of_one_layout_are_checked_once_and_write_their_own_tensors(tier, kv, monkeypatch):
    checked, check = [], checks.check_write
    monkeypatch.setattr(checks, "check_write", lambda write: checked.append(1) or check(write))
    layers = []
    for slot, size in enumerate((1.0, 2.0, 4.0)):
        k, v, scales = empty_cache(kv, 1, 2, 64, tier.place)
        x = torch.full((1, 2, 64), 6 * size, dtype=BF16, device=tier.place)
        scale, slots = (torch.tensor([each], device=tier.place) for each in (size, slot))
        with tier.serving():
            write_kv_cache(
                x, -x, k, v, slots, k_scale=scale, v_scale=2 * scale, block_scales=scales
            )
        layers.append((k, v, scales, (6 * size, -6 * size) if kv == BF16 else (6, -3)))
    assert len(checked) <= 1
    for slot, (k, v, scales, expected) in enumerate(layers):
        for side, cache in enumerate((k, v)):
            values = nvfp4_values(cache, scales[side]) if scales else cache.double()
            assert (values[0, slot] == expected[side]).all()
            assert (cache.view(torch.uint8)[0, torch.arange(16) != slot] == 0x55).all()


def test_a_good_write_does_not_vouch_for_the_next(tier):
    k, v, _ = empty_cache(BF16, 2, 2, 64, tier.place)
    x, slots = torch.ones(3, 2, 64, dtype=BF16, device=tier.place), torch.arange(3).to(tier.place)
    with tier.serving():
        write_kv_cache(x, x, k, v, slots)
    for arguments, message in (
        ((x, x.to(FP16), k, v, slots), "value is torch.float16"),
        ((x, x, k, v, slots.int()), "slot_mapping is torch.int32"),
        ((x, x, k[:, :, :1].expand_as(k), v, slots), "key_cache .* overlaps itself"),
        ((x, x, k, v[:1].expand_as(v), slots), "value_cache .* overlaps itself"),
    ):
        with pytest.raises(ValueError, match=message):
            write_kv_cache(*arguments)


def test_keys_may_be_expanded_from_one_head(tier):
    k, v, _ = empty_cache(BF16, 1, 2, 64, tier.place)
    x = torch.arange(192.0, device=tier.place).to(BF16).view(3, 1, 64).expand(3, 2, 64)
    with tier.serving():
        write_kv_cache(x, x, k, v, torch.arange(3, device=tier.place))
    assert_same_bits(k[0, :3], x)
    assert_same_bits(v[0, :3], x)


def test_an_empty_write_changes_nothing(tier):
    k, v, _ = empty_cache(BF16, 1, 2, 64, tier.place)
    x = torch.ones(2, 2, 64, dtype=BF16, device=tier.place)
    write_kv_cache(x, x, k, v, torch.arange(0, device=tier.place))
    assert (k.view(torch.uint8) == 0x55).all()
