"""CUDA graphs, streams and synchronisation. These need a GPU."""

import pytest
import torch

from tests.cases import BF16, E4M3, FP32, Case, Layer, constant, empty_cache
from tests.oracle import assert_same_bits
from vllm_plugin import (
    FallbackError,
    IndexFault,
    flash_attn_varlen_func,
    plan_attention,
    run_attention,
    workspace_bytes,
    write_kv_cache,
)

CASE = Case([(1, 900), (1, 40), (30, 300)])


def captured(tier, function):
    with tier.serving():
        function()  # Loads the kernels, which capture does not allow.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        function()
    return graph


class Step:
    """Buffers at fixed addresses, as an engine keeps them, that take one layer after another."""

    def __init__(self, tier, case, requests, max_queries):
        self.case, self.place, self.max_queries = case, tier.place, max_queries

        def zeros(*shape, dtype=BF16):
            return torch.zeros(shape, dtype=dtype, device=tier.place)

        self.workspace = zeros(workspace_bytes(case.spec, requests, tier.place), dtype=torch.uint8)
        self.lengths = {
            "cu_seqlens_q": zeros(requests + 1, dtype=torch.int32),
            "seqused_k": zeros(requests, dtype=torch.int32),
        }
        self.tensors = {name: zeros(2100, 16, 2, 128) for name in "kv"}
        self.tensors["q"] = zeros(requests * max_queries, 8, 128)
        self.tensors["block_table"] = zeros(requests, 2100, dtype=torch.int32)
        self.out = torch.empty_like(self.tensors["q"])

    def load(self, requests, prefixes=None):
        padding = len(self.out) - sum(queries for queries, _ in requests)
        layer = Layer(
            self.case.but(requests=requests, padding=padding, prefixes=prefixes), self.place
        )
        for name, buffer in (self.lengths | self.tensors).items():
            source = (layer.lengths | layer.tensors)[name]
            buffer[tuple(map(slice, source.shape))] = source
        self.out.fill_(torch.nan)
        return layer

    def plan(self, table=True):
        options = {"max_seqlen_q": self.max_queries, "workspace": self.workspace}
        options["block_table"] = self.tensors["block_table"] if table else None
        return plan_attention(self.case.spec, **self.lengths, **options)

    def run(self, plan):
        run_attention(plan, **self.tensors, out=self.out)


@pytest.mark.parametrize("plan_inside", [False, True])
@pytest.mark.parametrize("queries", [1, 4, 200])
def test_a_graph_replays_with_any_lengths(gpu_tier, plan_inside, queries):
    step = Step(gpu_tier, CASE, 8, queries)
    step.load([(1, 1)] * 8)
    plan = step.plan()
    graph = captured(gpu_tier, lambda: step.run(step.plan() if plan_inside else plan))
    for requests in (
        [(1, 32768), (1, 1)] + [(0, 0)] * 6,
        [(queries, 700)] * 8,
        [(1, 2000), (queries, 300), (1, 0), (0, 0)] * 2,
        [(1, 1)] * 8,
    ):
        layer = step.load(requests)
        if not plan_inside:
            step.plan()
        graph.replay()
        layer.assert_right(step.out)
        first = step.out.clone()
        graph.replay()
        assert_same_bits(step.out, first)


SHARED = [(1, 16384 + 9 * n) for n in range(32)], [[("a", 512), (n % 2, 512)] for n in range(32)]
APART = [(1, 1000)] * 32, None


@pytest.mark.parametrize("plan_inside", [False, True])
@pytest.mark.parametrize("queries", [1, 200])
@pytest.mark.parametrize("first", [APART, SHARED], ids=["captured apart", "captured sharing"])
def test_a_graph_replays_with_and_without_sharing(gpu_tier, plan_inside, queries, first):
    step = Step(gpu_tier, CASE, 32, queries)
    step.load(*first)
    plan = step.plan()
    graph = captured(gpu_tier, lambda: step.run(step.plan() if plan_inside else plan))
    for batch in (SHARED, APART, SHARED):
        layer = step.load(*batch)
        if not plan_inside:
            step.plan()
        graph.replay()
        layer.assert_right(step.out)
        assert ("shared" in str(plan)) == (batch is SHARED)


