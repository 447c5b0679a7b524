"""The engine's start, up to where it would read weights. It needs a process of its own."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from traceback import extract_tb, walk_tb
from typing import NoReturn
from unittest import mock

import torch
from vllm import AsyncEngineArgs, EngineArgs
from vllm.config import VllmConfig, set_current_vllm_config
from vllm.distributed.kv_transfer.kv_connector.utils import get_current_attn_backends
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.platforms import current_platform
from vllm.usage.usage_lib import UsageContext
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.attention.backends.utils import (
    get_supported_kv_cache_layouts,
    resolve_kv_cache_layout,
)
from vllm.v1.core.kv_cache_planning import get_global_kv_cache_groups, resolve_mamba_block_size
from vllm.v1.kv_cache_interface import KVCacheSpec
from vllm.v1.worker.cp_utils import check_attention_cp_compatibility
from vllm.v1.worker.gpu.attn_utils import get_kv_cache_layer_configs
from vllm.v1.worker.gpu.spec_decode.speculator import DraftModelSpeculator
from vllm.v1.worker.workspace import init_workspace_manager

from .. import coverage, own_backends, refusals
from ..auto import own_cache
from ..cpu.platform import QuireCpuPlatform
from ..layers import quire_layers
from ..metadata import QuireMetadataBuilder
from ..patches import backend_choice, models
from ..selection import is_auto, member, selected
from . import default, mocks
from .report import MaskSpec, Report

_CPU = torch.device("cpu")
_NO_GPU = (
    "There is no GPU here, so this assumes one of compute capability 9.0 that the build has code "
    "for. The model was built with vLLM's layers for a CPU."
)


class _Parser(FlexibleArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(message)


def _parse(arguments: Sequence[str]) -> EngineArgs:
    parser = _Parser()  # type: ignore[no-untyped-call]
    args = make_arg_parser(parser).parse_args(list(arguments))
    args.model = args.model_tag
    options: EngineArgs = AsyncEngineArgs.from_cli_args(args)
    if is_auto(options.attention_backend):  # The report says what that would choose.
        options.attention_backend = member()
    return options


def _configure(options: EngineArgs) -> VllmConfig:
    options.distributed_executor_backend = "mp"  # Left open, it is checked against the GPUs here.
    # vLLM would import itself again, in another process, to inspect the architecture.
    with mock.patch.object(registry, "_run_in_subprocess", lambda job: job()):
        config: VllmConfig = options.create_engine_config(UsageContext.OPENAI_API_SERVER)
    if not selected(config):
        raise ValueError("the options select another backend, or VLLM_PLUGINS leaves out quire")
    return config


def _build(config: VllmConfig) -> None:
    """The model and its drafter, whose layers enter themselves in the config."""
    refusals.check_config(config)
    init_workspace_manager(_CPU)
    models.before_building(config)
    model = get_model(vllm_config=config)
    speculation = config.speculative_config
    if speculation and (name := speculation.speculator_config.speculator_class):
        speculator = resolve_obj_by_qualname(name)
        if issubclass(speculator, DraftModelSpeculator):
            speculator(config, _CPU).load_model(model)


def _pages(config: VllmConfig) -> dict[str, KVCacheSpec]:
    """Each layer's pages, once vLLM has made them fit those of all others."""
    current_platform.update_block_size_for_backend(config)
    layers = get_kv_cache_layer_configs(config)
    if size := resolve_mamba_block_size(config, [layers]):
        config.cache_config.mamba_block_size = size
        layers = get_kv_cache_layer_configs(config)
    own_backends.check_formats(config, layers)
    layouts = get_supported_kv_cache_layouts(get_current_attn_backends(config))
    resolve_kv_cache_layout(config, [[each.name for each in layouts]], list(layers.values()))
    groups = get_global_kv_cache_groups(config, [layers])
    return {name: spec for group in groups for name, spec in group.kv_cache_specs.items()}


def _layers(config: VllmConfig) -> Report:
    check_attention_cp_compatibility(config)
    refusals.check_layers(config)
    pages, ours = _pages(config), quire_layers(config)
    unpaged = KVCacheSpec(block_size=config.cache_config.block_size)
    for name, layer in ours.items():
        spec = pages.get(layer.kv_sharing_target_layer_name or name, unpaged)
        backend = layer.get_attn_backend()
        own = backend.is_mla() or hasattr(layer, "block_pool_size")  # Pooling enlarges pages.
        builder = backend.get_builder_cls() if own else QuireMetadataBuilder
        builder(spec, [name], config, _CPU)  # It settles the layer's specs.
    specs = dict.fromkeys(spec for layer in ours.values() for spec in layer.impl.specs)
    masks = (spec for layer in ours.values() for spec in layer.impl.mask_specs)
    specs |= dict.fromkeys(MaskSpec(**asdict(spec)) for spec in masks)
    return Report(list(specs), len(ours), len(coverage.attention_layers(config)))


def _cause(error: Exception) -> str:
    text = str(error) or extract_tb(error.__traceback__)[-1].line  # A bare `assert` has none.
    return f"{text}" if isinstance(error, ValueError) else f"{type(error).__name__}: {text}"


def _try_start(config: VllmConfig) -> Report:
    drafters_cache = getattr(config.speculative_config, "kv_cache_dtype", None)
    own, better = own_cache((config.cache_config.cache_dtype, drafters_cache)), ""
    with set_current_vllm_config(config), mocks.first_rank(config.parallel_config):
        try:
            with mocks.no_weights():
                _build(config)
                better = default.why_better(config)
                report = _layers(config)
            only = own or default.why_unable(config)
            return replace(report, only_quire=only, rather_default=better)
        except (ValueError, AssertionError, NotImplementedError) as error:
            # From another library, it may be about a stand-in, which is no refusal of the model.
            *_, (frame, _) = walk_tb(error.__traceback__)
            if not frame.f_globals["__name__"].startswith(("vllm.", "vllm_plugin.")):
                raise
            return Report(refusal=_cause(error), only_quire=own, rather_default=better)


def _start(model: str, options: Callable[[], EngineArgs]) -> Report:
    assumes = _NO_GPU if isinstance(current_platform, QuireCpuPlatform) else ""
    backend_choice.apply(current_platform)
    try:
        with mocks.assumed_gpu() if assumes else nullcontext():
            return replace(_try_start(_configure(options())), assumes=assumes)
    except Exception as error:  # A model's code may raise anything.
        raise ValueError(f"vLLM cannot load {model}: {_cause(error)}") from error


def start(arguments: Sequence[str]) -> Report:
    """`arguments` are those of `vllm serve`, the model first."""
    return _start(arguments[0], lambda: _parse(arguments))


def start_with(options: EngineArgs) -> Report:
    return _start(options.model, lambda: options)
