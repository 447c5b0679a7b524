"""The attention kernels that come with vLLM, called as its backends call them."""

from collections.abc import Callable
from typing import Any

import torch

from ...core.spec import AttentionSpec
from .case import Cache, Case
from .contender import FP8_TOLERANCE, Contender, Unsupported
from .names import CASCADE, FA2, FA3, FA4, TRITON


def step_arguments(case: Case) -> dict[str, Any]:
    return {
        "cu_seqlens_q": case.cu_seqlens_q,
        "max_seqlen_q": case.max_seqlen_q,
        "seqused_k": case.seqused_k,
        "max_seqlen_k": case.max_seqlen_k,
        "block_table": case.block_table,
        "softmax_scale": case.spec.depth**-0.5,
        "causal": True,
    }


class FlashLibrary:
    """vLLM's FlashAttention, if it has this version for this GPU."""

    def __init__(self, version: int) -> None:
        from vllm import vllm_flash_attn

        if reason := vllm_flash_attn.fa_version_unsupported_reason(version):
            raise Unsupported(reason)
        self.attend: Callable[..., Any] = vllm_flash_attn.flash_attn_varlen_func
        self._schedule = vllm_flash_attn.get_scheduler_metadata

    def plan(self, spec: AttentionSpec, arguments: dict[str, Any], **others: Any) -> None:
        """Add a schedule to a call's `arguments`."""
        arguments["scheduler_metadata"] = self._schedule(
            batch_size=arguments["seqused_k"].shape[0],
            max_seqlen_q=arguments["max_seqlen_q"],
            max_seqlen_k=arguments["max_seqlen_k"],
            num_heads_q=spec.num_heads,
            num_heads_kv=spec.num_kv_heads,
            headdim=spec.head_size,
            cache_seqlens=arguments["seqused_k"],
            qkv_dtype=spec.kv_dtype,
            cu_seqlens_q=arguments["cu_seqlens_q"],
            page_size=spec.block_size,
            causal=arguments["causal"],
            num_splits=arguments["num_splits"],
            **others,
        )


class _VllmKernel(Contender):
    """These kernels take FP8 queries over an FP8 cache, and share these arguments."""

    def __init__(self, case: Case) -> None:
        spec = case.spec
        if spec.kv_dtype not in (spec.dtype, torch.float8_e4m3fn):
            raise Unsupported("takes only 16-bit and FP8 E4M3 caches")
        if spec.head_size != spec.head_size_v:
            raise Unsupported("is timed only with keys and values of one size")
        super().__init__(case)
        self.fp8 = spec.kv_dtype != spec.dtype
        if self.fp8:
            self.tolerance = FP8_TOLERANCE
        left = spec.window[0]
        self.window = (left, 0 if left >= 0 else -1)
        self.descale = case.unit_scale.expand(len(case.requests), spec.num_kv_heads)
        self.arguments = step_arguments(case) | {
            "q": case.q.to(spec.kv_dtype),
            "out": self.out,
            "window_size": self.window,
            "softcap": 0.0,
            "k_descale": self.descale,
            "v_descale": self.descale,
        }
        self.attend: Callable[..., Any]

    def call(self, cache: Cache) -> None:
        self.attend(k=cache.k, v=cache.v, **self.arguments)


class _FlashAttention(_VllmKernel):
    def __init__(self, case: Case, version: int) -> None:
        super().__init__(case)
        self.library = FlashLibrary(version)
        self.attend = self.library.attend
        self.arguments |= {"fa_version": version, "s_aux": case.sinks}


def check_fa2_serves(case: Case) -> None:
    spec = case.spec
    if spec.format.quantised or spec.sinks:
        raise Unsupported("takes no quantised cache and no sinks")
    if not spec.head_size == spec.head_size_v <= 256:
        raise Unsupported("takes keys and values of one size, up to 256")


class FlashAttention2(_FlashAttention):
    """What vLLM picks on an A100 or a consumer card."""

    name = FA2

    def __init__(self, case: Case) -> None:
        check_fa2_serves(case)
        super().__init__(case, 2)
        self.arguments["num_splits"] = 1 if case.spec.batch_invariant else 0