@pytest.mark.parametrize("captured_with_table", [False, True])
def test_a_graph_follows_plans_with_and_without_the_table(gpu_tier, captured_with_table):
    step = Step(gpu_tier, CASE, 32, 1)
    layer, plan = step.load(*SHARED), step.plan(captured_with_table)
    graph = captured(gpu_tier, lambda: step.run(plan))
    step.out.fill_(torch.nan)
    assert "shared" not in str(step.plan(not captured_with_table))
    graph.replay()
    layer.assert_right(step.out)


def test_a_fault_in_a_replay_is_raised_at_the_next_step(gpu_tier):
    step = Step(gpu_tier, CASE, 2, 1)
    layer, plan = step.load([(1, 100), (1, 100)]), step.plan()
    graph = captured(gpu_tier, lambda: step.run(plan))
    step.tensors["block_table"][1, 2] = -4
    graph.replay()
    gpu_tier.synchronize()
    with pytest.raises(IndexFault, match=r"block_table\[1, 2\] is -4"):
        step.plan()
    step.load(layer.case.requests)
    step.plan()
    graph.replay()
    layer.assert_right(step.out)


def test_the_writer_replays_with_other_slots(gpu_tier):
    k, v, _ = empty_cache(BF16, 4, 2, 128, gpu_tier.place)
    x = torch.randn(3, 2, 128, device=gpu_tier.place).to(BF16)
    slots = torch.full((3,), -1, device=gpu_tier.place)
    graph = captured(gpu_tier, lambda: write_kv_cache(x, x, k, v, slots))
    slots.copy_(torch.tensor([40, 3, 17]))
    graph.replay()
    assert_same_bits(v[slots // 16, slots % 16], x)


@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capture_refuses_what_would_wait(gpu_tier, monkeypatch):
    layer, wide = (Layer(case, gpu_tier.place) for case in (CASE, CASE.but(dtype=FP32)))
    monkeypatch.setenv("QUIRE_VALIDATE", "1")
    out = torch.empty_like(layer.tensors["q"])
    graph = captured(gpu_tier, lambda: flash_attn_varlen_func(**layer.flash_arguments(), out=out))
    out.fill_(torch.nan)
    graph.replay()
    layer.assert_right(out)

    monkeypatch.setenv("QUIRE_NO_FALLBACK", "0")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        with pytest.raises(RuntimeError, match="validate=True waits for the GPU"):
            flash_attn_varlen_func(**layer.flash_arguments(), validate=True)
        with pytest.raises(FallbackError, match="cannot be captured"):
            flash_attn_varlen_func(**wide.flash_arguments())


def test_a_step_neither_waits_nor_allocates(gpu_tier):
    step = Step(gpu_tier, CASE, 3, 30)
    layer = step.load(CASE.requests)
    with gpu_tier.serving():
        step.run(step.plan())
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        step.run(step.plan())
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    layer.assert_right(step.out)


def test_two_streams_share_nothing(gpu_tier):
    cases = [Case([(1, 20000 + 999 * seed), (1, 50), (40, 9000)], seed=seed) for seed in (0, 1)]
    expected = [case.check(gpu_tier) for case in cases]
    layers = [Layer(case, gpu_tier.place) for case in cases]
    streams, results = [torch.cuda.Stream() for _ in cases], [[], []]
    gpu_tier.synchronize()
    with gpu_tier.serving():
        for _ in range(200):
            for layer, stream, outs in zip(layers, streams, results, strict=True):
                with torch.cuda.stream(stream):
                    outs.append(run_attention(layer.plan(), **layer.tensors)[0])
    for outs, right in zip(results, expected, strict=True):
        assert all(torch.equal(out, right) for out in outs)


@pytest.fixture
def write_late(gpu_tier):
    if torch.cuda.get_device_capability(0) < (9, 0):
        pytest.skip("dependent launch needs compute capability 9.0")
    pytest.importorskip("triton")
    from tests.kernels.late_writer import write_late

    return write_late


def test_inputs_written_late_by_the_kernel_before(gpu_tier, write_late):
    """The producer lets dependent launches start, spins, and only then writes."""
    case = Case([(1, 50), (3, 50)], kv=E4M3, descales="tensor", q=constant(0))
    layer = Layer(case, gpu_tier.place)
    starts, scale = layer.lengths["cu_seqlens_q"], layer.tensors["v_descale"]
    settings, expected, outs = ((1, 1.0), (3, 2.0)), [], []
    for start, factor in settings:
        starts[1] = layer.starts[1] = start
        scale.fill_(factor)
        expected.append(layer.run(gpu_tier)[0])
        layer.assert_right(expected[-1])
    with gpu_tier.serving():
        for turn in range(1000):
            start, factor = settings[turn % 2]
            write_late[(1,)](starts[1:], start)
            plan = layer.plan()
            write_late[(1,)](scale, factor)
            outs.append(run_attention(plan, **layer.tensors)[0])
    assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(outs))


@pytest.mark.parametrize(
    ("queries", "kv"),
    [((1, 1), None), ((1, 40), None), ((6, 6), None), ((1, 100), E4M3)],
    ids=["decode", "mixed", "prefill", "dequantised"],
)
@pytest.mark.parametrize("name", ["block_table", "q", "k", "v"])
def test_reading_ahead_changes_nothing(gpu_tier, write_late, name, queries, kv):
    """Kernels look at the table and the first keys before the kernel that writes them has ended."""
    heads = (64, 2) if kv else (16, 2)
    layer = Layer(Case([(count, 100) for count in queries], heads, kv=kv), gpu_tier.place)
    tensor, (page, other) = layer.tensors[name], layer.tensors["block_table"][0, :2].tolist()
    target = tensor[page] if name in "kv" else tensor
    values, expected = ((page, other) if name == "block_table" else (1.0, 4.0)), []
    for value in values:
        write_late[(1,)](target, value)
        gpu_tier.synchronize()
        expected.append(layer.run(gpu_tier)[0])
    assert not torch.equal(*expected)
    plan, outs = layer.plan(), []
    with gpu_tier.serving():
        for turn in range(100):
            write_late[(1,)](target, values[turn % 2])
            outs.append(run_attention(plan, **layer.tensors)[0])
    assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(outs))


@pytest.mark.parametrize("queries", [1, 200])
def test_steps_in_one_graph_each_follow_their_own_plan(gpu_tier, queries):
    """Kernels read the schedule without waiting, and nothing here comes between two launches."""
    cases = [CASE.but(requests=[(1, 9000 // n), (queries, 300 * n)], seed=n) for n in (1, 7)]
    layers = [Layer(case, gpu_tier.place) for case in cases]
    expected = [case.check(gpu_tier) for case in cases]
    size = workspace_bytes(CASE.spec, 2, gpu_tier.place)
    workspace = torch.empty(size, dtype=torch.uint8, device=gpu_tier.place)
    outs = [torch.empty_like(expected[turn % 2]) for turn in range(40)]

    def steps():
        for turn, out in enumerate(outs):
            layer = layers[turn % 2]
            run_attention(layer.plan(workspace), **layer.tensors, out=out)

    graph = captured(gpu_tier, steps)
    for _ in range(20):
        for out in outs:
            out.fill_(torch.nan)
        graph.replay()
        assert all(torch.equal(out, expected[turn % 2]) for turn, out in enumerate(outs))
