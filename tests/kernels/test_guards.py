"""Bad index values: reported alike on every tier, and confined to their own request."""

import math
from contextlib import suppress

import pytest
import torch

from tests.cases import BF16, E4M3, NVFP4, Case, Layer, empty_cache, label
from tests.oracle import assert_rows_close, assert_same_bits
from vllm_plugin import IndexFault, run_attention, write_kv_cache

INT_MAX, INT_MIN = 2**31 - 1, -(2**31)
DECODE = Case([(1, 40), (1, 50), (1, 33)], (4, 2), spare_columns=0)
SPECULATIVE = DECODE.but(requests=[(1, 40), (2, 50), (1, 33)])
PREFILL = DECODE.but(requests=[(20, 40), (40, 50), (1, 33)])
UNPAGED = PREFILL.but(block_size=None)
DEQUANTISED = PREFILL.but(heads=(64, 1), head_size=64, kv=E4M3)  # Its keys pass through scratch.
PAGES = 12  # In the pools of the paged cases.

# The case, the tensor and index to spoil, its bad value, and the fault's first three fields.
FAULTS = [
    *(
        (case, "block_table", (1, column), value, ("block_id", 1, column))
        for case in (DECODE, PREFILL)
        for column, value in ((0, -1), (2, PAGES), (3, INT_MAX), (1, INT_MIN))
    ),
    (PREFILL.but(kv=NVFP4), "block_table", (1, 3), PAGES, ("block_id", 1, 3)),
    (DEQUANTISED, "block_table", (1, 2), -3, ("block_id", 1, 2)),
    (DEQUANTISED, "seqused_k", 1, 65, ("kv_length", 1, -1)),
    (DECODE.but(kv=E4M3), "block_table", (1, 0), -7, ("block_id", 1, 0)),
    (PREFILL.but(block_size=64), "block_table", (1, 0), 5, ("block_id", 1, 0)),
    *(
        (case, "seqused_k", 1, value, ("kv_length", 1, -1))
        for case in (DECODE, PREFILL)
        for value in (-1, 65, INT_MAX, INT_MIN)
    ),
    (SPECULATIVE, "cu_seqlens_q", 3, 5, ("cu_seqlens_q", 2, 3)),
    (DECODE, "cu_seqlens_q", 0, -1, ("cu_seqlens_q", 0, 0)),
    (PREFILL, "cu_seqlens_q", 0, 1, ("cu_seqlens_q", 0, 0)),
    (PREFILL, "cu_seqlens_q", 3, 59, ("cu_seqlens_q", 2, 3)),
    (PREFILL, "cu_seqlens_q", 3, INT_MAX, ("cu_seqlens_q", 2, 3)),
    (PREFILL, "cu_seqlens_q", 3, INT_MIN, ("cu_seqlens_q", 2, 3)),
    (UNPAGED, "cu_seqlens_k", 0, -5, ("cu_seqlens_k", 0, 0)),
    (UNPAGED, "cu_seqlens_k", 3, 127, ("cu_seqlens_k", 2, 3)),
    (UNPAGED, "cu_seqlens_k", 3, 89, ("cu_seqlens_k", 2, 3)),
]
each_fault = pytest.mark.parametrize(
    ("case", "name", "index", "value", "where"),
    FAULTS,
    ids=[label(f"{number}-{fault[1]}={fault[3]}") for number, fault in enumerate(FAULTS)],
)


def fields(fault):
    return fault.kind, fault.request, fault.position, fault.value


def provoke(tier, call):
    """The fault that `call` meets. PyTorch raises it at once, and kernels at the next call."""
    if tier.kernels:
        with tier.serving():
            call()
        call = Layer(DECODE, tier.place).plan
    with pytest.raises(IndexFault) as caught:
        call()
    return caught.value


def faulty_step(tier, layer, **changes):
    """The fault of one step, with attention launched even if the plan kernel met it first."""
    plan = layer.plan()
    tier.synchronize()

    def attend():
        run_attention(plan, **layer.tensors | changes)

    try:
        tier.device.raise_fault()
    except IndexFault as fault:
        with tier.serving():
            attend()
        with suppress(IndexFault):
            tier.device.raise_fault()
        return fault
    return provoke(tier, attend)


