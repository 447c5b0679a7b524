"""The anchored cache: what its writers store, and what attention reads."""

import math

import pytest
import torch

from tests import oracle
from tests.cases import (
    ANCHORED,
    BF16,
    FP16,
    SKIM,
    Case,
    Layer,
    constant,
    empty_cache,
    label,
    read_back,
)
from tests.kernels.test_sharing import EVERYONE, FLAT, check, sharing
from vllm_plugin import (
    IndexFault,
    anchored_bytes,
    anchored_views,
    cache_views,
    flash_attn_varlen_func,
    write_kv_cache,
)
from vllm_plugin.core.formats import FORMATS
from vllm_plugin.tools.doctor import self_test

KEY_ERROR, VALUE_ERROR = 0.035, 0.13  # Of a row's length, at most.
MIXED = [(1, 150), (70, 200), (3, 33), (1, 1)]


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def offset(*shape):
    """Keys with large channels that attention ignores."""
    keys = normal(*shape)
    keys[..., [30, 31, 62, 63]] += torch.tensor([45.0, -70, 95, -125])
    return keys


class Cache:
    def __init__(self, tier, pages=4, heads=2, size=128, block_size=16):
        shape = (pages, heads, block_size, anchored_bytes(block_size, size))
        self.tier, self.pool = tier, torch.full(shape, -1, dtype=ANCHORED, device=tier.place)
        self.k, self.v, self.scales = anchored_views(self.pool, size)

    def write(self, keys, values, slots, dtype=BF16, **scales):
        place = self.tier.place
        keys, values = keys.to(place, dtype), values.to(place, dtype)
        slots = torch.as_tensor(slots, device=place)
        with self.tier.serving():
            write_kv_cache(keys, values, self.k, self.v, slots, block_scales=self.scales, **scales)
        return self

    def stored(self, slots):
        """Keys and values, as the oracle reads the bytes."""
        factors, scales, anchors = (x.cpu() for x in self.scales)
        keys = oracle.anchored_keys(self.k.cpu(), factors, anchors).flatten(0, 1)[slots]
        data, scales = (x.flatten(0, 1)[slots] for x in (self.v.cpu(), scales))
        return keys, oracle.nvfp4_values(data, scales, oracle.WIDE_SCALES)

    def assert_attends(self, q, pages, length):
        """The last tokens of a request get exact attention over what is stored."""
        block_size, place = self.k.shape[1], self.tier.place
        slots = (torch.tensor(pages)[:, None] * block_size + torch.arange(block_size)).flatten()
        starts, lengths, table = (
            torch.tensor(x, dtype=torch.int32, device=place)
            for x in ([0, len(q)], [length], [pages])
        )
        with self.tier.serving():
            out = flash_attn_varlen_func(
                *(q.to(place), self.k, self.v, len(q), starts, length),
                seqused_k=lengths,
                block_table=table,
                causal=True,
                block_scales=self.scales,
            )
        plain = dict(causal=True, window=(-1, -1), softcap=0, slopes=None, sinks=None)
        expected, _, spread = oracle.attention(
            q.double(), *self.stored(slots[:length]), scale=q.shape[-1] ** -0.5, **plain
        )
        oracle.assert_rows_close(out.cpu(), expected.transpose(0, 1), spread.T)


def error(actual, given):
    return float(((actual - given.double()).norm(dim=-1) / given.double().norm(dim=-1)).max())


@pytest.mark.parametrize(
    "features",
    [
        {},
        dict(head_size=64, block_size=64, heads=(16, 1), layout="head"),
        dict(head_size=192, head_size_v=128, layout="fused"),
        dict(head_size=256, block_size=48, descales="request"),
        dict(head_size=512, heads=(4, 1)),
        dict(head_size=64, head_size_v=128, block_size=32),
        dict(dtype=FP16, block_size=128, lse=True),
        dict(block_size=64, window=(21, -1), sinks=True, softcap=5.0, alibi="head"),
        dict(causal=False, num_splits=3, heads=(32, 1), block_size=32),
    ],
    ids=label,
)
def test_attention_is_exact_over_what_is_stored(tier, features):
    requests = MIXED + tier.size([(1, 9000), (2000, 3000)], [])
    Case(requests, kv=ANCHORED, **features).check(tier)


