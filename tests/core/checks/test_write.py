"""Writes that the host refuses, before anything is written."""

import pytest
import torch

from tests.cases import BF16, E4M3, FP16, empty_cache
from tests.core.checks.spoiling import refusals, spoiled, to
from vllm_plugin import (
    write_kv_cache,
)


@refusals(
    ("key", lambda key: key[:, :1], r"key has shape \(3, 1, 128\); it must be \(3, 2, 128\)"),
    ("key", to(E4M3), "key is torch.float8_e4m3fn; allowed are"),
    ("value", to(FP16), "value is torch.float16"),
    ("key_cache", to(torch.float8_e5m2fnuz), "key_cache is torch.float8_e5m2fnuz: the fnuz"),
    ("value_cache", lambda cache: cache[:1], "value_cache has shape"),
    ("slot_mapping", to(torch.int16), "slot_mapping is torch.int16; it must be torch.int64"),
    ("slot_mapping", lambda slots: slots.repeat(2), "slot_mapping has 6 slots"),
    ("k_scale", lambda scale: scale.repeat(3), r"k_scale .* must broadcast to \(2,\)"),
)
def test_the_writer_refuses(tier, name, spoil, message):
    k, v, _ = empty_cache(E4M3, 2, 2, 128, tier.place)
    x = torch.ones(3, 2, 128, dtype=BF16, device=tier.place)
    arguments = {"key": x, "value": x, "key_cache": k, "value_cache": v}
    arguments["slot_mapping"] = torch.arange(3, device=tier.place)
    arguments["k_scale"] = torch.ones(1, device=tier.place)
    with pytest.raises(ValueError, match=message):
        write_kv_cache(**spoiled(arguments, name, spoil))
    assert (k.view(torch.uint8) == 0x55).all()
