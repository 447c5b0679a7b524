"""Turns checked tensors into the pointers and strides that the kernels take."""

import zlib
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..catalog.selection import MAX_DECODE_QUERIES, Kernel
from ..core.call import Batch, Call
from ..core.checks import OutputGuard
from ..core.spec import MAX_LENGTH, AttentionSpec
from .device import Device

# Scratch for widened tiles takes what partial sums leave of this, so a workspace is under 64 MiB.
SCRATCH_LIMIT = 62 << 20


class Launcher:
    """The kernels that serve one kind of step. With a `gap` there are none."""

    def __init__(
        self, device: Device, spec: AttentionSpec, max_seqlen_q: int, sm_margin: int
    ) -> None:
        self.device = device
        self.selection = device.select(spec, max_seqlen_q)
        self.gap = self.selection.gap
        self.signature = self.partial_bytes = 0
        self._described: tuple[object, Any, OutputGuard | None] = None, None, None
        if self.gap:
            return
        self._sm_budget = max(1, device.sm_count - sm_margin)
        self._kernels = [k.index for k in (self.selection.prefill, self.selection.decode) if k]
        self.layer = layer = device.module.Layer()
        layer.heads, layer.kv_heads = spec.num_heads, spec.num_kv_heads
        layer.head_size, layer.head_size_v = spec.head_size, spec.head_size_v
        layer.block_size = spec.block_size or 0
        layer.left, layer.right = spec.reach
        layer.fp16 = spec.dtype == torch.float16
        layer.tma = device.hopper
        layer.invariant = spec.batch_invariant
        layer.prefill = self._tiling(self.selection.prefill)
        layer.decode = self._tiling(self.selection.decode)
        tile_bytes = layer.prefill.widened_bytes * spec.num_kv_heads
        if tile_bytes and max_seqlen_q > MAX_DECODE_QUERIES:
            layer.scratch_tiles = max(0, SCRATCH_LIMIT - layer.partial_bytes()) // tile_bytes
        # Equal signatures mean equal tiles, so one layer can follow another's schedule.
        shape = (spec.num_heads, spec.num_kv_heads, spec.head_size_v, spec.reach, layer.invariant)
        identity = repr((shape, self._kernels, layer.scratch_tiles, device.sm_count)).encode()
        layer.signature = self.signature = zlib.crc32(identity) >> 1 | 1
        self.partial_bytes = layer.partial_bytes()

    def _tiling(self, kernel: Kernel | None) -> Any:
        module = self.device.module
        if kernel is None:
            return module.Tiling()
        return module.tiling(kernel.index, self.layer, self.device.index, self.device.sm_count)

    def schedule_bytes(self, num_requests: int) -> int:
        return 0 if self.gap else int(self.layer.schedule_bytes(num_requests))

    def describe_step(self, batch: Batch, num_splits: int, schedule: Tensor) -> Any:
        params = self.device.module.PlanParams(self.layer)
        params.schedule = schedule.data_ptr()
        params.cu_seqlens_q = batch.cu_seqlens_q.data_ptr()
        params.cu_seqlens_k = _address(batch.cu_seqlens_k)
        params.seqused_k = _address(batch.seqused_k)
        params.requests = batch.size
        params.max_seqlen_q = min(batch.max_seqlen_q, MAX_LENGTH)
        params.max_splits = min(num_splits or MAX_LENGTH, MAX_LENGTH)
        params.sm_budget = self._sm_budget
        return params

    def plan(self, params: Any) -> None:
        device = self.device
        device.module.plan(params, device.index, device.stream())

    def describe(self, call: Call, num_requests: int, layout: object, guard: OutputGuard) -> Any:
        """The parameters of a checked call, which then serve others of the same layout."""
        module = self.device.module
        params = module.AttentionParams(self.layer)
        params.requests, params.tokens = num_requests, call.q.shape[0]
        params.q, params.out = _view(module, call.q), _view(module, call.out)
        params.cache = _cache(module, call.k, call.v, call.block_scales)
        params.softmax_scale, params.softcap = call.softmax_scale, call.softcap
        if (table := call.block_table) is not None:
            params.table_stride, params.table_width = table.stride(0), table.shape[1]
        params.float_sinks = call.sinks is not None and call.sinks.dtype == torch.float32
        for name in ("q_descale", "k_descale", "v_descale", "alibi_slopes"):
            if (factors := getattr(call, name)) is not None:
                setattr(params, name, _factors(module, factors))
        self._described = layout, params, guard
        return params

    def recall(self, layout: object) -> tuple[Any, OutputGuard | None]:
        """The last parameters described and their guard, if they were for this layout."""
        known, params, guard = self._described
        return (params, guard) if known == layout else (None, None)

    def run(self, params: Any, call: Call, schedule: Tensor, partials: Tensor) -> None:
        device = self.device
        addresses = [
            0 if x is None else x.data_ptr() for x in (*call.tensors(), schedule, partials)
        ]
        device.module.attend(params, addresses, self._kernels, device.index, device.stream())


_cached_launcher = cache(Launcher)


def launcher_for(
    device: Device, spec: AttentionSpec, max_seqlen_q: int, sm_margin: int
) -> Launcher:
    # Selection treats all queries that are too long for decode alike.
    return _cached_launcher(device, spec, min(max_seqlen_q, MAX_DECODE_QUERIES + 1), sm_margin)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _strides(tensor: Tensor, unit: int) -> list[int]:
    """Strides times `unit`. Torch leaves any number in a dimension of size 1: that becomes 0."""
    return [s * unit if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)]


def view_strides(tensor: Tensor) -> list[int]:
    """Of a page, a token and a head, in bytes."""
    return [0, *_strides(tensor, tensor.element_size())][-4:-1]


def factor_strides(tensor: Tensor) -> list[int]:
    """Of a request and a head."""
    return [0, 0, *_strides(tensor, 1)][-2:]


def _view(module: Any, tensor: Tensor) -> Any:
    return module.View(tensor.data_ptr(), *view_strides(tensor))


def _factors(module: Any, tensor: Tensor) -> Any:
    return module.Factors(tensor.data_ptr(), *factor_strides(tensor))


def _cache(module: Any, k: Tensor, v: Tensor, scales: tuple[Tensor, Tensor] | None) -> Any:
    cache = module.Cache()
    cache.k, cache.v = _view(module, k), _view(module, v)
    cache.pages, cache.page_size = (1, *k.shape)[-4:-2]
    if scales is not None:
        cache.k_scales, cache.v_scales = (_view(module, each) for each in scales)
    return cache
