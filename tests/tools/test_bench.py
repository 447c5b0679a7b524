"""The benchmarks, over the simulated kernels and with the host's clock in place of the GPU's."""

import json
import sys
from dataclasses import replace
from functools import partial
from itertools import pairwise, permutations
from types import SimpleNamespace

import pytest
import torch

import vllm_plugin
from benchmarks import chart, scaling
from tests import simulator
from vllm_plugin.tools import main
from vllm_plugin.tools.bench import (
    case,
    measure,
    overheads,
    ratios,
    reference,
    suite,
    timing,
    workloads,
)
from vllm_plugin.tools.bench.contender import Quire, Unsupported
from vllm_plugin.tools.bench.overheads import QuireWriter
from vllm_plugin.tools.bench.peers_torch import TorchFlashAttention2
from vllm_plugin.tools.bench.peers_vllm import (
    Cascade,
    FlashAttention2,
    FlashAttention3,
    FlashAttention4,
)
from vllm_plugin.tools.bench.workloads import (
    Workload,
    decodes,
    fp8,
    layer,
    over,
    prompts,
    windowed,
)

SMALL = layer(4, 2, 64)
STEP = decodes(2, 150) + prompts(1, 40)
TREE = Workload("shared", "tree", SMALL, decodes(5, 200) + decodes(1, 230, 9), ((64, 1), (64, 2)))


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
    [
        SMALL,
        windowed(replace(SMALL, sinks=True), 32),
        fp8(SMALL),
        over(SMALL, "nvfp4"),
        over(SMALL, "anchored"),
    ],
    ids=["bf16", "window-sinks", "fp8", "nvfp4", "anchored"],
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
    shared = (4096 + 12 * 4096 + 96 * 500) * 8 * 128 * 2 * 2 + 96 * 32 * 128 * 2 * 2
    assert floors["shared", "llama tree 4k,12x4k,500"] == pytest.approx(1.5 + shared / 3.12e6)


def test_flops_count_only_the_pairs_in_a_window():
    workload = Workload("mixed", "small", windowed(SMALL, 32), ((40, 40), (20, 45), (1, 7)))
    pairs = sum(min(p + 1, 32) for p in (*range(40), *range(25, 45), 6))
    assert workload.flops == pairs * 4 * 64 * 4


def test_prefixes_nest_in_a_shuffled_batch(simulated):
    tensors = case.Case(TREE, simulated)
    table = tensors.block_table
    assert [len(column.unique()) for column in table.T] == [1, 2, 6, 6]
    assert table.unique().tolist() == list(range(1, 16))
    assert len(table[:, 1].unique_consecutive()) > 2
    assert tensors.seqused_k.tolist() == [keys for _, keys in tensors.requests]
    outcome = measure.measure(tensors, [Quire], 3)["Quire"]
    assert outcome["status"] == "ok" and 0 < outcome["error"] < 0.005


def test_the_reference_samples_requests_once_they_hold_too_many_keys(simulated, monkeypatch):
    monkeypatch.setattr(reference, "_KEYS", 500)
    tensors = case.Case(Workload("long", "small", SMALL, decodes(10, 100)), simulated)
    assert reference.Reference(tensors).rows.tolist() == [0, 2, 4, 6, 8]


def test_a_small_kernel_runs_before_each_call_and_is_not_counted(simulated, monkeypatch):
    events = []

    class Logged(Quire):
        def call(self, cache):
            events.append(10)
            super().call(cache)

    def clock(work):
        events.clear()
        work()
        assert events in ([3, 10, 3, 10], [3, 3])
        return sum(events)

    monkeypatch.setattr(measure._Spacer, "__call__", lambda self: events.append(3))
    monkeypatch.setattr(timing, "device_us", clock)
    tensors = case.Case(Workload("short", "small", SMALL, STEP[:1]), simulated)
    assert measure.measure(tensors, [Logged], 3)["Quire"]["us"] == 10


@pytest.fixture
def flash(monkeypatch):
    """Quire's functions of the same names stand in for vLLM's, which need a GPU."""

    def attend(fa_version, **arguments):
        return vllm_plugin.flash_attn_varlen_func(**arguments)

    stand_in = SimpleNamespace(
        fa_version_unsupported_reason=lambda version: None,
        flash_attn_varlen_func=attend,
        get_scheduler_metadata=lambda **arguments: None,
    )
    for name, module in {
        "vllm": SimpleNamespace(vllm_flash_attn=stand_in),
        "vllm.v1.attention.ops.merge_attn_states": vllm_plugin,
        "vllm.utils.torch_utils": SimpleNamespace(canonicalize_singleton_dim_strides=lambda t: t),
    }.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.delenv("QUIRE_NO_FALLBACK")


