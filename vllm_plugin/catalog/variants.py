"""The kernel variants that exist, and which calls each of them covers."""

from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar, get_args

from ..core.formats import E4M3, FORMATS, Format

HEAD_SIZES = (64, 96, 128, 192, 256, 512)
QGROUPS = (8, 16, 32)
PAGE_SIZES = (16, 32, 64)
LATENT_ROWS = (8, 16, 24, 32, 64)
QUERY_DTYPES = tuple(name for name, f in FORMATS.items() if f.cxx_type and not f.quantised)
QUANTISED_FORMATS = tuple(name for name, f in FORMATS.items() if f.quantised and not f.latent)

# A decode warp keeps qgroup x headsize float32 sums in at most 128 registers a thread.
MAX_DECODE_SUMS = 128 * 32


@dataclass(frozen=True, order=True)
class _Line:
    kind: ClassVar[str]  # As the compiled module and the commands name it.
    variable: ClassVar[str]  # Names the config file of this kind,
    preset: ClassVar[str]  # which is otherwise this one.

    def __str__(self) -> str:
        return ",".join(str(field).lower() for field in astuple(self))


@dataclass(frozen=True, order=True)
class PrefillVariant(_Line):
    kind, variable, preset = "prefill", "VLLM_CHUNK_PREFILL_CONFIG", "chunk_prefill_default.conf"
    headsize: int
    paged: bool
    causal: bool
    local: bool
    sink: bool
    lse: bool
    b16: bool

    def on_tier(self, tier: str) -> "PrefillVariant":
        """Only Hopper has a tile policy for 16-token pages. Elsewhere one kernel serves both."""
        return self if tier == "hopper" else replace(self, b16=False)

    def covers(self, need: "PrefillVariant") -> bool:
        return (
            (self.paged, self.causal, self.b16) == (need.paged, need.causal, need.b16)
            and self.headsize >= need.headsize
            and self.local >= need.local
            and self.sink >= need.sink
            and self.lse >= need.lse
        )


@dataclass(frozen=True, order=True)
class DecodeVariant(_Line):
    kind, variable, preset = "decode", "VLLM_PAGED_DECODE_CONFIG", "paged_decode_default.conf"
    qgroup: int
    headsize: int
    pagesize: int
    causal: bool
    local: bool
    sink: bool

    def covers(self, need: "DecodeVariant") -> bool:
        """Any qgroup will do: query heads that outnumber a tile's rows take several tiles."""
        return (
            self.causal == need.causal
            and self.headsize >= need.headsize
            and need.pagesize % self.pagesize == 0
            and self.local >= need.local
            and self.sink >= need.sink
        )


@dataclass(frozen=True, order=True)
class LatentVariant(_Line):
    kind, variable, preset = "latent", "QUIRE_LATENT_CONFIG", "latent_default.conf"
    rows: int
    sparse: bool
    prefill: bool  # Whether it takes shared prefixes and the requests that outgrow a decode tile.

    def on_tier(self, tier: str, quantised: bool = False) -> "LatentVariant":
        """Hopper's tiles have 16, 32 or 64 rows. Only it has more than 32, and only in 16 bits."""
        rows = self.rows if tier == "hopper" and not quantised else min(self.rows, 32)
        if tier == "hopper":
            rows = next(size for size in (16, 32, 64) if size >= rows)
        return replace(self, rows=rows)

    def covers(self, need: "LatentVariant") -> bool:
        """Any number of rows will do, as any qgroup does."""
        return (self.sparse, self.prefill) == (need.sparse, need.prefill)


Variant = PrefillVariant | DecodeVariant | LatentVariant
KINDS: dict[str, Any] = {each.kind: each for each in get_args(Variant)}


def latent_kernels_read(format: Format, sparse: bool) -> bool:
    return not format.quantised or format is E4M3 or (format.latent and sparse)


def qgroups_for(headsize: int) -> list[int]:
    return [qgroup for qgroup in QGROUPS if qgroup * headsize <= MAX_DECODE_SUMS]
