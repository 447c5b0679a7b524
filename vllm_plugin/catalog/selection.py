"""Which compiled kernels serve a layer. Lookup only: nothing here touches a GPU."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..core.spec import MAX_LENGTH, AttentionSpec
from .variants import (
    HEAD_SIZES,
    LATENT_ROWS,
    PAGE_SIZES,
    QGROUPS,
    DecodeVariant,
    LatentVariant,
    PrefillVariant,
    Variant,
    latent_kernels_read,
    qgroups_for,
)

MAX_DECODE_QUERIES = 16  # No wider decode tile is chosen for longer queries.
# No decode tile holds it, so all from here on select alike.
LONG_QUERY = max(*QGROUPS, *LATENT_ROWS) + 1


@dataclass(frozen=True)
class Kernel:
    """One entry of the built module's list."""

    index: int
    tier: str  # "hopper" or "portable"
    variant: Variant
    dtypes: str  # An entry of QUIRE_DTYPES.
    columns: int = max(HEAD_SIZES)  # The value columns that a block sums.

    def __str__(self) -> str:
        return f"{self.variant} ({self.tier}, {self.dtypes})"


@dataclass(frozen=True)
class Selection:
    """The kernels that a step launches. With neither, PyTorch serves it, and `gap` says why."""

    prefill: Kernel | None = None
    decode: Kernel | None = None
    gap: str = ""
    groups: Kernel | None = None  # Without `prefill`: the one to launch only to share prefixes.


def can_share(spec: AttentionSpec) -> bool:
    """A window leaves little in common, and under batch invariance batch mates must not matter."""
    return spec.column_keys > 1 and spec.reach[0] == MAX_LENGTH and not spec.batch_invariant


def needed_prefill(spec: AttentionSpec) -> PrefillVariant:
    """The smallest prefill variant that covers the layer."""
    left, right = spec.reach
    return PrefillVariant(
        headsize=next(size for size in HEAD_SIZES if size >= max(spec.head_size, spec.head_size_v)),
        paged=spec.block_size is not None,
        causal=right == 0,
        local=left < MAX_LENGTH or 0 < right < MAX_LENGTH,
        sink=spec.sinks,
        lse=spec.lse,
        b16=spec.block_size == 16,
    )


def needed_decode(spec: AttentionSpec, max_seqlen_q: int = 1) -> DecodeVariant:
    """The decode variant that suits a paged layer best."""
    assert spec.block_size is not None
    like = needed_prefill(spec)
    return DecodeVariant(
        qgroup=_best_qgroup(qgroups_for(like.headsize), spec.group, max_seqlen_q),
        headsize=like.headsize,
        pagesize=max(size for size in PAGE_SIZES if spec.block_size % size == 0),
        causal=like.causal,
        local=like.local,
        sink=like.sink,
    )


def _best_qgroup(qgroups: Sequence[int], group: int, max_seqlen_q: int) -> int:
    """The smallest tile that holds every request, or else one token, or else the largest."""
    queries = max_seqlen_q if max_seqlen_q <= MAX_DECODE_QUERIES else 1
    for rows in (group * queries, group):
        if fitting := [qgroup for qgroup in qgroups if qgroup >= rows]:
            return min(fitting)
    return max(qgroups)


def _pick_prefill(kernels: Sequence[Kernel], spec: AttentionSpec) -> Kernel | None:
    need = needed_prefill(spec)
    covering = [
        kernel
        for kernel in kernels
        if isinstance(kernel.variant, PrefillVariant)
        and kernel.variant.on_tier(kernel.tier).covers(need.on_tier(kernel.tier))
    ]

    def rank(kernel: Kernel) -> tuple[object, ...]:
        too_narrow = kernel.columns < spec.head_size_v  # Several blocks would score each key.
        return kernel.tier != "hopper", kernel.variant, too_narrow, kernel.columns

    return min(covering, key=rank, default=None)


