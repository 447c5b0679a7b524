"""Where the documents that are packed into a row begin, as a model's call says it.

transformers keeps them apart only in some models, and only with no cache and no padding mask.
"""

from dataclasses import dataclass, replace
from typing import Any, NoReturn, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import pad

from .transformers_call import ModelCall, model_call

OFFSETS = ("cu_seq_lens_q", "cu_seq_lens_k")


@dataclass(frozen=True)
class Rows:
    """A call's tokens, on the host."""

    real: Tensor  # (batch, queries): whether it is no padding.
    cached: Tensor  # (batch,): the real tokens before these.
    offset: int  # The tokens before these, padding included.
    own_key: int  # Of the first query. A sliding cache has dropped some keys.

    @classmethod
    def of(cls, padding: object, batch: int, queries: int, offset: int, own_key: int) -> "Rows":
        """`padding` counts if it is a 2-D mask that reaches these tokens."""
        real = torch.ones(batch, offset + queries, dtype=torch.bool, device="cpu")
        if isinstance(padding, Tensor) and padding.dim() == 2 and padding.shape[1] >= real.shape[1]:
            real &= padding[:, : real.shape[1]].bool().cpu()
        return cls(real[:, offset:], real[:, :offset].sum(1), offset, own_key)


def refuse(why: str) -> NoReturn:
    raise NotImplementedError(
        f"Quire cannot keep these packed documents apart: {why}. Give each a row of its own"
    )


def layer_call(marks: dict[str, Any], causal: bool, mask: object) -> ModelCall:
    """The model's call, less what does not say how this layer's keys are packed.

    `marks` are the layer's own arguments. Its positions may be derived, as an image's are, so they
    count only if there is no model.
    """
    call = model_call()
    if _attends_across(call) and not causal:  # The keys are the encoder's.
        return ModelCall(call.model, {})
    given = marks | ({"position_ids": None} | call.arguments if call.model else {})
    if not isinstance(mask, Tensor):
        return replace(call, arguments=given)
    padding = given.get("attention_mask", None if call.model else mask)
    own = padding is not None and getattr(padding, "ndim", 4) == 4
    if own and all(given[name] is None for name in ("seq_idx", *OFFSETS)):
        given = {}  # The caller's own mask says what is packed, whatever the positions are.
    return ModelCall(call.model, given)


def number_documents(call: ModelCall, rows: Rows, keys: int) -> Tensor | None:
    """(batch, keys): which of its row's documents each key is in. None if no row has several."""
    restarts = _restarts(call.arguments.get("position_ids"), rows)
    marked = _marked(call, rows.real)
    begins = restarts | marked
    packed = bool(begins.any())
    if call.cache is not None:
        # A later call sees one run of keys, and nothing in it says where the documents began.
        since = getattr(call.cache, "quire_packed_at", None)
        if since is not None and rows.offset > since:
            refuse("the cache holds several in a row, so it cannot be continued")
        call.cache.quire_packed_at = rows.offset if packed else None
    if not packed:
        return None

    if (marked & ~restarts).any() and not call.setting("rope_parameters"):
        refuse("the model has absolute positions, and position_ids do not restart with each")
    if call.mixes_outside_attention():
        refuse("the model's convolutions or recurrences run across them")
    if call.setting("is_encoder_decoder") or _attends_across(call):
        refuse("nothing pairs them for cross attention")
    return pad(begins, (rows.own_key, keys - rows.own_key - begins.shape[1])).cumsum(1)


def _attends_across(call: ModelCall) -> bool:
    return call.arguments.get("encoder_hidden_states") is not None


def _restarts(positions: object, rows: Rows) -> Tensor:
    """Where a real token's position is no later than that of the one before it."""
    begins = torch.zeros_like(rows.real)
    if not _for_each_token(positions, begins):
        return begins
    row, token = rows.real.nonzero().unbind(1)
    first = row != pad(row, (1, 0), value=-1)[:-1]
    if positions.dim() == 3:  # An image's axes go back too, but never all to the row's start.
        least, at = (x.expand_as(begins)[row, token] for x in positions.cpu().aminmax(dim=0))
        before = least[first][first.cumsum(0) - 1]
    else:
        at = positions.cpu().expand_as(begins)[row, token]
        before = at.roll(1)
        if (at[first] < rows.cached[row[first]]).any():
            refuse("position_ids go back into the cache, which so holds another")
    begins[row, token] = (at <= before) & ~first
    return begins


def _marked(call: ModelCall, real: Tensor) -> Tensor:
    """By `seq_idx` or by offsets, which count the batch's tokens with or without its padding."""
    begins = real.new_zeros(real.shape)
    numbers = call.arguments.get("seq_idx")
    if _for_each_token(numbers, real):
        begins[:, 1:] = numbers.diff().cpu() != 0
    given = [x.tolist() for name in OFFSETS if (x := call.arguments.get(name)) is not None]
    if given:
        offsets, tokens = given[0], torch.arange(real.numel(), device="cpu")
        if offsets[-1] != len(tokens):
            tokens = tokens[real.flatten()]
        if not offsets == given[-1] == sorted(offsets) or offsets[0] or offsets[-1] != len(tokens):
            refuse(f"{' and '.join(OFFSETS)} must be equal, and ascend from 0 to {len(tokens)}")
        begins.view(-1)[tokens[[each for each in offsets if each < len(tokens)]]] = True
    return begins & real & (real.cumsum(1) > 1)


def _for_each_token(given: object, like: Tensor) -> TypeGuard[Tensor]:
    batch, queries = like.shape
    shapes = (queries,), (1, queries), (batch, queries)
    return isinstance(given, Tensor) and given.dim() <= 3 and given.shape[-2:] in shapes
