"""Whether a build has kernels for the layers that a dry run found."""

from collections.abc import Sequence

import torch

from ...catalog.selection import Kernel, select
from ...core.spec import MAX_LENGTH, AttentionSpec
from ...runtime import device
from .report import MaskSpec


def gaps(kernels: Sequence[Kernel], layers: Sequence[AttentionSpec]) -> list[str]:
    """Why PyTorch would serve a decode step or a long prompt. Empty if it never would."""
    found = (
        select(kernels, layer, queries).gap
        for layer in layers
        for queries in (MAX_LENGTH, 2 if isinstance(layer, MaskSpec) else 1)
    )
    return list(dict.fromkeys(filter(None, found)))


def installed_gaps(layers: Sequence[AttentionSpec]) -> list[str]:
    """Of this build on the first GPU or, with none, on a GPU that runs all of it."""
    if torch.cuda.is_available():
        gpu = device.device_at(torch.device("cuda:0"))
        return [gpu.gap] if gpu.gap else gaps(gpu.kernels, layers)
    if module := device.extension():
        return gaps(device.compiled_kernels(module), layers)
    return ["Quire was installed without kernels"]
