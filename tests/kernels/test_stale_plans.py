"""A plan that no longer fits its tensors or its launch is a fault, and shows nobody's keys."""

import gc
import math
import weakref

import pytest
import torch

from tests.cases import E4M3, Case, Layer, constant, label
from tests.oracle import assert_rows_close
from vllm_plugin import IndexFault, run_attention, workspace_bytes


def attend(tier, layer, plan):
    """The output, and the fault if there was one."""
    out = torch.full_like(layer.tensors["q"], math.nan)
    with tier.serving():
        run_attention(plan, **layer.tensors, out=out)
    try:
        tier.device.raise_fault()
    except IndexFault as fault:
        return out, fault
    return out, None


def shortened(tier, case):
    """After planning, request 0 has 16 keys, and the rest of its row names request 1's page."""
    layer = Layer(case.but(q=constant(0), v=constant(1), garbage=0), tier.place)
    table, v = layer.tensors["block_table"], layer.tensors["v"]
    v.view(torch.uint8)[table[1, 0]] = v.new_full(v.shape[1:], 96).view(torch.uint8)
    plan = layer.plan()
    layer.lengths["seqused_k"][0], table[0, 1:] = 16, table[1, 0]
    return layer, plan


CASES = [
    Case([(1, 200), (1, 100)]),
    Case([(12, 200), (1, 100)]),
    Case([(1, 200), (1, 100)], kv=E4M3),
    Case([(12, 200), (1, 100)], kv=E4M3),
    Case([(16, 200), (40, 100)], (128, 1), 64, kv=E4M3),  # Its keys pass through the pool.
]


@pytest.mark.parametrize("case", CASES, ids=range(len(CASES)))
def test_a_run_never_reads_past_the_live_length(tier, case):
    layer, plan = shortened(tier, case)
    out, fault = attend(tier, layer, plan)
    rows = layer.starts[1]
    if tier.kernels:
        assert (fault.kind, fault.request) == ("plan", 0)
    assert (out[:rows] == (0 if tier.kernels else 1)).all()
    assert (out[rows:] > 1).all()


def test_validation_raises_a_stale_plan_in_the_guilty_call(kernel_tier):
    layer, plan = shortened(kernel_tier, CASES[0])
    with pytest.raises(IndexFault, match="other lengths or pages"):
        run_attention(plan, **layer.tensors, validate=True)


@pytest.mark.parametrize(
    ("block_size", "name", "index", "value"),
    [
        (16, "seqused_k", 0, 41),
        (16, "seqused_k", 2, 5),
        (16, "cu_seqlens_q", 1, 2),
        (None, "cu_seqlens_k", 1, 39),
    ],
    ids=label,
)
def test_any_changed_length_or_offset_is_reported(kernel_tier, block_size, name, index, value):
    layer = Layer(Case([(1, 40), (2, 50), (1, 0)], block_size=block_size), kernel_tier.place)
    plan = layer.plan()
    layer.lengths[name][index] = value
    assert attend(kernel_tier, layer, plan)[1].kind == "plan"


def workspace_for(tier, *cases):
    size = max(workspace_bytes(case.spec, 8, tier.place) for case in cases)
    return torch.zeros(size, dtype=torch.uint8, device=tier.place)


FIRST = Case([(1, 200), (1, 100)])


@pytest.mark.parametrize(
    "other",
    [
        FIRST.but(requests=[(1, 200), (40, 100)], heads=(16, 2)),
        FIRST.but(requests=[(1, 200), (40, 100)]),
        FIRST.but(requests=[(1, 20)] * 3),
        FIRST.but(head_size=256),
        FIRST.but(block_size=32),
        FIRST.but(window=(9, -1)),
    ],
    ids=["heads", "prefill", "more requests", "head size", "block size", "window"],
)
def test_a_plan_overwritten_by_another_kind_is_a_fault(kernel_tier, other):
    workspace, layer = workspace_for(kernel_tier, FIRST, other), Layer(FIRST, kernel_tier.place)
    plan = layer.plan(workspace)
    Layer(other, kernel_tier.place).plan(workspace)
    out, fault = attend(kernel_tier, layer, plan)
    assert fault.kind == "plan"
    assert not out.any()


def test_a_workspace_keeps_the_lengths_of_its_last_plan_alive(kernel_tier):
    """A graph may follow a plan whose Plan and tensors the caller has dropped."""
    workspace, layer = workspace_for(kernel_tier, FIRST), Layer(FIRST, kernel_tier.place)
    plan, later = layer.plan(workspace[:]), Layer(FIRST, kernel_tier.place)
    later.plan(workspace[:])
    lengths = weakref.ref(later.lengths["seqused_k"])
    del later
    gc.collect()
    assert lengths() is not None
    out, fault = attend(kernel_tier, layer, plan)
    assert fault is None
    assert_rows_close(out, *layer.expected()[::2])
