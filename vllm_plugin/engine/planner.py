"""Plan each step in one workspace, which CUDA graphs can rely on."""

import torch
from torch import Tensor

from ..api.attention import Plan, plan_attention, renew
from ..core.spec import AttentionSpec
from .layers import Served


class Planner:
    """For layers that share a plan. `impl` is any one: they have one page limit and counters."""

    def __init__(self, impl: Served, size: int, max_requests: int, device: torch.device) -> None:
        self.impl, self.max_requests = impl, max_requests
        self.workspace = torch.empty(size, dtype=torch.uint8, device=device)
        self._last: tuple[object, Plan] | None = None  # A plan, after what it was made from.

    def plan(
        self,
        spec: AttentionSpec,
        requests: int,
        offsets: Tensor,
        lengths: Tensor,
        bound: int,
        table: Tensor | None,
    ) -> Plan:
        """The tensors may be padded beyond `requests`. `bound` is the max_seqlen_q."""
        paged = spec.block_size is not None
        # Most steps differ from the last only in what these tensors hold. The plan keeps the
        # tensors alive, so their addresses identify them.
        pages = None if table is None else (table.data_ptr(), table.shape)
        inputs = spec, requests, offsets.data_ptr(), lengths.data_ptr(), bound, pages
        if self._last and self._last[0] == inputs:
            renew(self._last[1])
            return self._last[1]
        offsets = offsets[: requests + 1]
        plan = plan_attention(
            spec,
            offsets,
            bound,
            seqused_k=lengths[:requests] if paged else None,
            cu_seqlens_k=None if paged else offsets,
            block_table=table if paged else None,
            # Only chunked local attention, which is never captured, has more requests than vLLM.
            workspace=self.workspace if requests <= self.max_requests else None,
            page_limit=self.impl.page_limit,
            key_counts=self.impl.key_counts,
            skim_counts=self.impl.skim_counts,
        )
        self._last = inputs, plan
        return plan
