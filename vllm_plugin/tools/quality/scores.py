"""Running every sample with every cache, and summing up."""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from statistics import fmean, stdev

import torch
from torch import Tensor

from .attention import attend
from .subject import Cache, Subject
from .tasks import TEXT, Sample

EXACT = "unquantised"
BASELINES = (EXACT, "fp8_e4m3")
_ROWS_AT_ONCE = 512  # Of logits, in float32.


@dataclass(frozen=True)
class Difference:
    """The mean over the same questions, and its standard error."""

    mean: float
    error: float | None

    @classmethod
    def of(cls, own: list[float], other: list[float]) -> "Difference":
        pairs = [a - b for a, b in zip(own, other, strict=True)]
        return cls(fmean(pairs), stdev(pairs) / math.sqrt(len(pairs)) if pairs[1:] else None)


@dataclass(frozen=True)
class TaskScore:
    questions: int
    right: float  # The share that greedy decoding answers exactly.
    loss: float  # An answer's mean negative log-probability, in nats.
    right_against: dict[str, Difference]  # For each baseline.
    loss_against: dict[str, Difference]


@dataclass(frozen=True)
class Score:
    length: int
    windows: int
    scored: int  # Tokens of each window.
    cache: str
    tokens_held: float
    perplexity: float
    change: float  # Of the perplexity.
    divergence: float  # Mean KL, in nats, of the next token's distribution.
    prompt_keys_read: float  # Their share in the windows, in the layers that can skim.
    decode_keys_read: float
    tasks: dict[str, TaskScore]


@dataclass
class _Totals:
    """Of one cache. Each task has a number for each of its requests."""

    losses: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    right: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    divergence: float = 0.0
    keys: Tensor = field(default_factory=lambda: torch.zeros(2, 2, dtype=torch.float64))


def score(subject: Subject, caches: Mapping[str, Cache], args: argparse.Namespace) -> list[Score]:
    """At each length, the unquantised cache and then these."""
    from tqdm import tqdm  # type: ignore[import-untyped]

    caches, scores = {EXACT: Cache(partial(attend, None), 1), **caches}, []
    for tasks in map(subject.tasks, args.length or [4096]):
        samples = list(tasks.windows(args.windows, args.scored))
        samples += tasks.questions(args.questions * subject.takes_questions, args.block_size)
        totals = {name: _Totals() for name in caches}
        with tqdm(total=len(samples) * len(caches), desc=f"{tasks.length} tokens") as bar:
            for sample in samples:
                for _ in _run(subject, sample, caches, totals):
                    bar.update()
        scored = min(args.scored, tasks.length - 1)
        scores += [_sum_up(name, caches[name], totals, tasks.length, scored) for name in caches]
    return scores


def _run(
    subject: Subject, sample: Sample, caches: Mapping[str, Cache], totals: dict[str, _Totals]
) -> Iterator[None]:
    """Yields after each cache."""
    batch, exact = subject.batch(sample), None
    answers = [request.targets for _, request in sample.requests]
    targets = torch.tensor([token for each in answers for token in each], device=batch.ids.device)
    for name, cache in caches.items():
        states, total = subject.states(batch, cache.attend), totals[name]
        exact = states if exact is None else exact
        is_text, rows = sample.requests[0][0] == TEXT, []
        for start in range(0, len(targets), _ROWS_AT_ONCE):
            part = slice(start, start + _ROWS_AT_ONCE)
            own = subject.log_probabilities(states[part])
            loss = -own.gather(1, targets[part, None])[:, 0]
            rows.append(torch.stack([loss, own.argmax(1) != targets[part]], 1).cpu().double())
            if is_text and states is not exact:
                reference = subject.log_probabilities(exact[part])
                total.divergence += float((reference.exp() * (reference - own)).sum())
        if is_text:
            total.keys += batch.take_key_counts()
        by_request = torch.split(torch.cat(rows), list(map(len, answers)))
        for (task, _), tokens in zip(sample.requests, by_request, strict=True):
            summed, wrong = tokens.sum(0).tolist()
            total.losses[task].append(summed)
            total.right[task].append(float(not wrong))
        yield


def _sum_up(name: str, cache: Cache, totals: dict[str, _Totals], length: int, scored: int) -> Score:
    own, windows = totals[name], len(totals[name].losses[TEXT])
    others = {each: totals[each] for each in BASELINES if each in totals and each != name}
    loss, exact = (fmean(each.losses[TEXT]) / scored for each in (own, totals[EXACT]))
    prompt, decode = (read / seen if seen else 1.0 for seen, read in own.keys.tolist())
    tasks = {
        task: TaskScore(
            questions=len(losses),
            right=fmean(own.right[task]),
            loss=fmean(losses),
            right_against={
                each: Difference.of(own.right[task], other.right[task])
                for each, other in others.items()
            },
            loss_against={
                each: Difference.of(losses, other.losses[task]) for each, other in others.items()
            },
        )
        for task, losses in own.losses.items()
        if task != TEXT
    }
    return Score(
        length=length,
        windows=windows,
        scored=scored,
        cache=name,
        tokens_held=cache.tokens_held,
        perplexity=math.exp(loss),
        change=math.expm1(loss - exact),
        divergence=own.divergence / (windows * scored),
        prompt_keys_read=prompt,
        decode_keys_read=decode,
        tasks=tasks,
    )
