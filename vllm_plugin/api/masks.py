"""Turns a mask of (batch, queries, keys) into requests and a window that mean exactly the same.

Padding, packed sequences, chunks, windows and the unused end of a static cache all come out as
that, whatever made the mask. Anything else is refused.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

_ENTRIES_AT_ONCE = 1 << 26

Visible = Callable[[int, int], Tensor]  # The boolean mask of `count` queries from `start` on.


@dataclass(frozen=True)
class Sight:
    """What a mask shows, in linear memory on the host. Keys are numbered through the batch."""

    first: Tensor  # (batch, queries): the first key that each sees,
    last: Tensor  # its last,
    count: Tensor  # and how many.
    seen: Tensor  # (batch, keys): whether any query sees it.


@dataclass(frozen=True)
class Layout:
    """On the host. Queries and keys are numbered through the batch."""

    queries: Tensor  # Those that take part.
    keys: Tensor | None  # If requests have holes: the keys to gather, which the spans then count.
    cu_seqlens_q: Tensor
    starts: Tensor  # Of each request's span of keys.
    ends: Tensor
    window: tuple[int, int]  # Causal is a right side of 0.


def look(shape: tuple[int, int, int], visible: Visible) -> Sight:
    """This waits for the mask's device."""
    batch, queries, keys = shape
    step = max(1, _ENTRIES_AT_ONCE // (batch * keys))
    parts, seen = [], None
    for start in range(0, queries, step):
        mask = visible(start, min(step, queries - start))
        ones = mask.to(torch.uint8)
        parts.append(torch.stack([ones.argmax(-1), ones.flip(-1).argmax(-1), ones.sum(-1)]))
        seen = mask.any(1) if seen is None else seen | mask.any(1)
    assert seen is not None
    first, from_end, count = torch.cat(parts, dim=-1).cpu()
    origins = torch.arange(batch, device="cpu")[:, None] * keys
    return Sight(origins + first, origins + keys - 1 - from_end, count, seen.cpu())


def lay_out(sight: Sight, real: Tensor) -> Layout:
    """Queries that see nothing are left out. So, if need be, are those that are not `real`."""
    layout = _fit(sight, sight.count > 0)
    if layout is None:
        layout = _fit(sight, (sight.count > 0) & real)
    if layout is None:
        raise NotImplementedError(
            "Quire cannot honour this attention_mask: apart from padding, each sequence must be "
            "causal, bidirectional or in one sliding window, which may not span padding"
        )
    return layout


def _fit(sight: Sight, wanted: Tensor) -> Layout | None:
    queries = wanted.flatten().nonzero()[:, 0]
    first, last, count = (x.flatten()[queries] for x in (sight.first, sight.last, sight.count))
    if not len(queries):
        return Layout(queries, None, queries.new_zeros(1), first, last, (-1, 0))

    # Counting only keys that are seen, each query must see one run, from `low` to before `high`.
    rank = sight.seen.flatten().cumsum(0)
    low, high = rank[first] - 1, rank[last]
    # A request begins where a query shares no key with the one before it.
    begins = low >= pad(high[:-1], (1, 0))
    request = begins.cumsum(0) - 1
    offsets = pad(begins.nonzero()[:, 0], (0, 1), value=len(queries))
    heads, tails = offsets[:-1], offsets[1:] - 1
    start, end = low[heads][request], high[tails][request]
    position = end - 1 - (tails[request] - torch.arange(len(queries), device="cpu"))
    left, right = int((position - low).max()), int((high - 1 - position).max())
    if not (
        torch.equal(high - low, count)
        and torch.equal(low, start.maximum(position - left))
        and torch.equal(high, end.minimum(position + right + 1))
    ):
        return None

    # A side that hides nothing has no limit, so that steps of any length ask for the same kernel.
    window = -1 if low.equal(start) else left, -1 if right and high.equal(end) else right
    starts, ends = first[heads], last[tails] + 1
    if torch.equal(ends - starts, high[tails] - low[heads]):
        return Layout(queries, None, offsets, starts, ends, window)
    keys = sight.seen.flatten().nonzero()[:, 0]
    return Layout(queries, keys, offsets, low[heads], high[tails], window)
