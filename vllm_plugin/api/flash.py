"""The two functions of `vllm.vllm_flash_attn`, with the same arguments and meaning."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..core import checks, scalars, views
from ..core.call import Batch
from ..core.spec import (
    FP8_DTYPES,
    MAX_LENGTH,
    MAX_REQUESTS,
    QUERY_DTYPES,
    AttentionSpec,
    check_head_size,
    check_kv_dtype,
    format_of,
)
from . import varlen
from .gradients import refusing_gradients


def _refuse(**unsupported: bool) -> None:
    for name, given in unsupported.items():
        if given:
            raise NotImplementedError(f"Quire does not support {name}; leave it at its default")


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    *,
    block_table: Tensor | None = None,
) -> Tensor:
    """Plan a step once, for `flash_attn_varlen_func` to reuse in every layer.

    A call that the result does not fit plans for itself. Make it again whenever lengths change.
    `block_table` is Quire's own argument: with it, shared prefixes are read once.
    """
    _refuse(
        cu_seqlens_k_new=cu_seqlens_k_new is not None,
        cache_leftpad=cache_leftpad is not None,
        max_seqlen_k_new=max_seqlen_k_new != 0,
        pack_gqa=pack_gqa is not None,
    )
    if torch.compiler.is_compiling():
        return cache_seqlens.new_empty(0)
    batch_size = scalars.count("batch_size", batch_size, MAX_REQUESTS)
    max_seqlen_q = scalars.count("max_seqlen_q", max_seqlen_q, MAX_LENGTH)
    scalars.count("max_seqlen_k", max_seqlen_k, MAX_LENGTH)
    num_splits = scalars.count("num_splits", num_splits)
    sm_margin = scalars.count("sm_margin", sm_margin)
    dtype = qkv_dtype if qkv_dtype in QUERY_DTYPES else torch.bfloat16
    check_kv_dtype("qkv_dtype", qkv_dtype, dtype)
    headdim_v = headdim if headdim_v is None else headdim_v
    for name, size in (("headdim", headdim), ("headdim_v", headdim_v)):
        check_head_size(name, scalars.integer(name, size), format_of(qkv_dtype))
    checks.check_rank("cache_seqlens", cache_seqlens, "requests")
    place = cache_seqlens.device
    checks.check_tensor("cache_seqlens", cache_seqlens, (batch_size,), torch.int32, place)
    if cu_seqlens_q is None:
        cu_seqlens_q = torch.arange(batch_size + 1, dtype=torch.int32, device=place) * max_seqlen_q
    checks.check_tensor("cu_seqlens_q", cu_seqlens_q, (batch_size + 1,), torch.int32, place)
    spec = AttentionSpec(
        num_heads=num_heads_q,
        num_kv_heads=num_heads_kv,
        head_size=headdim,
        head_size_v=headdim_v,
        dtype=dtype,
        kv_dtype=qkv_dtype,
        block_size=page_size,
        causal=causal,
        window=scalars.window("window_size", window_size),
    )
    paged = page_size is not None
    batch = Batch(
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=cache_seqlens if paged else None,
        cu_seqlens_k=None if paged else pad(cache_seqlens.cumsum(0, dtype=torch.int32), (1, 0)),
        block_table=block_table,
    )
    return varlen.schedule_step(spec, batch, max_seqlen_k, num_splits, sm_margin)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    max_seqlen_q: int,
    cu_seqlens_q: Tensor,
    max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    q_v: Tensor | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = None,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    return_softmax_lse: bool = False,
    out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    output_scale: Tensor | None = None,
    fa_version: int = 2,
    s_aux: Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
    mask_mod: object = None,
    block_sparse_tensors: object = None,
    aux_tensors: object = None,
    aux_tensor_leading_dims: object = None,
    dynamic_causal: Tensor | None = None,
    gather_kv_indices: Tensor | None = None,
    gather_kv_valid_length: Tensor | None = None,
    *,
    block_scales: tuple[Tensor, ...] | None = None,
    validate: bool | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention over a batch of requests. Returns the output, and the LSE if it is asked for.

    Every feature is there under each `fa_version`, and results are always deterministic.
    `block_scales` (of `cache_views`) and `validate` are Quire's own arguments.
    """
    _refuse(
        dropout_p=dropout_p != 0,
        return_attn_probs=return_attn_probs,
        output_scale=output_scale is not None,
        cp_world_size=cp_world_size != 1,
        cp_rank=cp_rank != 0,
        cp_tot_seqused_k=cp_tot_seqused_k is not None,
        mask_mod=mask_mod is not None,
        block_sparse_tensors=block_sparse_tensors is not None,
        aux_tensors=aux_tensors is not None,
        aux_tensor_leading_dims=aux_tensor_leading_dims is not None,
        dynamic_causal=dynamic_causal is not None,
        gather_kv_indices=gather_kv_indices is not None,
        gather_kv_valid_length=gather_kv_valid_length is not None,
    )
    if fa_version not in (2, 3, 4):
        raise ValueError(f"fa_version is {fa_version}; it must be 2, 3 or 4")
    checks.check_rank("q", q, "tokens", "heads", "head size")
    checks.check_tokens("q", q.shape[0])
    dtype, window = q.dtype, scalars.window("window_size", window_size)
    if dtype in FP8_DTYPES:
        unquantised = [t.dtype for t in (out, k) if t is not None and t.dtype.itemsize > 1]
        dtype = unquantised[0] if unquantised else torch.bfloat16
    elif dtype not in QUERY_DTYPES:
        raise ValueError(f"q is {dtype}; allowed are {QUERY_DTYPES + FP8_DTYPES}")

    if torch.compiler.is_compiling():
        from . import ops

        max_seqlen_q = scalars.integer("max_seqlen_q", max_seqlen_q)
        max_seqlen_k = scalars.integer("max_seqlen_k", max_seqlen_k)
        softcap = scalars.real("softcap", softcap)
        kv_format = views.carried(block_scales)
        if out is None:
            check_kv_dtype("v", v.dtype, dtype)
            size = format_of(v.dtype, q_v is not None, kv_format).head_size(v.shape[-1], 1)
            out = q.new_empty((q.shape[0], q.shape[1], size), dtype=dtype)
        traced_lse = ops.attention(
            *(q, q_v, k, v, out, max_seqlen_q, cu_seqlens_q, max_seqlen_k, cu_seqlens_k),
            *(seqused_k, block_table, softmax_scale, causal, window, softcap, alibi_slopes, s_aux),
            *(q_descale, k_descale, v_descale, list(block_scales or ()), kv_format),
            *(return_softmax_lse, num_splits, validate),
        )
        return (out, traced_lse) if return_softmax_lse else out

    # As in torch's own functions, an `out` takes no part in autograd.
    tracked = (q, k, v, q_v, s_aux, alibi_slopes) if out is None else ()
    batch = Batch(
        cu_seqlens_q=cu_seqlens_q,
        max_seqlen_q=max_seqlen_q,
        seqused_k=seqused_k,
        cu_seqlens_k=cu_seqlens_k,
        block_table=block_table,
    )
    out, lse = varlen.attend(
        q,
        k,
        v,
        batch,
        q_v=q_v,
        dtype=dtype,
        window=window,
        scheduler_metadata=scheduler_metadata,
        block_scales=block_scales,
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
    out = refusing_gradients(out, *tracked)
    return out if lse is None else (out, refusing_gradients(lse, *tracked))
