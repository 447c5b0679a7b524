"""The tensors of one cache write."""

import torch

from ..call import Write
from ..spec import MAX_LENGTH, QUERY_DTYPES, AttentionSpec
from .batch import check_page_limit
from .cache import check_kv, check_kv_alignment, check_kv_rank, spec_of
from .tensors import (
    check_aligned,
    check_factor,
    check_rank,
    check_shape,
    check_tensor,
    check_writable,
)


def check_write(write: Write) -> AttentionSpec:
    """Returns the spec that the caches imply. `writer_for` has checked the key's rank."""
    check_rank("slot_mapping", write.slot_mapping, "tokens")
    tokens, dtype, place = write.key.shape[0], write.key.dtype, write.key.device
    if dtype not in QUERY_DTYPES:
        raise ValueError(f"key is {dtype}; allowed are {QUERY_DTYPES}")
    names, caches = ("key_cache", "value_cache"), (write.key_cache, write.value_cache)
    check_kv_rank(names, *caches, paged=True)
    heads = write.key_cache.shape[2]
    views = write.block_scales
    spec = spec_of(names, *caches, paged=True, num_heads=heads, dtype=dtype, block_scales=views)
    check_kv(spec, names, *caches, views, place)
    for name, cache in zip(names, caches, strict=True):
        check_writable(name, cache)
    for side, scales in enumerate(views or ()):
        check_writable(f"block_scales[{side}]", scales)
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
    check_page_limit(write.page_limit, place)
    return spec


def check_write_alignment(write: Write) -> None:
    check_aligned("key", write.key, 0)
    check_aligned("value", write.value, 0)
    caches = write.key_cache, write.value_cache
    check_kv_alignment(("key_cache", "value_cache"), *caches, write.block_scales)
