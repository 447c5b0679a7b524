"""Prompts of latent layers. vLLM expands their keys and values, so this is ordinary attention."""

from typing import Any, ClassVar, cast

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.v1.attention.backends.mla.prefill.base import MLAPrefillBackend
from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum

from ...api.attention import Plan, plan_attention, run_attention
from ...core.spec import QUERY_DTYPES, AttentionSpec
from .. import NAME


def prefer_quire(config: VllmConfig) -> None:
    """vLLM chooses the backend for prompts apart from the layer's. The user's choice stays."""
    if NAME not in MLAPrefillBackendEnum.__members__:
        MLAPrefillBackendEnum.register(NAME, f"{__name__}.{QuirePrefill.__name__}")
    if config.attention_config.mla_prefill_backend is None:
        config.attention_config.mla_prefill_backend = MLAPrefillBackendEnum[NAME]


def prompt_specs(heads: int, size: int, size_v: int, dtype: torch.dtype) -> list[AttentionSpec]:
    """For a step's new tokens, and for a chunk of their earlier context."""
    return [
        AttentionSpec(
            num_heads=heads,
            num_kv_heads=heads,
            head_size=size,
            head_size_v=size_v,
            dtype=dtype,
            kv_dtype=dtype,
            block_size=None,
            causal=causal,
            lse=True,
        )
        for causal in (True, False)
    ]


class QuirePrefill(MLAPrefillBackend):
    """No graph captures it, so a plan is made by the first layer that needs it."""

    supported_dtypes: ClassVar[list[torch.dtype]] = list(QUERY_DTYPES)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = self.qk_nope_head_dim + self.qk_rope_head_dim, self.v_head_dim
        dtype = cast(torch.dtype, self.vllm_config.model_config.dtype)
        self.specs = prompt_specs(self.num_heads, *sizes, dtype)
        self._new_tokens: Plan | None = None
        # Each plan has a workspace and a step any number of chunks, so only the last is kept.
        self._chunk: Plan | None = None

    @staticmethod
    def get_name() -> str:
        return NAME

    def supports_out(self) -> bool:
        return True

    def prepare_metadata(self, prefill_metadata: Any) -> None:
        super().prepare_metadata(prefill_metadata)
        self._new_tokens = self._chunk = None

    def run_prefill_new_tokens(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        return_softmax_lse: bool,
        out: Tensor | None = None,
        output_scale: Tensor | None = None,
    ) -> Tensor | tuple[Tensor, Tensor]:
        if output_scale is not None:
            raise NotImplementedError("Quire does not quantise its output")
        if self._new_tokens is None:
            step = self._prefill_metadata
            offsets = step.query_start_loc
            self._new_tokens = plan_attention(
                self.specs[0], offsets, step.max_query_len, cu_seqlens_k=offsets
            )
        out, lse = self._run(self._new_tokens, q, k, v, out)
        return (out, lse) if return_softmax_lse else out

    def run_prefill_context_chunk(
        self, chunk: Any, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        if self._chunk is None or self._chunk.batch.cu_seqlens_k is not chunk.cu_seq_lens:
            self._chunk = None
            self._chunk = plan_attention(
                self.specs[1],
                chunk.query_start_loc,
                chunk.max_query_len,
                cu_seqlens_k=chunk.cu_seq_lens,
            )
        return self._run(self._chunk, q, k, v, out)

    def _run(
        self, plan: Plan, q: Tensor, k: Tensor, v: Tensor, out: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = run_attention(plan, q, k, v, out=out, softmax_scale=self.scale)
        assert lse is not None
        return out, lse
