"""Which variants a model's layers need, and whether a build holds them."""

from collections.abc import Iterable, Sequence

import torch

from ..catalog.config_file import V
from ..catalog.selection import Kernel, needed_decode, needed_latent, needed_prefill, select
from ..catalog.variants import DecodeVariant, LatentVariant, PrefillVariant
from ..core.spec import MAX_LENGTH, AttentionSpec, dtype_entry
from ..runtime import device
from .verdict import Envelope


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


def minimal_prefill(layers: Sequence[AttentionSpec]) -> list[PrefillVariant]:
    return _fewest(needed_prefill(layer) for layer in layers if not layer.latent)


def minimal_decode(layers: Sequence[AttentionSpec]) -> list[DecodeVariant]:
    paged = (layer for layer in layers if layer.block_size and not layer.latent)
    return _fewest(needed_decode(layer) for layer in paged if not isinstance(layer, Envelope))


def minimal_latent(layers: Sequence[AttentionSpec]) -> list[LatentVariant]:
    return _fewest(need for layer in layers if layer.latent for need in needed_latent(layer))


def minimal_dtypes(layers: Sequence[AttentionSpec]) -> list[str]:
    return sorted({dtype_entry(layer.dtype, layer.kv_dtype, layer.latent) for layer in layers})


def gaps(kernels: Sequence[Kernel], layers: Sequence[AttentionSpec]) -> list[str]:
    """Why PyTorch would serve a decode step or a long prompt. Empty if it never would."""
    found = (
        select(kernels, layer, queries).gap
        for layer in layers
        for queries in (MAX_LENGTH, 2 if isinstance(layer, Envelope) else 1)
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
