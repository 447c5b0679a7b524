"""Attention that plans for itself, or follows a schedule that fits. Eager code only."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from ..core import checks, scalars
from ..core.call import Batch
from ..core.spec import MAX_LENGTH, AttentionSpec
from .attention import Plan, prepare, run_attention

_KEYS_WITH_ROOM = 4096  # In any workspace.


@dataclass(frozen=True, slots=True)
class _Origin:
    """What a schedule was made from. It rides on the tensor, whose contents the host can't read."""

    plan: Plan  # Keeps the lengths alive, so that their addresses identify them.
    num_splits: int
    sm_margin: int
    stream: int | None  # A schedule serves one launch at a time, which only a stream ensures.


def _identity(plan: Plan, num_splits: int) -> tuple[object, ...]:
    batch = plan.batch
    lengths = None if batch.seqused_k is None else batch.seqused_k.data_ptr()
    addresses = (batch.cu_seqlens_q.data_ptr(), lengths)
    return plan.launcher.signature, batch.size, batch.max_seqlen_q, num_splits, addresses


def _same_table(planned: Tensor | None, given: Tensor | None) -> bool:
    """A schedule that was made from no table fits any."""
    if planned is None or given is None:
        return planned is None
    return (planned.data_ptr(), planned.stride()) == (given.data_ptr(), given.stride())


_replaced: Callable[..., AttentionSpec] = lru_cache(maxsize=256)(replace)


def _with_room(spec: AttentionSpec, max_seqlen_q: object, max_seqlen_k: object) -> AttentionSpec:
    """Rounded up to powers of two, so that few launchers serve all lengths."""
    lengths = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    queries, keys = (scalars.count(name, x, MAX_LENGTH) for name, x in lengths.items())
    if not spec.format.quantised or keys <= _KEYS_WITH_ROOM:
        return spec
    queries, keys = (1 << (max(1, each) - 1).bit_length() for each in (queries, keys))
    return _replaced(spec, max_seqlen_q=queries, max_seqlen_k=keys)


def _make_schedule(plan: Plan, num_splits: int) -> Tensor:
    launcher = plan.launcher
    words = launcher.schedule_bytes(plan.batch.size) // 4
    schedule = torch.empty(words, dtype=torch.int32, device=plan.device.place)
    if plan.launches:
        # A view, or the tensor that the step will ride on would keep itself alive.
        plan.step = launcher.plan(plan.batch, num_splits, schedule.detach(), launcher.header_bytes)
    return schedule


def schedule_step(
    spec: AttentionSpec, batch: Batch, max_seqlen_k: int, num_splits: int, sm_margin: int
) -> Tensor:
    """What `attend` takes as `scheduler_metadata`."""
    plan = prepare(_with_room(spec, batch.max_seqlen_q, max_seqlen_k), batch, sm_margin)
    # Without pages a schedule needs the call's own cu_seqlens_k, so only the margin is kept.
    paged = spec.block_size is not None
    schedule = _make_schedule(plan, num_splits) if paged else batch.cu_seqlens_q.new_empty(0)
    vars(schedule)["quire_origin"] = _Origin(
        plan, num_splits, sm_margin, plan.device.stream() if plan.launches else None
    )
    return schedule


def _plan(spec: AttentionSpec, batch: Batch, num_splits: int, metadata: Tensor | None) -> Plan:
    num_splits = scalars.count("num_splits", num_splits)
    if metadata is not None:
        checks.check_rank("scheduler_metadata", metadata, "words")
    origin: _Origin | None = getattr(metadata, "quire_origin", None)
    plan = prepare(spec, batch, origin.sm_margin if origin else 0)
    if plan.launches:
        if (
            origin is not None
            and origin.plan.step is not None
            and origin.stream == plan.device.stream()
            and _identity(origin.plan, origin.num_splits) == _identity(plan, num_splits)
            and _same_table(origin.plan.batch.block_table, batch.block_table)
        ):
            plan.step = origin.plan.step
        else:
            _make_schedule(plan, num_splits)
        size = plan.launcher.sums_bytes
        plan.sums = torch.empty(size, dtype=torch.uint8, device=plan.device.place)
    return plan


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: Batch,
    *,
    q_v: Tensor | None = None,
    max_seqlen_k: int,
    dtype: torch.dtype,
    causal: bool,
    window: tuple[int, int],
    return_softmax_lse: bool,
    num_splits: int,
    scheduler_metadata: Tensor | None,
    sinks: Tensor | None,
    block_scales: tuple[Tensor, ...] | None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    """`options` are those of `run_attention` that do not bear on the plan."""
    spec = checks.spec_of(
        ("k", "v"),
        k,
        v,
        paged=batch.block_table is not None,
        num_heads=q.shape[1],
        dtype=dtype,
        causal=causal,
        window=window,
        sinks=sinks is not None,
        lse=return_softmax_lse,
        latent=q_v is not None,
        block_scales=block_scales,
    )
    spec = _with_room(spec, batch.max_seqlen_q, max_seqlen_k)
    plan = _plan(spec, batch, num_splits, scheduler_metadata)
    options.update(q_v=q_v, sinks=sinks, block_table=batch.block_table, block_scales=block_scales)
    return run_attention(plan, q, k, v, **options)
