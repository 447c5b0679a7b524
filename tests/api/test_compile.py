"""The public functions under torch.compile."""

from unittest import mock

import pytest
import torch

import vllm_plugin
from tests.cases import ANCHORED, BF16, NVFP4, Case, Layer, label
from tests.oracle import assert_same_bits
from vllm_plugin import (
    anchored_views,
    flash_attn_varlen_func,
    get_scheduler_metadata,
    merge_attn_states,
    nvfp4_views,
    write_kv_cache,
)
from vllm_plugin.api import ops

CASE = Case([(1, 300), (20, 50), (2, 90)], (4, 2))


@pytest.fixture
def compiled(tier):
    """Inductor needs seconds for each graph on a CPU; aot_eager traces just as it does."""
    torch.compiler.reset()
    backend = "inductor" if tier.gpu else "aot_eager"
    return lambda function, **options: torch.compile(
        function, fullgraph=True, backend=backend, **options
    )


@pytest.mark.parametrize(
    "features", [{}, {"kv": NVFP4, "lse": True, "window": (30, -1), "sinks": True}], ids=label
)
def test_attention_compiles_whole(tier, compiled, features):
    attend = compiled(lambda arguments: vllm_plugin.flash_attn_varlen_func(**arguments))
    for requests in (CASE.requests, [(7, 33), (1, 9)]):  # The second makes the sizes symbolic.
        layer = Layer(CASE.but(requests=requests, **features), tier.place)
        with tier.serving():
            result = attend(layer.flash_arguments())
        layer.assert_right(*(result if layer.case.lse else [result]))


@pytest.mark.parametrize("kv", [BF16, NVFP4, ANCHORED], ids=label)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_layer_compiles(tier, compiled, kv, dynamic):
    def layer(x, cache, slots, starts, table):
        if kv == NVFP4:
            k, v, scales = nvfp4_views(cache.transpose(1, 2))
        elif kv == ANCHORED:
            k, v, scales = anchored_views(cache.view(2, 2, 16, -1), 128)
        else:
            (k, v), scales = cache.split(2, 2), None
        write_kv_cache(x, x, k, v, slots, block_scales=scales)
        step = {"cu_seqlens_q": starts, "causal": True}
        metadata = get_scheduler_metadata(1, 20, 20, 2, 2, 128, starts[1:], page_size=16, **step)
        out, lse = flash_attn_varlen_func(
            *(x, k, v, 20),
            **step,
            max_seqlen_k=20,
            seqused_k=starts[1:],
            block_table=table,
            block_scales=scales,
            scheduler_metadata=metadata,
            return_softmax_lse=True,
        )
        merge_attn_states(out, out, lse, out, lse)
        return out

    place = tier.place
    x = torch.randn(20, 2, 128, generator=torch.Generator().manual_seed(0)).to(BF16).to(place)
    starts, table = (torch.tensor(each).int().to(place) for each in ([0, 20], [[0, 1]]))
    results = []
    for function in (layer, compiled(layer, dynamic=dynamic)):
        cache = torch.zeros(2, 16, 4, 72 if kv == NVFP4 else 128, dtype=kv, device=place)
        with tier.serving():
            results.append(
                (function(x, cache, torch.arange(20, device=place), starts, table), cache)
            )
    assert results[0][1].any()
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize("kv", [NVFP4, ANCHORED], ids=label)
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_writes_a_cache_in_place(torch_tier, kv, dynamic):
    def write(x, cache, slots):
        k, v, scales = nvfp4_views(cache) if kv == NVFP4 else anchored_views(cache, 128)
        write_kv_cache(x, x, k, v, slots, block_scales=scales)

    shape = (3, 4, 16, 72) if kv == NVFP4 else (3, 2, 16, 256)
    expected, cache = torch.zeros(shape, dtype=kv), torch.zeros(shape, dtype=kv)
    x, slots = torch.randn(20, 2, 128).to(BF16), torch.arange(20)
    write(x, expected, slots)
    torch.compiler.reset()
    with mock.patch.object(ops, "writer_for", wraps=ops.writer_for) as writer_for:
        torch.compile(write, fullgraph=True, dynamic=dynamic)(x, cache, slots)
    (written,) = writer_for.call_args.args
    for part in (written.key_cache, written.value_cache, *written.block_scales):
        assert part.untyped_storage().data_ptr() == cache.data_ptr()
    assert_same_bits(cache, expected)


def test_only_an_anchored_caches_scales_may_be_int8(torch_tier):
    x, slots = torch.randn(1, 2, 128).to(BF16), torch.tensor([0])
    k, v, scales = nvfp4_views(torch.zeros(1, 4, 16, 72, dtype=NVFP4))
    with pytest.raises(ValueError, match=r"block_scales\[0\].*int8"):
        write_kv_cache(x, x, k, v, slots, block_scales=tuple(s.view(torch.int8) for s in scales))


def test_lengths_may_be_tensors_and_out_may_be_q(tier, compiled):
    def attend(arguments):
        return flash_attn_varlen_func(**arguments, out=arguments["q"])

    layer = Layer(CASE, tier.place)
    arguments = layer.flash_arguments() | {"q": layer.tensors["q"].clone(), "softcap": -1}
    for name in ("max_seqlen_q", "max_seqlen_k"):
        arguments[name] = torch.tensor(arguments[name], device=tier.place)
    with tier.serving():
        layer.assert_right(compiled(attend)(arguments))
