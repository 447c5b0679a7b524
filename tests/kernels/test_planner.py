"""The split guard: properties of the real plan kernel, run by the simulator for any GPU size."""

from collections import defaultdict
from itertools import accumulate, pairwise

import pytest
import torch
from hypothesis import HealthCheck, example, given, seed, settings
from hypothesis import strategies as st

from tests import simulator
from tests.cases import CANARY, Case
from tests.kernels.schedule import Schedule
from vllm_plugin import plan_attention, workspace_bytes

MILLION = 1 << 20


def planned(tier, sm_count, case):
    queries, keys = zip(*case.requests, strict=True)
    with simulator.installed(tier, sm_count) as device:
        size = workspace_bytes(case.spec, len(keys), device.place)
        workspace = torch.empty(size + 256, dtype=torch.uint8)
        workspace[size:] = CANARY
        plan = plan_attention(
            case.spec,
            torch.tensor([0, *accumulate(queries)], dtype=torch.int32),
            max(queries),
            seqused_k=torch.tensor(keys, dtype=torch.int32),
            num_splits=case.num_splits,
            sm_margin=case.sm_margin,
            workspace=workspace[:size],
        )
        device.raise_fault()
    assert plan.launches
    assert (workspace[size:] == CANARY).all()
    return Schedule(plan)


def check_cover(schedule, tiling, jobs, pieces, slots, most_pieces):
    """Every tile of every unit is in one piece, and the merge finds a split unit's slots."""
    by_unit = defaultdict(list)
    for piece in pieces:
        assert len(piece.tiles) > 0
        by_unit[piece.request, piece.unit].append(piece)
    for job in jobs:
        request = job.rows.first.request
        for unit in range(schedule.units(tiling, job)):
            own, whole = by_unit.pop((request, unit)), schedule.tiles(tiling, job, unit)
            assert (own[0].tiles.start, own[-1].tiles.stop) == (whole.start, whole.stop)
            assert all(a.tiles.stop == b.tiles.start for a, b in pairwise(own))
            assert len(own) <= (most_pieces or len(whole))
            for number, piece in enumerate(own if len(own) > 1 else ()):
                split = schedule.slots[piece.slot]
                assert (split.job.rows.first.request, split.unit) == (request, unit)
                assert (split.slots.begin + number, split.slots.end) == (
                    piece.slot,
                    own[-1].slot + 1,
                )
    assert not by_unit
    assert sorted(piece.slot for piece in pieces if piece.slot is not None) == list(slots)


def check(tier, sm_count, case):
    schedule = planned(tier, sm_count, case)
    header, layer, budget = schedule.header, schedule.layer, max(1, sm_count - case.sm_margin)
    jobs = schedule.decodes + schedule.prefills
    listed = {job.rows.first.request: (job.rows.tokens, job.keys.live.end) for job in jobs}
    assert listed == {index: r for index, r in enumerate(case.requests) if r[0]}
    assert len(listed) == len(jobs)

    runs = [list(schedule.decode_pieces(run)) for run in schedule.runs]
    assert sum(map(bool, runs)) <= budget * layer.decode.blocks_per_sm
    assert header.decode_slots <= layer.decode.slots == layer.prefill.first_slot
    pieces, slots = [piece for run in runs for piece in run], range(header.decode_slots)
    check_cover(schedule, layer.decode, schedule.decodes, pieces, slots, case.num_splits)

    each = [list(schedule.prefill_pieces(request)) for request in schedule.prefills]
    starts = [request.start for request in schedule.prefills]
    assert [*starts, header.prefill_pieces] == [0, *accumulate(map(len, each))]
    room = max(1, budget * layer.prefill.blocks_per_sm >> layer.prefill.paired)
    most = min(header.prefill_pieces, layer.prefill.blocks, room)
    shared = tier == "hopper" and schedule.decodes
    assert (min(most, 1) if shared else most) <= header.prefill_blocks <= most
    pieces = [piece for own in each for piece in own]
    slots = range(layer.prefill.first_slot, layer.prefill.first_slot + header.prefill_slots)
    assert slots.stop <= len(schedule.slots)
    check_cover(schedule, layer.prefill, schedule.prefills, pieces, slots, case.num_splits)
    return runs, pieces


