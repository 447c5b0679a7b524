"""Quire beside a vLLM that it was not tested with."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_plugin import engine
from vllm_plugin.engine import compatibility

from . import jobs


@pytest.mark.parametrize(
    ("installed", "age"),
    [("0.35.9", -1), ("0.4.0", -1), ("0.36.1rc1+cu130", 0), ("0.37.0", 1), ("1.0", 1)],
)
def test_versions_compare_as_numbers(monkeypatch, installed, age):
    monkeypatch.setattr(compatibility, "version", lambda name: installed)
    assert compatibility.vllm_age() == age


def on_another_vllm(folder, installed, gone, variable="", flags=(), **arguments):
    """Registers anew and makes a config. Returns the warnings."""
    from vllm import EngineArgs

    engine.register()
    registry, patches = "vllm.v1.attention.backends.registry", "vllm_plugin.engine.patches"
    with (
        mock.patch.object(compatibility, "version", return_value=installed),
        mock.patch.object(compatibility, "failures", []),
        mock.patch(f"{patches}.engine_args.apply"),
        mock.patch.object(engine.logger, "warning") as warning,
        mock.patch.object(sys, "argv", ["vllm", *flags]),
        mock.patch.dict(os.environ, {engine.VARIABLE: variable}),
    ):
        if gone:
            with (
                mock.patch.dict(sys.modules, {registry: SimpleNamespace(__name__=registry)}),
                mock.patch(f"{patches}.executor.apply"),
                mock.patch(f"{patches}.init_device.apply"),
            ):
                engine.register.__wrapped__()
        EngineArgs(str(folder), **arguments).create_engine_config()
    return [call.args[0] % call.args[1:] for call in warning.call_args_list]


@pytest.mark.parametrize(
    ("installed", "message"),
    [
        ("0.35.0", "needs vLLM 0.36 or newer, and 0.35.0 is installed"),
        ("0.37.0", "vLLM 0.37.0 lacks an interface .* 'AttentionBackendEnum'"),
    ],
)
def test_an_unusable_vllm_is_refused_with_the_cause_only_when_selected(
    on_cpu, saved, installed, message
):
    folder = saved("llama")[0]
    assert on_cpu(on_another_vllm, folder, installed, True) == []
    flag = dict(flags=["--attention-backend=QUIRE"])
    for selection in (dict(variable="QUIRE"), flag, dict(attention_backend="QUIRE")):
        with pytest.raises(RuntimeError, match=message):
            on_cpu(on_another_vllm, folder, installed, True, **selection)


def test_a_newer_vllm_is_tried_with_one_warning(on_cpu, saved):
    (line,) = on_cpu(on_another_vllm, saved("llama")[0], "0.37.0", False, variable="QUIRE")
    assert "untested with 0.37.0" in line


def start_without_an_overridden_method(folder):
    from vllm.v1.attention.backend import AttentionMetadataBuilder as Builder

    with mock.patch.object(Builder, "update_draft_decode_metadata"):
        del Builder.update_draft_decode_metadata
        jobs.generate(folder)


def test_a_method_that_vllm_no_longer_calls_is_named(on_cpu, saved):
    with pytest.raises(RuntimeError, match=r"lacks an interface .*update_draft_decode_metadata"):
        on_cpu(start_without_an_overridden_method, saved("llama")[0])