def _pick_decode(kernels: Sequence[Kernel], spec: AttentionSpec, queries: int) -> Kernel | None:
    need = needed_decode(spec, queries)
    covering = {
        kernel.variant: kernel
        for kernel in kernels
        if isinstance(kernel.variant, DecodeVariant) and kernel.variant.covers(need)
    }
    if not covering:
        return None
    headsize = min(variant.headsize for variant in covering)
    nearest = [variant for variant in covering if variant.headsize == headsize]
    qgroup = _best_qgroup([variant.qgroup for variant in nearest], spec.group, queries)
    return covering[min(nearest, key=lambda v: (v.qgroup != qgroup, -v.pagesize, v))]


def _is_wide(spec: AttentionSpec, max_seqlen_q: int) -> bool:
    """Past 16 rows, Hopper's prefill tile streams keys faster than decode, and reads them once.

    Only decode skims from the keys' high bits.
    """
    queries = max_seqlen_q if max_seqlen_q <= MAX_DECODE_QUERIES else 1
    return spec.group * queries > 16 and not spec.skims


def needed_latent(spec: AttentionSpec) -> list[LatentVariant]:
    """The variants that suit a latent layer best: decode's, and unless it is sparse, prefill's."""
    decode = LatentVariant(_best_qgroup(LATENT_ROWS, spec.group, 1), spec.sparse, False)
    return [decode] if spec.sparse else [decode, LatentVariant(max(LATENT_ROWS), False, True)]


def _missing(need: Variant, also: str) -> Selection:
    return Selection(
        gap=f"no compiled {need.kind} kernel covers the call: add the line {need} to "
        f"{need.variable}'s file{also} and rebuild"
    )


def _select_latent(
    kernels: Sequence[Kernel], spec: AttentionSpec, max_seqlen_q: int, also: str
) -> Selection:
    if spec.batch_invariant:
        return Selection(gap="the latent kernels are not batch invariant")
    if not latent_kernels_read(spec.format, spec.sparse):
        return Selection(gap=f"no such latent kernel reads {spec.format.name}: use fp8_e4m3")

    tier = "hopper" if any(kernel.tier == "hopper" for kernel in kernels) else "portable"

    def by_rows(prefill: bool) -> dict[int, Kernel]:
        return {
            kernel.variant.rows: kernel
            for kernel in kernels
            if isinstance(kernel.variant, LatentVariant)
            and kernel.tier == tier
            and (kernel.variant.sparse, kernel.variant.prefill) == (spec.sparse, prefill)
        }

    decodes, prefills = by_rows(False), by_rows(True)
    prefill = prefills[max(prefills)] if prefills else None
    if decodes:
        rows = _best_qgroup(list(decodes), spec.group, 1 if spec.sparse else max_seqlen_q)
        if spec.sparse or max_seqlen_q <= max(1, rows // spec.group):
            return Selection(decode=decodes[rows], groups=prefill if can_share(spec) else None)
        if prefill:
            return Selection(prefill, decodes[rows])
    return _missing(needed_latent(spec)[bool(decodes)], also)


def select(kernels: Sequence[Kernel], spec: AttentionSpec, max_seqlen_q: int) -> Selection:
    """Decode takes the requests that fit its tile, and prefill all others."""
    if spec.dtype.itemsize != 2:
        return Selection(gap=f"the kernels take bfloat16 and float16, not {spec.dtype}")
    dtypes = spec.dtype_entry
    typed = [kernel for kernel in kernels if kernel.dtypes == dtypes]
    also = "" if typed else f", add {dtypes} to QUIRE_DTYPES"
    if spec.latent:
        return _select_latent(typed, spec, max_seqlen_q, also)

    prefill, decode = _pick_prefill(typed, spec), None
    # A token's bits must not depend on whether it comes as a decode or within a prompt.
    if spec.block_size is not None and not spec.batch_invariant:
        decode = _pick_decode(typed, spec, max_seqlen_q)
        if decode is not None:
            assert isinstance(decode.variant, DecodeVariant)
            if prefill and prefill.tier == "hopper" and _is_wide(spec, max_seqlen_q):
                return Selection(prefill)
            if max_seqlen_q <= max(1, decode.variant.qgroup // spec.group):
                return Selection(decode=decode, groups=prefill if can_share(spec) else None)
        elif max_seqlen_q <= 1:
            return _missing(needed_decode(spec), also)
    return Selection(prefill, decode) if prefill else _missing(needed_prefill(spec), also)
