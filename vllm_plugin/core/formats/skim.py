"""The skim cache. docs/internals/layouts.md gives the layout.

It holds the anchored cache's numbers. A key's codes lie in planes of 2, 1, 1 and 2 bits, and the
first two planes apart from the others, so that an estimate reads only those.
"""

from typing import Any

from . import anchored
from .anchored import BLOCK, Anchored
from .base import STRIP, Part, Where, cut
from .deferred import Tensor, torch

# A strip's record for one block has these fields in turn, each of so many bytes for every key.
_COARSE = {"factors": 4, "top": 16, "third": 8}
_FINE = {"fourth": 8, "low": 16}
_PLANES = {"top": (4, 2), "third": (3, 1), "fourth": (2, 1), "low": (0, 2)}  # Lowest bit, bits.
_HALFWAY = 3.5  # Stands in for the three low bits.


def _fields(view: Tensor, sizes: dict[str, int]) -> dict[str, Tensor]:
    """Views of (pages, strips, 16, KV heads, blocks, bytes)."""
    pages, block_size, heads, _ = view.shape
    strips = view.view(torch.uint8).transpose(1, 2).view(pages, heads, block_size // STRIP, -1)
    records = cut(strips, STRIP * sum(sizes.values()))
    parts = torch.split(records, [STRIP * size for size in sizes.values()], -1)
    return {
        name: part.view(*part.shape[:-1], STRIP, -1).permute(0, 2, 4, 1, 3, 5)
        for name, part in zip(sizes, parts, strict=True)
    }


def _in_strips(where: Where) -> tuple[Tensor, Tensor, Tensor]:
    assert len(where) == 2
    return where[0], where[1] // STRIP, where[1] % STRIP


def _channels(bits: int, like: Tensor) -> Tensor:
    """The channel of each field of a plane, from its lowest bits up."""
    by_lane = torch.arange(BLOCK, device=like.device).view(4, 4, 4).transpose(0, 1).reshape(4, 16)
    return (by_lane if bits == 1 else cut(by_lane, 2).transpose(1, 2)).flatten()


def _shifts(bits: int, like: Tensor) -> Tensor:
    return like.new_tensor(range(0, 8, bits))


def _codes(fields: dict[str, Tensor], where: Where) -> Tensor:
    """The bits of each code that these fields have."""
    planes = []
    for name in fields.keys() & _PLANES.keys():
        (lowest, bits), stored = _PLANES[name], fields[name][_in_strips(where)]
        values = (stored[..., None] >> _shifts(bits, stored) & (1 << bits) - 1).flatten(-2)
        planes.append(values[..., _channels(bits, stored).argsort()] << lowest)
    return sum(planes[1:], planes[0]).flatten(-2)


class Skim(Anchored):
    name, cxx_type = "skim", "Skim"
    bits = (8 * sum(_COARSE.values()) / BLOCK, 4)
    extras = (Part("k_fine", 0, 8 * sum(_FINE.values()) / BLOCK), *Anchored.extras[1:])
    run = ("anchors", "k", "k_fine", "v", "v_scales")
    by_strips = ("k", "k_fine")
    skims = True

    def store_keys(
        self, codes: Tensor, factors: Tensor, k: Tensor, views: Any, where: Where
    ) -> None:
        fields, at = _fields(k, _COARSE) | _fields(views.k_fine, _FINE), _in_strips(where)
        fields["factors"][at] = cut(factors, 4)
        for name, (lowest, bits) in _PLANES.items():
            values = cut(codes, BLOCK)[..., _channels(bits, codes)] >> lowest & (1 << bits) - 1
            fields[name][at] = (cut(values, 8 // bits) << _shifts(bits, codes)).sum(-1).byte()

    def load_keys(self, k: Tensor, views: Any, where: Where) -> tuple[Tensor, Tensor]:
        fields = _fields(k, _COARSE) | _fields(views.k_fine, _FINE)
        return _codes(fields, where), fields["factors"][_in_strips(where)].flatten(-2)

    def coarse_keys(self, k: Tensor, views: Any, where: Where) -> Tensor:
        fields = _fields(k, _COARSE)
        codes, factors = _codes(fields, where), fields["factors"][_in_strips(where)].flatten(-2)
        return anchored.dequantise(codes + _HALFWAY, factors, views.anchors[where[0], 0])
