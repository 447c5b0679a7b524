"""`quire doctor`."""

import json
from importlib import metadata
from types import SimpleNamespace

import pytest
import torch

from vllm_plugin.catalog.selection import Kernel
from vllm_plugin.catalog.variants import LatentVariant
from vllm_plugin.engine import compatibility
from vllm_plugin.tools import main
from vllm_plugin.tools.doctor import checks, self_test


@pytest.fixture
def doctor(monkeypatch, capsys):
    for name in ("VLLM_PLUGINS", "QUIRE_TIER", "QUIRE_NO_FALLBACK"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VLLM_ATTENTION_BACKEND", "quire")

    def run():
        status = main(["doctor", "--json"])
        report = json.loads(capsys.readouterr().out)
        problems = {
            name: f"{check['detail']} -> {check['remedy']}"
            for name, check in report["checks"].items()
            if check["status"] == "problem" and check["remedy"]
        }
        assert status == bool(problems) != report["healthy"]
        return problems

    return run


def test_healthy_installation(doctor, capsys):
    assert doctor() == {}
    assert main(["doctor"]) == 0
    assert "selected by VLLM_ATTENTION_BACKEND" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "text", "check", "remedy"),
    [
        ("VLLM_PLUGINS", "other", "plugin", "add quire"),
        ("QUIRE_TIER", "best", "settings", "unset"),
        ("QUIRE_SKIM", "half", "settings", "unset"),
    ],
)
def test_bad_environment(name, text, check, remedy, doctor, monkeypatch):
    monkeypatch.setenv(name, text)
    problem = doctor()[check]
    assert name in problem and remedy in problem


def test_an_older_vllm_is_a_problem_and_a_newer_one_a_note(doctor, monkeypatch):
    def install(number):
        for module in (compatibility, metadata):
            monkeypatch.setattr(module, "version", lambda _: number)

    install("0.35.1")
    assert doctor() == {"vLLM": "0.35.1, older than 0.36 -> pip install 'vllm==0.36.*'"}
    install("0.37.0")
    assert checks.vllm().status == "note" and "untested" in checks.vllm().detail


def test_gpu_that_torch_cannot_use(doctor, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(checks, "visible_gpus", lambda: "9.0\n")
    assert "driver" in doctor()["GPU"]


def test_gpu_without_kernels_gets_a_build_command(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 9))
    monkeypatch.setattr(checks, "extension", lambda: None)
    result = checks.kernels()
    assert result.status == "problem" and "TORCH_CUDA_ARCH_LIST=8.9 " in result.remedy


def test_lines_that_the_build_skipped_are_a_problem(doctor, monkeypatch):
    monkeypatch.setattr(checks, "extension", lambda: SimpleNamespace(__file__="_C.so"))
    monkeypatch.setattr(checks, "kernel_list", list)
    monkeypatch.setattr(checks.skipped, "read", {"_C.so": ["mine.conf:2: '80': 1 field"]}.get)
    assert "mine.conf:2: '80': 1 field" in doctor()["configs"]


def test_module_that_does_not_load(doctor, monkeypatch):
    def extension():
        raise ImportError("undefined symbol")

    monkeypatch.setattr(checks, "extension", extension)
    assert "undefined symbol" in doctor()["kernels"]


@pytest.mark.parametrize("factor", [1.05, float("nan")])
def test_one_wrong_row_fails_the_self_test(factor, doctor, monkeypatch):
    attend = self_test._attend

    def spoiled(*arguments):
        out = attend(*arguments)
        out[-1, -1] *= factor
        return out

    monkeypatch.setattr(self_test, "_attend", spoiled)
    assert "relative error" in doctor()["self-test"]


def test_each_latent_job_is_tested_in_each_of_its_caches(kernel_tier):
    tested = {
        (spec.format.name, spec.sparse, queries > 1)
        for spec, queries in self_test.cases(kernel_tier.device)
        if spec.latent
    }
    jobs = [(False, False), (False, True), (True, False)]
    expected = {(cache, *job) for cache in ("bf16", "fp16", "fp8_e4m3") for job in jobs}
    assert tested == expected | {("fp8_ds_mla", True, False)}


def test_latent_variants_are_listed_as_such(monkeypatch, capsys):
    kernel = Kernel(0, "portable", LatentVariant(16, True, False), "bf16:fp8_ds_mla")
    monkeypatch.setattr(checks, "kernel_list", lambda: [kernel])
    main(["doctor", "--variants"])
    listed = capsys.readouterr().out.splitlines()[-1].split()
    assert listed == ["latent", "16,true,false", "portable", "bf16:fp8_ds_mla"]


def test_self_test_passes_on_every_tier(tier):
    cases = self_test.cases(tier.device)
    assert len(cases) >= 2
    for spec, queries in cases:
        with tier.serving():
            assert self_test.worst_error(tier.device, spec, queries) < self_test.TOLERANCE


def test_skimmed_calls_are_held_against_the_keys_that_they_chose(tier, monkeypatch):
    skimmed = [case for case in self_test.cases(tier.device) if case[0].skims]
    assert {queries for _, queries in skimmed} == {1, 40}
    monkeypatch.setattr(self_test.exact, "bias", lambda *_: torch.zeros(1, 1, 1))
    with tier.serving():
        for case in skimmed:
            assert self_test.worst_error(tier.device, *case) > self_test.TOLERANCE
