"""Comparing builds. Each is a copy of the package in which PyTorch stands in for the kernels."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch

import vllm_plugin
from vllm_plugin.tools import main
from vllm_plugin.tools.bench import case, suite, timing, workloads
from vllm_plugin.tools.bench.workloads import Workload, decodes, latent, layer, over

SMALL = layer(4, 2, 64)
ROWS = [
    Workload("short", "plain", SMALL, decodes(2, 70)),
    Workload("shared", "prefix", SMALL, decodes(2, 70), ((64, 1),)),
    Workload("anchored", "lossy", over(SMALL, "anchored"), decodes(2, 70)),
    Workload("mla", "latent", latent(2), decodes(2, 70)),
]
# A call costs what its build's module says, on a clock that only these calls advance.
KERNELS = """
import sys
from .api import attention
from .runtime.device import Device, extension

Device.allow_fallback = lambda self, gap: None

def workspace_bytes(*arguments):
    extension()  # As on a GPU.
    return attention.workspace_bytes(*arguments)

def run_attention(*arguments, out, **options):
    sys.modules["vllm_plugin.tools.bench.timing"].spent.append(next(extension().costs))
    attention.run_attention(*arguments, out=out, **options)
    out *= extension().factor
"""
EARLY = """
from .core.spec import AttentionSpec as Spec

def AttentionSpec(num_heads, num_kv_heads, head_size, head_size_v, dtype, kv_dtype, block_size):
    if kv_dtype != dtype:
        raise ValueError("no such format")
    return Spec(**locals())

def plan_attention(spec, starts, longest, *, seqused_k, workspace):
    return attention.plan_attention(spec, starts, longest, seqused_k=seqused_k)
"""


@pytest.fixture
def build(tmp_path, monkeypatch):
    def clock(work):
        timing.spent.clear()
        work()
        return sum(timing.spent)

    monkeypatch.setenv("QUIRE_NO_FALLBACK", "0")
    monkeypatch.setattr(workloads, "STANDARD", ROWS)
    monkeypatch.setattr(case, "CACHE_BYTES", 1)
    monkeypatch.setattr(timing, "spent", [], raising=False)
    monkeypatch.setattr(timing, "wait", lambda: None)
    monkeypatch.setattr(timing, "capture", lambda work: work)
    monkeypatch.setattr(timing, "device_us", clock)
    monkeypatch.setattr(suite, "find_gpu", lambda needs_kernels: (torch.device("cpu"), "none"))

    def make(name, costs="repeat(100)", factor=1, source=KERNELS):
        root = tmp_path / name / "vllm_plugin"
        unused = shutil.ignore_patterns("_C*", "tools", "engine")
        shutil.copytree(Path(vllm_plugin.__file__).parent, root, ignore=unused)
        (root / "_C.py").write_text(f"from itertools import *\ncosts, factor = {costs}, {factor}")
        with (root / "__init__.py").open("a") as file:
            file.write(source)
        return str(root.parent)

    return make


def compare(capsys, *folders, options=("--group", "short")):
    status = main(["bench", "--json", "--rounds", "3", *options, "--compare", *folders])
    return status, json.loads(capsys.readouterr().out)["rows"]


@pytest.mark.parametrize(("cost", "status"), [(90, 0), (102, 0), (104, 1)])
def test_each_build_runs_its_own_module_and_only_a_loss_beyond_noise_fails(
    build, capsys, cost, status
):
    own = sys.modules.get("vllm_plugin._C")
    folders = build("slow", "repeat(200)"), build("old"), build("new", f"repeat({cost})")
    got, (row,) = compare(capsys, *folders)
    assert got == status
    assert row["ratios"] == pytest.approx({"slow": 200 / cost, "old": 100 / cost})
    assert sys.modules.get("vllm_plugin._C") is own


def test_a_loss_that_does_not_repeat_does_not_count(build, capsys):
    # Two layers, in a first call, three rounds and the check.
    status, (row,) = compare(capsys, build("old"), build("new", "chain([150] * 10, repeat(99))"))
    assert (status, row["outcomes"]["new"]["us"]) == (0, 99)


@pytest.mark.parametrize("factor", [1.05, "float('nan')"])
def test_builds_that_disagree_fail(build, capsys, factor):
    status, (row,) = compare(capsys, build("old"), build("new", factor=factor))
    assert (status, row["outcomes"]["new"]["status"]) == (1, "wrong")


def test_a_build_sits_out_the_rows_that_it_cannot_serve(build, capsys):
    folders = build("early", source=KERNELS + EARLY), build("bare", source=""), build("new")
    assert main(["bench", "--rounds", "3", "--compare", *folders]) == 0
    text = capsys.readouterr().out
    assert "early, skipped on shared prefix: its plan_attention takes no block_table" in text
    assert "early, skipped on anchored lossy: no such format" in text
    assert "early, skipped on mla latent: its AttentionSpec has no latent" in text
    assert "bare, skipped on 4 rows: QUIRE_NO_FALLBACK is set" in text
    assert ["short", "plain", "100.0", "-", "100.0", "1.5", "1.00x"] in map(
        str.split, text.splitlines()
    )


def test_unusable_builds_are_named(build, tmp_path, capsys):
    good, unbuilt = build("good"), build("unbuilt")
    Path(unbuilt, "vllm_plugin/_C.py").unlink()
    for folders, cause in [
        ([good], "two builds or more"),
        ([str(tmp_path), good], "holds no vllm_plugin"),
        ([unbuilt, good], "no compiled module"),
        ([good, build("bare", source="")], "no row was served"),
    ]:
        assert main(["bench", "--rounds", "3", "--compare", *folders]) == 2
        assert cause in capsys.readouterr().err
