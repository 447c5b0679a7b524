"""One layer's attention over a real cache, in the calls that a server would make."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

import torch
from torch import Tensor

from ...api.attention import Plan, plan_attention, run_attention
from ...api.cache import write_kv_cache
from ...core.formats import Format
from ...core.spec import AttentionSpec
from ..pages import empty_cache

CHUNK = 8192  # Prompt tokens in a step, as vLLM's server has on an H100.
# What finds no room in a workspace is read whole, so a step has no more than its spec asks for.
_DECODE_KEYS = 1 << 22
_PROMPT_ENDS = 512  # Each prompt's ends take as much room as so many tokens.


@dataclass(frozen=True)
class Request:
    """What follows a cached context: more of the prompt, then decodes with given tokens."""

    prompt: list[int]
    decodes: list[int]
    targets: list[int]  # What its last tokens should predict, one each.


@dataclass(frozen=True)
class Step:
    rows: slice
    decode: bool
    cu_seqlens_q: Tensor
    max_seqlen_q: int
    seqused_k: Tensor
    block_table: Tensor
    room: tuple[int, int]  # The spec's `max_seqlen_q` and `max_seqlen_k`.
    keys: int  # That its tokens see, all together.


class Batch:
    """A context and its requests as one row of tokens: the context, the prompts, the decodes.

    So one forward pass serves them all, and only one layer's cache exists at a time. Several
    requests share the context's pages, which must then be whole.
    """

    def __init__(
        self, context: list[int], requests: Sequence[Request], block_size: int, place: torch.device
    ) -> None:
        shared, rest = divmod(len(context), block_size)
        assert len(requests) == 1 or not rest
        own = -(-(rest + max(len(r.prompt) + len(r.decodes) for r in requests)) // block_size)
        self.room = (shared + len(requests) * own) * block_size
        columns = torch.arange(shared + own)
        self._table = columns + (columns >= shared) * own * torch.arange(len(requests))[:, None]
        self._place = place
        self.steps: list[Step] = []
        # For prompts and for decodes: the keys seen in layers that skim, and the `skim_counts`.
        self.keys_seen = [0, 0]
        self.skim_counts = torch.zeros(2, 4, dtype=torch.int64, device=place)

        ids, positions, owners = list(context), list(range(len(context))), [0] * len(context)
        rows: list[list[int]] = [[] for _ in requests]
        for start in range(0, len(context), CHUNK):
            end = min(start + CHUNK, len(context))
            self._add(False, [(0, end - start, end)])
        for decode in (False, True):
            spans = []
            for index, request in enumerate(requests):
                tokens = request.decodes if decode else request.prompt
                start = len(context) + len(rows[index])
                at = range(start, start + len(tokens))
                if decode:
                    spans += [(index, 1, position + 1) for position in at]
                elif tokens:
                    spans.append((index, len(tokens), at.stop))
                rows[index] += range(len(ids), len(ids) + len(tokens))
                ids += tokens
                positions += at
                owners += [index] * len(at)
            if spans:
                _, queries, keys = map(max, zip(*spans, strict=True))
                most = max(1, _DECODE_KEYS // keys if decode else CHUNK // (queries + _PROMPT_ENDS))
                for first in range(0, len(spans), most):
                    self._add(decode, spans[first : first + most])

        pages = self._table[owners, [position // block_size for position in positions]]
        self.ids, self.positions = (torch.tensor(x, device=place) for x in (ids, positions))
        self.slots = pages.to(place) * block_size + self.positions % block_size
        self.predicting = [
            row for each, r in zip(rows, requests, strict=True) for row in each[-len(r.targets) :]
        ]

    def _add(self, decode: bool, spans: list[tuple[int, int, int]]) -> None:
        """Each span is a request's index, its queries and its keys."""
        owners, queries, keys = map(list, zip(*spans, strict=True))
        start = self.steps[-1].rows.stop if self.steps else 0
        self.steps.append(
            Step(
                rows=slice(start, start + sum(queries)),
                decode=decode,
                cu_seqlens_q=torch.tensor([0, *accumulate(queries)]).int().to(self._place),
                max_seqlen_q=max(queries),
                seqused_k=torch.tensor(keys).int().to(self._place),
                block_table=self._table[owners].int().to(self._place),
                room=(1, max(_DECODE_KEYS, *keys)) if decode else (CHUNK, max(keys)),
                keys=sum(n * (2 * end - n + 1) // 2 for _, n, end in spans),
            )
        )

    def take_key_counts(self) -> Tensor:
        """Keys seen and read in layers that skim, since the last call, by prompts and then by
        decodes. Those of a request that was not skimmed were all read."""
        skimmed, read = self.skim_counts.cpu().view(2, 2, 2).sum(1).unbind(1)
        seen = torch.tensor(self.keys_seen).maximum(skimmed)  # A tile sees up to its last token.
        self.keys_seen = [0, 0]
        self.skim_counts.zero_()
        return torch.stack([seen, seen - skimmed + read], 1)


@dataclass(frozen=True)
class Layer:
    """One layer's inputs. Tensors are (tokens, heads, head size)."""

    spec: AttentionSpec  # With an unquantised cache.
    batch: Batch
    q: Tensor
    k: Tensor
    v: Tensor
    scale: float | None
    softcap: float
    sinks: Tensor | None
    seed: int


def plan(spec: AttentionSpec, batch: Batch, step: Step) -> Plan:
    """With no table, so that no prefix is read once for all: each request stands for one that has
    its context to itself, and a key that is not read was really left out."""
    batch.keys_seen[step.decode] += spec.skims * spec.num_kv_heads * step.keys
    return plan_attention(
        replace(spec, max_seqlen_q=step.room[0], max_seqlen_k=step.room[1]),
        step.cu_seqlens_q,
        step.max_seqlen_q,
        seqused_k=step.seqused_k,
        skim_counts=batch.skim_counts[int(step.decode)],
    )


def attend(format: Format | None, layer: Layer, skim: float | None = None) -> Tensor:
    """Writes a cache of this format, or an unquantised one, and attends to what it holds.

    Skimming is forced: a busy server gains by it where one request alone would be read whole.
    """
    spec = replace(layer.spec, skim=layer.spec.skim if skim is None else skim, force_skim=True)
    spec = spec.with_format(format) if format else spec
    k, v, scales = empty_cache(spec, layer.batch.room, layer.q.device)
    write_kv_cache(layer.k, layer.v, k, v, layer.batch.slots, block_scales=scales)
    out = layer.q.new_empty((*layer.q.shape[:2], spec.head_size_v))
    for step in layer.batch.steps:
        run_attention(
            *(plan(spec, layer.batch, step), layer.q[step.rows], k, v),
            out=out[step.rows],
            block_table=step.block_table,
            block_scales=scales,
            softmax_scale=layer.scale,
            softcap=layer.softcap,
            sinks=layer.sinks,
            seed=layer.seed,
        )
    return out