@each_fault
def test_a_bad_index_is_reported_and_confined(tier, case, name, index, value, where):
    layer = Layer(case.but(num_splits=1), tier.place)
    clean, _ = layer.run(tier)
    (layer.lengths | layer.tensors)[name][index] = value
    room = torch.full((len(clean) + 2, *clean.shape[1:]), math.nan, dtype=BF16, device=tier.place)
    fault = faulty_step(tier, layer, out=room[1:-1])
    assert fields(fault) == (*where, value)
    assert room[[0, -1]].isnan().all()
    if tier.kernels:
        for request in {0, 1, 2} - {fault.request}:
            rows = slice(*layer.starts[request : request + 2])
            assert_same_bits(room[1:-1][rows], clean[rows])
    DECODE.check(tier)  # The process goes on, and the fault is raised only once.


@each_fault
def test_validation_raises_before_attention_runs(tier, case, name, index, value, where):
    layer = Layer(case, tier.place)
    (layer.lengths | layer.tensors)[name][index] = value
    out = torch.full_like(layer.tensors["q"], math.nan)
    with pytest.raises(IndexFault) as caught:
        run_attention(layer.plan(), **layer.tensors, out=out, validate=True)
    assert fields(caught.value) == (*where, value)
    assert out.isnan().all()
    DECODE.check(tier)


@pytest.mark.parametrize(
    ("position", "value", "blamed"),
    [(2, -3, 2), (2, 5, 2), (2, INT_MAX, 2), (2, INT_MIN, 2), (1, 62, 1), (2, 62, 3)],
)
def test_a_bad_offset_between_two_requests(tier, position, value, blamed):
    """In 0, 20, 62, 61 the lengths alone do not tell which is wrong, so the later is blamed."""
    layer = Layer(PREFILL, tier.place)
    offsets = layer.lengths["cu_seqlens_q"]
    offsets[position] = value
    layer.lengths["max_seqlen_q"] = 64
    assert fields(faulty_step(tier, layer)) == ("cu_seqlens_q", blamed - 1, blamed, offsets[blamed])


@pytest.mark.parametrize("queries", [1, 20])
@pytest.mark.parametrize(
    ("offsets", "position", "healthy"),
    [
        ([0, 1, 2, 3, 4, 4, 0, 0], 6, [0, 1, 2, 3]),
        ([0, 1, 2, 3, 4, 0, 0, 0], 5, [0, 1, 2, 3]),
        ([0, 1, -5, 3, 4, 4, 4, 4], 2, [0, 3]),
        ([0, 1, 2, 3, 1, 2, 3, 4], 4, [0, 1, 2]),
        ([0, 1, 1 << 25, -1, 4, 4, 4, 4], 2, [0]),
    ],
    ids=label,
)
def test_bad_offsets_leave_no_row_unwritten(tier, queries, offsets, position, healthy):
    layer = Layer(DECODE.but(requests=[(queries, 40)] * 4 + [(0, 0)] * 3), tier.place)
    expected, _, spread = layer.expected()
    layer.lengths["cu_seqlens_q"].copy_(torch.tensor(offsets) * queries)
    out = torch.full_like(layer.tensors["q"], math.nan)
    fault = faulty_step(tier, layer, out=out)
    assert (fault.kind, fault.position) == ("cu_seqlens_q", position)
    for request in range(4) if tier.kernels else ():
        rows = slice(request * queries, (request + 1) * queries)
        if request in healthy:
            assert_rows_close(out[rows], expected[rows], spread[rows])
        else:
            assert not out[rows].any()


def test_a_request_without_queries_may_outgrow_its_table_row(tier):
    layer = Layer(DECODE.but(requests=[(1, 40), (0, 50), (1, 33)]), tier.place)
    layer.lengths["seqused_k"][1] = 1000
    for validate in (False, True):
        layer.assert_right(*layer.run(tier, validate=validate))


@pytest.mark.parametrize("limit", [1, 39])
def test_more_queries_than_max_seqlen_q(tier, limit):
    layer = Layer(DECODE.but(requests=[(1, 40), (40, 50), (1, 33)]), tier.place)
    layer.lengths["max_seqlen_q"] = limit
    assert fields(faulty_step(tier, layer)) == ("query_length", 1, -1, 40)


@pytest.mark.parametrize("case", [DECODE, PREFILL], ids=["decode", "prefill"])
def test_a_bad_page_shows_nothing_of_another_request(kernel_tier, case):
    """Every page but the faulty request's own holds a marker, page 0 and the last included."""
    layer = Layer(case, kernel_tier.place)
    table, v = layer.tensors["block_table"], layer.tensors["v"]
    v.fill_(1e30)
    v[table[1].long()] = 1.0
    out = torch.zeros_like(layer.tensors["q"])
    for value in (-1, PAGES):
        table[1, 1] = value
        faulty_step(kernel_tier, layer, out=out)
        assert (out[slice(*layer.starts[1:3])].abs() < 2).all()


