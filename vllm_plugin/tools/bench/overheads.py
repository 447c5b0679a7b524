"""What a step pays beside attention: its plan, the host's time, and writing the cache."""

from dataclasses import dataclass

import torch

from ...api.cache import write_kv_cache
from .case import Cache, Case
from .contender import Contender, Quire
from .lengths import K
from .measure import Mode
from .names import OVERHEADS, QUIRE
from .peers_vllm import FlashAttention3
from .reference import Check, Errors, compare
from .workloads import LLAMA, Workload, decodes, fp8, prompts


class _Writer(Contender):
    """Stores the step's own tokens, from slices of a fused QKV as in a model."""

    tolerance = 0.0

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        spec = case.spec
        heads = (spec.num_heads, spec.num_kv_heads, spec.num_kv_heads)
        fused = case.random(case.workload.tokens, sum(heads), spec.head_size)
        _, self.key, self.value = torch.split(fused, list(heads), dim=1)
        requests = enumerate(case.requests)
        slots = [case.slots(index, keys - queries, keys) for index, (queries, keys) in requests]
        self.pages, self.offsets = (torch.cat(part) for part in zip(*slots, strict=True))
        self.slot_mapping = self.pages * case.block_size + self.offsets

    def poison(self) -> None:
        for side in (self.case.caches[-1].k, self.case.caches[-1].v):
            side.view(torch.uint8)[self.pages, self.offsets] = 0xFF  # NaN in each format.

    def errors(self, check: Check) -> Errors:
        stored = torch.cat(self.case.caches[-1].read(self.pages, self.offsets))
        rounded = torch.cat((self.key, self.value)).to(self.case.spec.kv_dtype)
        return compare(stored, rounded.double())


class QuireWriter(_Writer):
    name = QUIRE

    def call(self, cache: Cache) -> None:
        scale = self.case.unit_scale
        write_kv_cache(
            self.key, self.value, cache.k, cache.v, self.slot_mapping, k_scale=scale, v_scale=scale
        )


class VllmWriter(_Writer):
    name = "reshape_and_cache_flash"

    def __init__(self, case: Case) -> None:
        super().__init__(case)
        from vllm._custom_ops import reshape_and_cache_flash

        self.write = reshape_and_cache_flash

    def call(self, cache: Cache) -> None:
        k, v, form, scale = cache.k, cache.v, "auto", self.case.unit_scale
        if k.dtype != self.key.dtype:
            k, v, form = k.view(torch.uint8), v.view(torch.uint8), "fp8"  # vLLM holds bytes.
        self.write(self.key, self.value, k, v, self.slot_mapping, form, scale, scale)


@dataclass(frozen=True)
class Overhead:
    """One cost, timed for Quire and for the peer."""

    workload: Workload
    kinds: tuple[type[Contender], type[Contender]]
    mode: Mode


_ATTENTION, _WRITERS = (Quire, FlashAttention3), (QuireWriter, VllmWriter)
_WRITES = {
    "write 64 tokens": (LLAMA, decodes(64, 64)),
    "write 8k tokens": (LLAMA, prompts(1, 8 * K)),
    "write 64 tokens fp8": (fp8(LLAMA), decodes(64, 64)),
    "write 8k tokens fp8": (fp8(LLAMA), prompts(1, 8 * K)),
}
STANDARD = [
    Overhead(
        Workload(OVERHEADS, "plan 256 requests", LLAMA, decodes(256, K)),
        _ATTENTION,
        Mode.PLAN,
    ),
    Overhead(
        Workload(
            OVERHEADS,
            "plan 256 requests that share 128k",
            LLAMA,
            decodes(256, 128 * K + 64),
            ((128 * K, 1),),
        ),
        _ATTENTION,
        Mode.PLAN,
    ),
    Overhead(Workload(OVERHEADS, "eager call", LLAMA, decodes(1, K)), _ATTENTION, Mode.EAGER),
    *(Overhead(Workload(OVERHEADS, n, *call), _WRITERS, Mode.GRAPH) for n, call in _WRITES.items()),
]
