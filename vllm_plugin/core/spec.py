"""What stays the same about an attention layer from one step to the next."""

from dataclasses import dataclass, field

import torch

from . import scalars, settings
from .formats import DS_MLA, E4M3, E5M2, FORMATS, Format

MAX_HEAD_SIZE = 512
LATENT_SIZES = 64, 512  # The most that a latent cache's keys and values may have.
MAX_HEADS = 1024
MAX_REQUESTS = 1 << 20
MAX_LENGTH = 1 << 24  # Keys of one request, and query tokens of one call.


def dtype_of(format: Format) -> torch.dtype:
    dtype: torch.dtype = getattr(torch, format.torch_dtype)
    return dtype


_FORMATS = {dtype_of(each): each for each in FORMATS.values() if not each.latent}
QUERY_DTYPES = tuple(dtype for dtype, each in _FORMATS.items() if not each.quantised)
QUANTISED_DTYPES = tuple(dtype for dtype, each in _FORMATS.items() if each.quantised)
FP8_DTYPES = (dtype_of(E4M3), dtype_of(E5M2))


def format_of(dtype: torch.dtype, latent: bool = False) -> Format:
    """The format that a tensor of this dtype holds."""
    return DS_MLA if latent and dtype == dtype_of(DS_MLA) else _FORMATS[dtype]


def check_kv_dtype(name: str, kv_dtype: torch.dtype, dtype: torch.dtype) -> None:
    if kv_dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        raise ValueError(
            f"{name} is {kv_dtype}: the fnuz formats have another exponent bias; "
            "use torch.float8_e4m3fn or torch.float8_e5m2"
        )
    if kv_dtype != dtype and kv_dtype not in QUANTISED_DTYPES:
        others = ", ".join(f"{each} ({format_of(each).name})" for each in QUANTISED_DTYPES)
        raise ValueError(f"{name} is {kv_dtype}; allowed are {dtype}, {others}")


def check_head_size(name: str, size: int, format: Format) -> None:
    if not 0 < size <= MAX_HEAD_SIZE or size % format.head_step:
        raise ValueError(
            f"{name} is {size}; with {format.name} keys it must be a multiple of "
            f"{format.head_step}, up to {MAX_HEAD_SIZE}"
        )


def check_block_size(size: int) -> None:
    if size <= 0 or size % 16:
        raise ValueError(f"block_size is {size}; it must be a multiple of 16")


def dtype_entry(dtype: torch.dtype, kv_dtype: torch.dtype, latent: bool = False) -> str:
    """The pair as QUIRE_DTYPES spells it: `bf16`, or `bf16:nvfp4`."""
    return ":".join(format_of(each, latent).name for each in dict.fromkeys((dtype, kv_dtype)))


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The shape and mask of a layer. Layers with equal specs can share a plan."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype  # Of the queries and the output.
    kv_dtype: torch.dtype  # It implies the `format`.
    block_size: int | None  # None: keys and values are not paged.
    causal: bool = True
    window: tuple[int, int] = (-1, -1)  # Keys visible to the left and right; negative is all.
    sinks: bool = False
    lse: bool = False
    latent: bool = False  # Values are scored too, against `q_v`.
    sparse: bool = False  # Of a latent layer: the table has a slot for each key, or -1.
    batch_invariant: bool = field(default_factory=lambda: settings.switch("VLLM_BATCH_INVARIANT"))

    def __post_init__(self) -> None:
        sizes = ["num_heads", "num_kv_heads", "head_size", "head_size_v"]
        for name in sizes if self.block_size is None else [*sizes, "block_size"]:
            object.__setattr__(self, name, scalars.integer(name, getattr(self, name)))
        object.__setattr__(self, "window", scalars.window("window", self.window))
        if not 1 <= self.num_kv_heads <= self.num_heads <= MAX_HEADS or (
            self.num_heads % self.num_kv_heads
        ):
            raise ValueError(
                f"{self.num_heads} query heads over {self.num_kv_heads} KV heads: query heads "
                f"must be a multiple of KV heads, from 1 to {MAX_HEADS}"
            )
        if self.dtype not in QUERY_DTYPES:
            raise ValueError(f"dtype is {self.dtype}; allowed are {QUERY_DTYPES}")
        check_kv_dtype("kv_dtype", self.kv_dtype, self.dtype)
        check_head_size("head_size", self.head_size, self.format)
        check_head_size("head_size_v", self.head_size_v, self.format)
        if self.block_size is not None:
            check_block_size(self.block_size)
        elif self.format.anchored:
            raise ValueError(f"keys of {self.kv_dtype} are an anchored cache, which must be paged")
        if self.latent:
            self._check_latent()
        elif self.sparse:
            raise ValueError("sparse needs latent: only a latent cache is read by lists of slots")

    def _check_latent(self) -> None:
        sizes = self.head_size, self.head_size_v
        if self.block_size is None:
            raise ValueError("a latent cache must be paged")
        if self.format.scale_block:
            raise ValueError(f"a latent cache cannot be {self.format.name}")
        if self.head_size > LATENT_SIZES[0]:
            raise ValueError(
                f"head_size is {self.head_size}; in a latent cache it is the rotary part of a key, "
                f"and at most {LATENT_SIZES[0]}"
            )
        if self.format is DS_MLA and sizes != LATENT_SIZES:
            raise ValueError(f"the head sizes are {sizes}; {DS_MLA.name} has {LATENT_SIZES}")
        if self.sparse and self.reach[0] != MAX_LENGTH:
            raise ValueError("a sparse layer takes no window; leave those keys out of the lists")

    @property
    def format(self) -> Format:
        """Of the keys and values."""
        return format_of(self.kv_dtype, self.latent)

    @property
    def depth(self) -> int:
        """The numbers that meet in a score."""
        return self.head_size + self.latent * self.head_size_v

    @property
    def column_keys(self) -> int:
        """The keys that an entry of the table stands for; 0 without pages."""
        return 1 if self.sparse else self.block_size or 0

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def reach(self) -> tuple[int, int]:
        """How far a query sees to the left and right, with MAX_LENGTH for no limit."""
        left, right = (MAX_LENGTH if side < 0 else min(side, MAX_LENGTH) for side in self.window)
        return left, 0 if self.causal else right
