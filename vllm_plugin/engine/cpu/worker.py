"""vLLM's CPU worker, with the ops that it lacks."""

from typing import Any

from vllm.v1.worker.cpu_worker import CPUWorker

from ..patches import cpu_ops


class QuireCpuWorker(CPUWorker):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        cpu_ops.apply()
        super().__init__(*args, **kwargs)
