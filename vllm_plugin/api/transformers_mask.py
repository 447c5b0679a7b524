"""The mask that transformers makes for Quire once in a forward pass, and hands to each layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from . import masks, rectangular
from .transformers_call import ModelCall
from .transformers_packing import Rows, number_documents, refuse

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

    def __init__(self, shape: tuple[int, int, int], visible: masks.Visible, rows: Rows) -> None:
        self._shape, self._visible, self._rows = shape, visible, rows
        self._layout: masks.Layout | None = None
        self._blind: Tensor | None = None  # Padding that must come out as in eager attention.
        self._indices: dict[tuple[torch.device, int], _Indices] = {}
        self._holes: dict[torch.device, tuple[Tensor, ...]] = {}

    @classmethod
    def __torch_function__(cls, *arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    def __getitem__(self, index: object) -> NoReturn:
        raise NotImplementedError(_NOT_A_TENSOR)

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(f"{_NOT_A_TENSOR} (it asked for .{name})")

    def _lay_out(self, call: ModelCall) -> masks.Layout:
        """On first use: a model may make a mask for a kind of layer that it has none of."""
        (_, queries, keys), rows = self._shape, self._rows
        documents = number_documents(call, rows, keys)

        def apart(start: int, count: int) -> Tensor:
            assert documents is not None
            shown = self._visible(start, count)
            numbers = documents.to(shown.device)
            return shown & (
                numbers.narrow(1, rows.own_key + start, count)[..., None] == numbers[:, None]
            )

        sight = masks.look(self._shape, self._visible if documents is None else apart)
        chunked = documents is not None and keys > (call.setting("attention_chunk_size") or keys)
        if chunked and not sight.count.equal(masks.look(self._shape, self._visible).count):
            refuse("the model counts its chunks from the row's start")
        if queries > 1 and not sight.count.all() and call.mixes_outside_attention():
            self._blind = sight.count == 0
        return masks.lay_out(sight, rows.real)

    def attend(
        self, q: Tensor, k: Tensor, v: Tensor, call: Callable[[], ModelCall], **arguments: Any
    ) -> Tensor:
        """Tensors are (batch, tokens, heads, head size)."""
        shape = (*q.shape[:2], k.shape[1])
        if shape != self._shape:
            raise ValueError(
                f"attention_mask is for (batch, queries, keys) = {self._shape}, "
                f"and this layer has {shape}"
            )
        self._layout = self._layout or self._lay_out(call())
        out = self._attend(self._layout, q, k, v, arguments)
        if self._blind is None or arguments["s_aux"] is not None:
            return out
        # In eager attention a query that sees no key weighs all alike, and RecurrentGemma's
        # convolution carries that from the padding into the text.
        mean = v.mean(1, keepdim=True).repeat_interleave(q.shape[2] // v.shape[2], 2)
        return torch.where(self._blind.to(q.device)[..., None, None], mean, out)

    def _attend(
        self, layout: masks.Layout, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]
    ) -> Tensor:
        """A query that is left out gives 0."""
        shape, place = self._shape, q.device
        if not len(layout.queries):
            return q.new_zeros((*q.shape[:3], v.shape[3]))
        if layout.keys is None:
            k, v, step = rectangular.in_line(k, v)
        else:
            if place not in self._holes:
                self._holes[place] = _rows_and_tokens(layout.keys, shape[2], place)
            k, v, step = k[self._holes[place]], v[self._holes[place]], shape[2]
        if (place, step) not in self._indices:
            self._indices[place, step] = self._send(layout, place, step)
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

    def _send(self, layout: masks.Layout, place: torch.device, step: int) -> _Indices:
        """`step` is how far apart the rows of keys start."""
        batch, queries, keys = self._shape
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

    rows = Rows.of(attention_mask, batch_size, q_length, offset, offset - kv_offset)
    return Mask((batch_size, q_length, kv_length), visible, rows)


def read_mask(mask: object, q: Tensor, k: Tensor, call: ModelCall) -> Mask:
    """A 4-D mask, which transformers passes on as it is from the caller or the model."""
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
    padding = call.arguments.get("attention_mask") if shape[1] == shape[2] else None
    rows = Rows.of(padding, *shape[:2], 0, max(0, shape[2] - shape[1]))
    return Mask(shape, lambda start, count: shown[:, start : start + count], rows)
