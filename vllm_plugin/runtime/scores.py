"""One request's scores in PyTorch: scale, softcap, ALiBi and masks."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..core.call import Batch, Call
from ..core.spec import AttentionSpec
from .validation import Request

_SCORES_AT_ONCE = 1 << 22


class Scores:
    """Tensors are (KV heads, group, queries, ...)."""

    def __init__(self, spec: AttentionSpec, batch: Batch, call: Call, request: Request) -> None:
        self.spec, self.call, self.request, self._requests = spec, call, request, batch.size
        parts = [each[request.rows] for each in (call.q, call.q_v) if each is not None]
        q = torch.cat(parts, -1).float() * call.softmax_scale
        self._q = q.reshape(-1, spec.num_kv_heads, spec.group, spec.depth).permute(1, 2, 0, 3)
        for descale in (call.q_descale, call.k_descale):
            if descale is not None:
                self._q *= self.per_head(descale, spec.num_kv_heads)
        self.queries = len(q)
        self.origin = request.live.stop - self.queries  # The position of the first query.

    def per_head(self, factor: Tensor, count: int) -> Tensor:
        own = factor.expand(self._requests, count)[self.request.index]
        return own.view(self.spec.num_kv_heads, -1, 1, 1)

    def sinks(self) -> Tensor:
        shape, sinks = (*self._q.shape[:2], 1, 1), self.call.sinks
        return self._q.new_full(shape, -math.inf) if sinks is None else sinks.float().view(shape)

    def few_at_a_time(self, rows: range, keys: range) -> Iterator[slice]:
        step = max(1, _SCORES_AT_ONCE // (self.spec.num_heads * len(keys)))
        return (slice(start, min(start + step, rows.stop)) for start in rows[::step])

    def of(self, tokens: Tensor, k: Tensor, keys: range) -> Tensor:
        """`tokens` has a row of queries for each head of a group. `k` holds these `keys`."""
        call, (left, right) = self.call, self.spec.reach
        columns = torch.arange(keys.start, keys.stop, device=k.device)
        q = self._q[:, torch.arange(len(tokens), device=k.device)[:, None], tokens]
        # Most calls have the same tokens in every head, and then one mask serves them all.
        tokens = tokens if tokens.stride(0) else tokens[:1]
        ahead = columns - (self.origin + tokens)[..., None]

        scores = torch.einsum("hgqd,khd->hgqk", q, k)
        if call.softcap:
            scores = (scores / call.softcap).tanh_() * call.softcap
        if call.alibi_slopes is not None:
            distance = ahead.abs().sqrt() if call.alibi_sqrt else ahead.abs()
            scores -= self.per_head(call.alibi_slopes, self.spec.num_heads) * distance
        scores.masked_fill_((ahead < -left) | (ahead > right), -math.inf)
        if call.key_ranges is not None:
            begin, end = call.key_ranges[self.request.rows][tokens][..., None].unbind(-2)
            scores.masked_fill_(((columns < begin) | (columns >= end)).all(-2), -math.inf)
        return scores
