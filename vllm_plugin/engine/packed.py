"""vLLM's spec of a packed page: one that is not rows of (token, head), though shaped as such."""

from dataclasses import dataclass, fields

from torch import Tensor
from vllm.v1.kv_cache_interface import AttentionSpec as PageSpec

from ..core.formats import FORMATS, Format


@dataclass(frozen=True, kw_only=True)
class PackedSpec(PageSpec):
    # Connectors that compare specs read this name. Two formats may agree in all else.
    cache_dtype_str: str

    def slice_for_tp_transfer(self, cache: Tensor) -> dict[str, Tensor]:
        """The parts of these pages, which NIXL may cut by KV head.

        It pairs two engines' parts by name, and would join smaller pages into one as rows. So a
        name has the format and the block size, and an unlike peer fails the handshake.
        """
        pages = f"{self.cache_dtype_str} pages of --block-size {cache.shape[2]}"
        parts = FORMATS[self.cache_dtype_str].split(cache, (self.head_size, self.head_size_v))
        return {f"{pages}: {name}": part.transpose(1, 2) for name, part in parts.items()}


def packed_spec(spec: PageSpec, format: Format) -> PackedSpec:
    settings = {field.name: getattr(spec, field.name) for field in fields(PageSpec)}
    return PackedSpec(**settings, cache_dtype_str=format.name)
