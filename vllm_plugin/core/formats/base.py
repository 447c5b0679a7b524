"""What a format says of itself. The defaults are those of plain rows of numbers."""

from collections import namedtuple
from dataclasses import dataclass
from math import prod
from typing import Any

from .deferred import Generator, Tensor

Where = tuple[Tensor, Tensor] | tuple[slice]  # Pages and offsets, or keys that have no pages.

STRIP = 16  # The keys that a kernel copies together. A page has a whole number of strips.


@dataclass(frozen=True)
class Part:
    """A view of a cache, of shape (pages, block size, KV heads, width)."""

    name: str  # The compiled module asks for it by this.
    side: int  # 0 for keys and 1 for values.
    bits: float  # For each number of a head.
    dtype: str = "uint8"
    itemsize: int = 1
    alignment: int = 16  # In bytes, for the kernels.
    per_page: bool = False  # Then it has one row for a page, in place of one for each token.
    max_byte: int | None = None  # Validation takes any above this for damage.

    def row_bytes(self, sizes: tuple[int, int]) -> int:
        return int(sizes[self.side] * self.bits // 8)

    def shape(self, outer: tuple[int, ...], sizes: tuple[int, int]) -> tuple[int, ...]:
        """`outer` is all but the last of the keys' sizes, and `sizes` are the two head sizes."""
        outer = (outer[0], 1, outer[2]) if self.per_page else outer
        return *outer, self.row_bytes(sizes) // self.itemsize


class Format:
    name: str  # As specs, QUIRE_DTYPES and the compiled module spell it.
    cxx_type = ""  # In csrc/. Empty if no kernel takes it.
    built_for: tuple[str, ...] = ("bf16",)  # The queries that the default build pairs it with.

    torch_dtype: str  # Of the pages, `k` and `v`.
    itemsize = 1
    bits: tuple[float, float]  # That `k` and `v` have for each number of a head.
    extras: tuple[Part, ...] = ()  # The other views, in the order of `block_scales`.
    by_strips: tuple[str, ...] = ()  # The views in which a strip's keys have one run of bytes.
    skims = False  # Whether long contexts are skimmed. Then it has `coarse_keys`.
    head_step: int  # Rows are copied 16 bytes at a time, and block scales 4 at a time.
    quantised = True  # Otherwise it is also the queries' dtype, and takes no descale.
    largest: tuple[float, float]  # Of a key and of a value, if quantised. Larger ones saturate.
    latent_sizes: tuple[int, int] | None = None  # If only a latent cache, of these, may have it.

    vllm_names: tuple[str, ...] = ()  # vLLM's own values of --kv-cache-dtype, for ordinary layers.
    custom = False  # Whether vLLM lacks it, so that Quire registers its name and alone reads it.
    rows = True  # Whether a page is rows of (token, head), which vLLM may reorder, join and split.
    head_slots = 1  # What a KV head counts for in the shape of vLLM's page.
    padded = False  # Whether that page may be wider than it needs to be.
    block_size: int | None = None  # The one preferred. Larger pages are sized in proportion to it.

    def __init__(self) -> None:
        data = (
            Part(name, side, self.bits[side], self.torch_dtype, self.itemsize)
            for side, name in enumerate("kv")
        )
        self.parts = {part.name: part for part in (*data, *self.extras)}
        self.latent = self.latent_sizes is not None
        self.needs_pages = any(part.per_page for part in self.extras)
        # `block_scales` of this type carry their format's name, and each has its own.
        make: Any = namedtuple
        self.Views = make("Views", [part.name for part in self.extras])
        self.Views.kv_format = self.name

    def data_width(self, head_size: int, side: int) -> int:
        """The last size of `k` (side 0) or of `v` (side 1)."""
        return int(head_size * self.bits[side] // (8 * self.itemsize))

    def head_size(self, data_width: int, side: int) -> int:
        return int(data_width * 8 * self.itemsize // self.bits[side])

    def token_bytes(self, head_size: int, head_size_v: int, block_size: int) -> int:
        """A token's share of one head's page, rounded up."""
        total = sum(
            part.row_bytes((head_size, head_size_v)) * (1 if part.per_page else block_size)
            for part in self.parts.values()
        )
        return -(-total // block_size)

    def page_width(self, head_size: int, head_size_v: int, block_size: int) -> int:
        """The last size of vLLM's cache, which is (pages, head slots, block size, width)."""
        size = self.token_bytes(head_size, head_size_v, block_size)
        return size // (self.head_slots * self.itemsize)

    def split(self, pages: Tensor, sizes: tuple[int, int]) -> dict[str, Tensor]:
        """Each part of vLLM's cache, by name, in the cache's dtype."""
        return dict(zip("kv", pages.transpose(1, 2).tensor_split((sizes[0],), -1), strict=True))

    def store(self, side: int, x: Tensor, data: Tensor, views: Any, where: Where) -> None:
        """Encode keys or values into `data`, which is `k` or `v`, and the other `views`.

        If quantised, `x` is float32 and over its scale. The writer kernel makes the same bytes.
        """
        data[where] = x

    def load(self, side: int, data: Tensor, views: Any, where: Where) -> Tensor:
        """What `store` left there, as float32. Nothing else is read."""
        return data[where].float()

    def coarse_keys(self, k: Tensor, views: Any, where: Where) -> Tensor:
        """The keys as far as their high bits tell, as float32."""
        raise NotImplementedError

    def exact(self, side: int, x: Tensor, block_size: int, generator: Generator) -> Tensor:
        """For a self-test: a request's keys or values that are stored without loss, shaped as `x`.

        FP8 and FP4 blocks hold `x` itself so.
        """
        return x


def cut(x: Tensor, *shape: int) -> Tensor:
    """The last dimension in parts of this shape."""
    return x.reshape(*x.shape[:-1], x.shape[-1] // prod(shape), *shape)
