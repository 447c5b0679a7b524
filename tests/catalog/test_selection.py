"""Which compiled kernels serve a layer."""

import re
from itertools import product

import pytest
import torch

from vllm_plugin.builder.units import DEFAULT_DTYPES
from vllm_plugin.catalog.config_file import PRESETS, all_variants, load
from vllm_plugin.catalog.selection import Kernel, needed_decode, needed_prefill, select
from vllm_plugin.catalog.variants import KINDS, DecodeVariant, LatentVariant, PrefillVariant
from vllm_plugin.core.spec import AttentionSpec

BY_LINE = {str(variant): variant for kind in KINDS.values() for variant in all_variants(kind)}


def layer(head_size=128, group=4, **changes):
    fields = dict(
        num_heads=2 * group,
        num_kv_heads=2,
        head_size=head_size,
        head_size_v=head_size,
        dtype=torch.bfloat16,
        kv_dtype=torch.bfloat16,
        block_size=64,
    )
    return AttentionSpec(**fields | changes)


def build(variants, dtypes="bf16"):
    pairs = [
        ("portable", variant)
        if isinstance(variant, DecodeVariant)
        else (tier, variant.on_tier(tier))
        for variant in variants
        for tier in ("portable", "hopper")
    ]
    entries = enumerate(product(dict.fromkeys(pairs), dtypes.split(",")))
    return [Kernel(index, *pair, entry) for index, (pair, entry) in entries]


def of_lines(*lines):
    return build(BY_LINE[line] for line in lines)


DEFAULT = build(
    load(PrefillVariant, PRESETS / "chunk_prefill_default.conf").variants
    + load(DecodeVariant, PRESETS / "paged_decode_default.conf").variants
    + load(LatentVariant, PRESETS / "latent_default.conf").variants,
    DEFAULT_DTYPES,
)
PORTABLE = [kernel for kernel in DEFAULT if kernel.tier == "portable"]
FULL = build(all_variants(PrefillVariant) + all_variants(DecodeVariant))


@pytest.mark.parametrize(
    ("spec", "line"),
    [
        (layer(), "128,true,true,false,false,false,false"),
        (layer(block_size=16), "128,true,true,false,false,false,true"),
        (layer(block_size=48), "128,true,true,false,false,false,false"),
        (layer(80, block_size=None, causal=False), "96,false,false,false,false,false,false"),
        (layer(192, head_size_v=128, lse=True), "192,true,true,false,false,true,false"),
        (layer(64, window=(127, 0), sinks=True), "64,true,true,true,true,false,false"),
        (layer(causal=False, window=(-1, 0)), "128,true,true,false,false,false,false"),
        (layer(causal=False, window=(-1, 5)), "128,true,false,true,false,false,false"),
        (layer(window=(-1, 5)), "128,true,true,false,false,false,false"),
    ],
)
def test_the_needed_prefill_line_is_the_smallest_that_covers(spec, line):
    assert str(needed_prefill(spec)) == line


@pytest.mark.parametrize(
    ("spec", "queries", "sizes"),
    [
        (layer(), 1, (8, 128, 64)),
        (layer(), 4, (16, 128, 64)),
        (layer(), 16, (8, 128, 64)),
        (layer(), 4096, (8, 128, 64)),
        (layer(64, group=71, block_size=528), 1, (32, 64, 16)),
        (layer(512, group=16, block_size=96), 1, (8, 512, 32)),
    ],
)
def test_the_needed_decode_line_has_the_tile_that_fits(spec, queries, sizes):
    need = needed_decode(spec, queries)
    assert (need.qgroup, need.headsize, need.pagesize) == sizes


