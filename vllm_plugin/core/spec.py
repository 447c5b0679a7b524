"""What stays the same about an attention layer from one step to the next."""

import math
from dataclasses import dataclass, field, replace

import torch

from . import scalars, settings, skimming
from .formats import E4M3, E5M2, Format
from .views import IMPLIED, format_named
from .views import dtype_of as dtype_of
from .views import format_of as format_of

MAX_HEAD_SIZE = 512
LATENT_SIZES = 64, 512  # The most that a latent cache's keys and values may have.
MAX_HEADS = 1024
MAX_REQUESTS = 1 << 20
MAX_LENGTH = 1 << 24  # Keys of one request, and query tokens of one call.

QUERY_DTYPES = tuple(dtype for dtype, each in IMPLIED.items() if not each.quantised)
QUANTISED_DTYPES = tuple(dtype for dtype, each in IMPLIED.items() if each.quantised)
FP8_DTYPES = (dtype_of(E4M3), dtype_of(E5M2))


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


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The shape and mask of a layer. Layers with equal specs can share a plan."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype  # Of the queries and the output.
    # Give either. A spec then has `kv_dtype`, and `kv_format` only if the dtype does not imply it.
    kv_dtype: torch.dtype = None  # type: ignore[assignment]
    kv_format: str | None = None
    block_size: int | None  # None: keys and values are not paged.
    causal: bool = True
    window: tuple[int, int] = (-1, -1)  # Keys visible to the left and right; negative is all.
    sinks: bool = False
    lse: bool = False
    latent: bool = False  # Values are scored too, against `q_v`.
    sparse: bool = False  # Of a latent layer: the table has a slot for each key, or -1.
    batch_invariant: bool = field(default_factory=lambda: settings.switch("VLLM_BATCH_INVARIANT"))
    # The longest request and prompt chunk that a workspace makes room for, over a quantised cache.
    # Longer ones are served too, more slowly.
    max_seqlen_k: int = 0
    max_seqlen_q: int = 0
    # Over a skim cache: what the thresholds are multiplied by, and whether to skim even where that
    # is slower. No choice spans a multiple of the block size or, if it is given, of `reuse_keys`.
    skim: float = field(default_factory=settings.skim_scale)
    force_skim: bool = False
    reuse_keys: int = 0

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
        if self.kv_format is not None:
            self._take_format(format_named(self.kv_format))
        check_kv_dtype("kv_dtype", self.kv_dtype, self.dtype)
        check_head_size("head_size", self.head_size, self.format)
        check_head_size("head_size_v", self.head_size_v, self.format)
        if self.block_size is not None:
            check_block_size(self.block_size)
        elif self.format.needs_pages:
            raise ValueError(f"the cache is {self.format.name} ({self.kv_dtype}), so must be paged")
        for name in ("max_seqlen_k", "max_seqlen_q", "reuse_keys"):
            object.__setattr__(self, name, scalars.count(name, getattr(self, name), MAX_LENGTH))
        if self.format.skims:
            self._check_skim()
        if self.latent:
            self._check_latent()
        elif self.sparse:
            raise ValueError("sparse needs latent: only a latent cache is read by lists of slots")

    def _take_format(self, format: Format) -> None:
        dtype = dtype_of(format)
        if self.kv_dtype not in (None, dtype):
            raise ValueError(f"{format.name} keys are {dtype}, not {self.kv_dtype}")
        if format.latent and not self.latent:
            raise ValueError(f"only a latent cache can be {format.name}")
        object.__setattr__(self, "kv_dtype", dtype)
        if format is format_of(dtype, self.latent):  # So that equal layers have equal specs.
            object.__setattr__(self, "kv_format", None)

    def _check_skim(self) -> None:
        object.__setattr__(self, "skim", scalars.real("skim", self.skim))
        if not 0 <= self.skim < math.inf:
            raise ValueError(f"skim is {self.skim}; it must be finite, and not negative")
        if self.skim and self.batch_invariant:
            raise ValueError(
                f"a {self.format.name} cache is not batch invariant: unset VLLM_BATCH_INVARIANT, "
                "set QUIRE_SKIM=0, or choose another cache"
            )

    def _check_latent(self) -> None:
        sizes = self.head_size, self.head_size_v
        if self.block_size is None:
            raise ValueError("a latent cache must be paged")
        if self.format.extras:
            raise ValueError(f"a latent cache cannot be {self.format.name}")
        if self.head_size > LATENT_SIZES[0]:
            raise ValueError(
                f"head_size is {self.head_size}; in a latent cache it is the rotary part of a key, "
                f"and at most {LATENT_SIZES[0]}"
            )
        if (only := self.format.latent_sizes) and sizes != only:
            raise ValueError(f"the head sizes are {sizes}; {self.format.name} has {only}")
        if self.sparse and self.reach[0] != MAX_LENGTH:
            raise ValueError("a sparse layer takes no window; leave those keys out of the lists")

    @property
    def format(self) -> Format:
        """Of the keys and values."""
        return format_of(self.kv_dtype, self.latent, self.kv_format)

    def with_format(self, format: Format) -> "AttentionSpec":
        return replace(self, kv_dtype=dtype_of(format), kv_format=format.name)

    @property
    def dtype_entry(self) -> str:
        """As QUIRE_DTYPES spells it: `bf16`, or `bf16:fp8_e4m3`."""
        return ":".join(dict.fromkeys((format_of(self.dtype).name, self.format.name)))

    @property
    def skims(self) -> bool:
        """Other layers read a skim cache whole."""
        small = max(self.head_size, self.head_size_v) <= skimming.MAX_HEAD_SIZE
        return self.format.skims and self.skim > 0 and small and self.reach == (MAX_LENGTH, 0)

    @property
    def choice_bounds(self) -> int:
        """No choice spans a multiple of this many keys."""
        return math.gcd(self.block_size or 1, self.reuse_keys)

    def threshold(self, phase: str) -> float:
        return self.skims * self.skim * skimming.THRESHOLDS[phase]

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
