"""The arguments of one attention call, as checks, kernels and the fallback all take them."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

ALIGNMENT = 16  # Of TMA, cp.async and vector stores.


def _forms(tensors: Iterable[object]) -> list[object]:
    return [
        (x.shape, x.stride(), x.dtype, x.device, x.data_ptr() % ALIGNMENT)
        if isinstance(x, Tensor)
        else type(x)
        for x in tensors
    ]


@dataclass(slots=True, kw_only=True)
class Batch:
    """The lengths of a step. Exactly one of `seqused_k` and `cu_seqlens_k` is set."""

    cu_seqlens_q: Tensor
    max_seqlen_q: int
    seqused_k: Tensor | None
    cu_seqlens_k: Tensor | None

    @property
    def size(self) -> int:
        return self.cu_seqlens_q.shape[0] - 1


@dataclass(slots=True, kw_only=True)
class Call:
    """The tensors of one layer.

    Descales are float32 and broadcast to (requests, KV heads), slopes to (requests, heads).
    A descale is None unless its tensor is, or was given as, a quantised one.
    """

    q: Tensor  # (tokens, heads, head size)
    k: Tensor  # (pages, block size, KV heads, head size), or without the first two: (keys, ...)
    v: Tensor
    out: Tensor
    lse: Tensor | None  # (heads, tokens), float32, contiguous
    block_table: Tensor | None
    block_scales: tuple[Tensor, Tensor] | None  # NVFP4: shaped as k and v, a byte per 16 values
    softmax_scale: float
    softcap: float
    alibi_slopes: Tensor | None
    sinks: Tensor | None  # (heads,), contiguous, float32 or q's dtype
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None

    def tensors(self) -> tuple[Tensor | None, ...]:
        """In the order of `attend_at` in csrc/bindings.cpp."""
        return (
            *(self.q, self.out, self.k, self.v, *(self.block_scales or (None, None))),
            *(self.block_table, self.lse, self.sinks, self.alibi_slopes),
            *(self.q_descale, self.k_descale, self.v_descale),
        )

    def layout(self) -> list[object]:
        """All that is checked of a call. The layers of a step differ only in their addresses."""
        return [self.softmax_scale, self.softcap, *_forms(self.tensors())]


@dataclass(slots=True, kw_only=True)
class Write:
    """The tensors of one cache write. Scales broadcast to (KV heads,), as descales do."""

    key: Tensor  # (tokens, KV heads, head size); tokens past slot_mapping's end are padding
    value: Tensor
    key_cache: Tensor  # as Call.k, paged
    value_cache: Tensor
    slot_mapping: Tensor  # int64, contiguous
    block_scales: tuple[Tensor, Tensor] | None
    k_scale: Tensor | None
    v_scale: Tensor | None

    def tensors(self) -> dict[str, Tensor | None]:
        """By their names in WriteParams and its Cache."""
        k_scales, v_scales = self.block_scales or (None, None)
        return {
            "key": self.key,
            "value": self.value,
            "k": self.key_cache,
            "v": self.value_cache,
            "k_scales": k_scales,
            "v_scales": v_scales,
            "slots": self.slot_mapping,
            "k_scale": self.k_scale,
            "v_scale": self.v_scale,
        }

    def layout(self) -> list[object]:
        """All that is checked of a write."""
        return _forms(self.tensors().values())
