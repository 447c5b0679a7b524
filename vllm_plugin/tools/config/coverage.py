"""Which variants a model's layers need, and whether a build holds them."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ...catalog.config_file import V
from ...catalog.selection import Kernel, needed_decode, needed_latent, needed_prefill, select
from ...core.spec import MAX_LENGTH, AttentionSpec
from ...engine.dry_run.report import MaskSpec
from ...runtime import device


def _fewest(needs: Iterable[V]) -> list[V]:
    """Drop what another line serves at the same sizes: a window's kernel serves a full layer."""
    distinct = set(needs)

    def sizes(variant: V) -> list[int]:
        return [value for value in vars(variant).values() if not isinstance(value, bool)]

    return sorted(
        need
        for need in distinct
        if not any(
            sizes(other) == sizes(need) and other.covers(need) for other in distinct - {need}
        )
    )


def minimal(layers: Sequence[AttentionSpec]) -> dict[str, list[Any]]:
    """The lines of each kind of config file."""
    plain = [layer for layer in layers if not layer.latent]
    decoding = (layer for layer in plain if layer.block_size and not isinstance(layer, MaskSpec))
    latent = (need for layer in layers if layer.latent for need in needed_latent(layer))
    return {
        "prefill": _fewest(map(needed_prefill, plain)),
        "decode": _fewest(map(needed_decode, decoding)),
        "latent": _fewest(latent),
    }


def minimal_dtypes(layers: Sequence[AttentionSpec]) -> list[str]:
    return sorted({layer.dtype_entry for layer in layers})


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
