"""A plan prints which kernel takes which requests, and how they are split."""

import pytest
import torch

from tests import simulator
from tests.cases import Case, Layer
from vllm_plugin import workspace_bytes
from vllm_plugin.core.spec import MAX_LENGTH

on_hopper = pytest.mark.parametrize("tier", ["sim-hopper"], indirect=True)


@on_hopper
def test_a_plan_names_its_kernels_groups_and_splits(tier):
    requests = [(1, 4100)] * 3 + [(1, 6000), (1, 4100), (0, 0), (40, 90)]
    prefixes = [[("system", 256)]] * 3 + [[], [("system", 256)], [], []]
    plan = Layer(Case(requests, (4, 1), prefixes=prefixes), tier.place).plan()
    assert str(plan).splitlines() == [
        "prefill kernel 128,true,true,true,true,true,true (hopper, bf16) on 3 blocks",
        "  shared by requests 0-2, 4: 4 tokens against keys 0 to 4096, in up to 2 pieces",
        "  request 6: 40 tokens against keys 0 to 90",
        "decode kernel 8,128,16,true,true,true (portable, bf16) on 8 blocks",
        "  requests 0-2, 4: 1 token against keys 4096 to 4100",
        "  request 3: 1 token against keys 0 to 6000, in up to 8 pieces",
    ]


@on_hopper
def test_a_plan_that_was_overwritten_says_so(tier):
    case = Case([(1, 40)])
    workspace = torch.empty(workspace_bytes(case.spec, 1, tier.place), dtype=torch.uint8)
    plan = Layer(case, tier.place).plan(workspace)
    Layer(case.but(window=(3, -1)), tier.place).plan(workspace)
    with pytest.raises(ValueError, match="now holds a plan for another kind of call"):
        str(plan)


@on_hopper
@pytest.mark.parametrize("requests", [[], [(0, 9)]])
def test_an_empty_plan_says_so(tier, requests):
    assert str(Layer(Case(requests), tier.place).plan()) == "no request has a query"


def test_a_plan_for_the_fallback_gives_the_reason(torch_tier):
    text = str(Layer(Case([(1, 40)]), torch_tier.place).plan())
    assert text.startswith("PyTorch serves every request: the kernels need an NVIDIA GPU")


def test_python_and_the_kernels_have_one_limit():
    assert simulator.load().MAX_LENGTH == MAX_LENGTH