@pytest.mark.parametrize("queries", [1, 4, 8])
def test_decode_tiles_of_every_height_rotate_their_queries(tier, queries):
    Case([(queries, 300), (1, 70)], kv=ANCHORED, block_size=64).check(tier)


@pytest.mark.parametrize("features", [{}, dict(head_size=64), dict(head_size=256)], ids=label)
def test_groups_rotate_every_members_queries(kernel_tier, features):
    assert check(kernel_tier, sharing(*FLAT, kv=ANCHORED, **features)) == EVERYONE


def test_large_offsets_cost_attention_little(tier):
    """Against the keys as they were given, which FP8 would miss by most of the output."""
    layer = Layer(Case([(1, 150), (40, 90)], kv=ANCHORED, k=offset, block_size=64), tier.place)
    out, _ = layer.run(tier)
    layer.exact[0] = torch.cat([offset(n, 2, 128) for n in (150, 90)]).double().to(tier.place)
    expected, _, spread = layer.expected()
    assert ((out - expected).norm(dim=-1) < 0.08 * spread).all()


@pytest.mark.parametrize(
    ("heads", "size", "dtype"), [(3, 64, BF16), (2, 128, FP16), (1, 192, BF16), (17, 512, BF16)]
)
def test_the_kernel_writes_the_bytes_that_pytorch_does(kernel_tier, heads, size, dtype):
    keys = offset(20, heads, size) * 10 ** normal(20, heads, 1, seed=1).mul(2)
    keys[3], keys[4, :, 7], keys[5, :, 9], keys[6] = 0, math.nan, math.inf, keys[0]
    keys, scale = keys.to(dtype), torch.linspace(0.3, 2, heads)
    cache = Cache(kernel_tier, 2, heads, size)
    cache.write(keys, keys, range(20), dtype, k_scale=scale.to(kernel_tier.place))

    k, _, scales = cache_views("anchored", torch.full_like(cache.pool, -1, device="cpu"), size)
    slots = torch.arange(20)
    FORMATS["anchored"].store(
        0, keys.float() / scale[:, None], k, scales, (slots // 16, slots % 16)
    )
    oracle.assert_same_bits(cache.scales[2], scales.anchors)
    oracle.assert_same_bits(cache.scales[0], scales.k_scales)
    oracle.assert_same_bits(cache.k, k)


def test_values_are_written_by_their_definition(tier):
    values = normal(16, 1, 64) * 10 ** torch.linspace(-7, 5.5, 16)[:, None, None]
    values[5, 0, 3], values[6, 0, 20] = math.nan, -math.inf
    cache = Cache(tier, 1, 1, 64).write(values, values, range(16))
    blocks = values.to(BF16).view(-1, 16).tolist()
    expected = [oracle.written_nvfp4_block(block, oracle.WIDE_SCALES) for block in blocks]
    assert cache.scales[1].flatten().tolist() == [scale for _, scale in expected]
    assert cache.v.view(torch.uint8).reshape(-1, 8).tolist() == [data for data, _ in expected]


@pytest.mark.parametrize("queries", [1, 32])
def test_every_value_code_and_scale_is_read_exactly(tier, queries):
    k, v, scales = empty_cache(ANCHORED, 4, 1, 128, tier.place)
    codes = torch.tensor([0x10, 0x32, 0x54, 0x76, 0x98, 0xBA, 0xDC, 0xFE], dtype=torch.uint8)
    v[:] = codes.repeat(8).view(ANCHORED)
    scales[1][:] = torch.arange(512).remainder(0xE3).view(4, 16, 1, 8)
    expected = oracle.nvfp4_values(v, scales[1], oracle.WIDE_SCALES).flatten(0, 1)
    assert torch.equal(read_back(tier, k, v, queries, block_scales=scales).double(), expected)


def test_bytes_depend_on_neither_chunks_nor_order(tier):
    keys, values, slots = offset(40, 2, 128), normal(40, 2, 128, seed=1), torch.arange(16, 56)
    whole = Cache(tier).write(keys, values, slots)
    chunked = Cache(tier)
    for chunk in torch.arange(40).tensor_split([1, 2, 16, 19, 33]):
        chunked.write(keys[chunk], values[chunk], slots[chunk])
    oracle.assert_same_bits(chunked.pool, whole.pool)
    for order in (torch.arange(40).flip(0), normal(40).argsort()):
        shuffled = Cache(tier).write(keys[order], values[order], slots[order])
        oracle.assert_same_bits(shuffled.pool, whole.pool)


@pytest.mark.parametrize("accepted", [0, 15, 16, 17])
def test_rejected_drafts_and_a_pages_last_owner_leave_no_trace(tier, accepted):
    keys, values = offset(24, 2, 128), normal(24, 2, 128, seed=1)
    drafts = torch.cat([keys[:accepted], 50 * normal(24 - accepted, 2, 128, seed=2)])
    cache = Cache(tier).write(drafts, values, range(24))
    cache.write(keys[accepted:], values[accepted:], range(accepted, 24))
    oracle.assert_same_bits(cache.pool, Cache(tier).write(keys, values, range(24)).pool)


def test_a_copied_page_stands_alone_and_fills_on(tier):
    keys, values = normal(30, 2, 128), normal(30, 2, 128, seed=1)
    cache = Cache(tier).write(keys[:21], values[:21], range(21))
    cache.pool[[3, 2]] = cache.pool[:2].clone()
    cache.pool[:2] = -1
    cache.write(keys[21:], values[21:], range(37, 46))
    assert error(cache.stored([*range(48, 64), *range(32, 46)])[0], keys) < KEY_ERROR
    cache.assert_attends(normal(2, 8, 128, seed=2).to(BF16), [3, 2], 30)


@pytest.mark.parametrize("first", [math.nan, math.inf, -3e38, 1e4, 1e-6, 0.0])
def test_a_bad_first_key_costs_the_others_nothing(tier, first):
    keys, values = normal(48, 2, 128), normal(48, 2, 128, seed=1)
    keys[0], keys[16, :, 5] = first, first
    cache = Cache(tier).write(keys, values, range(48))
    others = [slot for slot in range(48) if slot % 16]
    assert error(cache.stored(others)[0], keys[others]) < KEY_ERROR
    for queries in (1, 40):
        # These shun the bad key. A score near 0 with a huge key is a sum that cancels.
        q = normal(queries, 8, 128, seed=2).abs().add(0.25) * -math.copysign(1, first)
        cache.assert_attends(q.to(BF16), [0, 1, 2], 48)


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=label)
@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_the_error_is_the_same_at_every_size(tier, dtype, size):
    keys, values = (normal(48, 2, 128, seed=seed).mul(size).to(dtype) for seed in (0, 1))
    cache = Cache(tier).write(keys, values, range(48), dtype)
    stored_keys, stored_values = cache.stored(slice(48))
    assert error(stored_keys, keys) < KEY_ERROR
    assert error(stored_values, values) < VALUE_ERROR
    for queries in (1, 40):
        cache.assert_attends(normal(queries, 8, 128, seed=2).div(size).to(dtype), [0, 1, 2], 48)


