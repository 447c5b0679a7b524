"""Chooses the kernels of a step, and launches its plan and its layers."""

import zlib
from dataclasses import dataclass
from functools import cache
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from ..catalog.selection import LONG_QUERY, MAX_DECODE_QUERIES, can_share
from ..core import settings
from ..core.call import Batch, Call
from ..core.checks import OutputGuard
from ..core.spec import MAX_LENGTH, AttentionSpec
from . import params as fill
from .device import Device

# The pool takes what the other sums leave of this. Unless its spec asks for room, or skims, a
# workspace is then under 64 MiB.
SUMS_LIMIT = 62 << 20


@dataclass(frozen=True, slots=True)
class Step:
    """A schedule on the device, and the parameters of the plan that writes it."""

    params: Any
    memory: Tensor  # Starts with the schedule's header.
    lists_at: int  # Where the rest of it starts there, in bytes.
    shares: bool  # Whether the plan looks for shared prefixes.


class Launcher:
    """The kernels that serve one kind of step. With a `gap` there are none."""

    def __init__(
        self, device: Device, spec: AttentionSpec, max_seqlen_q: int, sm_margin: int
    ) -> None:
        self.device = device
        self.selection = selection = device.select(spec, max_seqlen_q)
        self.gap = selection.gap
        self.signature = self.header_bytes = self.sums_bytes = 0
        self._skims = spec.skims
        self._described: tuple[object, Any, OutputGuard | None] = None, None, None
        if self.gap:
            return
        module = device.module
        self._sm_budget = max(1, device.sm_count - sm_margin)
        self._tensors = attrgetter(*module.CALL_TENSORS)
        self.layer = layer = module.Layer()
        layer.heads, layer.kv_heads = spec.num_heads, spec.num_kv_heads
        layer.head_size, layer.head_size_v = spec.head_size, spec.head_size_v
        layer.block_size = spec.column_keys
        layer.left, layer.right = spec.reach
        layer.fp16 = spec.dtype == torch.float16
        layer.tma = device.hopper
        layer.invariant = spec.batch_invariant
        layer.always_skims, layer.reuse_keys = spec.force_skim, spec.choice_bounds

        # The layer is the same whether or not a step shares, so that a captured launch of the
        # kernel for groups can follow a plan that has none.
        kernels = {"prefill": selection.prefill or selection.groups, "decode": selection.decode}
        phases = {name: int(phase) for name, phase in module.Phase.__members__.items()}
        self._kernels = [k.index if (k := kernels[name]) else -1 for name in phases]
        self._launched = sum(1 << at for name, at in phases.items() if getattr(selection, name))
        self._launched_to_share = self._launched | 1 << phases["prefill"]
        # Under batch invariance no tiling may depend on the step.
        long_queries = max_seqlen_q > MAX_DECODE_QUERIES or spec.batch_invariant
        thresholds = {name: spec.threshold(name) for name in phases}
        thresholds["prefill"] *= long_queries
        for name, kernel in kernels.items():
            if kernel:
                where = device.index, device.sm_count
                layer.add_phase(kernel.index, *where, long_queries, thresholds[name])
        layer.shares = can_share(spec) and kernels["prefill"] is not None
        layer.dequantises = (
            layer.prefill.dequantised_bytes > 0 and max_seqlen_q > MAX_DECODE_QUERIES
        )
        layer.lay_out(SUMS_LIMIT, spec.max_seqlen_q, spec.max_seqlen_k)
        self.header_bytes = module.HEADER_BYTES
        self.sums_bytes = 4 * (layer.first_pooled + layer.pool_floats + layer.skim_floats)

        # Equal signatures mean equal tiles, so one layer can follow another's schedule.
        shape = spec.num_heads, spec.num_kv_heads, spec.head_size_v, spec.column_keys, spec.reach
        uses = layer.invariant, layer.shares, layer.dequantises, long_queries, self.sums_bytes
        skims = (thresholds, spec.force_skim, spec.choice_bounds) if layer.skims else None
        identity = repr((shape, uses, skims, self._kernels, device.sm_count)).encode()
        layer.signature = self.signature = zlib.crc32(identity) >> 1 | 1

    def schedule_bytes(self, requests: int) -> int:
        return 0 if self.gap else self.header_bytes + int(self.layer.list_bytes(requests))

    def workspace_bytes(self, requests: int) -> int:
        return self.sums_bytes + self.schedule_bytes(requests)

    def plan(self, batch: Batch, num_splits: int, memory: Tensor, lists_at: int) -> Step:
        table = batch.block_table
        params = self.device.module.PlanParams(self.layer)
        params.header, params.lists = memory.data_ptr(), memory.data_ptr() + lists_at
        params.requests, params.launched = batch.size, self._launched
        params.cu_seqlens_q = batch.cu_seqlens_q.data_ptr()
        params.cu_seqlens_k = fill.address(batch.cu_seqlens_k)
        params.seqused_k = fill.address(batch.seqused_k)
        params.page_limit = fill.address(batch.page_limit)
        params.key_counts = fill.address(batch.key_counts)
        params.max_seqlen_q = batch.max_seqlen_q
        params.max_splits = min(num_splits or MAX_LENGTH, MAX_LENGTH)
        params.sm_budget = self._sm_budget
        shares = self._shares(batch, num_splits)
        if shares:
            assert table is not None
            params.launched = self._launched_to_share
            fill.table(params.table, table)
        step = Step(params, memory, lists_at, shares)
        self.replan(step)
        return step

    def _shares(self, batch: Batch, num_splits: int) -> bool:
        table = batch.block_table
        return bool(
            table is not None
            and self.layer.shares
            and self.layer.could_share(batch.size, table.shape[1], self._sm_budget)
            and num_splits != 1
            and settings.switch("QUIRE_SHARE_PREFIXES", default=True)
        )

    def replan(self, step: Step) -> None:
        device = self.device
        device.module.plan(step.params, device.index, device.stream())

    def describe(self, call: Call, requests: int, layout: object, guard: OutputGuard) -> Any:
        """The parameters of a checked call, which then serve others of the same layout."""
        params = fill.attention(self.device.module, self.layer, call, requests)
        self._described = layout, params, guard
        return params

    def recall(self, layout: object) -> tuple[Any, OutputGuard | None]:
        """The last parameters described and their guard, if they were for this layout."""
        known, params, guard = self._described
        return (params, guard) if known == layout else (None, None)

    def run(self, params: Any, call: Call, batch: Batch, step: Step, sums: Tensor) -> None:
        device = self.device
        if self._skims:
            params.seed, params.skim_counts = call.seed, fill.address(batch.skim_counts)
        addresses = fill.addresses(self._tensors(call))
        where = device.index, device.stream()
        device.module.attend(params, addresses, step.params, sums.data_ptr(), self._kernels, *where)


_cached_launcher = cache(Launcher)


def launcher_for(
    device: Device, spec: AttentionSpec, max_seqlen_q: int, sm_margin: int
) -> Launcher:
    return _cached_launcher(device, spec, min(max_seqlen_q, LONG_QUERY), sm_margin)
