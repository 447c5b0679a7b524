"""Skimming's estimate and choice in PyTorch, by the rule of csrc/attention/choice.cuh.

The fallback then scores every key and hides those not chosen, so it gains no speed.
"""

import math
from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core.formats.base import cut
from ..core.skimming import CERTAIN, STRIP_KEYS, Choice
from ..core.spec import AttentionSpec
from .scores import Scores
from .validation import Request

_RECENT_KEYS = 256
_LEAST_SHARE = 1 / 8  # Of an even one.
_DECODE_TOKENS, _PROMPT_TOKENS = 16, 32  # The most that share a choice.
_SAMPLE_STRIDE, _TAIL_TOKENS = 8, 16


def phase_to_skim(spec: AttentionSpec, request: Request) -> str | None:
    """Requests are skimmed from about the length at which the kernels gain by it."""
    tokens, keys, bounds = (
        request.rows.stop - request.rows.start,
        len(request.live),
        spec.choice_bounds,
    )
    if not spec.skims or tokens > keys:
        return None
    phase = "decode" if tokens <= _DECODE_TOKENS else "prefill"
    if phase == "decode" and (keys - tokens) // bounds != (keys - 1) // bounds:
        return None
    if phase == "prefill" and bounds % _SAMPLE_STRIDE:
        return None
    chosen = _RECENT_KEYS + STRIP_KEYS[phase] / spec.threshold(phase)
    return phase if spec.force_skim or keys - tokens / 2 >= 2 * chosen else None


def _scramble(x: int) -> int:
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)):
        x = (x % 2**32 ^ x % 2**32 >> shift) * factor
    return x


class Skimmed:
    """A request's choices: one for each KV head and tile of tokens."""

    def __init__(self, scores: Scores, phase: str) -> None:
        self._scores, self._phase, self._size = scores, phase, STRIP_KEYS[phase]
        edges = [0, scores.queries]
        if phase == "prefill":
            step = math.gcd(_PROMPT_TOKENS, scores.spec.choice_bounds)
            edges[1:1] = range(step - scores.origin % step, scores.queries, step)
        self._tiles = [range(*pair) for pair in pairwise(edges)]
        self._tokens = [self._estimating(tile) for tile in self._tiles]
        lines = [each.shape[1] for each in self._tokens]
        self._estimates = torch.split(self._estimate(torch.cat(self._tokens, 1)), lines, 2)
        # (KV heads, tiles, strips), with 0 for a strip that is not read.
        self._chances = torch.stack(list(map(self._choose, self._tiles, self._estimates)), 1)
        self._ends = torch.tensor(edges[1:], device=self._chances.device)

    def _estimating(self, tile: range) -> Tensor:
        """For each head of a group, the tokens whose rows estimate for this tile."""
        scores = self._scores
        group, place = scores.spec.group, scores.call.q.device
        if self._phase == "decode" or tile.stop > scores.queries - _TAIL_TOKENS:
            return torch.tensor(tile, device=place).expand(group, -1)
        first = tile.start - (scores.origin + tile.start) % _SAMPLE_STRIDE
        starts = (
            torch.arange(group, device=place) * max(1, _SAMPLE_STRIDE // group) % _SAMPLE_STRIDE
        )
        tokens = starts[:, None] + torch.arange(first, tile.stop, _SAMPLE_STRIDE, device=place)
        return tokens.clamp(min=tile.start)

    def _estimate(self, tokens: Tensor) -> Tensor:
        scores, size = self._scores, self._size
        call, format, columns = scores.call, scores.spec.format, []
        for keys in scores.request.tiles():
            views = call.k, call.block_scales, scores.request.where(keys, call.k)
            k = format.coarse_keys(*views) if self._phase == "decode" else format.load(0, *views)
            parts = (
                pad(scores.of(tokens[:, lines], k, keys), (0, -len(keys) % size), value=-math.inf)
                for lines in scores.few_at_a_time(range(tokens.shape[1]), keys)
            )
            columns.append(torch.cat([cut(x, size).logsumexp(-1) for x in parts], 2))
        return torch.cat(columns, -1)

    def _seen(self, tile: range) -> int:
        return -(-(self._scores.origin + tile.stop) // self._size)

    def _choose(self, tile: range, estimates: Tensor) -> Tensor:
        scores, seen = self._scores, self._seen(tile)
        spec, position, own = scores.spec, scores.origin + tile.start, estimates[..., :seen]
        totals = own.logsumexp(-1, keepdim=True).logaddexp(scores.sinks())
        shares = (own - totals).exp().nan_to_num(0.0).amax((1, 2)).clamp(min=_LEAST_SHARE / seen)
        chances = (shares * (CERTAIN / spec.threshold(self._phase))).ceil().clamp(1, CERTAIN).long()
        chances[:, 0] = chances[:, max(0, position - _RECENT_KEYS) // self._size :] = CERTAIN

        heads = range(0, spec.num_heads, spec.group)
        starts = [_scramble(_scramble(_scramble(scores.call.seed) + h) + position) for h in heads]
        line = chances.cumsum(1) + chances.new_tensor(starts)[:, None] % CERTAIN
        picked = line // CERTAIN > (line - chances) // CERTAIN
        return pad(chances * picked / CERTAIN, (0, estimates.shape[-1] - seen))

    def bias(self, tokens: Tensor, keys: range) -> Tensor:
        """What is added to these scores."""
        strips = torch.arange(keys.start, keys.stop, device=tokens.device) // self._size
        chances = self._chances[:, None, torch.bucketize(tokens, self._ends, right=True)]
        return (-chances.log()).where(chances > 0, -math.inf)[..., strips]

    def count(self, counts: Tensor) -> None:
        own = counts[2:] if self._phase == "decode" else counts[:2]
        for tile, chances in zip(self._tiles, self._chances.unbind(1), strict=True):
            seen = len(chances) * (self._scores.origin + tile.stop)
            left = self._size * (chances[:, : self._seen(tile)] == 0).sum()
            own[0] += len(tile) * seen
            own[1] += len(tile) * (seen - left)

    def choices(self) -> Iterator[Choice]:
        spec = self._scores.spec
        for index, tile in enumerate(self._tiles):
            for kv_head, chances in enumerate(self._chances[:, index]):
                heads = range(kv_head * spec.group, (kv_head + 1) * spec.group)
                rows = zip(heads, self._tokens[index].tolist(), strict=True)
                yield Choice(
                    request=self._scores.request.index,
                    tokens=tile,
                    heads=heads,
                    strip_keys=self._size,
                    strips=chances.nonzero()[:, 0],
                    chances=chances[chances > 0],
                    rows=[(token, head) for head, tokens in rows for token in tokens],
                    estimates=self._estimates[index][kv_head, ..., : self._seen(tile)].flatten(
                        0, 1
                    ),
                )
