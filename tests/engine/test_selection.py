"""How Quire is selected, and that it stays out of the way when it is not."""

import os
import pickle
import subprocess
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from vllm_plugin import engine
from vllm_plugin.engine import selection

from . import jobs


def chosen_backend(folder, variable, **arguments):
    from vllm import EngineArgs

    with mock.patch.dict(os.environ, {engine.VARIABLE: variable}):
        args = EngineArgs(str(folder), fail_on_environ_validation=variable == "QUIRE", **arguments)
        return getattr(args.create_engine_config().attention_config.backend, "name", None)


@pytest.mark.parametrize(
    ("variable", "arguments", "expected"),
    [
        ("QUIRE", {}, "QUIRE"),
        ("Quire\r", {}, "QUIRE"),
        ("", dict(attention_backend="QUIRE"), "QUIRE"),
        ("FLASHINFER", dict(attention_backend="quire"), "QUIRE"),
        ("QUIRE", dict(attention_backend="TRITON_ATTN"), "TRITON_ATTN"),
        ("QUIRE", dict(attention_config={"backend": "TRITON_ATTN"}), "TRITON_ATTN"),
        ("FLASHINFER", {}, None),
        ("", {}, None),
    ],
)
def test_selection(on_cpu, saved, variable, arguments, expected):
    assert on_cpu(chosen_backend, saved("llama")[0], variable, **arguments) == expected


def test_the_anchored_cache_is_a_flags_value_that_asks_for_quire(on_cpu, saved):
    with pytest.raises(ValueError, match="add --attention-backend QUIRE"):
        on_cpu(parse_anchored, saved("llama")[0], "TRITON_ATTN")
    assert on_cpu(parse_anchored, saved("llama")[0], "QUIRE") == "anchored"


def parse_anchored(folder, backend):
    from vllm import EngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    flags = [f"--model={folder}", "--kv-cache-dtype=anchored", f"--attention-backend={backend}"]
    args = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(flags)
    return EngineArgs.from_cli_args(args).create_engine_config().cache_config.cache_dtype


def unselected(folder):
    from vllm import EngineArgs, envs
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    register_backend(AttentionBackendEnum.CUSTOM, "another.plugin.Backend")
    args = EngineArgs(str(folder), attention_backend="QUIRE")
    assert type(current_platform).__module__.startswith("vllm.")
    assert AttentionBackendEnum.CUSTOM.get_path() == "another.plugin.Backend"
    assert engine.VARIABLE not in envs.environment_variables
    assert {
        name for name in sys.modules if name.startswith("vllm_plugin") and ".formats." not in name
    } == {
        "vllm_plugin",
        "vllm_plugin.core",
        "vllm_plugin.core.formats",
        "vllm_plugin.engine",
        "vllm_plugin.engine.cache_dtype",
        "vllm_plugin.engine.compatibility",
        "vllm_plugin.engine.selection",
        "vllm_plugin.engine.patches",
        "vllm_plugin.engine.patches.engine_args",
        "vllm_plugin.engine.patches.executor",
        "vllm_plugin.engine.patches.init_device",
    }
    with pytest.raises(RuntimeError, match="set VLLM_ATTENTION_BACKEND=QUIRE before"):
        args.create_engine_config()
    return pickle.dumps(AttentionBackendEnum["QUIRE"])


def test_not_selected_it_changes_nothing_and_its_name_unpickles_without_plugins(
    alone, saved, environment
):
    member = alone({}, unselected, saved("llama")[0])
    script = "import pickle, sys; print(pickle.load(sys.stdin.buffer).get_path())"
    output = subprocess.check_output([sys.executable, "-c", script], input=member, env=environment)
    assert output.split()[-1] == b"vllm_plugin.engine.backend.QuireBackend"


def platform_beside(builtin, plugin):
    from vllm.platforms import builtin_platform_plugins

    other = SimpleNamespace(module="another", load=lambda: lambda: plugin)
    with (
        mock.patch.dict(builtin_platform_plugins, cuda=lambda: builtin),
        mock.patch.object(engine, "entry_points", return_value=[other]),
    ):
        return engine.cpu_platform()


