"""The mask that transformers makes for Quire once in a forward pass, and hands to each layer."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import masks, rectangular

_HIDDEN = -1e4  # The mildest number that additive masks hide a key with.
_NOT_A_TENSOR = (
    'attn_implementation="quire" cannot serve this model, whose own code works on the '
    "attention_mask; choose another implementation"
)


@dataclass(frozen=True)
class _Indices:
    """A layout on a layer's device."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    max_seqlen_q: int
    queries: tuple[Tensor, ...] | None  # Rows and tokens, unless all take part.


class Mask:
    """Not a tensor, so that a model which computes attention itself cannot misread it."""

    ndim = 4  # With a static cache it is passed in again, as a mask that is already made.

    def __init__(self, sight: masks.Sight, real: Tensor | None = None) -> None:
        self._sight, self._real = sight, real
        self._shape = (*sight.count.shape, sight.seen.shape[1])
        self._indices: dict[tuple[torch.device, int], _Indices] = {}
        self._holes: dict[torch.device, tuple[Tensor, ...]] = {}
        self._packing_checked = False

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} (it asked for .{name})")

    @cached_property
    def _layout(self) -> masks.Layout:
        """Made on first use: a model may make a mask for a kind of layer that it has none of."""
        return masks.lay_out(self._sight, self._real)

    def check_packing(self, position_ids: Tensor | None, **offsets: Tensor | None) -> None:
        """Transformers leaves packing out of a mask if there is a cache or a padding mask."""
        if self._packing_checked:
            return
        layout, (batch, queries, _) = self._layout, self._shape
        bounds = {name: x.cpu() for name, x in offsets.items() if x is not None}
        ordered = layout.window[1] >= 0  # Padding on the right can make a causal side above 0.
        if ordered and queries > 1 and position_ids is not None and position_ids.dim() == 2:
            restarts = (position_ids.cpu() == 0).expand(batch, -1)
            if self._real is not None:
                restarts = restarts & self._real
            bounds["position_ids"] = restarts.flatten()[layout.queries].nonzero()[:, 0]
        for name, given in bounds.items():
            if not torch.isin(given, layout.cu_seqlens_q).all():
                raise NotImplementedError(
                    f"{name} marks packed sequences that the model's mask does not keep apart; "
                    "pass position_ids and use_cache=False, and no attention_mask"
                )
        self._packing_checked = True

    def attend(self, q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> Tensor:
        """Tensors are (batch, tokens, heads, head size). A query that is left out gives 0."""
        shape = (*q.shape[:2], k.shape[1])
        if shape != self._shape:
            raise ValueError(
                f"attention_mask is for (batch, queries, keys) = {self._shape}, "
                f"and this layer has {shape}"
            )
        layout, place = self._layout, q.device
        if not len(layout.queries):
            return q.new_zeros((*q.shape[:3], v.shape[3]))
        if layout.keys is None:
            k, v, step = rectangular.in_line(k, v)
        else:
            if place not in self._holes:
                self._holes[place] = _rows_and_tokens(layout.keys, shape[2], place)
            k, v, step = k[self._holes[place]], v[self._holes[place]], shape[2]
        if (place, step) not in self._indices:
            self._indices[place, step] = self._send(place, step)
        indices = self._indices[place, step]
        out, _ = rectangular.attend(
            q.flatten(0, 1) if indices.queries is None else q[indices.queries],
            k,
            v,
            cu_seqlens_q=indices.cu_seqlens_q,
            max_seqlen_q=indices.max_seqlen_q,
            cu_seqlens_k=indices.cu_seqlens_k,
            max_seqlen_k=shape[2],
            window_size=layout.window,
            **arguments,
        )
        if indices.queries is None:
            return out.view(*q.shape[:3], -1)
        return out.new_zeros((*q.shape[:3], out.shape[2])).index_put_(indices.queries, out)

    def _send(self, place: torch.device, step: int) -> _Indices:
        """`step` is how far apart the rows of keys start."""
        layout, (batch, queries, keys) = self._layout, self._shape
        shift = layout.starts // keys * (step - keys)
        cu_seqlens_q, cu_seqlens_k = rectangular.with_gaps(
            layout.cu_seqlens_q, layout.starts + shift, layout.ends + shift
        )
        whole = len(layout.queries) == batch * queries
        return _Indices(
            cu_seqlens_q.to(place),
            cu_seqlens_k.to(place),
            int(cu_seqlens_q.diff().max()),
            None if whole else _rows_and_tokens(layout.queries, queries, place),
        )


def _rows_and_tokens(numbers: Tensor, length: int, place: torch.device) -> tuple[Tensor, ...]:
    return torch.stack([numbers // length, numbers % length]).to(place).unbind()


def make_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    attention_mask: Tensor | Mask | None = None,
    **pattern: Any,
) -> Mask:
    """Transformers says what its pattern shows, for a band of queries at a time."""
    from transformers.masking_utils import sdpa_mask

    if isinstance(attention_mask, Mask):
        return attention_mask
    offset = int(q_offset)
    pattern |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}

    def visible(start: int, count: int) -> Tensor:
        mask = sdpa_mask(
            batch_size=batch_size,
            q_length=count,
            kv_length=kv_length,
            q_offset=offset + start,
            kv_offset=kv_offset,
            attention_mask=attention_mask,
            **pattern,
        )
        assert mask is not None
        return mask[:, 0]

    real = None
    if attention_mask is not None and attention_mask.shape[1] >= offset + q_length:
        real = attention_mask[:, offset : offset + q_length].bool().cpu()
    return Mask(masks.look((batch_size, q_length, kv_length), visible), real)


def read_mask(mask: object, q: Tensor, k: Tensor) -> Mask:
    """A 4-D mask from the caller, which transformers passes on as it is."""
    shape = (q.shape[0], q.shape[1], k.shape[1])
    if not isinstance(mask, Tensor):
        raise NotImplementedError(f"Quire cannot read an attention_mask of {type(mask).__name__}")
    full = (shape[0], q.shape[2], *shape[1:])
    if mask.dim() != 4 or any(n not in (1, m) for n, m in zip(mask.shape, full, strict=True)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}; it must broadcast to {full}"
        )
    shown = mask
    if mask.dtype != torch.bool:
        shown = mask == 0
        if not mask.is_floating_point() or not (shown | (mask <= _HIDDEN)).all():
            raise NotImplementedError(
                "Quire cannot add a bias to the scores: a 4-D attention_mask must be boolean, "
                f"or floats that are 0 or at most {_HIDDEN:g}"
            )
    if shown.shape[1] > 1 and not (shown == shown[:, :1]).all():
        raise NotImplementedError("Quire cannot honour an attention_mask that differs by head")
    shown = shown[:, 0].expand(shape)
    return Mask(masks.look(shape, lambda start, count: shown[:, start : start + count]))
