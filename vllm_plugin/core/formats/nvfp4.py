"""NVFP4: keys and values in FP4 blocks with E4M3 scales, in vLLM's pages."""

from typing import Any

from .base import Format, Where
from .deferred import Tensor
from .fp4 import Fp4

_BLOCKS = Fp4(4, max_byte=0x7E)  # 448. To torch, 0x7F is NaN and bit 7 is a sign.


class Nvfp4(Format):
    name, cxx_type, torch_dtype, vllm_names = "nvfp4", "Nvfp4", "uint8", ("nvfp4",)
    bits, head_step, largest = (4, 4), 64, (_BLOCKS.largest, _BLOCKS.largest)
    extras = _BLOCKS.part("k_scales", 0), _BLOCKS.part("v_scales", 1)
    rows, head_slots = False, 2

    def page_width(self, head_size: int, head_size_v: int, block_size: int) -> int:
        if head_size_v != head_size:
            raise ValueError(
                f"an NVFP4 page needs keys and values of one size, and the model has "
                f"{head_size} and {head_size_v}: use --kv-cache-dtype fp8 or auto"
            )
        return super().page_width(head_size, head_size_v, block_size)

    def split(self, pages: Tensor, sizes: tuple[int, int]) -> dict[str, Tensor]:
        """A page is [K data | K scales | V data | V scales], each token-major or head-major as the
        strides are. Scales are in the order of their data, for V too."""
        count, slots, block_size, width = pages.shape
        head_major = pages.stride()[1:] == (block_size * width, width, 1)
        if not head_major and pages.stride()[1:] != (width, slots * width, 1):
            raise ValueError(f"kv_cache has strides {pages.stride()}; each page must be dense")
        heads, views, start = slots // 2, {}, 0
        rows = (heads, block_size) if head_major else (block_size, heads)
        flat = (pages if head_major else pages.transpose(1, 2)).flatten(1)
        for name in ("k", "k_scales", "v", "v_scales"):
            size = self.parts[name].row_bytes(sizes)
            view = flat.narrow(1, start, heads * block_size * size).view(count, *rows, size)
            views[name] = view.transpose(1, 2) if head_major else view
            start += heads * block_size * size
        return views

    def store(self, side: int, x: Tensor, data: Tensor, views: Any, where: Where) -> None:
        data[where], views[side][where] = _BLOCKS.encode(x, data.dtype)

    def load(self, side: int, data: Tensor, views: Any, where: Where) -> Tensor:
        return _BLOCKS.decode(data[where], views[side][where])
