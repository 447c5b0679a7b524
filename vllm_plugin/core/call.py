"""The arguments of one attention call, as checks, kernels and the fallback all take them."""

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass

from torch import Tensor

from .formats import FORMATS

ALIGNMENT = 16  # Of TMA, cp.async and vector stores.


def _forms(tensors: Iterable[object]) -> list[object]:
    return [
        (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT)
        if x is not None and isinstance(x, Tensor)  # Which is slow to say no.
        else type(x)
        for x in tensors
    ]


class _Viewed:
    """The compiled module asks for each view by its name. One that the format lacks is None."""

    __slots__ = ()


def _view(name: str) -> property:
    return property(lambda self: getattr(self.block_scales, name, None))


VIEW_NAMES = tuple({part.name: 0 for each in FORMATS.values() for part in each.extras})
for _name in VIEW_NAMES:
    setattr(_Viewed, _name, _view(_name))


@dataclass(slots=True, kw_only=True)
class Batch:
    """The lengths of a step. Exactly one of `seqused_k` and `cu_seqlens_k` is set."""

    cu_seqlens_q: Tensor
    max_seqlen_q: int
    seqused_k: Tensor | None
    cu_seqlens_k: Tensor | None
    block_table: Tensor | None = None  # To look for shared prefixes in.
    page_limit: Tensor | None = None  # One int32: only so many pages of the cache may be touched.
    key_counts: Tensor | None = None  # Two int64, which gain the keys seen and the keys read.
    skim_counts: Tensor | None = None  # Four: the same of skimmed prompts, then of skimmed decodes.

    @property
    def size(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1


@dataclass(slots=True, kw_only=True)
class Call(_Viewed):
    """The tensors of one layer.

    Descales are float32 and broadcast to (requests, KV heads), slopes to (requests, heads).
    A descale is None unless its tensor is, or was given as, a quantised one.
    """

    q: Tensor  # (tokens, heads, head size)
    q_v: Tensor | None = None  # (tokens, heads, value size), in a latent layer
    k: Tensor  # (pages, block size, KV heads, head size), or without the first two: (keys, ...)
    v: Tensor
    out: Tensor
    lse: Tensor | None  # (heads, tokens), float32, contiguous
    block_table: Tensor | None
    block_scales: tuple[Tensor, ...] | None  # The format's other views, from views.named
    softmax_scale: float
    softcap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None  # (heads,), contiguous, float32 or q's dtype
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    alibi_sqrt: bool = False
    key_ranges: Tensor | None = None  # (tokens, 2, 2), int32, contiguous
    output_scale: Tensor | None = None  # One float32. With it, `out` is E4M3.
    seed: int = 0  # Of skimming's samples.

    def layout(self) -> list[object]:
        """All that is checked of a call. The layers of a step differ only in their addresses."""
        tensors = (
            *(self.q, self.q_v, self.out, self.k, self.v, *(self.block_scales or ())),
            *(self.block_table, self.lse, self.sinks, self.alibi_slopes),
            *(self.q_descale, self.k_descale, self.v_descale, self.key_ranges, self.output_scale),
        )
        views = type(self.block_scales)
        return [self.softmax_scale, self.softcap, self.alibi_sqrt, views, *_forms(tensors)]


@dataclass(slots=True)
class Write(_Viewed):
    """The tensors of one cache write. Scales broadcast to (KV heads,), as descales do."""

    key: Tensor  # (tokens, KV heads, head size); tokens past slot_mapping's end are padding
    value: Tensor
    key_cache: Tensor  # as Call.k, paged
    value_cache: Tensor
    slot_mapping: Tensor  # int64 or int32, contiguous
    _: KW_ONLY
    block_scales: tuple[Tensor, ...] | None
    k_scale: Tensor | None
    v_scale: Tensor | None
    page_limit: Tensor | None = None  # as Batch.page_limit
    saturated: Tensor | None = None  # One int64, which gains the values too large to store.

    def layout(self) -> list[object]:
        """All that is checked of a write."""
        tensors = self.key, self.value, self.key_cache, self.value_cache, self.slot_mapping
        others = self.k_scale, self.v_scale, self.page_limit, self.saturated
        return [type(self.block_scales), *_forms((*tensors, *others, *(self.block_scales or ())))]
