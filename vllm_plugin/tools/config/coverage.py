"""Which variants a model's layers need."""

from collections.abc import Iterable, Sequence
from typing import Any

from ...catalog.config_file import V
from ...catalog.selection import needed_decode, needed_latent, needed_prefill
from ...core.spec import AttentionSpec
from ...engine.dry_run.report import MaskSpec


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
