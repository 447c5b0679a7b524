"""Shared prefixes: what is found, that every row is right, and that no request sees another's."""

import math
import random
from contextlib import suppress

import pytest
import torch
from hypothesis import HealthCheck, assume, given, seed, settings
from hypothesis import strategies as st

from tests.cases import BF16, E4M3, E5M2, FP16, NVFP4, Case, Layer, label
from tests.kernels.schedule import Schedule
from tests.oracle import assert_rows_close, assert_same_bits
from vllm_plugin import (
    IndexFault,
    flash_attn_varlen_func,
    get_scheduler_metadata,
    run_attention,
    workspace_bytes,
)


def sharing(*members, block_size=16, **options):
    """A member is (queries, own keys, *runs), and a run (name, keys)."""
    requests = [(queries, own + sum(keys for _, keys in runs)) for queries, own, *runs in members]
    prefixes = [[(name, keys // block_size) for name, keys in runs] for _, _, *runs in members]
    return Case(requests, (4, 1), prefixes=prefixes, block_size=block_size).but(**options)


def on_few_sms(tier, case, sms=1):
    """A large GPU would leave gains as small as these unshared."""
    return Layer(case.but(sm_margin=max(0, tier.device.sm_count - sms)), tier.place)


def check(tier, case, sms=1):
    """Compares with the oracle, and returns the plan's groups."""
    layer = on_few_sms(tier, case, sms)
    layer.assert_right(*layer.run(tier))
    return Schedule(layer.last_plan).groups() if tier.kernels else None


SYSTEM, FIRST, SECOND = ("system", 768), ("first", 768), ("second", 768)
OWN = (1, 17, 300, 64, 129, 5, 33, 2, 700, 48, 16, 90)
FLAT = [(1, own, SYSTEM) for own in OWN]
EVERYONE = {(tuple(range(len(FLAT))), 0, 768)}

FEATURES = [
    {},
    {"dtype": FP16, "lse": True, "padding": 3},
    {"block_size": 64, "layout": "fused"},
    {"block_size": 48, "layout": "head"},
    {"causal": False},
    {"sinks": True, "lse": True},
    {"softcap": 2.0},
    {"alibi": "request"},
    {"num_splits": 2},
    {"kv": E4M3, "descales": "request", "q_dtype": E4M3},
    {"kv": E5M2, "descales": "head"},
    {"kv": NVFP4, "descales": "request"},
    {"heads": (16, 2), "head_size": 64},
    {"heads": (7, 1), "head_size": 80},
    {"heads": (3, 3), "head_size": 64},
    {"head_size": 192, "head_size_v": 128},
    {"head_size": 256},
    {"head_size": 512, "lse": True},
]


@pytest.mark.parametrize("features", FEATURES, ids=label)
def test_a_common_prefix_is_read_once(tier, features):
    assert check(tier, sharing(*FLAT, **features)) in (None, EVERYONE)


def test_each_plan_counts_the_keys_seen_and_the_keys_read(kernel_tier):
    layer = on_few_sms(kernel_tier, sharing(*FLAT, (200, 500)))
    counts = torch.zeros(2, dtype=torch.int64, device=kernel_tier.place)
    for _ in range(2):
        layer.plan(key_counts=counts)
    own = sum(OWN) + 500
    assert counts.tolist() == [2 * (own + 12 * 768), 2 * (own + 768)]


def test_groups_nest_in_any_batch_order(kernel_tier):
    members = [(1, own, SYSTEM, FIRST) for own in OWN[:6]]
    members += [(1, own, SYSTEM, SECOND) for own in OWN[6:]]
    members += [(1, 40, SYSTEM), (1, 900), (0, 0), *[(1, 9, ("apart", 1024))] * 6]
    random.Random(0).shuffle(members)

    def having(name):
        return tuple(i for i, (_, _, *runs) in enumerate(members) if name in dict(runs))

    assert check(kernel_tier, sharing(*members, lse=True)) == {
        (having("system"), 0, 768),
        (having("first"), 768, 1536),
        (having("second"), 768, 1536),
        (having("apart"), 0, 1024),
    }


def test_a_fork_that_gains_too_little_joins_the_group_after_it(kernel_tier):
    greeting = ("greeting", 16)
    members = [(1, 20, greeting, FIRST)] * 8 + [(1, 20, greeting)]
    assert check(kernel_tier, sharing(*members)) == {(tuple(range(8)), 0, 784)}


def test_rows_that_differ_and_agree_again_share_only_their_beginning(kernel_tier):
    members = [(1, 9, SYSTEM, (index % 2, 16), ("again", 1024)) for index in range(12)]
    assert check(kernel_tier, sharing(*members)) == {
        (tuple(range(12)), 0, 768),
        (tuple(range(0, 12, 2)), 768, 1808),
        (tuple(range(1, 12, 2)), 768, 1808),
    }


@pytest.mark.parametrize("kv", [None, E4M3], ids=label)
def test_drafts_and_chunks_beside_decodes(kernel_tier, kv):
    """The long chunk reads for itself, and the last request is writing the pages that it names."""
    members = [*FLAT, (2, 50, SYSTEM), (4, 4, SYSTEM), (13, 1500, SYSTEM), (70, 80, SYSTEM)]
    members += [(780, 12, SYSTEM)]
    case = sharing(*members, kv=kv, alibi="head", lse=True)
    assert check(kernel_tier, case) == {(tuple(range(15)), 0, 768)}


def test_only_keys_before_every_query_are_shared(kernel_tier):
    """These drafts lie inside the common pages, whose later keys they must not see."""
    case = sharing(*[(2, 0, ("all", 1024))] * 10)
    assert check(kernel_tier, case) == {(tuple(range(10)), 0, 1008)}


@pytest.mark.sm_count(24)
@pytest.mark.parametrize("queries", [1, 7])
@pytest.mark.parametrize("sizes", [{}, {"head_size": 512}, {"heads": (20, 1)}], ids=label)
def test_a_group_and_its_members_may_both_be_split(kernel_tier, queries, sizes):
    queries = min(queries, 2) if "heads" in sizes else queries
    members = [(queries, own, ("long", 4096)) for own in (3000, *range(10, 120, 10))]
    layer = on_few_sms(kernel_tier, sharing(*members, lse=True, **sizes), 24)
    layer.assert_right(*layer.run(kernel_tier))
    schedule = Schedule(layer.last_plan)
    assert [job.splits > 1 for job in schedule.prefills if job.rows.grouped] == [True]
    assert schedule.header.decode_slots + schedule.header.prefill_slots > 0


@pytest.mark.parametrize("heads", [(1, 1), (8, 1), (7, 1)], ids=label)
def test_a_group_wider_than_a_tile(kernel_tier, heads):
    members = [(1, 1 + index % 20, ("wide", 256)) for index in range(200 if heads[0] == 1 else 60)]
    case = sharing(*members, heads=heads, head_size=64)
    assert check(kernel_tier, case) == {(tuple(range(len(members))), 0, 256)}


@pytest.mark.parametrize(
    ("options", "variable"),
    [
        ({"window": (800, -1)}, {}),
        ({"num_splits": 1}, {}),
        ({}, {"VLLM_BATCH_INVARIANT": "1"}),
        ({}, {"QUIRE_SHARE_PREFIXES": "0"}),
    ],
    ids=label,
)
def test_nothing_is_shared_where_it_is_ruled_out(kernel_tier, monkeypatch, options, variable):
    for name, value in variable.items():
        monkeypatch.setenv(name, value)
    assert check(kernel_tier, sharing(*FLAT, **options)) == set()


def test_a_batch_that_shares_nothing_keeps_its_bits(kernel_tier):
    case = sharing(*[(1, own) for own in OWN])
    assert_same_bits(case.check(kernel_tier), case.but(prefixes=None).check(kernel_tier))


def assert_others_right(layer, out, faulty):
    expected, _, spread = layer.expected()
    rows = [row for row in range(len(out)) if row != faulty]
    assert_rows_close(out[rows], expected[rows], spread[rows])


def fault_of(tier, layer, plan, out):
    with tier.serving():
        run_attention(plan, **layer.tensors, out=out)
    with pytest.raises(IndexFault) as caught:
        tier.device.raise_fault()
    return caught.value


each_member = pytest.mark.parametrize("faulty", [0, 5], ids=["first", "later"])


@each_member
@pytest.mark.parametrize("column", [0, 40, 48])
def test_a_bad_id_in_one_member_leaves_the_others_right(kernel_tier, faulty, column):
    layer = on_few_sms(kernel_tier, sharing(*FLAT))
    layer.tensors["block_table"][faulty, column] = -3
    out, plan = torch.full_like(layer.tensors["q"], math.nan), layer.plan()
    fault = fault_of(kernel_tier, layer, plan, out)
    assert (fault.kind, fault.request, fault.position) == ("block_id", faulty, column)
    assert Schedule(plan).groups()
    assert_others_right(layer, out, faulty)


@each_member
@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_bad_query_in_one_member_leaves_the_others_right(kernel_tier, faulty, value):
    layer = on_few_sms(kernel_tier, sharing(*FLAT))
    layer.tensors["q"][faulty] = value
    assert_others_right(layer, layer.run(kernel_tier)[0], faulty)
    assert Schedule(layer.last_plan).groups() == EVERYONE


@each_member
@pytest.mark.parametrize("length", [-1, 1 << 20, 2**31 - 1])
def test_a_bad_length_in_one_member_leaves_the_others_right(kernel_tier, faulty, length):
    layer = on_few_sms(kernel_tier, sharing(*FLAT))
    layer.lengths["seqused_k"][faulty] = length
    out, plan = torch.full_like(layer.tensors["q"], math.nan), layer.plan()
    kernel_tier.synchronize()
    with suppress(IndexFault):
        kernel_tier.device.raise_fault()
    with kernel_tier.serving():
        run_attention(plan, **layer.tensors, out=out)
    with suppress(IndexFault):
        kernel_tier.device.raise_fault()
    assert Schedule(plan).groups() == {(tuple(i for i in range(12) if i != faulty), 0, 768)}
    assert not out[faulty].any()
    assert_others_right(layer, out, faulty)


@each_member
@pytest.mark.parametrize("change", ["outer page", "inner page", "bad id", "length"])
def test_a_member_that_changes_after_planning_gets_no_keys(kernel_tier, faulty, change):
    members = [(1, own, SYSTEM, FIRST if index < 6 else SECOND) for index, own in enumerate(OWN)]
    layer = on_few_sms(kernel_tier, sharing(*members))
    plan, table = layer.plan(), layer.tensors["block_table"]
    assert len(Schedule(plan).groups()) == 3
    if change == "length":
        layer.lengths["seqused_k"][faulty] = 16
    else:
        column = {"outer page": 47, "inner page": 48, "bad id": 0}[change]
        table[faulty, column] = -1 if change == "bad id" else table[11, 60]
    out = torch.full_like(layer.tensors["q"], math.nan)
    fault = fault_of(kernel_tier, layer, plan, out)
    assert (fault.kind, fault.request) == ("plan", faulty)
    assert not out[faulty].any()
    assert_others_right(layer, out, faulty)


@pytest.mark.parametrize("name", ["q", "block_table"])
def test_members_that_outgrow_the_tensors_of_a_call_are_reported(kernel_tier, name):
    layer = on_few_sms(kernel_tier, sharing(*FLAT))
    plan, room = layer.plan(), torch.full_like(layer.tensors["q"], math.nan)
    layer.tensors[name] = layer.tensors[name][:10] if name == "q" else layer.tensors[name][:, :20]
    fault = fault_of(kernel_tier, layer, plan, room[: len(layer.tensors["q"])])
    assert fault.kind == ("cu_seqlens_q" if name == "q" else "kv_length")
    assert room[10:].isnan().all() if name == "q" else not room.any()


def test_a_launch_follows_plans_with_and_without_sharing(kernel_tier):
    """As a captured one does: it keeps the first plan's parameters."""
    cases = [sharing(*[(1, own + 768) for own in OWN]), sharing(*FLAT)]
    layers = [on_few_sms(kernel_tier, case) for case in cases]
    size = workspace_bytes(cases[0].spec, len(OWN), kernel_tier.place)
    workspace = torch.full((size,), 0xFF, dtype=torch.uint8, device=kernel_tier.place)
    first = layers[0].plan(workspace)
    for layer in (*layers, *layers):
        assert bool(Schedule(layer.plan(workspace)).groups()) == (layer is layers[1])
        with kernel_tier.serving():
            layer.assert_right(*run_attention(first, **layer.tensors))


def test_flash_attn_varlen_func_shares_by_itself_or_through_its_metadata(kernel_tier):
    """Sharing sums in another order, so the bits tell whether a call did."""
    case = sharing(
        *[(1, own, ("long", kernel_tier.size(16384, 1024))) for own in OWN], heads=(8, 2)
    )
    layer = Layer(case, kernel_tier.place)
    shared, _ = layer.run(kernel_tier)
    assert Schedule(layer.last_plan).groups()
    arguments = layer.flash_arguments()
    table = arguments["block_table"]

    def attend(planned_with, **changes):
        metadata = get_scheduler_metadata(
            *(len(OWN), 1, 1 << 20, *case.heads, 128, arguments["seqused_k"]),
            cu_seqlens_q=arguments["cu_seqlens_q"],
            page_size=16,
            causal=True,
            block_table=planned_with,
        )
        with kernel_tier.serving():
            return flash_attn_varlen_func(**arguments | changes, scheduler_metadata=metadata)

    with kernel_tier.serving():
        assert_same_bits(flash_attn_varlen_func(**arguments), shared)
    assert_same_bits(attend(table), shared)
    assert_same_bits(attend(table.flip(1).contiguous()), shared)  # Not its table: it plans anew.
    layer.assert_right(unshared := attend(None))
    assert not torch.equal(unshared, shared)


@st.composite
def trees(draw, tier):
    def one_of(*values):
        return draw(st.sampled_from(values))

    block_size, kv = one_of(16, 16, 64, 48), one_of(None, None, E4M3, NVFP4)
    pages = [draw(st.integers(1, tier.size(4096, 640) // block_size)) for _ in range(3)]
    members = []
    for _ in range(draw(st.integers(2, tier.size(60, 14)))):
        path = draw(st.lists(st.sampled_from([0, 0, 0, 1, 2]), max_size=3))
        # A run that is named by its level alone can come after runs that differ.
        names = [
            level if turn == 2 else tuple(path[: level + 1]) for level, turn in enumerate(path)
        ]
        runs = [(name, count * block_size) for name, count in zip(names, pages, strict=False)]
        members.append((one_of(1, 1, 1, 2, 5, 0, 40), draw(st.integers(0, 200)), *runs))
    assume(any(queries for queries, *_ in members))
    return sharing(
        *members,
        block_size=block_size,
        heads=one_of((4, 1), (8, 2), (2, 2), (7, 1), (24, 1)),
        head_size=one_of(64, 128, 256),
        dtype=one_of(BF16, FP16),
        kv=kv,
        sinks=draw(st.booleans()),
        lse=draw(st.booleans()),
        alibi=one_of(None, None, "request"),
        descales=one_of(None, "request"),
        garbage=one_of(math.nan, math.inf),
        num_splits=one_of(0, 0, 3),
        seed=draw(st.integers(0, 1000)),
    )


@pytest.mark.timeout(0)
def test_random_trees(tier, pytestconfig):
    found = []

    @seed(pytestconfig.getoption("--case-seed"))
    @settings(
        max_examples=pytestconfig.getoption("--cases"),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(trees(tier), st.sampled_from([1, 1, 2, tier.size(132, 3)]))
    def run(case, sms):
        found.append(check(tier, case, sms))

    run()
    assert any(found) == tier.kernels
