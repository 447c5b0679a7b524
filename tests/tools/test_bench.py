"""The benchmarks, over the simulated kernels and with the host's clock in place of the GPU's."""

import json
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations

import pytest
import torch

from benchmarks import chart, scaling
from tests import simulator
from vllm_plugin.tools import main
from vllm_plugin.tools.bench import case, judge, measure, suite, timing, workloads
from vllm_plugin.tools.bench.contender import Quire, Unsupported
from vllm_plugin.tools.bench.overheads import QuireWriter
from vllm_plugin.tools.bench.workloads import (
    Workload,
    decodes,
    fp8,
    layer,
    nvfp4,
    prompts,
    windowed,
)

SMALL = layer(4, 2, 64)
STEP = decodes(2, 150) + prompts(1, 40)


class Unwritten(Quire):
    name = "Triton"

    def call(self, cache):
        pass


class WrongPages(Quire):
    name = "XQA"

    def call(self, cache):
        super().call(replace(cache, v=cache.v.roll(1, 0)))


class Absent(Quire):
    name = "FlashInfer"

    def __init__(self, case):
        raise Unsupported("not for this GPU")


class Twin(Quire):
    name = "FA3"


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("QUIRE_NO_FALLBACK", "1")
    monkeypatch.setattr(case, "CACHE_BYTES", 1)
    monkeypatch.setattr(timing, "wait", lambda: None)
    monkeypatch.setattr(timing, "capture", lambda work: work)
    monkeypatch.setattr(timing, "device_us", timing.host_us)
    monkeypatch.setattr(suite, "find_gpu", lambda: (torch.device("cpu"), "simulator"))
    with simulator.installed("hopper") as device:
        yield device.place


@pytest.mark.parametrize("head_major", [False, True])
@pytest.mark.parametrize(
    "spec",
    [SMALL, windowed(replace(SMALL, sinks=True), 32), fp8(SMALL), nvfp4(SMALL)],
    ids=["bf16", "window-sinks", "fp8", "nvfp4"],
)
def test_the_reference_agrees_with_the_kernels(simulated, spec, head_major):
    tensors = case.Case(Workload("mixed", "small", spec, STEP), simulated, head_major)
    outcome = measure.measure(tensors, [Quire], 3)["Quire"]
    assert outcome["status"] == "ok", outcome
    assert 0 < outcome["error"] < 0.005


@pytest.mark.parametrize("spec", [SMALL, fp8(SMALL)], ids=["bf16", "fp8"])
def test_the_writer_is_checked(simulated, spec):
    tensors = case.Case(Workload("overheads", "small", spec, STEP), simulated)
    outcome = measure.measure(tensors, [QuireWriter], 3)["Quire"]
    assert (outcome["status"], outcome["error"]) == ("ok", 0)


def test_a_run_is_reported_saved_and_drawn(simulated, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(workloads, "STANDARD", [Workload("mixed", "small", SMALL, STEP)])
    monkeypatch.setattr(suite, "_PEERS", (Twin, Absent, WrongPages, Unwritten))
    saved, picture = tmp_path / "results.json", tmp_path / "chart.svg"
    command = ["bench", "--group", "mixed", "--rounds", "3", "--output", str(saved)]
    assert main(command) == 0
    assert "FlashInfer, skipped on mixed small: not for this GPU" in capsys.readouterr().out
    text = saved.read_text()
    (row,) = json.loads(text)["rows"]
    statuses = [outcome["status"] for outcome in row["outcomes"].values()]
    assert statuses == ["ok", "ok", "skipped", "wrong", "wrong"]
    assert list(row["ratios"]) == ["FA3"]

    assert main(command) == 2
    assert "never overwritten" in capsys.readouterr().err
    assert saved.read_text() == text
    assert chart.main([str(saved), str(picture)]) == 0
    assert "simulator" in picture.read_text()
    assert chart.main([str(saved), str(picture)]) == 2


def test_floors_need_no_gpu(capsys):
    assert main(["bench", "--list", "--json"]) == 0
    listed = json.loads(capsys.readouterr().out)["workloads"]
    floors = {(each["group"], each["name"]): each["floor_us"] for each in listed}
    # Keys and values, and then queries and output, in bytes.
    decode = 64 * 4096 * 8 * 128 * 2 * 2 + 64 * 32 * 128 * 2 * 2
    assert floors["long", "llama 64x4k"] == pytest.approx(1.5 + decode / 3.12e6)
    assert floors["prefill", "llama 8k"] == pytest.approx(8192 * 8193 / 2 * 32 * 128 * 4 / 800e6)


def test_scaling_reports_each_job_and_refuses_a_wrong_result(simulated, monkeypatch, capsys):
    monkeypatch.setattr(scaling, "LLAMA", SMALL)
    monkeypatch.setattr(scaling, "JOBS", {"job": (measure.Mode.GRAPH, STEP[:1], STEP[:1] * 10)})
    assert scaling.main([]) == 0
    name, time, tenfold, growth, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, float(growth)) == ("job", pytest.approx(float(tenfold) / float(time), abs=0.06))
    monkeypatch.setattr(scaling, "Quire", Unwritten)
    assert scaling.main([]) == 1
    assert "unwritten" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("peer_times", "size", "verdict"),
    [
        ((110, 104), 2, "met"),
        ((104, 104), 2, "missed"),
        ((200, 90), 2, "missed"),  # One row is under 0.95x.
        ((110, 110), 3, "not judged"),
    ],
)
def test_verdicts(peer_times, size, verdict):
    def row(time):
        ours, theirs = ({"status": "ok", "us": us, "error": 0.002} for us in (100, time))
        return judge.row("prefill", "row", 2, 80, {"Quire": ours, "FA3": theirs})

    (group,) = judge.groups([row(time) for time in peer_times], {"prefill": size})
    assert group["verdict"] == verdict


@pytest.mark.parametrize(
    ("options", "cause"),
    [("--block-size 16", "describes a MODEL"), ("--name nothing", "no workload")],
)
def test_bad_options_are_named(options, cause, capsys):
    assert main(["bench", "--list", *options.split()]) == 2
    assert cause in capsys.readouterr().err


def test_every_contender_follows_every_other():
    order = []
    works = {name: partial(order.append, name) for name in "abcd"}
    samples = timing.alternate(lambda work: work() or len(order), works, 15)
    assert all(order[at - 1] == name for name, times in samples.items() for at in times)
    assert [len(times) for times in samples.values()] == [15] * 4
    assert set(pairwise(order)) >= set(permutations("abcd", 2))
