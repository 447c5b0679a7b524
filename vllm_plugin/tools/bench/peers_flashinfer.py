"""FlashInfer's kernels, called as vLLM's backend calls them. Each compiles on first use."""

from itertools import accumulate, takewhile
from typing import Any

import torch
from torch import Tensor

from ...core.spec import FP8_DTYPES
from .case import Cache, Case
from .contender import FP8_TOLERANCE, Contender, Unsupported
from .names import FLASHINFER, XQA

_WORKSPACE_BYTES = 1 << 29


class _FlashInferKernel(Contender):
    def __init__(self, case: Case) -> None:
        if case.spec.head_size != case.spec.head_size_v:
            raise Unsupported("is timed only with keys and values of one size")
        if case.spec.format.custom:
            raise Unsupported(f"reads no {case.spec.format.name} cache")
        if case.spec.head_size > 256:
            raise Unsupported("is timed only up to head size 256")
        super().__init__(case)
        self.layout = "HND" if case.head_major else "NHD"

    def _workspace(self) -> Tensor:
        """Zeroed, because XQA keeps its semaphores there."""
        return torch.zeros(_WORKSPACE_BYTES, dtype=torch.uint8, device=self.case.place)

    def _laid_out(self, *views: Tensor) -> tuple[Tensor, ...]:
        return tuple(view.transpose(1, 2) for view in views) if self.case.head_major else views


class FlashInfer(_FlashInferKernel):
    """The decode wrapper takes the leading one-token requests, and the prefill wrapper the rest."""

    name, plans = FLASHINFER, True

    def __init__(self, case: Case) -> None:
        if case.spec.sinks:
            raise Unsupported("its plain wrappers take no sinks")
        if case.spec.kv_dtype in FP8_DTYPES and case.max_seqlen_q > 1:
            raise Unsupported("is timed over an FP8 cache only for decode")
        super().__init__(case)
        from flashinfer.decode import BatchDecodeWithPagedKVCacheWrapper
        from flashinfer.prefill import BatchPrefillWithPagedKVCacheWrapper

        requests, size = case.requests, case.spec.head_size
        decodes = len(list(takewhile(lambda request: request[0] == 1, requests)))
        workspace = self._workspace()
        self.parts: list[tuple[Any, tuple[Tensor, ...], dict[str, Any], slice]] = []
        if decodes:
            decode = BatchDecodeWithPagedKVCacheWrapper(
                workspace, self.layout, use_tensor_cores=True
            )
            pages = self._pages(range(decodes))
            self.parts.append((decode, pages, {"head_dim": size}, slice(decodes)))
        if decodes < len(requests):
            prefill = BatchPrefillWithPagedKVCacheWrapper(workspace, self.layout)
            starts = case.cu_seqlens_q[decodes:].cpu() - decodes
            pages = (starts, *self._pages(range(decodes, len(requests))))
            options = {"head_dim_qk": size, "causal": True}
            self.parts.append((prefill, pages, options, slice(decodes, None)))

    def _pages(self, requests: range) -> tuple[Tensor, ...]:
        """The block table as offsets, page ids and last pages' lengths; only ids on the GPU."""
        case = self.case
        keys = [case.requests[request][1] for request in requests]
        counts = [-(-length // case.block_size) for length in keys]
        rows = [case.block_table[r, :count] for r, count in zip(requests, counts, strict=True)]
        return (
            torch.tensor([0, *accumulate(counts)], dtype=torch.int32),
            torch.cat(rows),
            torch.tensor([(n - 1) % case.block_size + 1 for n in keys], dtype=torch.int32),
        )

    def plan(self) -> None:
        spec = self.case.spec
        for wrapper, pages, options, _ in self.parts:
            wrapper.plan(
                *pages,
                num_qo_heads=spec.num_heads,
                num_kv_heads=spec.num_kv_heads,
                page_size=spec.block_size,
                window_left=spec.window[0],
                q_data_type=spec.dtype,
                kv_data_type=spec.kv_dtype,
                o_data_type=spec.dtype,
                **options,
            )

    def call(self, cache: Cache) -> None:
        pair, scales = self._laid_out(cache.k, cache.v), None
        if cache.block_scales is not None:
            scales = self._laid_out(*(x.view(torch.float8_e4m3fn) for x in cache.block_scales))
        for wrapper, _, _, rows in self.parts:
            wrapper.run(self.case.q[rows], pair, out=self.out[rows], kv_cache_sf=scales)


class Xqa(_FlashInferKernel):
    name = XQA

    def __init__(self, case: Case) -> None:
        if case.max_seqlen_q > 1:
            raise Unsupported("is timed only with one query per request")
        if case.spec.kv_dtype not in (case.spec.dtype, torch.float8_e4m3fn):
            raise Unsupported("is timed only over 16-bit and FP8 E4M3 caches")
        super().__init__(case)
        from flashinfer.decode import xqa_batch_decode_with_kv_cache

        self.attend = xqa_batch_decode_with_kv_cache
        self.workspace = self._workspace()
        self.sinks = None if case.sinks is None else case.sinks.float()
        if case.spec.kv_dtype in FP8_DTYPES:
            self.tolerance = FP8_TOLERANCE

    def call(self, cache: Cache) -> None:
        case = self.case
        self.attend(
            query=case.q,
            kv_cache=self._laid_out(cache.k, cache.v),
            workspace_buffer=self.workspace,
            block_tables=case.block_table,
            seq_lens=case.seqused_k,
            max_seq_len=case.max_seqlen_k,
            bmm1_scale=case.spec.head_size**-0.5,
            window_left=case.spec.window[0],
            out=self.out,
            sinks=self.sinks,
            kv_layout=self.layout,
        )
