"""FP8 and NVFP4 caches: what the writers store, and what attention reads."""

import math

import pytest
import torch

from tests import oracle
from tests.cases import (
    BF16,
    E4M3,
    E5M2,
    FP16,
    FP32,
    NVFP4,
    QUANTISED,
    Case,
    Layer,
    constant,
    empty_cache,
    label,
    read_back,
)
from vllm_plugin import nvfp4_views, write_kv_cache
from vllm_plugin.core.call import Write
from vllm_plugin.runtime import fallback

EVERY_KIND = [(1, 300), (4, 141), (37, 150)]


@pytest.mark.parametrize("kv", QUANTISED, ids=label)
@pytest.mark.parametrize("head_size", [64, 128, 256])
@pytest.mark.parametrize("block_size", [16, 64])
def test_attention_over_stored_values(tier, kv, head_size, block_size):
    Case(EVERY_KIND, (4, 2), head_size, kv=kv, block_size=block_size, descales="head").check(tier)


@pytest.mark.parametrize("kv", QUANTISED, ids=label)
@pytest.mark.parametrize(
    "features",
    [
        {"window": (50, -1), "sinks": True, "lse": True},
        {"softcap": 3.0, "alibi": "head", "descales": "request"},
        {"layout": "head", "num_splits": 4},
    ],
    ids=label,
)
def test_features_over_stored_values(tier, kv, features):
    Case(EVERY_KIND, (4, 2), kv=kv, **features).check(tier)


@pytest.mark.parametrize("kv", [E4M3, NVFP4], ids=label)
def test_float16_queries_over_stored_values(tier, kv):
    Case(EVERY_KIND, (4, 2), dtype=FP16, kv=kv, descales="tensor").check(tier)


@pytest.mark.parametrize("kv", QUANTISED, ids=label)
def test_long_context_stays_within_half_a_percent(tier, kv):
    Case([(1, tier.size(131072, 6000))], (4, 1), kv=kv, block_size=64).check(tier)


@pytest.mark.parametrize("queries", [1, 64])
def test_every_scale_byte_of_values(tier, queries):
    scales = torch.arange(512).remainder(256).to(torch.uint8).view(4, 16, 1, 8)
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
    data = codes.repeat(4, 16, 1, 8)
    v, v_scales = data.to(tier.place), scales.to(tier.place)
    out = read_back(tier, v, v, queries, block_scales=(v_scales, v_scales))
    assert torch.equal(out.double().cpu(), oracle.nvfp4_values(data, scales).flatten(0, 1))


@pytest.mark.parametrize("queries", [1, 40])
def test_every_scale_byte_of_keys(tier, queries):
    """With one key, the LSE is its score. Head h looks only at the key's block h."""

    def block_per_head(tokens, heads, size):
        return torch.eye(heads).repeat_interleave(16, 1).expand(tokens, heads, size)

    case = Case(
        [(queries, 1)] * 32, (8, 1), kv=NVFP4, q=block_per_head, k=constant(6), scale=1 / 96
    )
    layer = Layer(case.but(lse=True), tier.place)
    pages = layer.tensors["block_table"][:, 0].long()
    every_byte = torch.arange(256, device=tier.place).to(torch.uint8).view(32, 8)
    layer.tensors["block_scales"][0][pages, 0, 0] = every_byte
    _, lse = layer.run(tier)
    scores = lse[:, queries - 1 :: queries].T.flatten().cpu()
    torch.testing.assert_close(scores, torch.tensor(2 * oracle.SCALES), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("kv", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("queries", [1, 64])
def test_every_finite_fp8_byte(tier, kv, queries):
    values = torch.arange(256).to(torch.uint8).view(kv).float().nan_to_num(0, 0, 0)
    v = values.repeat(32).view(4, 16, 1, 128).to(kv).to(tier.place)
    assert torch.equal(read_back(tier, v, v, queries).float(), v.float().flatten(0, 1))


def awkward_values(tokens, heads, size, dtype):
    """Normal values at every magnitude, with ties, zeros of both signs, infinities and NaN."""
    random = torch.Generator().manual_seed(1)
    x = torch.randn(tokens, heads, size, generator=random)
    x *= 2.0 ** torch.randint(-14, 13, (tokens, heads, 1), generator=random)
    x[0], x[1] = 0.0, -0.0
    x[2] = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5] * (size // 8))
    x[3], x[4] = torch.finfo(dtype).max, torch.finfo(dtype).tiny / 4
    for token, special in enumerate((math.inf, -math.inf, math.nan, -math.nan, 3e4), start=5):
        x[token, :, ::23] = special
    x[10] = math.nan
    return x.to(dtype)


def assert_written_as_defined(tier, x, scale):
    """For 32 tokens of one head of 64, under the tensor scale `scale`."""
    scale = torch.tensor(scale)
    k, v, scales = empty_cache(NVFP4, 2, 1, 64, tier.place)
    source, slots, factor = (t.to(tier.place) for t in (x, torch.arange(32), scale))
    with tier.serving():
        write_kv_cache(
            source, source, k, v, slots, k_scale=factor, v_scale=factor, block_scales=scales
        )
    blocks = (x.float() / scale[None]).view(-1, 16).tolist()
    expected = [oracle.written_nvfp4_block(block) for block in blocks]
    for data, scale_bytes in zip((k, v), scales, strict=True):
        stored = zip(data.reshape(-1, 8).tolist(), scale_bytes.flatten().tolist(), strict=True)
        assert list(stored) == expected
        assert scale_bytes.max() <= 0x7E


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
@pytest.mark.parametrize("scale", [1.0, 0.37])
def test_nvfp4_writer_follows_its_definition(tier, dtype, scale):
    assert_written_as_defined(tier, awkward_values(32, 1, 64, dtype), scale)


@pytest.mark.parametrize("scale", [1 - 2**-24, 1.0, 1 + 2**-23], ids=["above", "on", "below"])
def test_nvfp4_writer_at_the_ties_of_every_block_scale(tier, scale):
    block = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, *3 * [6, 4, 3]])
    x = torch.outer(torch.tensor(oracle.SCALES), block)
    assert_written_as_defined(tier, x.view(32, 1, 64).to(BF16), scale)


