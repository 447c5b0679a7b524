"""Turns checked tensors into the strides and sizes of csrc/base/params.h.

Addresses are left out: they change from layer to layer, and are passed with each launch.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ..core.call import VIEW_NAMES, Call, Write


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def addresses(tensors: Iterable[Tensor | None]) -> list[int]:
    return [0 if tensor is None else tensor.data_ptr() for tensor in tensors]


def table(target: Any, block_table: Tensor) -> None:
    target.data = block_table.data_ptr()
    target.stride, target.width = block_table.stride(0), block_table.shape[1]


def attention(module: Any, layer: Any, call: Call, requests: int) -> Any:
    params = module.AttentionParams(layer)
    params.requests, params.tokens = requests, call.q.shape[0]
    params.softmax_scale, params.softcap = call.softmax_scale, call.softcap
    params.float_sinks = call.sinks is not None and call.sinks.dtype == torch.float32
    params.alibi_sqrt = call.alibi_sqrt
    if call.block_table is not None:
        table(params.table, call.block_table)
    _views(params, q=call.q, q_v=call.q_v, out=call.out)
    _cache(params.cache, call.k, call.v, call)
    _factors(params, call, "q_descale", "k_descale", "v_descale", "alibi_slopes")
    return params


def write(module: Any, write: Write) -> Any:
    params = module.WriteParams()
    params.tokens = write.slot_mapping.shape[0]
    params.narrow_slots = write.slot_mapping.dtype == torch.int32
    _, params.kv_heads, params.head_size = write.key.shape
    params.head_size_v = write.value.shape[2]
    _views(params, key=write.key, value=write.value)
    _cache(params.cache, write.key_cache, write.value_cache, write)
    _factors(params, write, "k_scale", "v_scale")
    return params


def _strides(tensor: Tensor, unit: int) -> list[int]:
    """Strides times `unit`. Torch leaves any number in a dimension of size 1: that becomes 0."""
    return [s * unit if n > 1 else 0 for n, s in zip(tensor.shape, tensor.stride(), strict=True)]


def _views(params: Any, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            view, strides = getattr(params, name), [0, *_strides(tensor, tensor.element_size())]
            view.page_stride, view.token_stride, view.head_stride = strides[-4:-1]


def _factors(params: Any, source: Call | Write, *names: str) -> None:
    for name in names:
        if (tensor := getattr(source, name)) is not None:
            factors = getattr(params, name)
            factors.request_stride, factors.head_stride = [0, 0, *_strides(tensor, 1)][-2:]


def _cache(cache: Any, k: Tensor, v: Tensor, scaled: Call | Write) -> None:
    cache.pages, cache.page_size = (1, *k.shape)[-4:-2]
    _views(cache, k=k, v=v, **{name: getattr(scaled, name) for name in VIEW_NAMES})
