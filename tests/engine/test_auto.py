"""What QUIRE_AUTO chooses. With no GPU, the dry run assumes an H100."""

import os
from functools import partial
from types import SimpleNamespace
from unittest import mock

import cloudpickle
import pytest
import transformers as hf

from vllm_plugin.engine import auto, compatibility

from . import jobs, models


def gpu(major=9, kind="CUDA"):
    from vllm import LLM  # noqa: F401  Modules keep the platform that they were imported under.
    from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum

    platform = type(kind, (Platform,), {"_enum": PlatformEnum[kind]})()
    platform.get_device_capability = lambda: major and DeviceCapability(major, 0)
    return mock.patch("vllm.platforms.current_platform", platform)


def choose(major=9, kind="CUDA", vllm="0.36.0", found=None, **options):
    """The choice. A dry run finds `found`, or raises it."""
    args = SimpleNamespace(**dict(kv_cache_dtype="auto", speculative_config=None) | options)
    with (
        gpu(major, kind),
        mock.patch.dict(os.environ),
        mock.patch.object(compatibility, "version", return_value=vllm),
        mock.patch.object(auto, "_dry_run", side_effect=[found or auto.Choice(True, "dry run")]),
    ):
        return auto.choose(args)


@pytest.mark.parametrize(
    ("options", "quire", "reason"),
    [
        ({}, True, "dry run"),
        (dict(major=8), True, "dry run"),
        (dict(major=12), True, "dry run"),
        (dict(major=10), False, "datacentre Blackwell"),
        (dict(major=7), False, "compute capability 8.0"),
        (dict(kind="ROCM"), False, "NVIDIA GPU"),
        (dict(kind="CPU", major=None), False, "NVIDIA GPU"),
        (dict(vllm="0.35.0"), False, "untested with 0.35.0"),
        (dict(vllm="0.37.0"), False, "untested with 0.37.0"),
        (dict(found=OSError("no memory")), False, "OSError: no memory"),
        (dict(major=10, kv_cache_dtype="anchored"), True, "only Quire reads"),
        (dict(major=10, speculative_config={"kv_cache_dtype": "anchored"}), True, "only Quire"),
        (dict(kind="ROCM", kv_cache_dtype="nvfp4"), True, "dry run"),
    ],
)
def test_the_machine_and_the_cache_may_settle_it_with_no_dry_run(on_cpu, options, quire, reason):
    choice = on_cpu(choose, **options)
    assert choice.quire == quire and reason in choice.reason


def after_dry_run(folder, options="", major=9, vllm_reads=True):
    """On a build with the default presets."""
    from vllm.platforms.interface import DeviceCapability
    from vllm.v1.attention.selector import _cached_get_attn_backend

    from tests.catalog.test_selection import DEFAULT
    from vllm_plugin.engine.dry_run import default, mocks
    from vllm_plugin.engine.dry_run.gaps import gaps
    from vllm_plugin.engine.dry_run.start import start

    _cached_get_attn_backend.cache_clear()
    selector = mock.Mock(side_effect=None if vllm_reads else ValueError)
    with (
        mock.patch.object(default, "current_platform", mock.Mock(get_attn_backend_cls=selector)),
        mock.patch.object(
            mocks._AssumedGpu, "get_device_capability", return_value=DeviceCapability(major, 0)
        ),
    ):
        report = start([str(folder), *options.split()])
    return report.auto(gaps(DEFAULT, report.layers))


BF16 = "--dtype bfloat16"


@pytest.mark.parametrize(
    ("style", "options", "machine", "quire", "reason"),
    [
        ("llama", BF16, {}, True, "cover every attention layer"),
        (
            "deepseek",
            f"{BF16} --attention-backend QUIRE_AUTO",
            {},
            True,
            "cover every attention layer",
        ),
        ("llama", "--dtype float32", {}, False, "the kernels take bfloat16 and float16"),
        ("bert-512", BF16, {}, False, "add the line 512,false,false"),
        ("mamba", "", {}, False, "the model has no attention layer"),
        ("llama", f"{BF16} --kv-cache-dtype fp8_per_token_head", {}, False, "fp8_per_token_head"),
        ("mistral-window", f"{BF16} -tp 4 -dcp 2", {}, False, "a sliding window"),
        (
            "gemma-softcap",
            f"{BF16} --attention-config.backend_per_kind.sliding_window=TRITON_ATTN",
            {},
            False,
            "a backend of their own (TRITON_ATTN serves 1)",
        ),
        ("llama", f"{BF16} --kv-cache-dtype fp8", dict(major=10), False, "datacentre Blackwell"),
        ("llama", f"{BF16} --kv-cache-dtype anchored", dict(major=10), True, "only Quire reads"),
        (
            "llama",
            "--dtype float32 --kv-cache-dtype nvfp4",
            dict(vllm_reads=False),
            True,
            "this GPU",
        ),
    ],
)
def test_quire_is_chosen_only_where_its_kernels_serve_all_or_it_alone_can(
    on_cpu, saved, style, options, machine, quire, reason
):
    choice = on_cpu(after_dry_run, saved(style)[0], options, **machine)
    assert choice.quire == quire and reason in choice.reason, choice


