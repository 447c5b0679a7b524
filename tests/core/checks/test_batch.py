"""What planning refuses."""

import math

import pytest
import torch

from tests.cases import BF16, E4M3, FP16, NVFP4, Case, Layer, empty_cache
from tests.core.checks.spoiling import every_other, given, padded_rows, refusals, shifted, spoiled, to
from vllm_plugin import (
    flash_attn_varlen_func,
    nvfp4_views,
    run_attention,
    workspace_bytes,
    write_kv_cache,
)


def test_a_small_or_misaligned_workspace_is_refused(kernel_tier):
    layer = Layer(Case([(1, 40), (20, 50)], (4, 2)), kernel_tier.place)
    size = workspace_bytes(layer.spec, 2, kernel_tier.place)
    workspace = torch.empty(size + 1, dtype=torch.uint8, device=kernel_tier.place)
    with pytest.raises(ValueError, match="workspace has 16 bytes"):
        layer.plan(workspace[:16])
    with pytest.raises(ValueError, match="workspace starts 1 bytes"):
        layer.plan(workspace[1:])


