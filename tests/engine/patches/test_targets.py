"""Each patch was written against certain source of vLLM. When that changes, read the patch again,
and then put the new digest here."""

import ast
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest

PATCHES = Path(__file__).parents[3] / "vllm_plugin/engine/patches"
MODELS = "model_executor/models"
CONNECTORS = "distributed/kv_transfer/kv_connector/v1"
# By patch: the digest, and each target as a file of vLLM and perhaps a definition in it.
TARGETS = {
    "backend_choice": (
        "22950ebc",
        "v1/attention/selector:_cached_get_attn_backend",
        "platforms/cuda:CudaPlatformBase.get_attn_backend_cls",
        "platforms/xpu:XPUPlatformBase.get_attn_backend_cls",
    ),
    "cpu_ops": (
        "d1f72929",
        "v1/worker/cpu_worker:CPUWorker",
        "model_executor/layers/utils:check_cpu_sgl_kernel",
    ),
    "engine_args": ("58e3d9ce", "engine/arg_utils:EngineArgs.create_engine_config"),
    "example_connector": ("12d473e5", f"{CONNECTORS}/example_connector:ExampleConnector"),
    "executor": (
        "961687c1",
        "v1/executor/abstract:Executor.__init__",
        "v1/executor/multiproc_executor:MultiprocExecutor.collective_rpc",
    ),
    "extensible_cache": ("d19d5296", "v1/worker/extensible_kv_cache:ExtensibleKVCache.commit"),
    "init_device": ("672b7825", "v1/worker/worker_base:WorkerWrapperBase.init_device"),
    "metrics_route": ("3f016274", "entrypoints/serve/instrumentator/metrics:attach_router"),
    "models/__init__": ("1757e8b1", "engine/arg_utils:EngineArgs.create_model_config"),
    "models/rnj1": ("992b23ac", f"{MODELS}/rnj1:Rnj1Attention"),
    "models/unlimited_ocr": ("0f6961ae", f"{MODELS}/config:UnlimitedOCRForCausalLMConfig"),
    "models/whisper_causal": ("6fd61458", f"{MODELS}/whisper_causal"),
    "mooncake_store": (
        "960fe48f",
        f"{CONNECTORS}/mooncake_store/worker:_resolve_cache_prefix",
        f"{CONNECTORS}/mooncake_store/layout:PoolKey",
    ),
    "serve_http": (
        "2b31cb40",
        "entrypoints/launchers/api_server/entry",
        "entrypoints/launchers/launcher:serve_http",
    ),
    "worker": ("8cdeb8d6", "v1/worker/worker_base:WorkerBase"),
}


def source(target):
    file, _, names = target.partition(":")
    text = Path(find_spec("vllm").origin).parent.joinpath(f"{file}.py").read_text()
    if not names:
        return text
    node = ast.parse(text)
    for name in names.split("."):
        (node,) = (each for each in node.body if getattr(each, "name", None) == name)
    return ast.get_source_segment(text, node)


def digest(targets):
    return sha256("".join(map(source, targets)).encode()).hexdigest()[:8]


@pytest.mark.parametrize("patch", TARGETS)
def test_a_patchs_target_is_as_it_was(patch):
    known, *targets = TARGETS[patch]
    assert digest(targets) == known


def test_every_patch_names_its_targets():
    files = {str(file.relative_to(PATCHES).with_suffix("")) for file in PATCHES.rglob("*.py")}
    assert files - {"__init__"} == set(TARGETS)


def patched_for(folder):
    from vllm import EngineArgs
    from vllm.model_executor.models import registry

    from vllm_plugin.engine.patches.models import unlimited_ocr

    with (
        mock.patch.object(unlimited_ocr, "apply") as apply,
        mock.patch.object(registry, "_run_in_subprocess", lambda job: job()),
    ):
        EngineArgs(str(folder)).create_engine_config()
    return apply.called


def test_another_model_is_not_patched_for_unlimited_ocr(on_cpu, saved):
    assert not on_cpu(patched_for, saved("llama")[0])