@pytest.mark.parametrize(
    ("size", "size_v"), [(64, 64), (128, 128), (192, 128), (192, 192), (256, 256)]
)
def test_default_preset_serves_both_parts_of_decode_context_parallelism(size, size_v):
    layouts = (
        dict(block_size=16, causal=False),
        dict(block_size=64, causal=False),
        dict(block_size=None),
    )
    for layout, queries, kernels in product(layouts, (1, 4, 2048), (DEFAULT, PORTABLE)):
        spec = layer(size, 16, head_size_v=size_v, lse=True, **layout)
        assert not select(kernels, spec, queries).gap


def test_default_preset_serves_common_layers():
    for size, group, block_size, window, extras, queries in product(
        (64, 80, 96, 128, 192, 256),
        (1, 7, 16, 71),
        (16, 32, 64, 528),
        ((-1, -1), (127, 0)),
        (False, True),
        (1, 5, 2048),
    ):
        spec = layer(size, group, block_size=block_size, window=window, sinks=extras, lse=extras)
        assert not select(DEFAULT, spec, queries).gap
        chosen = select(PORTABLE, spec, queries)
        assert not chosen.gap and chosen.decode, spec
        assert chosen.decode.variant.headsize == min(s for s in (64, 128, 256) if s >= size)
        assert chosen.decode.variant.pagesize == (64 if block_size == 64 else 16)
        if queries == 2048:
            assert select(DEFAULT, spec, queries).prefill.variant.b16 == (block_size == 16)


@pytest.mark.parametrize(
    "changes",
    [
        {"head_size": 512},
        {"head_size": 256, "causal": False, "window": (255, 255), "block_size": None},
        {"causal": False},
        {"head_size": 64, "group": 8, "sinks": True, "window": (127, -1)},
        {"dtype": torch.float16, "kv_dtype": torch.float8_e4m3fn},
        {"dtype": torch.float16, "kv_dtype": torch.float8_e5m2},
    ],
    ids=["Gemma 4", "EmbeddingGemma", "drafter", "gpt-oss", "fp16 and E4M3", "fp16 and E5M2"],
)
def test_default_preset_serves_popular_models_on_both_tiers(changes):
    for block_size in (16, 32, 64, 128):
        spec = layer(**{"block_size": block_size} | changes)
        for kernels, tier in ((DEFAULT, "hopper"), (PORTABLE, "portable")):
            assert not any(select(kernels, spec, queries).gap for queries in (1, 4, 16))
            assert select(kernels, spec, 2048).prefill.tier == tier


@pytest.mark.parametrize("b16", ["true", "false"])
def test_one_portable_kernel_serves_every_block_size(b16):
    kernels = of_lines(f"128,true,true,false,false,false,{b16}")
    tiers = [select(kernels, layer(block_size=size), 100).prefill.tier for size in (16, 64)]
    assert tiers == (["hopper", "portable"] if b16 == "true" else ["portable", "hopper"])


@pytest.mark.parametrize("spec", [layer(), layer(96, 12, block_size=32, window=(9, 0), lse=True)])
def test_the_exact_variant_wins_over_those_that_cover_it(spec):
    chosen = select(FULL, spec, 100)
    assert chosen.prefill.variant == needed_prefill(spec)
    assert chosen.decode.variant == needed_decode(spec)


def test_hopper_wins_where_it_is_offered():
    assert select(DEFAULT, layer(), 100).prefill.tier == "hopper"
    assert select(PORTABLE, layer(), 100).prefill.tier == "portable"


def test_prefill_is_launched_only_when_a_request_may_outgrow_the_decode_tile():
    assert select(PORTABLE, layer(group=4), 8).prefill is None
    assert select(PORTABLE, layer(group=4), 9).prefill is not None
    assert select(PORTABLE, layer(group=71), 1).prefill is None
    assert select(DEFAULT, layer(block_size=None), 1).decode is None


@pytest.mark.parametrize(
    ("group", "queries", "decodes"),
    [(4, 4, True), (4, 5, False), (16, 1, True), (71, 1, False), (4, 17, True), (71, 17, False)],
)
def test_hopper_gives_more_than_16_rows_to_its_wide_tile(group, queries, decodes):
    chosen = select(DEFAULT, layer(group=group), queries)
    assert (chosen.decode is not None) == decodes
    assert decodes or chosen.prefill.tier == "hopper"


