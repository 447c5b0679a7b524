"""The latent workloads. FlashMLA's own Python calls stand-ins for the operators that need a GPU."""

import ast
import json
import sys
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch

from tests.tools.test_bench import simulated  # noqa: F401
from vllm_plugin import latent_views
from vllm_plugin.core.formats import DS_MLA
from vllm_plugin.tools import main
from vllm_plugin.tools.bench import case, measure, overheads, workloads
from vllm_plugin.tools.bench.contender import Quire
from vllm_plugin.tools.bench.peers_latent import FlashAttention3Latent, FlashMla
from vllm_plugin.tools.bench.workloads import Workload, decodes, fp8, latent, over

pytestmark = pytest.mark.usefixtures("simulated")

CPU = torch.device("cpu")
SPARSE = latent(8, sparse=True)
ROWS = {
    "dense": Workload("mla", "dense", latent(8), ((2, 150), (2, 70))),
    "fp8": Workload("mla", "fp8", fp8(latent(8)), ((2, 150), (2, 70))),
    "shared": Workload("mla-shared", "shared", latent(4), decodes(3, 150), ((128, 1),)),
    "sparse": Workload("sparse", "sparse", SPARSE, decodes(2, 200, 2), top_k=64),
    "ds_mla": Workload(
        "sparse", "ds_mla", over(SPARSE, "fp8_ds_mla"), decodes(2, 200, 2), top_k=64
    ),
    "ds_mla-wide": Workload(
        "sparse", "wide", over(latent(64, sparse=True), "fp8_ds_mla"), decodes(2, 200), top_k=64
    ),
}


def attend(q, rows, scale):
    """The last of the (queries, heads, 576) sees all the (keys, 576)."""
    scores = q.float() @ rows.float().T * scale
    hidden = torch.ones(len(q), len(rows), dtype=torch.bool).triu(len(rows) - len(q) + 1)
    weights = scores.masked_fill(hidden[:, None], -torch.inf).softmax(-1)
    return (weights @ rows.float()[:, :512]).bfloat16()


def dense_decode(q, cache, size, lengths, table, scale, causal, tiles, splits, *rest):
    assert q.dtype == cache.dtype and cache.shape[1:] == (64, 1, 576) and cache.is_contiguous()
    assert (size, causal, table.dtype, lengths.dtype) == (512, True, torch.int32, torch.int32)
    requests = zip(q, table, lengths, strict=True)
    out = [attend(x, cache.float()[pages].view(-1, 576)[:n], scale) for x, pages, n in requests]
    return torch.stack(out), None, tiles, splits


def sparse_prefill(q, rows, lists, scale, size, sink, lengths, out):
    assert q.shape[1:] == (64, 576) and rows.shape[1:] == (1, 576) and lists.dtype == torch.int32
    queries = zip(q, lists, lengths, strict=True)
    return torch.cat([attend(x[None], rows[at[0, :n], 0], scale) for x, at, n in queries]), None


def sparse_decode(q, cache, lists, lengths, sink, tiles, splits, *rest):
    scale = rest[4]
    assert cache.shape[1:] == (64, 1, 656) and cache.dtype == torch.uint8 and lengths is None
    assert q.shape[:2] == lists.shape[:2] and q.shape[2:] == (64, 576) and q.is_contiguous()
    k, v = latent_views(cache[:, :, 0])
    rows = torch.cat((DS_MLA.load(1, v, None, ...), DS_MLA.load(0, k, None, ...)), -1).view(-1, 576)
    queries = zip(q.flatten(0, 1), lists.flatten(0, 1), strict=True)
    out = torch.cat([attend(x[None], rows[slots], scale) for x, slots in queries])
    return out.view(*q.shape[:3], 512), None, tiles, splits


def flash_attention(q, q_v, k, v, cu_seqlens_q, seqused_k, block_table, softmax_scale, **others):
    assert k.shape[2:] == (1, 64) and v.shape[2:] == (1, 512) and others["causal"]
    assert ("scheduler_metadata" in others) == (k.shape[1] > 1)
    rows, parts = torch.cat((v, k), -1), torch.cat((q_v, q), -1).split(cu_seqlens_q.diff().tolist())
    requests = zip(parts, block_table, seqused_k, strict=True)
    return torch.cat(
        [attend(x, rows[at].view(-1, 576)[:n], softmax_scale) for x, at, n in requests]
    )


