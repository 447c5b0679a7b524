"""The groups that the real plan kernels find in large tables, run by the simulator."""

import random
from collections import defaultdict

import pytest
import torch

from tests import simulator
from tests.cases import CANARY, Case
from tests.kernels.schedule import Schedule
from vllm_plugin import plan_attention, workspace_bytes


def planned(rows, case, queries=1):
    """Each request has the pages of its row, and then its queries."""
    width = max(map(len, rows)) + 1
    table = torch.tensor([[*row, *[-1 - n] * (width - len(row))] for n, row in enumerate(rows)])
    lengths = torch.tensor([len(row) * case.block_size + queries for row in rows])
    with simulator.installed("hopper", 132) as device:
        size = workspace_bytes(case.spec, len(rows), device.place)
        workspace = torch.empty(size + 256, dtype=torch.uint8)
        workspace[size:] = CANARY
        plan = plan_attention(
            case.spec,
            torch.arange(len(rows) + 1, dtype=torch.int32) * queries,
            queries,
            seqused_k=lengths.int(),
            block_table=table.int(),
            workspace=workspace[:size],
        )
    assert (workspace[size:] == CANARY).all()
    schedule = Schedule(plan)
    assert_sound(schedule, rows)
    return schedule


def assert_sound(schedule, rows):
    """Each request's keys are read exactly once, from its own pages, into room of its own."""
    layer, spec, spans = schedule.layer, schedule.spec, defaultdict(list)
    for job in schedule.decodes + schedule.prefills:
        requests, live = schedule.records.requests_of(job), job.keys.live
        columns = slice(live.begin // spec.block_size, live.end // spec.block_size)
        assert all(rows[request][columns] == rows[requests[0]][columns] for request in requests)
        for request in requests:
            spans[request].append((live.begin, live.end, job.splits if job.rows.grouped else 1))
    for request, row in enumerate(rows):
        begins, ends, _ = zip(*sorted(spans[request]), strict=True)
        assert begins == (0, *ends[:-1]) and ends[-1] > len(row) * spec.block_size

    reached = layer.first_pooled
    for token in sorted((each.token for each in schedule.members), key=lambda token: token.sums):
        assert token.parts == sum(parts for *_, parts in spans[token.request])
        assert token.sums >= reached
        reached = token.sums + token.parts * spec.num_heads * (spec.head_size_v + 8)
    assert reached <= layer.first_pooled + layer.pool_floats


def run(name, pages):
    return list(range(name * 10_000, name * 10_000 + pages))


LLAMA = Case([], (32, 8), block_size=64)


@pytest.mark.parametrize("seed", range(4))
def test_every_fork_of_a_random_tree_becomes_a_group(seed):
    draw = random.Random(seed)
    paths = [[draw.randrange(3) for _ in range(draw.randrange(4))] for _ in range(150)]

    def name(path):
        return int("".join(map(str, [1, *path])), 3)

    rows = [[p for n in range(len(path)) for p in run(name(path[: n + 1]), 32)] for path in paths]
    ends = defaultdict(int)
    for depth in range(1, 4):
        for stem in {tuple(path[:depth]) for path in paths if len(path) >= depth}:
            requests = tuple(i for i, path in enumerate(paths) if tuple(path[:depth]) == stem)
            if len(requests) > 1:
                ends[requests] = depth * 32 * 64
    assert {(requests, end) for requests, _, end in planned(rows, LLAMA).groups()} == {
        *ends.items()
    }


@pytest.mark.parametrize("seed", range(6))
def test_rows_that_keep_differing_and_agreeing_are_planned_soundly(seed):
    draw = random.Random(seed)
    rows = [
        [p for n in range(draw.randrange(7)) for p in run(2 * n + (draw.random() < 0.2), 16)]
        for _ in range(60)
    ]
    assert planned(rows, LLAMA).groups()


def test_a_chain_of_ever_longer_rows_shares_its_first_forks():
    groups = planned([run(1, 16 * (n + 1)) for n in range(40)], LLAMA).groups()
    assert (tuple(range(40)), 0, 1024) in groups
    assert len(groups) >= 16


def test_a_batch_past_the_limits_shares_among_its_first_requests():
    ((requests, _, _),) = planned([run(1, 32)] * 1100, LLAMA.but(heads=(8, 2))).groups()
    assert requests == tuple(range(1024))
    ((requests, _, _),) = planned([run(1, 32)] * 400, LLAMA, queries=4).groups()
    assert requests == tuple(range(len(requests))) and 200 < len(requests) < 400


def test_a_full_pool_gives_up_the_least_useful_groups():
    """Two parts for each token fit, and three do not."""
    rows = [run(1, 128) + run(2 + n % 4, 8) for n in range(260)]
    assert len(planned(rows[:100], LLAMA, queries=4).groups()) == 5
    assert (tuple(range(260)), 0, 8192) in (groups := planned(rows, LLAMA, queries=4).groups())
    assert len(groups) < 5


def test_pages_past_the_list_are_left_unshared():
    rows = [run(n // 2, 9000 + 50 * (n // 2)) for n in range(32)]
    groups = planned(rows, LLAMA.but(block_size=16)).groups()
    assert 0 < len(groups) < 16
    assert (30, 31) in {requests for requests, _, _ in groups}


def test_a_gain_smaller_than_the_cost_of_a_merge_is_left():
    assert planned([run(1, 4)] * 8, LLAMA).groups() == set()