def test_the_cpu_platform_yields_to_any_other(on_cpu):
    assert on_cpu(platform_beside, None, None).endswith("QuireCpuPlatform")
    assert on_cpu(platform_beside, "a.Gpu", None) is None
    assert on_cpu(platform_beside, None, "a.Plugin") is None


def check_platform(kind):
    from vllm.platforms.interface import Platform, PlatformEnum

    platform = type(kind, (Platform,), {"_enum": PlatformEnum[kind]})()
    with mock.patch("vllm.platforms.current_platform", platform):
        selection.check_platform()
    return kind


def test_gpus_of_other_makers_are_accepted(on_cpu):
    assert [on_cpu(check_platform, kind) for kind in ("ROCM", "XPU")] == ["ROCM", "XPU"]
    with pytest.raises(RuntimeError, match="needs a GPU, and vLLM chose TPU"):
        on_cpu(check_platform, "TPU")


@pytest.mark.parametrize(("place", "cause"), [("cuda:0", "ROCm"), ("xpu:0", "on xpu:0")])
def test_gpus_of_other_makers_get_the_fallback_even_with_kernels_built(monkeypatch, place, cause):
    from vllm_plugin.runtime import device  # Not above: `unselected` counts the modules.

    monkeypatch.setattr(torch.version, "hip", "7.0" if cause == "ROCm" else None)
    monkeypatch.setattr(device, "extension", object)
    found = device.device_at.__wrapped__(torch.device(place))
    assert found.module is None and cause in found.gap


def backend_for_prompts_on_a_gpu(folder, chosen):
    from vllm import EngineArgs
    from vllm.config.utils import hash_config
    from vllm.platforms import current_platform
    from vllm.v1.attention.backends.mla.prefill import get_mla_prefill_backend

    from vllm_plugin.engine.latent.prefill import prefer_quire

    args = EngineArgs(str(folder), attention_config={"mla_prefill_backend": chosen})
    prefer_quire(config := args.create_engine_config())
    hash_config(config.attention_config)  # It is part of the key of vLLM's compiled graphs.
    with mock.patch.object(type(current_platform), "is_cpu", return_value=False):
        return get_mla_prefill_backend(config).get_name()


def test_latent_prompts_go_to_quire_unless_the_user_chose_otherwise(on_cpu, saved):
    folder = saved("deepseek")[0]
    names = [on_cpu(backend_for_prompts_on_a_gpu, folder, chosen) for chosen in (None, "CPU")]
    assert names == ["QUIRE", "CPU_SDPA_MLA"]


def fp8_pages_where_vllm_uses_fnuz(folder, connector):
    from vllm.config import KVTransferConfig
    from vllm.platforms import current_platform

    from vllm_plugin.engine import coverage
    from vllm_plugin.engine.refusals import check_fp8_is_private

    with (
        mock.patch.object(type(current_platform), "is_fp8_fnuz", return_value=True),
        jobs.engine(folder, jobs.Run(), kv_cache_dtype="fp8") as llm,
    ):
        config = llm.llm_engine.vllm_config
        transfer = KVTransferConfig(kv_connector=connector, kv_role="kv_both")
        with (
            mock.patch.object(config, "kv_transfer_config", transfer),
            pytest.raises(ValueError, match=f"FP8 pages with the KV connector {connector}"),
        ):
            check_fp8_is_private(config)
        return {layer.impl.kv_dtype for layer in coverage.attention_layers(config).values()}


def test_fp8_pages_stay_standard_and_private_where_vllm_uses_fnuz(on_cpu, saved):
    dtypes = on_cpu(fp8_pages_where_vllm_uses_fnuz, saved("llama")[0], "NixlConnector")
    assert dtypes == {torch.float8_e4m3fn}


def refusals(**needs):
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from vllm_plugin.engine.backend import QuireBackend

    layer = AttentionSelectorConfig(128, torch.bfloat16, "auto", 64, **needs)
    return QuireBackend.validate_configuration(device_capability=None, **layer._asdict())


@pytest.mark.parametrize(
    ("need", "name"),
    [
        ("use_pcp", "PCP"),
        ("use_sparse", "sparse"),
    ],
)
def test_what_is_not_covered_is_refused_by_name(on_cpu, need, name):
    (reason,) = on_cpu(refusals, **{need: True})
    assert name in reason
