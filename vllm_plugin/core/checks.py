"""Host checks of shapes, dtypes, devices, strides and limits. None reads a tensor's values.

They run in every call, so a message is only built once a check has failed.
"""

import math
from functools import lru_cache

import torch
from torch import Tensor

from . import overlap, settings
from .call import ALIGNMENT, Batch, Call, Write
from .spec import (
    MAX_LENGTH,
    MAX_REQUESTS,
    QUERY_DTYPES,
    AttentionSpec,
    check_head_size,
    check_kv_dtype,
    format_of,
)

_SCALE_ALIGNMENT = 4
_MAX_TOKEN_STRIDE = 1 << 31  # Bytes.

_cached_spec = lru_cache(maxsize=256)(AttentionSpec)


def check_rank(name: str, tensor: Tensor, *axes: str) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.dim() != len(axes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be ({', '.join(axes)})")


def check_shape(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device
) -> None:
    _check_kind(name, tensor, dtype, place)
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; it must be {shape}")


def check_tensor(
    name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, place: torch.device
) -> None:
    """As `check_shape`, and each row is dense."""
    check_shape(name, tensor, shape, dtype, place)
    if tensor.stride()[-1] != 1 and shape[-1] > 1 and tensor.numel():
        raise ValueError(f"{name} has strides {tensor.stride()}; the last must be 1")


def _check_kind(name: str, tensor: Tensor, dtype: torch.dtype, place: torch.device) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; it must be a tensor")
    if tensor.dtype != dtype:
        raise ValueError(f"{name} is {tensor.dtype}; it must be {dtype}")
    if tensor.device != place:
        raise ValueError(f"{name} is on {tensor.device}; it must be on {place} with the others")


def check_factor(
    name: str, tensor: Tensor | None, shape: tuple[int, ...], place: torch.device
) -> None:
    if tensor is None:
        return
    _check_kind(name, tensor, torch.float32, place)
    given = tensor.shape
    if given != shape and (
        len(given) > len(shape)
        or any(have not in (1, want) for have, want in zip(given[::-1], shape[::-1], strict=False))
    ):
        raise ValueError(f"{name} has shape {tuple(given)}; it must broadcast to {shape}")


def _check_aligned(name: str, tensor: Tensor, token_axis: int, alignment: int = ALIGNMENT) -> None:
    """What kernels need beyond the fallback. The stride of a size-1 dimension is never used."""
    shape, strides, itemsize = tensor.shape, tensor.stride(), tensor.itemsize
    if offset := tensor.data_ptr() % alignment:
        raise ValueError(f"{name} starts {offset} bytes past a multiple of {alignment}; align it")
    for axis in range(len(strides) - 1):
        if strides[axis] * itemsize % alignment and shape[axis] > 1:
            raise ValueError(
                f"{name} has strides {strides}; all but the last must be multiples of "
                f"{alignment // itemsize} ({alignment} bytes)"
            )
    if strides[token_axis] * itemsize >= _MAX_TOKEN_STRIDE and shape[token_axis] > 1:
        raise ValueError(f"{name} has strides {strides}; tokens must be under 2 GiB apart")


def spec_of(
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    *,
    paged: bool,
    num_heads: int,
    dtype: torch.dtype,
    causal: bool = True,
    window: tuple[int, int] = (-1, -1),
    sinks: bool = False,
    lse: bool = False,
    latent: bool = False,
) -> AttentionSpec:
    """The spec that keys and values imply, for the functions that are not given one."""
    _check_kv_rank(names, k, v, paged)
    check_kv_dtype(names[0], k.dtype, dtype)
    shape, format = k.shape, format_of(k.dtype, latent)
    size, size_v = format.head_size(shape[-1], 0), format.head_size(v.shape[-1], 1)
    check_head_size(f"{names[0]}'s head size", size, format)
    check_head_size(f"{names[1]}'s head size", size_v, format)
    return _cached_spec(
        num_heads=num_heads,
        num_kv_heads=shape[-2],
        head_size=size,
        head_size_v=size_v,
        dtype=dtype,
        kv_dtype=k.dtype,
        block_size=shape[1] if paged else None,
        causal=causal,
        window=window,
        sinks=sinks,
        lse=lse,
        latent=latent,
        batch_invariant=settings.switch("VLLM_BATCH_INVARIANT"),
    )


def _check_kv_rank(names: tuple[str, str], k: Tensor, v: Tensor, paged: bool) -> None:
    tokens = ("pages", "block size") if paged else ("keys",)
    check_rank(names[0], k, *tokens, "KV heads", "head size")
    check_rank(names[1], v, *tokens, "KV heads", "head size")


def _check_kv(
    spec: AttentionSpec,
    names: tuple[str, str],
    k: Tensor,
    v: Tensor,
    block_scales: tuple[Tensor, ...] | None,
    place: torch.device,
) -> None:
    tokens = (k.shape[0], spec.block_size) if spec.block_size else (k.shape[0],)
    outer = (*tokens, spec.num_kv_heads)
    format, sizes = spec.format, (spec.head_size, spec.head_size_v)
    for side, stored in enumerate((k, v)):
        shape = (*outer, format.data_width(sizes[side], side))
        check_tensor(names[side], stored, shape, spec.kv_dtype, place)
    if block_scales is None:
        if format.scale_block:
            raise ValueError(
                f"{names[0]} is {k.dtype}, which means {format.name.upper()} and needs "
                "block_scales; view an FP8 cache as its float8 dtype"
            )
        return
    if not format.scale_block:
        raise ValueError(f"block_scales are given, but {names[0]} is {k.dtype}, which has none")
    if len(block_scales) != 2 + format.anchored:
        raise ValueError(
            f"block_scales has {len(block_scales)} tensors, but {names[0]} is {k.dtype}, which "
            f"means {format.name.upper()}: pass the {2 + format.anchored} of {format.name}_views"
        )
    if format.anchored:
        shape = (k.shape[0], 1, spec.num_kv_heads, spec.head_size)
        check_tensor("block_scales[2]", block_scales[2], shape, torch.float16, place)
    for side, size in enumerate(sizes):
        shape = (*outer, format.scale_width(size))
        check_tensor(f"block_scales[{side}]", block_scales[side], shape, torch.uint8, place)


def anchored_parts(
    factors: Tensor, scales: Tensor, anchors: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """An anchored page's int8 parts, in their own dtypes. Traced, they stay int8 until an op gets
    them: torch.compile would copy a cache that is written in several dtypes."""
    if torch.compiler.is_compiling():
        return factors, scales, anchors
    return factors.view(torch.uint8), scales.view(torch.uint8), anchors.view(torch.float16)


def scale_bytes(block_scales: tuple[Tensor, ...] | None) -> tuple[Tensor, ...] | None:
    """Block scales as bytes. vLLM and FlashInfer type them as float8_e4m3fn."""
    if block_scales is None:
        return None
    if len(block_scales) not in (2, 3) or not all(isinstance(s, Tensor) for s in block_scales):
        raise TypeError(
            "block_scales must be a pair of tensors, for keys and for values, and then any anchors"
        )
    if len(block_scales) == 3 and all(s.dtype == torch.int8 for s in block_scales):
        return anchored_parts(*block_scales)
    if torch.compiler.is_compiling():  # The ops view them, for the same reason.
        return tuple(block_scales)
    return tuple(s.view(torch.uint8) if s.dtype == torch.float8_e4m3fn else s for s in block_scales)


def check_batch(spec: AttentionSpec, batch: Batch) -> None:
    check_rank("cu_seqlens_q", batch.cu_seqlens_q, "requests + 1")
    size, place = batch.size, batch.cu_seqlens_q.device
    if not 0 <= size <= MAX_REQUESTS:
        raise ValueError(
            f"cu_seqlens_q has {size + 1} offsets; it must have one more than there are "
            f"requests, which are at most {MAX_REQUESTS}"
        )
    check_tensor("cu_seqlens_q", batch.cu_seqlens_q, (size + 1,), torch.int32, place)
    if spec.block_size is None:
        if batch.cu_seqlens_k is None or batch.seqused_k is not None:
            raise ValueError("keys without a block_table need cu_seqlens_k, and no seqused_k")
        check_tensor("cu_seqlens_k", batch.cu_seqlens_k, (size + 1,), torch.int32, place)
    else:
        if batch.seqused_k is None or batch.cu_seqlens_k is not None:
            raise ValueError("paged keys need seqused_k, and no cu_seqlens_k")
        check_tensor("seqused_k", batch.seqused_k, (size,), torch.int32, place)
    if batch.block_table is not None:
        if spec.block_size is None:
            raise ValueError("block_table is given, but block_size is None")
        _check_table(batch.block_table, size, place)
    _check_page_limit(batch.page_limit, place)
    if batch.key_counts is not None:
        check_tensor("key_counts", batch.key_counts, (2,), torch.int64, place)


def _check_table(table: Tensor, requests: int, place: torch.device) -> None:
    check_rank("block_table", table, "requests", "pages per request")
    rows, columns = table.shape
    check_tensor("block_table", table, (max(rows, requests), columns), torch.int32, place)


def _check_page_limit(limit: Tensor | None, place: torch.device) -> None:
    if limit is not None:
        check_shape("page_limit", limit, (1,), torch.int32, place)


def check_workspace(workspace: Tensor, size: int, place: torch.device) -> None:
    check_rank("workspace", workspace, "bytes")
    check_tensor("workspace", workspace, (workspace.shape[0],), torch.uint8, place)
    _check_aligned("workspace", workspace, 0)
    if workspace.shape[0] < size:
        raise ValueError(
            f"workspace has {workspace.shape[0]} bytes, and this step needs {size}; "
            "size it with workspace_bytes"
        )


def check_tokens(name: str, tokens: int) -> None:
    """Before anything of that size is allocated."""
    if tokens > MAX_LENGTH:
        raise ValueError(f"{name} has {tokens} tokens; at most {MAX_LENGTH} are allowed")


def check_call(spec: AttentionSpec, batch: Batch, call: Call) -> None:
    place, requests = batch.cu_seqlens_q.device, batch.size
    tokens, heads = call.q.shape[0], spec.num_heads
    check_tensor("q", call.q, (tokens, heads, spec.head_size), spec.dtype, place)
    check_factor("output_scale", call.output_scale, (1,), place)
    written = spec.dtype if call.output_scale is None else torch.float8_e4m3fn
    check_tensor("out", call.out, (tokens, heads, spec.head_size_v), written, place)
    _check_writable("out", call.out)
    if spec.latent != (call.q_v is not None):
        raise ValueError(
            f"q_v is {'missing' if spec.latent else 'given'}, but the plan's spec has "
            f"latent={spec.latent}"
        )
    if call.q_v is not None:
        check_tensor("q_v", call.q_v, (tokens, heads, spec.head_size_v), spec.dtype, place)
    for name in ("alibi_slopes", "key_ranges") if spec.sparse else ():
        if getattr(call, name) is not None:
            raise ValueError(f"{name} are given, but a sparse layer's keys have no positions")
    if call.key_ranges is not None:
        check_shape("key_ranges", call.key_ranges, (tokens, 2, 2), torch.int32, place)
        if not call.key_ranges.is_contiguous():
            raise ValueError(f"key_ranges has strides {call.key_ranges.stride()}; it must be dense")

    paged, table = spec.block_size is not None, call.block_table
    if paged != (table is not None):
        raise ValueError(
            f"block_table is {'missing' if paged else 'given'}, but block_size is {spec.block_size}"
        )
    _check_kv_rank(("k", "v"), call.k, call.v, paged)
    _check_kv(spec, ("k", "v"), call.k, call.v, call.block_scales, place)
    if call.k.shape[0] >= 1 << 31:
        raise ValueError(f"k has {call.k.shape[0]} rows; int32 indices reach fewer than 2^31")
    if table is not None:
        _check_table(table, requests, place)

    if not 0 < call.softmax_scale < math.inf:
        raise ValueError(f"softmax_scale is {call.softmax_scale}; it must be finite and above 0")
    if not 0 <= call.softcap < math.inf:
        raise ValueError(f"softcap is {call.softcap}; it must be finite")
    if call.sinks is not None:
        if not spec.sinks:
            raise ValueError("sinks are given, but the plan's spec has sinks=False")
        wide = getattr(call.sinks, "dtype", None) == torch.float32
        check_tensor("sinks", call.sinks, (heads,), torch.float32 if wide else spec.dtype, place)
    check_factor("alibi_slopes", call.alibi_slopes, (requests, heads), place)
    per_head = (requests, spec.num_kv_heads)
    check_factor("q_descale", call.q_descale, per_head, place)
    check_factor("k_descale", call.k_descale, per_head, place)
    check_factor("v_descale", call.v_descale, per_head, place)


def _check_writable(name: str, tensor: Tensor) -> None:
    if overlap.repeats(overlap.footprint(tensor)):
        raise ValueError(
            f"{name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}, so it "
            "overlaps itself and cannot be written"
        )


class OutputGuard:
    """Keeps `out` off the inputs, in calls of one layout. This alone depends on addresses."""

    def __init__(self, call: Call) -> None:
        self._out = overlap.footprint(call.out)
        inputs = {name: getattr(call, name) for name in ("q", "q_v", "k", "v")}
        self._inputs = [(name, overlap.footprint(x)) for name, x in inputs.items() if x is not None]

    def check(self, call: Call) -> None:
        out, address = self._out, call.out.data_ptr()
        for name, other in self._inputs:
            distance = getattr(call, name).data_ptr() - address
            if -other.extent < distance < out.extent and overlap.meet(out, other, distance):
                raise ValueError(
                    f"out overlaps {name}; it must be q itself, or share no memory with any input"
                )


def check_call_alignment(call: Call) -> None:
    _check_aligned("q", call.q, 0)
    if call.q_v is not None:
        _check_aligned("q_v", call.q_v, 0)
    _check_aligned("out", call.out, 0, 8 * call.out.itemsize)
    if call.key_ranges is not None:
        _check_aligned("key_ranges", call.key_ranges.flatten(1), 0)
    _check_aligned("k", call.k, -3)
    _check_aligned("v", call.v, -3)
    _check_scale_alignment(call.block_scales)


def check_write(write: Write) -> AttentionSpec:
    """Returns the spec that the caches imply."""
    check_rank("key", write.key, "tokens", "KV heads", "head size")
    check_rank("slot_mapping", write.slot_mapping, "tokens")
    tokens, dtype, place = write.key.shape[0], write.key.dtype, write.key.device
    if dtype not in QUERY_DTYPES:
        raise ValueError(f"key is {dtype}; allowed are {QUERY_DTYPES}")
    names, caches = ("key_cache", "value_cache"), (write.key_cache, write.value_cache)
    _check_kv_rank(names, *caches, paged=True)
    heads = write.key_cache.shape[2]
    spec = spec_of(names, *caches, paged=True, num_heads=heads, dtype=dtype)
    _check_kv(spec, names, *caches, write.block_scales, place)
    for name, cache in zip(names, caches, strict=True):
        _check_writable(name, cache)
    for side, scales in enumerate(write.block_scales or ()):
        _check_writable(f"block_scales[{side}]", scales)
    check_tensor("key", write.key, (tokens, heads, spec.head_size), dtype, place)
    check_tensor("value", write.value, (tokens, heads, spec.head_size_v), dtype, place)
    slots = write.slot_mapping.shape[0]
    if slots > min(tokens, MAX_LENGTH):
        raise ValueError(
            f"slot_mapping has {slots} slots; allowed are one for each of key's {tokens} tokens, "
            f"up to {MAX_LENGTH}"
        )
    index = torch.int32 if write.slot_mapping.dtype == torch.int32 else torch.int64
    check_tensor("slot_mapping", write.slot_mapping, (slots,), index, place)
    if write.saturated is not None:
        check_shape("saturated", write.saturated, (1,), torch.int64, place)
    check_factor("k_scale", write.k_scale, (heads,), place)
    check_factor("v_scale", write.v_scale, (heads,), place)
    _check_page_limit(write.page_limit, place)
    return spec


def check_write_alignment(write: Write) -> None:
    _check_aligned("key", write.key, 0)
    _check_aligned("value", write.value, 0)
    _check_aligned("key_cache", write.key_cache, 1)
    _check_aligned("value_cache", write.value_cache, 1)
    _check_scale_alignment(write.block_scales)


def _check_scale_alignment(block_scales: tuple[Tensor, ...] | None) -> None:
    for i, tensor in enumerate(block_scales or ()):
        _check_aligned(f"block_scales[{i}]", tensor, -3, _SCALE_ALIGNMENT if i < 2 else ALIGNMENT)
