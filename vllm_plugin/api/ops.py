"""The public functions as `torch.library` ops, which torch.compile keeps whole.

Only a traced call imports this file: an eager one does not pay for the dispatcher.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core import views
from ..core.call import Batch, Write
from ..runtime.writer import writer_for
from . import varlen


@torch.library.custom_op("quire::attention", mutates_args=("out",))
def attention(
    q: Tensor,
    q_v: Tensor | None,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None,
    seqused_k: Tensor | None,
    block_table: Tensor | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
    s_aux: Tensor | None,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    block_scales: list[Tensor],
    kv_format: str | None,
    return_softmax_lse: bool,
    num_splits: int,
    validate: bool | None,
) -> Tensor:
    """Fills `out`, and returns the LSE, which is empty unless it is asked for."""
    batch = Batch(
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=seqused_k,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
    )
    _, lse = varlen.attend(
        q,
        k,
        v,
        batch,
        q_v=q_v,
        dtype=out.dtype if q.itemsize == 1 else q.dtype,
        window=(window_size[0], window_size[1]),
        scheduler_metadata=None,
        block_scales=views.named(block_scales or None, k, kv_format),
        max_seqlen_k=max_seqlen_k,
        causal=causal,
        return_softmax_lse=return_softmax_lse,
        num_splits=num_splits,
        out=out,
        softmax_scale=softmax_scale,
        softcap=softcap,
        alibi_slopes=alibi_slopes,
        sinks=s_aux,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        validate=validate,
    )
    return q.new_empty(0, dtype=torch.float32) if lse is None else lse


@attention.register_fake
def _(q: Tensor, *arguments: object) -> Tensor:
    *_, return_softmax_lse, _num_splits, _validate = arguments
    shape = (q.shape[1], q.shape[0]) if return_softmax_lse else (0,)
    return q.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op(
    "quire::write_kv_cache", mutates_args=("key_cache", "value_cache", "block_scales", "saturated")
)
def write_kv_cache(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    block_scales: list[Tensor],
    kv_format: str | None,
    validate: bool | None,
    page_limit: Tensor | None,
    saturated: Tensor | None,
) -> None:
    write = Write(
        *(key, value, key_cache, value_cache, slot_mapping),
        k_scale=k_scale,
        v_scale=v_scale,
        block_scales=views.named(block_scales or None, key_cache, kv_format),
        page_limit=page_limit,
        saturated=saturated,
    )
    writer_for(write)(write, validate)
