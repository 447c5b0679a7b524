"""Decode context parallelism, in which the ranks of a group each cache a share of the tokens.

A share has gaps, so no causal edge can be drawn through it. All the group's query heads therefore
attend to each rank's share of the earlier context, with no mask, and each rank's own heads to the
step's new keys, which every rank has.
"""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.distributed import get_dcp_group
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops import dcp
from vllm.v1.attention.ops.merge_attn_states import merge_attn_states

Part = tuple[Tensor, Tensor | None]  # An output, and its LSE.


def refuse(features: Mapping[str, object]) -> None:
    if names := [name for name, present in features.items() if present]:
        raise ValueError(
            f"Quire does not support {' or '.join(names)} under decode context parallelism: "
            "leave out --decode-context-parallel-size"
        )


class ContextLengths:
    """How many earlier keys of each request this rank has, in memory that graphs can rely on."""

    def __init__(self, config: VllmConfig, device: torch.device) -> None:
        group, interleave = get_dcp_group(), config.parallel_config.cp_kv_cache_interleave_size
        self.share = group.world_size, group.rank_in_group, interleave
        requests = config.scheduler_config.max_num_seqs
        self.lengths = torch.zeros(requests, dtype=torch.int32, device=device)

    def update(self, step: CommonAttentionMetadata) -> None:
        count = step.num_reqs
        earlier = step.seq_lens[:count] - step.query_start_loc[: count + 1].diff()
        # A request that pads a graph may have queries and no keys.
        self.lengths[:count] = get_dcp_local_seq_lens(earlier.clamp_(min=0), *self.share)


def join(
    config: VllmConfig, query: Tensor, earlier: Callable[[Tensor], Part], new: Part, out: Tensor
) -> None:
    """`earlier` attends to this rank's share of the context, given the whole group's queries."""
    group = get_dcp_group()
    sums, lse = earlier(group.all_gather(query.contiguous(), dim=1))
    assert lse is not None and new[1] is not None
    all_to_all = config.parallel_config.dcp_comm_backend == "a2a"
    combine = dcp.dcp_a2a_lse_reduce if all_to_all else dcp.cp_lse_ag_out_rs
    sums, lse = combine(sums, lse.T.contiguous(), group, return_lse=True)
    merge_attn_states(out, sums.contiguous(), lse.T.contiguous(), new[0], new[1])
