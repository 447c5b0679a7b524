"""The functions that stand in for vLLM's."""

import ast
import inspect
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

import vllm_plugin
from tests.cases import ANCHORED, E4M3, NVFP4, Case, Layer, label
from vllm_plugin import (
    flash_attn_varlen_func,
    get_scheduler_metadata,
)

CASE = Case([(1, 300), (20, 50), (2, 90)], (4, 2))


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("vllm_flash_attn/flash_attn_interface.py", "flash_attn_varlen_func"),
        ("vllm_flash_attn/flash_attn_interface.py", "get_scheduler_metadata"),
        ("v1/attention/ops/merge_attn_states.py", "merge_attn_states"),
    ],
)
def test_arguments_are_vllms(file, name):
    """Read from its source, since importing the module needs CUDA."""
    if not (vllm := find_spec("vllm")):
        pytest.skip("needs vLLM")
    tree = ast.parse((Path(vllm.origin).parent / file).read_text(encoding="utf-8"))
    theirs = next(node.args for node in tree.body if getattr(node, "name", "") == name)
    ours = inspect.getfullargspec(inspect.unwrap(getattr(vllm_plugin, name)))
    assert ours.args == [argument.arg for argument in theirs.args]
    known = {"torch": torch, "DEFAULT_FA_VERSION": 2}
    assert ours.defaults == tuple(eval(ast.unparse(node), known) for node in theirs.defaults)


@pytest.mark.parametrize(
    "features",
    [
        {},
        {"block_size": None, "causal": False},
        {"window": (30, -1), "sinks": True, "softcap": 5.0, "alibi": "request", "scale": 0.2},
        {"kv": E4M3, "q_dtype": E4M3, "descales": "request"},
        {"kv": NVFP4, "descales": "tensor"},
        {"kv": ANCHORED},
    ],
    ids=label,
)
def test_every_feature_matches_the_oracle(tier, features):
    layer = Layer(CASE.but(lse=True, **features), tier.place)
    with tier.serving():
        layer.assert_right(*flash_attn_varlen_func(**layer.flash_arguments()))


def test_the_output_alone_is_returned_in_out(tier):
    layer = Layer(CASE, tier.place)
    out = torch.empty_like(layer.tensors["q"])
    with tier.serving():
        assert flash_attn_varlen_func(**layer.flash_arguments(), out=out) is out
    layer.assert_right(out)


@pytest.mark.parametrize(
    "name",
    [
        "dropout_p",
        "return_attn_probs",
        "output_scale",
        "cp_world_size",
        "cp_rank",
        "cp_tot_seqused_k",
        "mask_mod",
        "block_sparse_tensors",
        "aux_tensors",
        "aux_tensor_leading_dims",
        "dynamic_causal",
        "gather_kv_indices",
        "gather_kv_valid_length",
    ],
)
def test_what_cannot_be_honoured_raises(name):
    with pytest.raises(NotImplementedError, match=name):
        flash_attn_varlen_func(**Layer(CASE, "cpu").flash_arguments(), **{name: 2})


def metadata_for(layer, **changes):
    arguments = {
        "cache_seqlens": layer.lengths["seqused_k"],
        "cu_seqlens_q": layer.lengths["cu_seqlens_q"],
        "page_size": layer.case.block_size,
        "causal": True,
    }
    shape = (len(layer.case.requests), layer.lengths["max_seqlen_q"], 300, *layer.case.heads, 128)
    return get_scheduler_metadata(*shape, **arguments | changes)


@pytest.mark.parametrize(
    "name", ["cu_seqlens_k_new", "cache_leftpad", "max_seqlen_k_new", "pack_gqa"]
)
def test_what_a_schedule_cannot_honour_raises(name):
    with pytest.raises(NotImplementedError, match=name):
        metadata_for(Layer(CASE, "cpu"), **{name: 1})


@pytest.mark.parametrize("sm_margin", [0, 2])
def test_scheduler_metadata_saves_the_plan_launch(kernel_tier, sm_margin):
    layer, module = Layer(CASE, kernel_tier.place), kernel_tier.device.module
    metadata = metadata_for(layer, sm_margin=sm_margin)
    assert (metadata.dtype, metadata.dim()) == (torch.int32, 1)
    launches = []
    for given in (None, metadata, metadata):
        before = module.launch_count()
        with kernel_tier.serving():
            out = flash_attn_varlen_func(**layer.flash_arguments(), scheduler_metadata=given)
        launches.append(module.launch_count() - before)
        layer.assert_right(out)
    assert launches[0] > launches[1] == launches[2]


def test_scheduler_metadata_of_another_stream_is_not_used(gpu_tier):
    layer, module = Layer(CASE, gpu_tier.place), gpu_tier.device.module
    metadata, launches = metadata_for(layer), []
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        gpu_tier.synchronize()
        before = module.launch_count()
        with gpu_tier.serving(), torch.cuda.stream(stream):
            out = flash_attn_varlen_func(**layer.flash_arguments(), scheduler_metadata=metadata)
        launches.append(module.launch_count() - before)
        layer.assert_right(out)
    assert launches[0] < launches[1]


def test_backward_raises_and_forward_does_not(tier):
    layer = Layer(CASE, tier.place)
    arguments = layer.flash_arguments()
    q = arguments["q"] = arguments["q"].clone().requires_grad_()
    with tier.serving():
        out = flash_attn_varlen_func(**arguments | {"out": None})
    layer.assert_right(out.detach())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (out.sum() + q.sum()).backward()


def test_scheduler_metadata_that_does_not_fit_is_not_used(tier):
    layer = Layer(CASE, tier.place)
    for metadata in (
        metadata_for(layer, window_size=(7, 0)),
        metadata_for(layer, cache_seqlens=layer.lengths["seqused_k"] // 2),
        metadata_for(layer, page_size=None),
        metadata_for(layer, cu_seqlens_q=None),
        metadata_for(layer, qkv_dtype=E4M3),
        torch.zeros_like(metadata_for(layer)),
    ):
        with tier.serving():
            out = flash_attn_varlen_func(**layer.flash_arguments(), scheduler_metadata=metadata)
        layer.assert_right(out)


@pytest.mark.parametrize("requests", [[], [(0, 5)], [(3, 0), (1, 0)]], ids=label)
@pytest.mark.parametrize("block_size", [16, None])
@pytest.mark.parametrize("padding", [0, 2])
def test_empty_tensors_give_the_oracles_answer(tier, requests, block_size, padding):
    case = Case(requests, block_size=block_size, padding=padding, lse=True, sinks=True)
    layer = Layer(case.but(spare_columns=0), tier.place)
    if not any(keys for _, keys in requests):
        layer.tensors |= {name: layer.tensors[name][:0] for name in "kv"}
    layer.assert_right(*flash_attn_varlen_func(**layer.flash_arguments()))
