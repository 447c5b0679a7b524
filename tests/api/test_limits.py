"""A call past a limit is refused before memory of its size is asked for."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import vllm_plugin as quire
from vllm_plugin.api.transformers_layer import attention

MANY = 2**24 + 1


class NoLargeTensors(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if not func.is_view and func is not torch.ops.aten._local_scalar_dense.default:
            shapes = tree_map_only(torch.Tensor, lambda x: x.to("meta"), args)
            result = func(*shapes, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
            assert result.numel() < 2**20, f"{func} allocates {result.shape}"
        return func(*args, **kwargs)


def expanded(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def run(q):
    sizes = dict(num_heads=8, num_kv_heads=8, head_size=128, head_size_v=128, block_size=None)
    spec = quire.AttentionSpec(**sizes, dtype=torch.bfloat16, kv_dtype=torch.bfloat16)
    plan = quire.plan_attention(spec, ONE, 1, cu_seqlens_k=ONE)
    return quire.run_attention(plan, q, K[0], K[0])


ONE, K, Q = torch.tensor([0, 1]).int(), expanded(1, 16, 8, 128), expanded(1, MANY, 8, 128)
ROWS, CACHE = expanded(2**10, 1, 8, 128), expanded(1, 2**14 + 1, 8, 128)
LENGTHS = torch.empty(MANY, dtype=torch.int32)
TOKENS = f"q has {MANY} tokens"
CALLS = {
    "run": (TOKENS, lambda: run(Q[0])),
    "run, FP8": (TOKENS, lambda: run(expanded(MANY, 8, 128, dtype=torch.float8_e4m3fn))),
    "run, other heads": ("q has shape", lambda: run(expanded(MANY - 1, 1, 8))),
    "varlen": (TOKENS, lambda: quire.flash_attn_varlen_func(Q[0], K[0], K[0], 1, ONE, 1, ONE)),
    "batch": (TOKENS, lambda: quire.flash_attn_func(Q, K, K)),
    "batch, padded": (TOKENS, lambda: quire.flash_attn_func(*(x[..., :59] for x in (Q, K, K)))),
    "batch, wide": ("head size", lambda: quire.flash_attn_func(*[expanded(1, 1, 1, MANY)] * 3)),
    "cache": (TOKENS, lambda: quire.flash_attn_with_kvcache(Q, K, K)),
    "cache, room": (f"{MANY} tokens", lambda: quire.flash_attn_with_kvcache(K, Q, Q)),
    "cache, copied rows": (
        "without pages",
        lambda: quire.flash_attn_with_kvcache(
            ROWS, CACHE, CACHE, cache_batch_idx=expanded(len(ROWS), dtype=torch.int32)
        ),
    ),
    "metadata": (
        f"batch_size is {MANY}",
        lambda: quire.get_scheduler_metadata(MANY, 1, 1, 8, 8, 128, LENGTHS),
    ),
    "transformers": (
        TOKENS,
        lambda: attention(None, *(x.transpose(1, 2) for x in (Q, K, K)), None),
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_limit_is_checked_before_anything_large_is_allocated(torch_tier, name):
    message, call = CALLS[name]
    with NoLargeTensors(), pytest.raises(ValueError, match=message):
        call()


def test_the_watch_on_allocations_can_fire():
    with NoLargeTensors(), pytest.raises(AssertionError, match="allocates"):
        Q.contiguous()