@pytest.fixture
def peers(monkeypatch):
    if (found := find_spec("vllm")) is None:
        pytest.skip("needs vLLM")
    operators = SimpleNamespace(
        dense_decode_fwd=dense_decode,
        sparse_decode_fwd=sparse_decode,
        sparse_prefill_fwd=sparse_prefill,
        get_mla_decoding_metadata_dense_fp8=lambda lengths, rows, heads: ("tiles", "splits"),
        fwd_kvcache_mla_fp8=lambda *arguments: dense_decode(*arguments)[:2],
    )
    monkeypatch.setattr(torch.ops, "_flashmla_extension_C", operators, raising=False)
    flashmla = ModuleType("flashmla")
    monkeypatch.setitem(sys.modules, "flashmla", flashmla)
    exec("import dataclasses, torch\nfrom typing import Optional, Tuple", vars(flashmla))
    for name in ("third_party/flashmla/flash_mla_interface.py", "v1/attention/ops/flashmla.py"):
        tree = ast.parse((Path(found.origin).parent / name).read_text())
        tree.body = [node for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)]
        exec(compile(tree, name, "exec"), vars(flashmla))
    flashmla.flash_mla_cuda = operators
    flashmla.current_platform = SimpleNamespace(is_device_capability_family=lambda n: n == 90)
    flashmla._is_flashmla_available = lambda: (True, None)
    flash = SimpleNamespace(
        fa_version_unsupported_reason=lambda version: None,
        flash_attn_varlen_func=flash_attention,
        get_scheduler_metadata=lambda **arguments: None,
    )
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(vllm_flash_attn=flash))
    monkeypatch.setitem(sys.modules, "vllm.v1.attention.ops", SimpleNamespace(flashmla=flashmla))
    return flashmla


@pytest.mark.parametrize("name", ROWS)
def test_every_contender_agrees_with_the_reference(name, peers):
    workload = ROWS[name]
    outcomes = measure.measure(
        case.Case(workload, CPU), [Quire, FlashAttention3Latent, FlashMla], 3
    )
    expected = ["ok", "skipped" if workload.spec.format.quantised else "ok", "ok"]
    assert [outcome["status"] for outcome in outcomes.values()] == expected, outcomes
    assert 0 < outcomes["Quire"]["error"] < 0.005


def test_sparse_queries_pick_distinct_keys_of_their_own_request():
    tensors = case.Case(ROWS["sparse"], CPU)
    assert tensors.block_table.unique().numel() == 4 * 64
    first, second = (set(pages.tolist()) for pages in tensors.block_table.view(2, -1) // 64)
    assert len(first) == len(second) == 4 and not first & second


def test_floors_count_a_row_once_and_only_the_picked_keys(capsys):
    assert main(["bench", "--list", "--json", "--name", "h16 64x"]) == 0
    floors = {w["name"]: w["floor_us"] for w in json.loads(capsys.readouterr().out)["workloads"]}
    queries = 64 * 16 * (576 + 512) * 2
    assert floors["h16 64x8k"] == pytest.approx(1.5 + (64 * 8192 * 1152 + queries) / 3.12e6)
    assert floors["h16 64x32k fp8"] == pytest.approx(1.5 + (64 * 2048 * 656 + queries) / 3.12e6)
    assert floors["h16 64x(16k+512)"] == pytest.approx(64 * 16896 * 16 * 1088 * 2 / 800e6)


def test_a_peer_that_fails_is_reported_and_the_run_goes_on(peers, monkeypatch, capsys):
    monkeypatch.setattr(workloads, "STANDARD", [ROWS["dense"], ROWS["sparse"]])
    del peers.flash_mla_cuda.dense_decode_fwd
    assert main(["bench", "--group", "mla", "--group", "sparse", "--rounds", "3"]) == 0
    output = capsys.readouterr().out
    assert "FlashMLA, failed on mla dense: AttributeError" in output and "Best MLA" in output


def test_a_build_without_latent_kernels_fails_only_if_asked_for_them(monkeypatch):
    uncompiled = replace(latent(2), dtype=torch.float32, kv_dtype=torch.float32)
    monkeypatch.setattr(workloads, "STANDARD", [Workload("mla", "x", uncompiled, decodes(1, 9))])
    monkeypatch.setattr(overheads, "STANDARD", [])
    assert main(["bench", "--rounds", "3", "--peers"]) == 0
    assert main(["bench", "--rounds", "3", "--peers", "--group", "mla"]) == 1


def test_a_models_latent_layers_get_only_decodes():
    rows = workloads.for_layers([latent(16), SPARSE])
    assert {row.group for row in rows} == {"mla", "sparse"}
    assert all(queries * row.top_k <= keys for row in rows for queries, keys in row.requests)
