"""The functions that stand in for vLLM's, the fallback's manners, and torch.compile."""

import ast
import inspect
import logging
import math
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import vllm_plugin
from tests.cases import BF16, E4M3, FP32, NVFP4, Case, Layer, empty_cache, label
from tests.oracle import assert_lse_close, assert_rows_close, assert_same_bits
from vllm_plugin import (
    FallbackError,
    flash_attn_varlen_func,
    get_scheduler_metadata,
    merge_attn_states,
    nvfp4_views,
    write_kv_cache,
)
from vllm_plugin.runtime import device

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
    ],
    ids=label,
)
def test_flash_attn_varlen_func(tier, features):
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
        "q_v",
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
def test_empty_tensors(tier, requests, block_size, padding):
    case = Case(requests, block_size=block_size, padding=padding, lse=True, sinks=True)
    layer = Layer(case.but(spare_columns=0), tier.place)
    if not any(keys for _, keys in requests):
        layer.tensors |= {name: layer.tensors[name][:0] for name in "kv"}
    layer.assert_right(*flash_attn_varlen_func(**layer.flash_arguments()))


def test_an_empty_write(tier):
    k, v, _ = empty_cache(BF16, 1, 2, 64, tier.place)
    x = torch.ones(2, 2, 64, dtype=BF16, device=tier.place)
    write_kv_cache(x, x, k, v, torch.arange(0, device=tier.place))
    assert (k.view(torch.uint8) == 0x55).all()


def test_the_fallback_is_announced_once_or_forbidden(torch_tier, caplog, monkeypatch):
    device._warn_once.cache_clear()
    with caplog.at_level(logging.WARNING, logger="vllm_plugin"):
        CASE.check(torch_tier)
        CASE.check(torch_tier)
    assert caplog.text.count("falls back to PyTorch") == 1
    monkeypatch.setenv("QUIRE_NO_FALLBACK", "1")
    with pytest.raises(FallbackError, match="need an NVIDIA GPU"):
        CASE.check(torch_tier)


def test_a_call_that_no_kernel_covers_falls_back(kernel_tier, monkeypatch):
    layer = Layer(CASE.but(dtype=FP32), kernel_tier.place)
    with pytest.raises(FallbackError, match="float32"):
        flash_attn_varlen_func(**layer.flash_arguments())
    monkeypatch.setenv("QUIRE_NO_FALLBACK", "0")
    layer.assert_right(flash_attn_varlen_func(**layer.flash_arguments()))


def test_the_fallback_never_builds_a_full_score_matrix(torch_tier):
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                self.elements = max(self.elements, result.numel())
            return result

    sizes = []
    for tokens in (4096, 12288):
        arguments = Layer(Case([(tokens, tokens)], (1, 1), 8), torch_tier.place).flash_arguments()
        with Largest() as largest:
            flash_attn_varlen_func(**arguments)
        sizes.append(largest.elements)
    assert 0 < sizes[1] == sizes[0] < 4096**2 / 2


def test_merge_ignores_empty_parts_and_may_overwrite_its_input():
    torch.manual_seed(0)
    (prefix, suffix), (prefix_lse, suffix_lse) = torch.randn(2, 6, 2, 64), torch.randn(2, 2, 6) * 3
    lse = torch.logaddexp(prefix_lse.double(), suffix_lse.double())
    share = (prefix_lse - lse).exp().T[..., None]
    expected = share * prefix + (1 - share) * suffix
    for token in (1, 2, 5):
        expected[token], lse[:, token] = suffix[token], suffix_lse[:, token]
    expected[3], lse[:, 3] = 0, -math.inf
    prefix_lse[:, 1:4] = torch.tensor([-math.inf, math.inf, -math.inf])
    suffix_lse[:, 3] = -math.inf
    prefix[1:4] = suffix[3] = math.nan

    fp8 = torch.empty(6, 2, 64, dtype=E4M3)
    merge_attn_states(fp8, prefix, prefix_lse, suffix, suffix_lse, None, 5, torch.tensor(0.5))
    torch.testing.assert_close(fp8.double() / 2, expected, rtol=1 / 16, atol=1e-3)
    merge_attn_states(prefix, prefix, prefix_lse, suffix, suffix_lse, prefix_lse, 5)
    assert_rows_close(prefix, expected)
    assert_lse_close(prefix_lse, lse)
    with pytest.raises(ValueError, match="prefix_lse has shape"):
        merge_attn_states(prefix, prefix, prefix_lse.T, suffix, suffix_lse)


@pytest.fixture
def compiled(tier):
    """Inductor needs seconds for each graph on a CPU; aot_eager traces just as it does."""
    torch.compiler.reset()
    backend = "inductor" if tier.gpu else "aot_eager"
    return lambda function, **options: torch.compile(
        function, fullgraph=True, backend=backend, **options
    )


@pytest.mark.parametrize(
    "features", [{}, {"kv": NVFP4, "lse": True, "window": (30, -1), "sinks": True}], ids=label
)
def test_attention_compiles_whole(tier, compiled, features):
    attend = compiled(lambda arguments: vllm_plugin.flash_attn_varlen_func(**arguments))
    for requests in (CASE.requests, [(7, 33), (1, 9)]):  # The second makes the sizes symbolic.
        layer = Layer(CASE.but(requests=requests, **features), tier.place)
        with tier.serving():
            result = attend(layer.flash_arguments())
        layer.assert_right(*(result if layer.case.lse else [result]))


@pytest.mark.parametrize("kv", [BF16, NVFP4], ids=label)
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_whole_layer_compiles(tier, compiled, kv, dynamic):
    def layer(x, cache, slots, starts, table):
        if kv == NVFP4:
            k, v, scales = nvfp4_views(cache.transpose(1, 2))
        else:
            (k, v), scales = cache.split(2, 2), None
        write_kv_cache(x, x, k, v, slots, block_scales=scales)
        step = {"cu_seqlens_q": starts, "causal": True}
        metadata = get_scheduler_metadata(1, 20, 20, 2, 2, 128, starts[1:], page_size=16, **step)
        out, lse = flash_attn_varlen_func(
            *(x, k, v, 20),
            **step,
            max_seqlen_k=20,
            seqused_k=starts[1:],
            block_table=table,
            block_scales=scales,
            scheduler_metadata=metadata,
            return_softmax_lse=True,
        )
        merge_attn_states(out, out, lse, out, lse)
        return out

    place = tier.place
    x = torch.randn(20, 2, 128, generator=torch.Generator().manual_seed(0)).to(BF16).to(place)
    starts, table = (torch.tensor(each).int().to(place) for each in ([0, 20], [[0, 1]]))
    results = []
    for function in (layer, compiled(layer, dynamic=dynamic)):
        cache = torch.zeros(2, 16, 4, 72 if kv == NVFP4 else 128, dtype=kv, device=place)
        with tier.serving():
            results.append(
                (function(x, cache, torch.arange(20, device=place), starts, table), cache)
            )
    assert results[0][1].any()
    for actual, expected in zip(*results, strict=True):
        assert_same_bits(actual, expected)
