"""A guard for the pages of a prompt's earlier context. vLLM gathers those, and trusts the table."""

from typing import Any

import torch
from torch import Tensor
from vllm.utils.torch_utils import PIN_MEMORY

from ...core.errors import IndexFault
from ..faults import GUARDS


class ContextGuard:
    """As a kernel's guard does, it records the first fault without waiting for the device."""

    def __init__(self, layer: Any, column_keys: int, device: torch.device) -> None:
        self.layer, self.column_keys = layer, column_keys
        # The request, column and id, and whether there is a fault.
        self.record = torch.zeros(4, dtype=torch.int64, device=device)
        self.seen = torch.zeros(4, dtype=torch.int64, device="cpu", pin_memory=PIN_MEMORY)
        GUARDS.add(self)

    def mend(self, prefill: Any, first_request: int) -> None:
        """Point bad entries of the prompts' table at vLLM's null block."""
        if prefill is None or prefill.chunked_context is None:
            return
        lengths: Tensor = prefill.chunked_context.context_lens
        table: Tensor = prefill.block_table[: len(lengths)]
        width, limit = table.shape[1], self.layer.impl.page_limit
        starts = torch.arange(width, device=table.device) * self.column_keys
        bad = (table < 0) | (table >= (len(self.layer.kv_cache) if limit is None else limit))
        bad &= starts < lengths[:, None]
        prefill.block_table = table.masked_fill(bad, 0)

        found, at = bad.flatten().long().max(0, keepdim=True)
        fault = torch.cat([at // width + first_request, at % width, table.take(at).long(), found])
        self.record.copy_(self.record.where(self.record[-1] > 0, fault))
        self.seen.copy_(self.record, non_blocking=True)

    def raise_fault(self) -> None:
        *fault, found = self.seen.tolist()
        if found:
            with torch.inference_mode():
                self.record.zero_()
                self.seen.zero_()
            raise IndexFault("block_id", *fault)
