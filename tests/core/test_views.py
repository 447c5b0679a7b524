"""Formats by name, and the views that carry them."""

import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from tests.cases import ANCHORED, BF16, E4M3, NVFP4, empty_cache
from tests.oracle import assert_same_bits
from vllm_plugin import (
    AttentionSpec,
    cache_views,
    flash_attn_varlen_func,
    nvfp4_views,
    page_shape,
    plan_attention,
    run_attention,
    write_kv_cache,
)
from vllm_plugin.core.call import VIEW_NAMES, Write
from vllm_plugin.core.formats import FORMATS

SHAPE = dict(num_heads=2, num_kv_heads=2, head_size=64, head_size_v=64, dtype=BF16, block_size=16)
STARTS, TABLE = torch.tensor([0, 20]).int(), torch.tensor([[0, 1]]).int()


def pages_of(name):
    return torch.zeros(2, *page_shape(name, 2, 16, 64), dtype=torch.int8)


def write_and_attend(name, pages, x):
    k, v, views = cache_views(name, pages, 64)
    write_kv_cache(x, -x, k, v, torch.arange(20), block_scales=views)
    step = {"seqused_k": STARTS[1:], "block_table": TABLE, "block_scales": views}
    return flash_attn_varlen_func(x, k, v, 20, STARTS, 20, **step, causal=True, validate=True)


@pytest.mark.parametrize("compiled", [False, True])
def test_two_formats_may_share_a_dtype(torch_tier, compiled):
    x, pages = torch.randn(20, 2, 64).to(BF16), pages_of("skim")
    expected = write_and_attend("anchored", old := pages_of("anchored"), x)
    torch.compiler.reset()
    function = torch.compile(
        write_and_attend, fullgraph=True, backend="aot_eager", disable=not compiled
    )
    assert_same_bits(function("skim", pages, x), expected)
    assert pages.shape == old.shape and not torch.equal(pages, old)

    k, v, views = cache_views("skim", pages, 64)
    assert (k.shape, views.k_fine.shape) == ((2, 16, 2, 28), (2, 16, 2, 24))
    plan = plan_attention(
        AttentionSpec(**SHAPE, kv_format="skim"), STARTS, 20, seqused_k=STARTS[1:]
    )
    for given in (views, tuple(views)):
        out, _ = run_attention(plan, x, k, v, block_table=TABLE, block_scales=given)
        assert_same_bits(out, expected)
    k, v, views = cache_views("anchored", old, 64)
    with pytest.raises(ValueError, match="those of anchored, but the plan's spec has skim"):
        run_attention(plan, x, k, v, block_table=TABLE, block_scales=views)


def test_views_keep_their_format_into_and_out_of_a_compiled_function(torch_tier):
    torch.compiler.reset()
    x, pages = torch.randn(20, 2, 64).to(BF16), pages_of("skim")
    expected = write_and_attend("skim", pages, x)
    options = {"fullgraph": True, "backend": "aot_eager"}
    k, v, views = torch.compile(lambda pages: cache_views("skim", pages, 64), **options)(pages)
    step = {"seqused_k": STARTS[1:], "block_table": TABLE, "block_scales": views, "causal": True}
    for attend in (flash_attn_varlen_func, torch.compile(flash_attn_varlen_func, **options)):
        assert_same_bits(attend(x, k, v, 20, STARTS, 20, **step), expected)


@pytest.mark.parametrize(
    ("name", "kv"), [("fp8_e4m3", E4M3), ("nvfp4", NVFP4), ("anchored", ANCHORED)]
)
def test_a_name_and_the_dtype_that_implies_it_make_equal_specs(name, kv):
    spec = AttentionSpec(**SHAPE, kv_format=name)
    assert spec == AttentionSpec(**SHAPE, kv_dtype=kv) and spec.format.name == name
    assert replace(spec, kv_dtype=BF16).format.name == "bf16"


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({}, "kv_dtype is None"),
        ({"kv_format": "int3"}, "'int3'; it must be one of bf16"),
        ({"kv_format": "anchored", "kv_dtype": E4M3}, "anchored keys are torch.int8"),
        ({"kv_format": "fp8_ds_mla"}, "only a latent cache"),
    ],
)
def test_a_spec_refuses_a_format_that_cannot_be_its_own(given, message):
    with pytest.raises(ValueError, match=message):
        AttentionSpec(**SHAPE, **given)


def test_a_write_has_each_view_by_name():
    k, v, views = empty_cache(NVFP4, 1, 2, 64, "cpu")
    others = dict.fromkeys(("key", "value", "slot_mapping", "k_scale", "v_scale"))
    write = Write(key_cache=k, value_cache=v, block_scales=views, **others)
    assert write.k_scales is views[0] and write.v_scales is views[1] and write.anchors is None
    assert {part.name for each in FORMATS.values() for part in each.extras} == set(VIEW_NAMES)


def test_views_refuse_other_caches():
    cache = torch.zeros(2, 4, 16, 72, dtype=torch.uint8)
    for other in (cache.char(), cache[:, :3], cache[..., :64], cache[:, :, ::2]):
        with pytest.raises(ValueError, match="kv_cache"):
            nvfp4_views(other)
    with pytest.raises(ValueError, match=r"bfloat16 \(pages, KV heads, block size, 128\)"):
        cache_views("bf16", cache.bfloat16(), 64)
    with pytest.raises(ValueError, match="latent_views"):
        cache_views("fp8_ds_mla", cache, 64)


def test_the_build_reads_the_formats_without_torch():
    script = "import sys, vllm_plugin.builder.recipe; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
