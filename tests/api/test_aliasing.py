"""Tensors that share memory: an output on an input, slices of one buffer, expanded inputs."""

import pytest
import torch

from tests.cases import E4M3, NVFP4, Case, Layer, label
from tests.oracle import assert_same_bits
from vllm_plugin import flash_attn_varlen_func

CASE = Case([(1, 200), (40, 90), (2, 30)], (4, 2))


@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_out_may_not_overlap_an_input_even_after_a_good_call(tier, name):
    layer = Layer(CASE, tier.place)
    arguments, size = layer.flash_arguments(), layer.tensors["q"].numel()
    given = arguments[name]
    buffer = torch.cat([given.flatten(), given.new_zeros(size)])
    arguments[name] = buffer[: given.numel()].view_as(given)
    with tier.serving():
        out = buffer[-size:].view(43, 4, 128)
        layer.assert_right(flash_attn_varlen_func(**arguments, out=out))
    before = buffer.clone()
    for start in (512, given.numel() - 8):
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            flash_attn_varlen_func(**arguments, out=buffer[start : start + size].view_as(out))
    assert_same_bits(buffer, before)


@pytest.mark.parametrize("strides", [(0, 128, 1), (512, 0, 1), (512, 64, 1), (256, 128, 1)])
def test_out_may_not_overlap_itself(tier, strides):
    arguments = Layer(CASE, tier.place).flash_arguments()
    out = torch.empty_like(arguments["q"]).as_strided((43, 4, 128), strides)
    with pytest.raises(ValueError, match=r"out has .* overlaps itself"):
        flash_attn_varlen_func(**arguments, out=out)


@pytest.mark.parametrize(
    "features",
    [{}, {"requests": [(1, 900), (20, 700)]}, {"head_size": 512, "block_size": 64}],
    ids=label,
)
def test_out_may_be_q(tier, features):
    layer = Layer(CASE.but(**features), tier.place)
    q = layer.tensors["q"].clone()
    with tier.serving():
        assert flash_attn_varlen_func(**layer.flash_arguments() | {"q": q}, out=q) is q
    layer.assert_right(q)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_q_and_out_may_be_slices_of_one_buffer(tier, axis):
    layer = Layer(CASE, tier.place)
    q, out = torch.stack([layer.tensors["q"]] * 2, axis).unbind(axis)
    with tier.serving():
        flash_attn_varlen_func(**layer.flash_arguments() | {"q": q}, out=out)
    layer.assert_right(out)
    assert_same_bits(q, layer.tensors["q"])


@pytest.mark.parametrize(
    "features",
    [{}, {"block_size": 64}, {"block_size": None}, {"kv": E4M3}, {"kv": NVFP4}],
    ids=label,
)
def test_inputs_may_be_expanded_from_one_head(tier, features):
    def alike(tokens, heads, size):
        return torch.randn(tokens, 1, size, generator=random).repeat(1, heads, 1)

    def expanded(tensor):
        return tensor[..., :1, :].expand_as(tensor)

    random = torch.Generator().manual_seed(0)
    layer = Layer(CASE.but(q=alike, k=alike, v=alike, **features), tier.place)
    changes = {name: expanded(layer.tensors[name]) for name in "qkv"}
    if scales := layer.tensors.get("block_scales"):
        changes["block_scales"] = tuple(map(expanded, scales))
    layer.assert_right(*layer.run(tier, **changes))
