"""The benchmark's skimmed rows, with the host's clock in place of the GPU's."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from vllm_plugin.tools import main
from vllm_plugin.tools.bench import case, measure, suite, timing, workloads
from vllm_plugin.tools.bench.contender import Quire
from vllm_plugin.tools.bench.names import GROUPS
from vllm_plugin.tools.bench.workloads import Workload, decodes, layer, over

SPEC = replace(over(layer(4, 2, 64, sinks=True), "skim"), skim=16.0, force_skim=True)
ROW = Workload("skim", "small", SPEC, (*decodes(2, 1500, 2), (100, 1100)), peers_kv="fp8_e4m3")


class Peer(Quire):
    name = "FA3"

    def __init__(self, case):
        assert case.spec.kv_dtype == torch.float8_e4m3fn
        super().__init__(case)


class OtherKeys(Quire):
    def call(self, cache):
        self._run(cache, self.running | {"seed": 1})


@pytest.fixture(autouse=True)
def host_clock(monkeypatch):
    monkeypatch.setattr(case, "CACHE_BYTES", 1)
    monkeypatch.setattr(timing, "wait", lambda: None)
    monkeypatch.setattr(timing, "capture", lambda work: work)
    monkeypatch.setattr(timing, "device_us", timing.host_us)


def test_a_skimmed_row_is_right_only_over_the_keys_that_it_chose(tier):
    with tier.serving():
        tensors = case.Case(ROW, tier.place)
        right, wrong = (measure.measure(tensors, [kind], 2)["Quire"] for kind in (Quire, OtherKeys))
    assert (right["status"], wrong["status"]) == ("ok", "wrong"), right
    assert 0 < right["error"] < 0.005
    assert 0.1 < right["keys_read"]["decode"] < 0.5 and 0.1 < right["keys_read"]["prompt"] < 0.7


def test_peers_run_over_their_own_cache(torch_tier, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(
        suite, "os", SimpleNamespace(environ={})
    )  # The run would forbid the fallback.
    monkeypatch.setattr(suite, "find_gpu", lambda: (torch_tier.place, "none"))
    monkeypatch.setattr(suite, "_PEERS", (Peer,))
    monkeypatch.setattr(workloads, "STANDARD", [ROW])
    saved = tmp_path / "results.json"
    assert main(["bench", "--group", "skim", "--rounds", "3", "-o", str(saved)]) == 0
    (row,) = json.loads(saved.read_text())["rows"]
    assert list(row["ratios"]) == ["FA3"]
    text = capsys.readouterr().out
    assert f"decode {row['outcomes']['Quire']['keys_read']['decode']:.1%}" in text
    assert "The peers' cache is fp8_e4m3 in skim." in text


def test_only_a_quantised_cache_gets_room():
    spec = Quire.spec_for(ROW)
    assert (spec.max_seqlen_q, spec.max_seqlen_k) == (104, 1500)
    assert not Quire.spec_for(replace(ROW, spec=over(SPEC, "bf16"))).max_seqlen_k


def test_the_workloads_can_be_made_under_batch_invariance():
    command = [sys.executable, "-m", "vllm_plugin.tools", "bench", "--list", "--json"]
    listed = subprocess.check_output(command, env=os.environ | {"VLLM_BATCH_INVARIANT": "1"})
    assert {row["group"] for row in json.loads(listed)["workloads"]} >= set(GROUPS)


def test_every_group_can_be_named():
    assert {row.group for row in workloads.STANDARD} == set(GROUPS)