def test_a_late_fault_says_that_it_is_late(kernel_tier):
    layer = Layer(DECODE, kernel_tier.place)
    layer.tensors["block_table"][2, 0] = -9
    layer.run(kernel_tier)
    with pytest.raises(IndexFault, match=r"block_table\[2, 0\] is -9") as caught:
        run_attention(layer.plan(), **layer.tensors)
    assert "earlier call" in caught.value.__notes__[0]


@pytest.mark.parametrize("kv", [BF16, E4M3, NVFP4], ids=label)
@pytest.mark.parametrize("slot", [128, -2, 2**32 + 5, 2**63 - 1, -(2**63)])
def test_a_bad_slot_writes_nothing(tier, kv, slot):
    def write(slots, **options):
        k, v, *scales = (part[1:-1] for part in parts)
        slots = torch.tensor(slots, device=tier.place)
        write_kv_cache(x, x, k, v, slots, block_scales=tuple(scales) or None, **options)

    def changed_slots():
        changed = [(part.view(torch.uint8) != 0x55).flatten(2).any(2).flatten() for part in parts]
        return {tuple((each.nonzero().flatten() - 16).tolist()) for each in changed}

    cache = empty_cache(kv, 10, 2, 128, tier.place)  # 8 pages between two canaries.
    parts = (*cache[:2], *(cache[2] or ()))
    x = torch.ones(3, 2, 128, dtype=BF16, device=tier.place)
    with pytest.raises(IndexFault) as caught:
        write([5, -1, slot], validate=True)
    assert changed_slots() == {()}
    fault = provoke(tier, lambda: write([5, -1, slot]))
    assert fields(fault) == fields(caught.value) == ("slot", -1, 2, slot)
    assert changed_slots() == {(5,)}


@pytest.mark.parametrize(
    "case", [DECODE, PREFILL, DEQUANTISED], ids=["decode", "prefill", "dequantised"]
)
def test_a_page_past_the_limit_is_a_fault(tier, case):
    layer = Layer(case, tier.place)
    highest = int(layer.tensors["block_table"][layer.tensors["block_table"] < PAGES].max())
    limit = torch.tensor([highest + 1], dtype=torch.int32, device=tier.place)
    with tier.serving():
        layer.assert_right(*run_attention(layer.plan(page_limit=limit), **layer.tensors))
    limit -= 1
    plan = layer.plan(page_limit=limit)
    fault = provoke(tier, lambda: run_attention(plan, **layer.tensors))
    assert (fault.kind, fault.value) == ("block_id", highest)


def test_a_slot_past_the_page_limit_writes_nothing(tier):
    k, v, _ = empty_cache(BF16, 4, 2, 128, tier.place)
    x = torch.ones(2, 2, 128, dtype=BF16, device=tier.place)
    slots, limit = torch.tensor([31, 32], device=tier.place), x.new_full((1,), 2, dtype=torch.int32)
    fault = provoke(tier, lambda: write_kv_cache(x, x, k, v, slots, page_limit=limit))
    assert fields(fault) == ("slot", -1, 1, 32)
    assert (v == 1).flatten(2).all(2).flatten().nonzero().tolist() == [[31]]


def test_the_environment_turns_validation_on(tier, monkeypatch):
    monkeypatch.setenv("QUIRE_VALIDATE", "1")
    layer = Layer(DECODE, tier.place)
    layer.tensors["block_table"][0, 1] = -1
    with pytest.raises(IndexFault, match=r"block_table\[0, 1\] is -1"):
        run_attention(layer.plan(), **layer.tensors)


@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize("byte", [0x7F, 0x80, 0xB8])
def test_validation_reports_a_signed_or_nan_scale_in_a_live_slot(tier, side, byte):
    layer = Layer(DECODE.but(kv=NVFP4, window=(30, -1)), tier.place)
    layer.assert_right(*layer.run(tier, validate=True))  # Slots that are not live hold 0xFF.
    layer.tensors["block_scales"][side][layer.tensors["block_table"][1, 2], 3, 1, 4] = byte
    with pytest.raises(IndexFault) as caught:
        layer.run(tier, validate=True)
    assert fields(caught.value) == ("block_scale", 1, 35, byte)


def test_keys_in_an_empty_cache_are_a_fault(tier):
    layer = Layer(DECODE, tier.place)
    empty = {name: layer.tensors[name][:0] for name in "kv"}
    with pytest.raises(IndexFault, match="no page of the cache"):
        run_attention(layer.plan(), **layer.tensors | empty)