@st.composite
def steps(draw):
    kv_heads = draw(st.integers(1, 8) | st.integers(1, 128))
    group = draw(st.sampled_from([g for g in (1, 4, 7, 8, 16, 71) if g * kv_heads <= 1024]))
    queries = draw(st.sampled_from([st.just(1), st.integers(0, 16), st.integers(0, 400)]))
    keys = st.integers(0, 300) | st.integers(0, 20_000) | st.integers(0, MILLION)
    return Case(
        draw(st.lists(st.tuples(queries, keys), min_size=1, max_size=12)),
        heads=(kv_heads * group, kv_heads),
        head_size=draw(st.sampled_from([64, 128, 256, 512])),
        block_size=64,
        window=(draw(st.just(-1) | st.integers(0, 5000)), -1),
        num_splits=draw(st.sampled_from([0, 0, 1, 2, 7, 1000])),
        sm_margin=draw(st.sampled_from([0, 0, 0, 3, 1000])),
    )


@pytest.mark.timeout(0)
def test_any_step_on_any_gpu(pytestconfig):
    @seed(pytestconfig.getoption("--case-seed"))
    @settings(
        max_examples=10 * pytestconfig.getoption("--cases"),
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.sampled_from(["hopper", "portable"]), st.integers(1, 200), steps())
    @example("hopper", 20, Case([(1, 33001), (1, 257)], (32, 32), 256))
    @example("hopper", 1, Case([(1, MILLION), (200, MILLION)], (128, 128)))
    @example("hopper", 200, Case([(1, 0), (0, MILLION), (1, 1)], (1, 1)))
    @example("hopper", 132, Case([(1 + n % 3 * 20, 7 * n) for n in range(1300)]))
    def run(tier, sm_count, case):
        check(tier, sm_count, case)

    run()


@pytest.mark.parametrize(
    "keys", [[131072], [131072] + 31 * [4096], 1024 * [700]], ids=["one", "skewed", "many"]
)
def test_decode_blocks_get_equal_work(keys):
    runs, _ = check("hopper", 132, Case([(1, each) for each in keys], (32, 8)))
    costs = [sum(len(piece.tiles) + 1 for piece in run) for run in runs if run]
    assert len(costs) >= 0.9 * len(runs)
    assert max(costs) - min(costs) <= 4


def test_the_heads_of_a_request_are_cut_alike():
    runs, _ = check("hopper", 132, Case([(1, 1000 + 777 * n) for n in range(40)], (32, 8)))
    for first in range(0, len(runs), 8):
        team = runs[first : first + 8]
        assert [{piece.unit for piece in run} for run in team] == [{head} for head in range(8)]
        assert len({tuple((piece.request, piece.tiles) for piece in run) for run in team}) == 1


@pytest.mark.parametrize(("prompt", "fewest", "most"), [(512, 1, 12), (8192, 67, 131)])
def test_prefill_leaves_sms_to_decode(prompt, fewest, most):
    schedule = planned("hopper", 132, Case(128 * [(1, 2048)] + [(prompt, prompt)], (32, 8)))
    assert fewest <= schedule.header.prefill_blocks <= most


def test_a_short_chunk_over_a_long_context_fills_the_gpu():
    _, pieces = check("hopper", 132, Case([(256, 32768)], (8, 1)))
    assert 120 <= len(pieces) <= 132


@pytest.mark.parametrize("kv_heads", [1, 8, 128])
@pytest.mark.parametrize(
    "keys", [[MILLION], [131072], [131072] + 31 * [4097], 600 * [8193]], ids=lambda k: str(len(k))
)
def test_batch_invariance_splits_at_every_segment_or_at_none(monkeypatch, kv_heads, keys):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    schedule = planned("hopper", 132, Case([(1, each) for each in keys], (kv_heads, kv_heads)))
    split = [request for request in schedule.prefills if request.splits > 1]
    assert all(request.splits == -(-request.keys.live.end // 4096) for request in split)
    slots = sum(kv_heads * request.splits for request in split)
    assert slots == schedule.header.prefill_slots <= len(schedule.slots)
    assert bool(split) == (kv_heads * sum(keys) <= 4096 * len(schedule.slots))