def test_a_model_with_decode_kernels_of_its_own_is_left_to_them(on_cpu, tmp_path):
    hf.ZayaConfig(architectures=["ZayaForCausalLM"], num_hidden_layers=2).save_pretrained(tmp_path)
    choice = on_cpu(after_dry_run, tmp_path, f"{BF16} --skip-tokenizer-init")
    assert choice == auto.Choice(False, "vLLM has decode kernels of its own for this model")


def configured(folder, variable="QUIRE_AUTO", **options):
    """The backend in the config, and what was logged. Here, the dry run has its own process."""
    from vllm import EngineArgs

    args = EngineArgs(str(folder), fail_on_environ_validation=True, **options)
    with (
        mock.patch.dict(os.environ, VLLM_ATTENTION_BACKEND=variable),
        mock.patch.object(auto, "slower_gpu", return_value=""),
        mock.patch.object(auto.logger, "info") as info,
    ):
        backend = args.create_engine_config().attention_config.backend
    return getattr(backend, "name", None), [str(call.args[1]) for call in info.call_args_list]


def test_a_refusal_in_the_dry_runs_process_leaves_vllm_its_choice(on_cpu, saved):
    def override(config):  # Only cloudpickle would carry it.
        config.head_dim = 20
        return config

    job = partial(configured, saved("llama")[0], " quire_auto\r", hf_overrides=override)
    backend, (line,) = on_cpu(unpickled, cloudpickle.dumps(job))
    assert backend is None
    assert line.startswith("QUIRE_AUTO chooses vLLM's default backend: QUIRE cannot serve")
    assert "head_size not supported" in line


def unpickled(job):
    return cloudpickle.loads(job)()


def test_an_explicit_backend_wins(on_cpu, saved):
    found = on_cpu(configured, saved("llama")[0], attention_backend="TRITON_ATTN")
    assert found == ("TRITON_ATTN", [])


@pytest.mark.parametrize(
    "selection",
    [
        dict(variables={"VLLM_ATTENTION_BACKEND": "QUIRE_AUTO"}),
        dict(attention_backend="QUIRE_AUTO"),
    ],
    ids=["variable", "flag"],
)
def test_quire_serves_a_cache_that_only_it_reads(on_cpu, saved, selection):
    folder, prompts = saved("llama")[0], models.prompts(70)
    runs = [
        on_cpu(jobs.generate, folder, prompts, kv_cache_dtype="anchored", tokens=2, **each)
        for each in (selection, {})
    ]
    assert runs[0].log == [
        "QUIRE_AUTO chooses Quire: only Quire reads the anchored cache",
        *runs[1].log,
    ]
    assert runs[0].rounds == runs[1].rounds


def test_api_servers_take_the_choice_of_the_process_that_started_them(monkeypatch):
    made = iter([auto.Choice(True, "first"), auto.Choice(False, "second")])
    monkeypatch.setattr(auto, "_choose", lambda args: next(made))
    with mock.patch.dict(os.environ):
        first = auto.choose(None)
        with mock.patch.object(
            auto, "current_process", lambda: SimpleNamespace(name="ApiServer_1")
        ):
            assert auto.choose(None) == first
        assert auto.choose(None).reason == "second"


def start_on_a_gpu_without_kernels(folder):
    from vllm_plugin.engine import coverage

    with mock.patch.object(coverage, "current_platform", mock.Mock(is_cpu=lambda: False)):
        return jobs.generate(folder).log


def test_quire_on_a_gpu_warns_that_its_fallback_is_slow_and_names_both_remedies(on_cpu, saved):
    _, warning = on_cpu(start_on_a_gpu_without_kernels, saved("llama")[0])
    assert "many times slower" in warning
    assert "quire config MODEL" in warning and "VLLM_ATTENTION_BACKEND=QUIRE_AUTO" in warning
