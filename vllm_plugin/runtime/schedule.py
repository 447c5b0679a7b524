"""A plan's schedule, and a layer's choices, read back from the device. This waits for it."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import torch
from torch import Tensor

from ..core.skimming import CERTAIN, STRIP_KEYS, Choice
from .launch import Launcher, Step


@dataclass(frozen=True)
class Schedule:
    """The records of csrc/schedule/schedule.cuh."""

    header: Any
    runs: list[Any]
    slots: list[Any]
    members: list[Any]
    decodes: list[Any]
    prefills: list[Any]

    def requests_of(self, job: Any) -> list[int]:
        rows = job.rows
        if not rows.grouped:
            return [rows.first.request]
        tokens = self.members[rows.listed : rows.listed + rows.tokens]
        return sorted({each.token.request for each in tokens})


def read_schedule(launcher: Launcher, step: Step) -> Schedule:
    stored, end = step.memory.view(torch.uint8), launcher.schedule_bytes(step.params.requests)
    header = stored[: launcher.header_bytes].cpu()
    lists = stored[step.lists_at :][: end - launcher.header_bytes].cpu()
    places = header.data_ptr(), lists.data_ptr(), step.params.requests
    return Schedule(**launcher.device.module.read_schedule(launcher.layer, *places))


def read_choices(launcher: Launcher, step: Step, sums: Tensor) -> Iterator[Choice]:
    """Those of the last layer that ran."""
    module, schedule = launcher.device.module, read_schedule(launcher, step)
    words, floats = sums.view(torch.int32), sums.view(torch.float32)
    for phase, jobs in (("decode", schedule.decodes), ("prefill", schedule.prefills)):
        size = STRIP_KEYS[phase]
        for job in (job for job in jobs if job.skimmed):
            first, own = job.rows.first, job.keys.live.begin // size
            units = module.skimmed_units(launcher.layer, module.Phase.__members__[phase], job)
            for tokens, heads, count_at, list_at, rows in units:
                entries = words[list_at : list_at + int(words[count_at])].long() % (1 << 32)
                seen = -(-(first.position + tokens.end) // size)
                estimates = floats.new_full((len(rows), seen), -math.inf)
                estimates[:, own:] = torch.stack([floats[at + own : at + seen] for *_, at in rows])
                yield Choice(
                    request=first.request,
                    tokens=range(tokens.begin, tokens.end),
                    heads=range(heads.begin, heads.end),
                    strip_keys=size,
                    strips=entries // CERTAIN,
                    chances=(entries % CERTAIN + 1) / CERTAIN,
                    rows=[(token, head) for token, head, _ in rows],
                    estimates=estimates * math.log(2),
                )


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _requests(numbers: Iterable[int]) -> str:
    """As in `requests 0-3, 7`."""
    ordered = sorted(numbers)
    runs = [[n for _, n in run] for _, run in groupby(enumerate(ordered), lambda x: x[1] - x[0])]
    listed = ", ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"request{'s' if ordered[1:] else ''} {listed}"


def _work(job: Any, pieces: int) -> str:
    live = job.keys.live
    keys = f"keys {live.begin} to {live.end}" if live.end > live.begin else "no keys"
    split = f", in up to {pieces} pieces" if pieces > 1 else ""
    skimmed = ", skimmed" if job.skimmed else ""
    return f"{_count(job.rows.tokens, 'token')} against {keys}{skimmed}{split}"


def _jobs(schedule: Schedule, jobs: list[Any], pieces: Iterable[int]) -> Iterator[str]:
    """Each group has a line, and requests with the same work have one together."""
    alike: dict[str, list[int]] = defaultdict(list)
    for job, count in zip(jobs, pieces, strict=True):
        if job.rows.grouped:
            yield f"  shared by {_requests(schedule.requests_of(job))}: {_work(job, count)}"
        else:
            alike[_work(job, count)] += schedule.requests_of(job)
    yield from (f"  {_requests(requests)}: {work}" for work, requests in alike.items())


def _decode_pieces(schedule: Schedule) -> list[int]:
    most: Counter[int] = Counter()
    for split in schedule.slots[: schedule.header.decode_slots]:
        request = split.job.rows.first.request
        most[request] = max(most[request], split.slots.end - split.slots.begin)
    return [most[job.rows.first.request] for job in schedule.decodes]


def describe(launcher: Launcher, step: Step) -> Iterator[str]:
    """Which kernel takes which requests, and how they are split."""
    schedule, selection = read_schedule(launcher, step), launcher.selection
    if jobs := schedule.prefills:
        blocks = _count(schedule.header.prefill_blocks, "block")
        yield f"prefill kernel {selection.prefill or selection.groups} on {blocks}"
        yield from _jobs(schedule, jobs, (job.splits for job in jobs))
    if jobs := schedule.decodes:
        blocks = _count(sum(not run.empty for run in schedule.runs), "block")
        yield f"decode kernel {selection.decode} on {blocks}"
        yield from _jobs(schedule, jobs, _decode_pieces(schedule))
