"""Decode context parallelism on CPUs. vLLM has it only for GPUs, so this supplies what its runner
and kernels do there: each rank's slots and lengths, the gather of a share, and the merge."""

from contextlib import ExitStack
from unittest import mock

import torch
from vllm import _cpu_ops, _custom_ops
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp
from vllm.v1.worker.cpu import attn_utils

from vllm_plugin.engine.cpu.worker import QuireCpuWorker

from . import indexer


def allowed():
    return mock.patch.object(
        VllmConfig, "_get_standalone_cpu_model_runner_unsupported_features", lambda _: []
    )


def _weigh(out, lses, rank, *args, **kwargs):
    total = lses.logsumexp(0)
    return (out * (lses[rank] - total).exp().nan_to_num(0)[..., None]).to(out.dtype), total


def _reduce_scatter(communicator, tensor, dim):
    parts = communicator.all_reduce(tensor.contiguous()).chunk(communicator.world_size, dim)
    return parts[communicator.rank_in_group].contiguous()


def _gather(*, batch_size, seq_starts, **tensors):
    _cpu_ops.gather_mla_context_cache_cpu(starts=seq_starts, **tensors)


class Worker(QuireCpuWorker):
    def load_model(self, *args, **kwargs):
        group, run = get_dcp_group(), self.parallel_config.cp_kv_cache_interleave_size
        ranks, rank = group.world_size, group.rank_in_group
        whole = torch.ops._C.compute_slot_mapping_cpu

        def slots_of_rank(table, slots, requests, offsets, positions, *others):
            local = positions // (run * ranks) * run + positions % run
            whole(table, slots, requests, offsets, local, *others)
            slots[: len(positions)][positions // run % ranks != rank] = others[-1]

        def step(**fields):
            lengths = get_dcp_local_seq_lens(fields["seq_lens"], ranks, rank, run)
            return CommonAttentionMetadata(**fields, dcp_local_seq_lens=lengths)

        torch.ops._C.compute_slot_mapping_cpu = slots_of_rank
        attn_utils.CommonAttentionMetadata = step
        dcp.correct_attn_out, _custom_ops.cp_gather_cache = _weigh, _gather
        CpuCommunicator.reduce_scatter = _reduce_scatter
        super().load_model(*args, **kwargs)

    def init_device(self):
        self.stand_ins = ExitStack()
        self.stand_ins.enter_context(allowed())
        self.stand_ins.enter_context(indexer.in_vllm())
        super().init_device()
