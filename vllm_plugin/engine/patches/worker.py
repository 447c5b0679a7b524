"""What Quire adds to a vLLM worker, on a GPU or a CPU: checks at start-up and after each step.

vLLM's settings for a worker's class and its extension each hold one, and stay the user's.
"""

from importlib import import_module
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

import torch
from vllm.config import set_current_vllm_config
from vllm.distributed import get_pp_group

from ...runtime.device import device_at
from .. import coverage, logger, own_backends, refusals
from ..counters import Counters
from ..faults import FaultWatch
from ..layers import quire_layers
from . import example_connector, extensible_cache, models, mooncake_store

# If vLLM dropped one of these, no import would fail: Quire's part would just never be called.
OVERRIDDEN = (
    "vllm.v1.attention.backend:AttentionBackend.forward_includes_kv_cache_update",
    "vllm.v1.attention.backend:AttentionBackend.customize_spec",
    "vllm.v1.attention.backend:AttentionBackend.get_supported_kernel_block_sizes",
    "vllm.v1.attention.backend:AttentionBackend.supports_combination",
    "vllm.v1.attention.backend:AttentionImpl.fused_output_quant_supported",
    "vllm.v1.attention.backend:AttentionMetadataBuilder.get_cudagraph_support",
    "vllm.v1.attention.backend:AttentionMetadataBuilder.update_draft_decode_metadata",
    "vllm.v1.worker.worker_base:WorkerBase.load_model",
    "vllm.v1.worker.worker_base:WorkerBase.get_kv_cache_layer_configs",
    "vllm.v1.worker.worker_base:WorkerBase.get_supported_kv_cache_layouts",
    "vllm.v1.worker.worker_base:WorkerWrapperBase.initialize_from_config",
    "vllm.v1.worker.worker_base:WorkerBase.compile_or_warm_up_model",
    "vllm.v1.worker.worker_base:WorkerBase.execute_model",
    "vllm.v1.worker.worker_base:WorkerBase.sample_tokens",
)

if TYPE_CHECKING:
    from vllm.v1.worker.gpu_worker import Worker
else:
    Worker = object


def apply(worker: Any) -> None:
    """Put QuireWorker's methods before those of a worker whose device is set up."""
    import_module("..backend", __package__)  # vLLM would report an ImportError without its text.
    for name in OVERRIDDEN:
        resolve_name(name)
    base = type(worker)
    worker.__class__ = type(base.__name__, (QuireWorker, base), {})
    device = device_at(torch.empty(0, device=worker.device).device)
    worker.fault_watch, worker.quire_counters = FaultWatch(device), Counters(device)


class QuireWorker(Worker):
    fault_watch: FaultWatch
    quire_counters: Counters
    # An earlier pipeline stage has no tokens to wait for, so it waits for this.
    _stage_done: torch.Event | None = None
    _serving = False

    def load_model(self, *args: Any, **kwargs: Any) -> None:
        refusals.check_indexer_can_run(self.vllm_config)
        refusals.check_config(self.vllm_config)
        models.before_building(self.vllm_config)
        super().load_model(*args, **kwargs)
        self.quire_counters.attach(self.vllm_config)
        refusals.check_layers(self.vllm_config)
        refusals.check_scales(self.vllm_config)

    def get_kv_cache_layer_configs(self) -> Any:
        with set_current_vllm_config(self.vllm_config):  # vLLM passes the backend no config.
            caches = super().get_kv_cache_layer_configs()
        own_backends.check_formats(self.vllm_config, caches)
        return caches

    def get_supported_kv_cache_layouts(self) -> list[str]:
        with set_current_vllm_config(self.vllm_config):
            return super().get_supported_kv_cache_layouts()

    def initialize_from_config(self, *args: Any, **kwargs: Any) -> None:
        example_connector.apply(self.vllm_config)
        mooncake_store.apply(self.vllm_config)
        super().initialize_from_config(*args, **kwargs)
        if self.cache_config.enable_extensible_kv_cache:
            layers = quire_layers(self.vllm_config).values()
            extensible_cache.apply(self.model_runner.extensible_kv_cache, layers)

    def compile_or_warm_up_model(self, *args: Any, **kwargs: Any) -> Any:
        if self._serving:  # Elastic expert parallelism warms up again, after real steps.
            self._wait_for_faults()
            self.fault_watch.check()
        else:
            coverage.announce(self.vllm_config, self.fault_watch.device)
        with self.quire_counters.warming_up(self.vllm_config):
            times = super().compile_or_warm_up_model(*args, **kwargs)
            self._wait_for_faults()
        if fault := self.fault_watch.take():  # Made-up requests, which answer nobody.
            logger.warning("A kernel left out an entry of vLLM's warm-up: %s", fault)
        self._serving = True
        return times

    def _wait_for_faults(self) -> None:
        if self.fault_watch.device.place.type == "cuda":
            self.synchronize_device()

    def execute_model(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
        output = super().execute_model(scheduler_output, *args, **kwargs)
        self.quire_counters.after_step(idle=not scheduler_output.total_num_scheduled_tokens)
        if not get_pp_group().is_last_rank and self.fault_watch.device.place.type == "cuda":
            self._stage_done = torch.Event(blocking=True)
            self._stage_done.record()
        return self.fault_watch.checked(output, self._stage_done)

    def sample_tokens(self, *args: Any, **kwargs: Any) -> Any:
        return self.fault_watch.checked(super().sample_tokens(*args, **kwargs), self._stage_done)

    def quire_counts(self) -> dict[str, Any]:
        """Called by name, from the API server."""
        return self.quire_counters.read() | {
            "index_faults": int(self.fault_watch.fault is not None),
            "model_name": self.model_config.served_model_name,
            "engine": self.parallel_config.data_parallel_index,
            "rank": self.rank,
        }

    def shutdown(self) -> None:
        self.quire_counters.close()
        self.fault_watch.close()
        super().shutdown()
