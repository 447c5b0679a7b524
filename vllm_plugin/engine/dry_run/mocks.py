"""Stand-ins with which vLLM builds a model of any size: in one process, with no weights or GPU."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from vllm.config import ParallelConfig
from vllm.distributed import parallel_state
from vllm.model_executor import model_loader
from vllm.model_executor.layers import linear, vocab_parallel_embedding
from vllm.model_executor.layers.fused_moe import routed_experts, unquantized_fused_moe_method
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.platforms import current_platform
from vllm.platforms.interface import DeviceCapability
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from .. import NAME
from ..cpu.platform import QuireCpuPlatform
from ..patches import cpu_ops

_LARGEST_REAL = 1 << 17  # Elements. vLLM probes a model's head with three hidden states.
_META, _CPU = torch.device("meta"), torch.device("cpu")
_DATA: Any = torch.Tensor.data
_H100 = SimpleNamespace(major=9, minor=0, multi_processor_count=132)


class _LargeTensorsAreShapes(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Small ones keep their values, on the CPU: constructors read ALiBi slopes and the like."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = dict(kwargs or {})
        tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
        if func is torch.ops.aten.equal.default:  # A drafter's weights with its target's.
            return not any(each.is_meta for each in tensors) and func(*args)
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        meta = any(each.is_meta for each in tensors)
        if kwargs.get("device", _META) != _META:
            large = meta or func(*args, **kwargs | {"device": _META}).numel() > _LARGEST_REAL
            kwargs["device"] = _META if large else _CPU
        place = _META if meta else _CPU  # torch.tensor puts its result on a GPU unseen.
        if any(each.device != place for each in tensors):
            args, kwargs = tree_map_only(torch.Tensor, lambda x: x.to(place), (args, kwargs))
        return func(*args, **kwargs)


def _set_data(weight: torch.nn.Parameter, values: torch.Tensor) -> None:
    """A small weight may be made a view of a large one, which has no values. It keeps its own."""
    if weight.device == values.device:
        _DATA.__set__(weight, values)


class _Loader(DummyModelLoader):
    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        with set_default_torch_dtype(model_config.dtype):
            return self.create_model(vllm_config, model_config, prefix)


@contextmanager
def no_weights() -> Iterator[None]:
    """Nor kernels for them, which vLLM chooses by device. Attention keeps its quantisation."""
    capability = tuple(current_platform.get_device_capability() or ())
    plain_experts = UnquantizedMoeBackend.OOT, None
    with (
        mock.patch.object(model_loader, "get_model_loader_cls", return_value=_Loader),
        mock.patch.object(
            linear, "resolve_quant_method", return_value=linear.UnquantizedLinearMethod()
        ),
        mock.patch.object(routed_experts, "resolve_quant_method", return_value=None),
        mock.patch.object(
            unquantized_fused_moe_method,
            "select_unquantized_moe_backend",
            return_value=plain_experts,
        ),
        mock.patch.object(vocab_parallel_embedding, "resolve_quant_method", return_value=None),
        mock.patch.object(torch.nn.Parameter, "data", property(_DATA.__get__, _set_data)),
        # Models hand these two their tensors' device, which is no GPU here.
        mock.patch.object(torch.cuda, "device", nullcontext),
        mock.patch.object(torch.cuda, "get_device_capability", return_value=capability),
        _LargeTensorsAreShapes(),  # type: ignore[no-untyped-call]
    ):
        yield


class _Unused:
    """A stream or an event, which would need a driver."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...


class _AssumedGpu(QuireCpuPlatform):
    """The CPU's layers, with a GPU's choice of features and attention backends."""

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return False

    def is_sleep_mode_available(self) -> bool:
        return True

    def is_cumem_allocator_available(self) -> bool:
        return True

    @classmethod
    def get_device_capability(cls, device_id: int = 0) -> DeviceCapability:
        return DeviceCapability(_H100.major, _H100.minor)

    @classmethod
    def get_attn_backend_cls(
        cls, selected_backend: Any, attn_selector_config: Any, num_heads: int | None = None
    ) -> str:
        if getattr(selected_backend, "name", None) == NAME:
            return super().get_attn_backend_cls(selected_backend, attn_selector_config)
        return AttentionBackendEnum.TRITON_ATTN.get_path()  # It imports with no driver.

    @classmethod
    def get_vit_attn_backend(cls, *args: Any, **kwargs: Any) -> AttentionBackendEnum:
        """A vision tower is not Quire's, and its model may ask for a backend that needs a GPU."""
        return AttentionBackendEnum.TORCH_SDPA


@contextmanager
def assumed_gpu() -> Iterator[None]:
    cpu_ops.apply()
    current_platform.__class__ = _AssumedGpu
    try:
        with (
            mock.patch.multiple(torch.cuda, Stream=_Unused, Event=_Unused),
            mock.patch.object(torch.cuda, "get_device_properties", return_value=_H100),
            mock.patch.object(torch.accelerator, "current_device_index", return_value=0),
        ):
            yield
    finally:
        current_platform.__class__ = QuireCpuPlatform


class _Group(parallel_state.GroupCoordinator):
    """Rank 0's view of a group whose other members do not exist."""

    def __init__(self, group_ranks: list[list[int]], *args: Any, **kwargs: Any) -> None:
        self.group_ranks, self.ranks = group_ranks, group_ranks[0]
        self.world_size = len(self.ranks)
        self.rank = self.local_rank = self.rank_in_group = self.device_index = 0
        group: Any = torch.distributed.new_group(self.ranks)
        self.cpu_group = self.device_group = group
        self.device, self.unique_name = _CPU, kwargs.get("group_name", "world")
        self.device_communicator = self.mq_broadcaster = None

    def destroy(self) -> None:
        """Its process group goes with the default one."""


@contextmanager
def first_rank(parallel: ParallelConfig) -> Iterator[None]:
    """Of a single pipeline stage, which so holds every layer."""
    parallel.pipeline_parallel_size, parallel.enable_elastic_ep = 1, False
    tensor, prefill = parallel.tensor_parallel_size, parallel.prefill_context_parallel_size
    ranks = tensor * prefill * parallel.data_parallel_size
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    try:
        world = _Group([list(range(ranks))])
        with mock.patch.multiple(
            parallel_state, GroupCoordinator=_Group, _WORLD=world, _NODE_COUNT=1
        ):
            parallel_state.initialize_model_parallel(
                tensor, 1, prefill, parallel.decode_context_parallel_size
            )
            yield
    finally:
        parallel_state.destroy_model_parallel()  # type: ignore[no-untyped-call]
        torch.distributed.destroy_process_group()
