"""vLLM's kernels for latent attention, called as its backends call them.

Queries are joined, padded and quantised beforehand, which vLLM pays for in every layer.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...core.formats import DS_MLA, E4M3
from ...core.spec import LATENT_SIZES
from .case import Cache, Case
from .contender import FP8_TOLERANCE, Contender, Unsupported
from .names import FA3, FLASHMLA
from .peers_vllm import FlashLibrary, step_arguments


class _LatentKernel(Contender):
    """These kernels allocate their output, so `out` is that of the last call."""

    def __init__(self, case: Case) -> None:
        if (case.spec.head_size, case.spec.head_size_v) != LATENT_SIZES:
            raise Unsupported(f"takes only rows of {sum(LATENT_SIZES)}")
        super().__init__(case)
        self.scale = case.spec.depth**-0.5


class FlashAttention3Latent(_LatentKernel):
    """A sparse call is a dense one over pages of one token, with no schedule."""

    name, plans = FA3, True

    def __init__(self, case: Case) -> None:
        if case.spec.format.quantised:
            raise Unsupported("takes only a 16-bit latent cache")
        super().__init__(case)
        self.library = FlashLibrary(3)
        self.arguments = step_arguments(case) | {"q": case.q, "q_v": case.q_v, "fa_version": 3}
        if not case.spec.sparse:
            self.arguments["num_splits"] = 32 if case.workload.tokens <= 512 else 1

    def plan(self) -> None:
        spec = self.case.spec
        if not spec.sparse:
            self.library.plan(spec, self.arguments, headdim_v=spec.head_size_v)

    def call(self, cache: Cache) -> None:
        k, v = cache.k, cache.v
        if self.case.spec.sparse:
            rows, size = _rows(cache).flatten(0, 1).unsqueeze(1), self.case.spec.head_size_v
            k, v = rows[..., size:], rows[..., :size]
        self.out = self.library.attend(k=k, v=v, **self.arguments)


class FlashMla(_LatentKernel):
    """Four kernels: dense and sparse, over 16 bits and FP8. The first call makes the schedule."""

    name = FLASHMLA

    _PAGE = 64
    _SPARSE_HEADS = 64  # vLLM pads to a multiple, in batches of up to a token for each SM.
    _FEW_HEADS = 32  # With fewer, vLLM passes a sparse FP8 batch as one request.

    def __init__(self, case: Case) -> None:
        spec, requests = case.spec, case.workload.requests
        if spec.block_size != self._PAGE:
            raise Unsupported(f"takes only pages of {self._PAGE} tokens")
        if len({queries for queries, _ in requests}) > 1:
            raise Unsupported("needs the same number of queries in every request")
        if spec.sparse and spec.format is E4M3:
            raise Unsupported(f"reads a sparse FP8 cache only as {DS_MLA.name}")
        super().__init__(case)
        from vllm.v1.attention.ops import flashmla

        self.library = flashmla
        supported, reason = (
            flashmla.is_flashmla_sparse_supported()
            if spec.sparse
            else flashmla.is_flashmla_dense_supported()
        )
        if not supported:
            raise Unsupported(reason)
        assert case.q_v is not None
        q = torch.cat((case.q_v, case.q), -1)
        self.attend = self._sparse(q) if spec.sparse else self._dense(q)

    def _dense(self, q: Tensor) -> Callable[[Tensor], Any]:
        case, spec, library = self.case, self.case.spec, self.library
        q = q.view(len(case.requests), case.max_seqlen_q, *q.shape[1:])
        both: dict[str, Any] = {
            "block_table": case.block_table,
            "cache_seqlens": case.seqused_k,
            "head_dim_v": spec.head_size_v,
            "softmax_scale": self.scale,
            "causal": True,
        }
        if not spec.format.quantised:
            schedule, _ = library.get_mla_metadata()
            return partial(
                library.flash_mla_with_kvcache, q, tile_scheduler_metadata=schedule, **both
            )
        self.tolerance = FP8_TOLERANCE
        tiles, splits = library.get_mla_metadata_dense_fp8(
            case.seqused_k, case.max_seqlen_q * spec.num_heads, 1
        )
        return partial(
            library.flash_mla_with_kvcache_fp8,
            q.to(spec.kv_dtype),
            tile_scheduler_metadata=tiles,
            num_splits=splits,
            descale_q=case.unit_scale,
            descale_k=case.unit_scale,
            **both,
        )

    def _sparse(self, q: Tensor) -> Callable[[Tensor], Any]:
        case, spec, library = self.case, self.case.spec, self.library
        q = torch.nn.functional.pad(q, (0, 0, 0, -spec.num_heads % self._SPARSE_HEADS))
        if spec.format is not DS_MLA:
            lists = case.block_table.unsqueeze(1)
            return lambda rows: library.flash_mla_sparse_fwd(
                q, rows.flatten(0, 1), lists, self.scale, topk_length=case.seqused_k
            )
        batch = 1 if spec.num_heads < self._FEW_HEADS else len(case.workload.requests)
        schedule, _ = library.get_mla_metadata()
        return partial(
            library.flash_mla_with_kvcache,
            q.view(batch, -1, *q.shape[1:]),
            block_table=None,
            cache_seqlens=None,
            head_dim_v=spec.head_size_v,
            tile_scheduler_metadata=schedule,
            softmax_scale=self.scale,
            is_fp8_kvcache=True,
            indices=case.block_table.view(batch, -1, case.max_seqlen_k),
        )

    def call(self, cache: Cache) -> None:
        out = self.attend(_rows(cache))[0]
        self.out = out.flatten(0, -3)[:, : self.case.spec.num_heads]


def _rows(cache: Cache) -> Tensor:
    """What `v` and then `k` are views of, as (pages, block size, 1, row)."""
    *outer, width = cache.v.shape
    return cache.v.as_strided((*outer, width + cache.k.shape[-1]), cache.v.stride())