@pytest.mark.parametrize("kv", [ANCHORED, SKIM], ids=label)
@pytest.mark.parametrize("queries", [1, 8, 40])
def test_a_query_past_float16_gives_what_it_should(tier, kv, queries):
    ones = dict(q=constant(70_000), k=constant(1), v=constant(1))
    Case([(queries, 130)], head_size=64, kv=kv, block_size=64, **ones).check(tier)


@pytest.mark.parametrize("queries", [1, 8, 40])
@pytest.mark.parametrize(("size", "key_size"), [(1e-7, 1e4), (1e6, 1e-3), (1e20, 1)])
def test_queries_of_any_size_keep_their_precision_beside_each_other(tier, queries, size, key_size):
    """Every other head is a million times smaller, and attends evenly."""

    def q(*shape):
        return normal(*shape) * torch.tensor([size, size / 1e6] * 4)[:, None]

    def k(*shape):
        return normal(*shape, seed=1) * key_size

    scale = 0.1 / (size * key_size)
    Case([(queries, 130)], kv=ANCHORED, block_size=64, q=q, k=k, scale=scale).check(tier)


@pytest.mark.parametrize("garbage", [-1, 0x7C, 0x55])
def test_a_first_slot_that_was_never_written_harms_no_other(tier, garbage):
    cache, x = Cache(tier, 1, 2, 64, 64), normal(63, 2, 64)
    cache.pool.fill_(garbage)
    cache.scales[2].view(torch.uint8)[..., :64:2] = 0  # With 0x7C, those are infinite.
    cache.write(x, x, range(1, 64))
    keys, values = cache.stored(slice(1, 64))
    assert error(keys, x) < KEY_ERROR
    for queries in (1, 63):
        starts, lengths, table = (
            torch.tensor(x, dtype=torch.int32, device=tier.place)
            for x in ([0, queries], [64], [[0]])
        )
        q = normal(queries, 2, 64, seed=1).to(tier.place, BF16)
        with tier.serving():
            out = flash_attn_varlen_func(
                *(q, cache.k, cache.v, queries, starts, 64),
                seqused_k=lengths,
                block_table=table,
                causal=True,
                window_size=(0, 0),
                block_scales=cache.scales,
            )
        oracle.assert_rows_close(out.cpu(), values[-queries:])