def test_a_step_of_decodes_keeps_prefill_at_hand_only_if_it_could_share():
    assert select(DEFAULT, layer(), 1).groups == select(DEFAULT, layer(), 2048).prefill
    assert select(DEFAULT, layer(window=(127, 0)), 1).groups is None


@pytest.mark.parametrize("queries", [1, 100])
@pytest.mark.parametrize(
    "spec",
    [
        layer(192),
        layer(causal=False),
        layer(window=(3, 0)),
        layer(sinks=True),
        layer(256, block_size=16),
        layer(block_size=None),
    ],
)
def test_a_gap_names_the_line_that_closes_it(spec, queries):
    lines = ("128,true,true,false,false,false,false", "8,128,64,true,false,false")
    chosen = select(of_lines(*lines), spec, queries)
    assert chosen.prefill is None and chosen.decode is None
    line, variable = re.search(r"add the line (\S+) to (\w+)", chosen.gap).groups()
    assert ("PREFILL" in variable) == isinstance(BY_LINE[line], PrefillVariant)
    assert not select(of_lines(*lines, line), spec, queries).gap


def test_dtypes_must_match():
    spec = layer(kv_dtype=torch.float8_e5m2)
    assert "add bf16:fp8_e5m2 to QUIRE_DTYPES" in select(FULL, spec, 1).gap
    assert not select(build(all_variants(DecodeVariant), "bf16:fp8_e5m2"), spec, 1).gap
    assert "float32" in select(DEFAULT, layer(dtype=torch.float32, kv_dtype=torch.float32), 1).gap


def latent(heads=16, **changes):
    return layer(64, num_heads=heads, num_kv_heads=1, head_size_v=512, latent=True, **changes)


def test_default_presets_serve_latent_layers_and_their_prompts():
    for heads, kv_dtype in product((1, 20, 128), (torch.bfloat16, torch.float8_e4m3fn)):
        spec = latent(heads, kv_dtype=kv_dtype)
        assert not any(select(PORTABLE, spec, queries).gap for queries in (1, 4, 2048))
        assert not select(PORTABLE, latent(heads, kv_dtype=kv_dtype, sparse=True), 1).gap
    assert not select(PORTABLE, latent(kv_dtype=torch.uint8, sparse=True), 1).gap
    for (size, size_v), causal in product(((192, 128), (256, 256)), (True, False)):
        prompt = layer(size, head_size_v=size_v, block_size=None, causal=causal, lse=True)
        assert select(PORTABLE, prompt, 2048).prefill.variant.headsize == size


@pytest.mark.parametrize(
    ("heads", "queries", "hopper", "portable"),
    [(8, 1, 16, 8), (20, 1, 32, 24), (16, 2, 32, 32), (128, 1, 64, 32)],
)
def test_each_tier_has_its_own_latent_tiles(heads, queries, hopper, portable):
    for kernels, tier, rows in ((DEFAULT, "hopper", hopper), (PORTABLE, "portable", portable)):
        chosen = select(kernels, latent(heads), queries)
        assert (chosen.decode.tier, chosen.decode.variant.rows) == (tier, rows)
        assert (chosen.groups.tier, chosen.prefill) == (tier, None)


@pytest.mark.parametrize(
    ("lines", "spec", "queries"),
    [
        ((), latent(), 1),
        (("16,false,false",), latent(), 100),
        (("16,false,false",), latent(sparse=True), 1),
    ],
)
def test_a_latent_gap_names_the_line_that_closes_it(lines, spec, queries):
    gap = select(of_lines(*lines), spec, queries).gap
    (line,) = re.findall(r"add the line (\S+) to QUIRE_LATENT_CONFIG", gap)
    assert not select(of_lines(*lines, line), spec, queries).gap