class FlashAttention3(_FlashAttention):
    name, plans = FA3, True

    def __init__(self, case: Case) -> None:
        if case.spec.head_size > 256:
            raise Unsupported("takes head sizes up to 256")
        super().__init__(case, 3)
        # vLLM bounds the splits of the steps that it captures, and leaves the others free.
        num_splits = 32 if case.workload.tokens <= 512 else 0
        if case.spec.batch_invariant:
            num_splits = 1
        self.arguments |= {"num_splits": num_splits, "q_descale": self.descale}

    def plan(self) -> None:
        self.library.plan(self.case.spec, self.arguments, window_size=self.window)


class Cascade(FlashAttention3):
    """FlashAttention-3, told of the prefix that the whole batch has: two calls and a merge."""

    name = CASCADE

    def __init__(self, case: Case) -> None:
        common, tokens = case.workload.common_prefix, case.workload.tokens
        if not common:
            raise Unsupported("needs a prefix that the whole batch has")
        super().__init__(case)
        from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

        self.merge = merge_attn_states
        both = self.arguments | {"return_softmax_lse": True}
        # All queries as one request. The sinks count once, here.
        prefix = both | {
            "out": torch.empty_like(self.out),
            "cu_seqlens_q": case.cu_seqlens_q.new_tensor([0, tokens]),
            "max_seqlen_q": tokens,
            "seqused_k": case.seqused_k.new_tensor([common]),
            "max_seqlen_k": common,
            "block_table": case.block_table[:1],
            "causal": False,
            **dict.fromkeys(("q_descale", "k_descale", "v_descale"), self.descale[:1]),
        }
        own = both | {
            "out": torch.empty_like(self.out),
            "seqused_k": case.seqused_k - common,
            "max_seqlen_k": case.max_seqlen_k - common,
            "block_table": case.block_table[:, common // case.block_size :],
            "s_aux": None,
        }
        self.parts = prefix, own

    def plan(self) -> None:
        for part in self.parts:
            self.library.plan(self.case.spec, part, window_size=self.window)

    def call(self, cache: Cache) -> None:
        prefix, own = (self.attend(k=cache.k, v=cache.v, **part) for part in self.parts)
        self.merge(self.out, *prefix, *own)


class FlashAttention4(_FlashAttention):
    """vLLM gives it no schedule, no bound on its splits, and no scales where they are 1."""

    name = FA4

    def __init__(self, case: Case) -> None:
        if case.spec.batch_invariant:
            raise Unsupported("is not batch invariant")
        super().__init__(case, 4)
        from vllm.utils.torch_utils import canonicalize_singleton_dim_strides

        self.restride = canonicalize_singleton_dim_strides
        self.arguments |= {"num_splits": 0, "k_descale": None, "v_descale": None}
        if case.spec.head_size == 512:  # Here alone, queries stay 16-bit over an FP8 cache.
            self.arguments["q"] = case.q

    def call(self, cache: Cache) -> None:
        self.attend(k=self.restride(cache.k), v=self.restride(cache.v), **self.arguments)


class Triton(_VllmKernel):
    name = TRITON

    # vLLM's backend splits keys into 16 segments while a grid would have up to 128 blocks.
    _SEGMENTS, _GRID = 16, 128

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        from vllm.v1.attention.ops.triton_unified_attention import (
            MAX_3D_QUERY_LEN,
            unified_attention,
        )
        from vllm.v1.kv_cache_interface import KVQuantMode

        self.attend = unified_attention
        spec = case.spec
        threshold = max(1, self._GRID // spec.num_kv_heads)
        partial = (threshold * MAX_3D_QUERY_LEN, spec.num_heads, self._SEGMENTS)
        padded_size = 1 << (spec.head_size - 1).bit_length()
        self.arguments |= {
            "q_descale": case.unit_scale if self.fp8 else None,
            "kv_quant_mode": KVQuantMode.FP8_PER_TENSOR if self.fp8 else KVQuantMode.NONE,
            "sinks": case.sinks,
            "seq_threshold_3D": threshold,
            "num_par_softmax_segments": self._SEGMENTS,
            "softmax_segm_output": torch.empty(*partial, padded_size, device=case.place),
            "softmax_segm_max": torch.empty(partial, device=case.place),
            "softmax_segm_expsum": torch.empty(partial, device=case.place),
        }