@pytest.mark.parametrize("spec", [SMALL, replace(SMALL, sinks=True)], ids=["plain", "sinks"])
def test_the_flash_peers_arguments_describe_the_workload(simulated, flash, spec):
    tensors = case.Case(replace(TREE, spec=spec), simulated)
    outcomes = measure.measure(tensors, [FlashAttention3, FlashAttention4, Cascade], 3)
    assert [outcome["status"] for outcome in outcomes.values()] == ["ok"] * 3, outcomes


@pytest.mark.parametrize("spec", [SMALL, windowed(SMALL, 32)], ids=["plain", "window"])
def test_both_fa2_peers_arguments_describe_the_workload(simulated, flash, monkeypatch, spec):
    schema = torch.ops.aten._flash_attention_forward.default._schema

    def unpaged(*positional, **named):
        names = [argument.name for argument in schema.arguments]
        assert named.keys() <= set(names[len(positional) :])
        a = SimpleNamespace(**dict(zip(names, positional, strict=False)), **named)
        lengths = a.max_q, a.cum_seq_q, a.max_k, a.cum_seq_k
        mask = {"causal": a.is_causal, "window_size": (a.window_size_left, a.window_size_right)}
        return vllm_plugin.flash_attn_varlen_func(a.query, a.key, a.value, *lengths, **mask), None

    monkeypatch.setattr(torch.ops.aten, "_flash_attention_forward", unpaged)
    peers = [FlashAttention2, TorchFlashAttention2]
    for layer_spec, status in ((spec, "ok"), (fp8(spec), "skipped")):
        tensors = case.Case(Workload("mixed", "small", layer_spec, STEP), simulated)
        outcomes = measure.measure(tensors, peers, 3)
        assert [outcome["status"] for outcome in outcomes.values()] == [status] * 2, outcomes


def test_the_cascade_sits_out_unless_the_whole_batch_has_a_prefix(simulated):
    with pytest.raises(Unsupported, match="whole batch"):
        Cascade(case.Case(replace(TREE, prefixes=((64, 2),)), simulated))


def test_fa4_runs_only_on_the_chosen_groups(simulated, monkeypatch, capsys):
    rows = [Workload(group, "small", SMALL, STEP[:1]) for group in ("short", "long")]
    monkeypatch.setattr(workloads, "STANDARD", rows)
    monkeypatch.setattr(suite, "_PEERS", (Twin, type("Fourth", (Quire,), {"name": "FA4"})))
    options = "--name small --rounds 3 --peers fa3 --fa4-group long"
    assert main(["bench", *options.split()]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert [line.count("x)") for line in lines if line.endswith("%")] == [1, 2]


def test_a_build_without_head_size_512_fails_only_if_asked_for_it(simulated, monkeypatch):
    uncompiled = replace(layer(2, 1, 512), dtype=torch.float32, kv_dtype=torch.float32)
    monkeypatch.setattr(workloads, "STANDARD", [Workload("head512", "x", uncompiled, STEP[:1])])
    monkeypatch.setattr(overheads, "STANDARD", [])
    assert main(["bench", "--rounds", "3", "--peers"]) == 0
    assert main(["bench", "--rounds", "3", "--peers", "--group", "head512"]) == 1


def test_scaling_reports_each_job_and_refuses_a_wrong_result(simulated, monkeypatch, capsys):
    monkeypatch.setattr(scaling, "LLAMA", SMALL)
    monkeypatch.setattr(scaling, "JOBS", {"job": (measure.Mode.GRAPH, STEP[:1], STEP[:1] * 10)})
    assert scaling.main([]) == 0
    name, time, tenfold, growth, *_ = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, float(growth)) == ("job", pytest.approx(float(tenfold) / float(time), abs=0.06))
    monkeypatch.setattr(scaling, "Quire", Unwritten)
    assert scaling.main([]) == 1
    assert "unwritten" in capsys.readouterr().err


def test_the_faster_flash_attention_counts_on_each_row():
    def row(**times):
        outcomes = {name: {"status": "ok", "us": us} for name, us in times.items()}
        return ratios.row("fp8", "row", 2, 80, outcomes)

    rows = [row(Quire=100, FA3=400, FA4=200), row(Quire=100, FA3=100, FA4=900), row(Quire=1, FA3=4)]
    assert ratios.groups(rows)[0]["means"] == pytest.approx({"Best FA": 2, "FA3": 16 ** (1 / 3)})
    assert ratios.groups([*rows, row(FA3=100)])[0]["means"] == {}
    for status, means in (("skipped", ratios.groups(rows)[0]["means"]), ("wrong", {})):
        lone = row(Quire=1)
        lone["outcomes"]["FA3"] = {"status": status}
        assert ratios.groups([*rows, lone])[0]["means"] == means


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
