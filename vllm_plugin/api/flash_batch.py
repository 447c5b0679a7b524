"""`flash_attn_func` of flash-attn 2, with the same arguments and meaning."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import rectangular
from .gradients import refusing_gradients


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Tensor | tuple[Tensor, Tensor, Tensor]:
    """Attention over tensors of (batch, tokens, heads, head size). It is always deterministic.

    With `return_attn_probs` it returns the output, the LSE and an empty tensor, as flash-attn
    does without dropout.
    """
    rectangular.check_inputs(q, ("k", "v"), k, v)
    if k.shape[0] != q.shape[0]:
        raise ValueError(f"k has a batch of {k.shape[0]}; it must have q's {q.shape[0]}")
    with torch.no_grad():
        out, lse = rectangular.attend_rows(
            q,
            k,
            v,
            dropout_p=dropout_p,
            softmax_scale=softmax_scale,
            causal=causal,
            window_size=window_size,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            return_softmax_lse=return_attn_probs,
        )
    out = refusing_gradients(out, q, k, v, alibi_slopes)
    if lse is None:
        return out
    return out, refusing_gradients(lse, q, k, alibi_slopes), q.new_empty(0)
