"""Scrapes of an engine whose workers cannot answer."""

import asyncio
from types import SimpleNamespace
from unittest import mock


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