@pytest.mark.parametrize("kv", [E4M3, E5M2], ids=label)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
def test_fp8_writer_rounds_every_16_bit_value(tier, kv, dtype):
    x = torch.arange(-(1 << 15), 1 << 15).short().view(dtype).view(512, 1, 128)
    k, v, _ = empty_cache(kv, 32, 1, 128, tier.place)
    with tier.serving():
        source = x.to(tier.place)
        write_kv_cache(source, source, k, v, torch.arange(512, device=tier.place))
    grid = torch.arange(128).to(torch.uint8).view(kv).double()
    grid = grid[grid.isfinite()]
    x = x.double().flatten()
    x[x.isnan()] = 0.0
    middles = (grid[1:] + grid[:-1]) / 2
    down, up = (torch.bucketize(x.abs(), middles, right=right) for right in (False, True))
    expected = torch.where(down % 2 == 0, down, up) + 128 * x.signbit()
    for stored in (k, v):
        assert torch.equal(stored.view(torch.uint8).flatten().cpu().long(), expected)


@pytest.mark.parametrize("kv", [None, *QUANTISED], ids=label)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
@pytest.mark.parametrize("head_size", [64, 128, 256])
def test_kernel_and_fallback_writers_store_the_same_bytes(kernel_tier, kv, dtype, head_size):
    place, tokens, heads = kernel_tier.place, 61, 3
    qkv = awkward_values(tokens + 3, 3 * heads, head_size, dtype).to(place)
    slots = torch.randperm(96, generator=torch.Generator().manual_seed(0))[:tokens].to(place)
    slots[13::7] = -1
    arguments = {"key": qkv[:, heads:-heads], "value": qkv[:, -heads:], "slot_mapping": slots}
    arguments["k_scale"] = torch.tensor([0.3, 1.0, 17.0], device=place)
    arguments["v_scale"] = torch.tensor(0.013, device=place)

    def written(writer):
        k, v, scales = empty_cache(kv or dtype, 6, heads, head_size, place)
        writer(key_cache=k, value_cache=v, block_scales=scales, **arguments)
        return k, v, *(scales or ())

    with kernel_tier.serving():
        by_kernel = written(write_kv_cache)
    by_pytorch = written(lambda **fields: fallback.write(Write(**fields)))
    for actual, expected in zip(by_kernel, by_pytorch, strict=True):
        oracle.assert_same_bits(actual, expected)


@pytest.mark.parametrize(("kv", "error"), [(BF16, 0), (E4M3, 0.04), (E5M2, 0.08), (NVFP4, 0.13)])
def test_scales_cancel_between_writing_and_reading(tier, kv, error):
    sizes = torch.tensor([1e-4, 1e4], device=tier.place)
    x = torch.randn(32, 2, 128, generator=torch.Generator().manual_seed(0)).to(tier.place)
    x = (x * sizes[:, None]).to(BF16)
    k, v, scales = empty_cache(kv, 2, 2, 128, tier.place)
    with tier.serving():
        slots = torch.arange(32, device=tier.place)
        write_kv_cache(x, x, k, v, slots, k_scale=sizes, v_scale=sizes, block_scales=scales)
    out = read_back(tier, k, v, 32, k_descale=sizes, v_descale=sizes, block_scales=scales)
    assert ((out - x).float().norm(dim=-1) <= error * x.float().norm(dim=-1)).all()


def test_the_scale_search_beats_plain_nvfp4(torch_tier):
    x = torch.randn(256, 2, 128, generator=torch.Generator().manual_seed(0), dtype=FP32)
    k, v, scales = empty_cache(NVFP4, 16, 2, 128, torch_tier.place)
    write_kv_cache(x, x, k, v, torch.arange(256), block_scales=scales)
    searched, plain = (
        (oracle.nvfp4_values(*stored).reshape(x.shape) - x).view(-1, 16).square().sum(1)
        for stored in ((k, scales[0]), oracle.plain_nvfp4(x))
    )
    assert (searched <= plain * (1 + 1e-5)).all()
    assert searched.sum() < 0.85 * plain.sum()


@pytest.mark.parametrize("head_major", [False, True])
def test_nvfp4_views_are_vllms(head_major):
    split = pytest.importorskip("vllm.utils.torch_utils").nvfp4_split_data_scale
    rows = (3, 16) if head_major else (16, 3)
    pool = torch.randint(0, 256, (5, 2, 2, *rows, 72), dtype=torch.uint8)[:, 1]  # One of 2 layers.
    cache = pool.flatten(1, 2) if head_major else pool.view(5, 16, 6, 72).transpose(1, 2)
    k, v, scales = nvfp4_views(cache)
    for side, ours in enumerate(zip((k, v), scales, strict=True)):
        for view, theirs in zip(ours, split(pool[:, side]), strict=True):
            theirs = theirs.transpose(1, 2) if head_major else theirs
            assert (view.data_ptr(), view.stride()) == (theirs.data_ptr(), theirs.stride())
            oracle.assert_same_bits(view, theirs.view(torch.uint8))
