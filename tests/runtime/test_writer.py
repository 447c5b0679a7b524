"""Writes that share a layout, and layouts that the writer takes or refuses."""

import pytest
import torch

from tests.cases import ANCHORED, BF16, E4M3, E5M2, FP16, NVFP4, empty_cache, label
from tests.oracle import assert_same_bits, nvfp4_values
from vllm_plugin import IndexFault, write_kv_cache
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
        ((x, x, k, v, slots.short()), "slot_mapping is torch.int16"),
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


@pytest.mark.parametrize("kv", [BF16, ANCHORED], ids=label)
def test_int32_slots_write_what_int64_ones_do(tier, kv):
    x, written = torch.randn(4, 2, 64).to(tier.place, BF16), []
    for index in (torch.int64, torch.int32):
        k, v, scales = empty_cache(kv, 2, 2, 64, tier.place)
        slots = torch.tensor([16, -1, 17, 0], dtype=index, device=tier.place)
        with tier.serving():
            write_kv_cache(x, -x, k, v, slots, block_scales=scales)
        written.append((k, v, *(scales or ())))
    for wide, narrow in zip(*written, strict=True):
        assert_same_bits(narrow, wide)
    slots[1] = 32
    with pytest.raises(IndexFault, match=r"slot_mapping\[1\] is 32"):
        write_kv_cache(x, -x, k, v, slots, block_scales=scales)
        tier.synchronize()
        tier.device.raise_fault()


@pytest.mark.parametrize(("kv", "largest"), [(E4M3, 448), (E5M2, 57344), (NVFP4, 2688)], ids=label)
def test_values_too_large_to_store_are_counted(tier, kv, largest):
    k, v, scales = empty_cache(kv, 1, 2, 64, tier.place)
    x = torch.full((3, 2, 64), 2.0 * largest, dtype=BF16, device=tier.place)
    x[:, 1, 5:8] *= -1.01
    slots, count = (torch.tensor(each, device=tier.place) for each in ([4, -1, 9], [100]))
    scale = torch.tensor(2.0, device=tier.place)
    with tier.serving():
        write_kv_cache(
            x, x, k, v, slots, k_scale=scale, v_scale=scale, block_scales=scales, saturated=count
        )
    assert int(count) == 100 + 2 * 2 * 3