def test_clamped_keys_are_counted(tier):
    keys, count = normal(3, 2, 128), torch.zeros(1, dtype=torch.int64, device=tier.place)
    keys[0, 1, :5], keys[1, 0, 70], keys[2] = 1e5, -math.inf, 57_344
    Cache(tier).write(keys, normal(3, 2, 128), range(3), saturated=count)
    assert int(count) == 6


def test_a_bad_slot_writes_no_anchor(tier):
    cache, keys = Cache(tier), normal(3, 2, 128)
    with pytest.raises(IndexFault, match="slot"):
        cache.write(keys, keys, [-1, 64, -16])
        tier.device.raise_fault()
    assert (cache.pool == -1).all()


@pytest.mark.parametrize("size", [64, 128, 256, 512])
def test_it_holds_2_8_times_the_tokens_at_block_size_64(size):
    assert 4 * size / anchored_bytes(64, size) > 2.8


def test_the_doctors_values_are_stored_exactly(tier):
    for dtype, block_size, queries in ((BF16, 16, 1), (FP16, 64, 40)):
        spec = Case([], kv=ANCHORED, dtype=dtype, block_size=block_size).spec
        with tier.serving():
            assert self_test.worst_error(tier.device, spec, queries) < oracle.TOLERANCE[dtype]


def test_misuse_is_named(torch_tier):
    cache, keys = Cache(torch_tier), normal(1, 2, 128)
    with pytest.raises(ValueError, match="384 or more"):
        anchored_views(cache.pool, 256)
    with pytest.raises(ValueError, match="each page must be dense"):
        anchored_views(cache.pool[..., :100], 64)
    with pytest.raises(ValueError, match="head_size is 96"):
        anchored_bytes(64, 96)
    with pytest.raises(ValueError, match="must be paged"):
        Case(MIXED, kv=ANCHORED, block_size=None).check(torch_tier)
    cache.scales = cache.scales[:2]
    with pytest.raises(ValueError, match="pass the 3 of cache_views"):
        cache.write(keys, keys, [0])
