"""What a scrape gives with no answer from workers."""

import asyncio
import os
from types import SimpleNamespace
from unittest import mock

import pytest
from prometheus_client.parser import text_string_to_metric_families

from vllm_plugin.engine import auto


def scrape_awake_then_checkpointed():
    from vllm.v1.engine.core import EngineCore
    from vllm.v1.executor.cuda_checkpoint_executor import CUDACheckpointExecutor
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    from vllm_plugin.engine import metrics

    core, executor = object.__new__(EngineCore), object.__new__(CUDACheckpointExecutor)
    core.model_executor, core.is_scheduler_paused = executor, lambda: False
    executor.is_failed = False

    async def ask(method, *args):
        return [getattr(core, method)(*args)]

    client = SimpleNamespace(engine_core=SimpleNamespace(call_utility_all_async=ask))
    counts = dict.fromkeys([*metrics._COUNTERS, *metrics._LABELS], 7) | {"layers": {}}
    workers, seen = metrics.Workers(), []
    with (
        mock.patch.object(MultiprocExecutor, "collective_rpc", return_value=[counts]),
        mock.patch.object(metrics, "_FRESH_SECONDS", 0),
        mock.patch.object(metrics.logger, "warning") as warning,
    ):
        for asleep, failed in ((False, False), (True, False), (False, True)):
            executor._checkpoint_active, executor.is_failed = asleep, failed
            executor.sleeping_tags = {"weights"} if asleep else set()
            asyncio.run(workers.refresh(client))
            values = {sample.value for family in workers.collect() for sample in family.samples}
            seen.append((values, warning.call_count))
    return seen


def test_a_sleeping_engine_gives_the_last_counts_in_silence_and_a_dead_one_warns(on_cpu):
    assert on_cpu(scrape_awake_then_checkpointed) == [({7}, 0), ({7}, 0), ({7}, 1)]


def scrape_after_choosing(folder, choice, variables):
    import vllm.entrypoints.launchers.launcher  # noqa: F401  As `vllm serve` has.
    from fastapi import FastAPI
    from fastapi.testclient import TestClient
    from vllm import EngineArgs
    from vllm.entrypoints.serve.instrumentator.metrics import attach_router

    with mock.patch.object(auto, "choose", return_value=choice):
        for _ in range(2):
            EngineArgs(str(folder), attention_backend="QUIRE_AUTO").create_engine_config()
    with mock.patch.dict(os.environ, variables):
        attach_router(app := FastAPI())
        return TestClient(app).get("/metrics").text


@pytest.mark.parametrize("servers", ["one", "several"])
def test_metrics_say_why_quire_auto_left_a_model_to_vllm(on_cpu, saved, tmp_path, servers):
    variables = {"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)} if servers == "several" else {}
    reason = 'the model "a\\b}"\n# has none'
    text = on_cpu(scrape_after_choosing, saved("llama")[0], auto.Choice(False, reason), variables)
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    ours = [each[:3] for each in samples if each.name.startswith("quire:")]
    assert ours == [("quire:auto_choice", dict(backend="default", reason=reason), 1)]
