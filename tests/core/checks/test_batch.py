"""What planning refuses."""

import pytest
import torch

from tests.cases import Case, Layer
from vllm_plugin import (
    workspace_bytes,
)


def test_a_small_or_misaligned_workspace_is_refused(kernel_tier):
    layer = Layer(Case([(1, 40), (20, 50)], (4, 2)), kernel_tier.place)
    size = workspace_bytes(layer.spec, 2, kernel_tier.place)
    workspace = torch.empty(size + 1, dtype=torch.uint8, device=kernel_tier.place)
    with pytest.raises(ValueError, match="workspace has 16 bytes"):
        layer.plan(workspace[:16])
    with pytest.raises(ValueError, match="workspace starts 1 bytes"):
        layer.plan(workspace[1:])
