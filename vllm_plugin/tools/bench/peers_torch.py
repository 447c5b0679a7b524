"""The FlashAttention-2 that comes with torch, for a machine without vLLM's."""

import torch
from torch import Tensor

from .case import Cache, Case
from .contender import Contender, Unsupported
from .names import FA2_TORCH
from .peers_vllm import check_fa2_serves


class TorchFlashAttention2(Contender):
    """It reads an unpaged copy of each cache, which is made beforehand and favours it."""

    name = FA2_TORCH

    def __init__(self, case: Case) -> None:
        check_fa2_serves(case)
        if case.workload.prefixes:
            raise Unsupported("has no pages to share")
        super().__init__(case)
        slots = [case.slots(index, 0, keys) for index, (_, keys) in enumerate(case.requests)]
        pages, offsets = (torch.cat(part) for part in zip(*slots, strict=True))
        self.copies: dict[int, tuple[Tensor, Tensor]] = {
            id(cache): (cache.k[pages, offsets], cache.v[pages, offsets]) for cache in case.caches
        }
        self.cu_seqlens_k = torch.nn.functional.pad(case.seqused_k.cumsum(0), (1, 0)).int()

    def call(self, cache: Cache) -> None:
        case, left = self.case, self.case.spec.window[0]
        self.out, *_ = torch.ops.aten._flash_attention_forward(
            case.q,
            *self.copies[id(cache)],
            case.cu_seqlens_q,
            self.cu_seqlens_k,
            case.max_seqlen_q,
            case.max_seqlen_k,
            dropout_p=0.0,
            is_causal=True,
            return_debug_mask=False,
            window_size_left=left,
            window_size_right=0 if left >= 0 else -1,
        )
