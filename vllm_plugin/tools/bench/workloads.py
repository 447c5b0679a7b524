"""The attention calls that are timed, and the least work that each needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ...core.formats import FORMATS
from ...core.spec import LATENT_SIZES, AttentionSpec
from .lengths import K, chat_lengths
from .names import HEAD512, MLA, MLA_SHARED, SKIM, SKIM_PREFILL, SPARSE

TOP_K = 2 * K  # The keys that a query of DeepSeek V3.2 or GLM-5 picks.

Requests = tuple[tuple[int, int], ...]  # (queries, keys) of each, with decodes first as in vLLM.
Prefixes = tuple[tuple[int, int], ...]  # (tokens, distinct copies) of each, outermost first.
Calls = dict[str, tuple[AttentionSpec, Requests]]  # By name.


@dataclass(frozen=True)
class Workload:
    """One causal call over a paged cache.

    Request i of n begins with copy `i * copies // n` of each prefix, and counts it among its keys.
    Prefixes are whole pages, and need a layer with no window. In a sparse layer each query picks
    `top_k` of its request's keys at random, and none that another query picks.
    """

    group: str
    name: str
    spec: AttentionSpec
    requests: Requests
    prefixes: Prefixes = ()
    top_k: int = TOP_K
    peers_kv: str | None = None  # The format of the peers' cache, if they have one of their own.

    @property
    def of_peers(self) -> "Workload":
        return replace(self, spec=over(self.spec, self.peers_kv)) if self.peers_kv else self

    @property
    def room(self) -> dict[str, int]:
        """What the engine would tell a spec, if this were the largest step that it may meet."""
        if self.spec.latent or not self.spec.format.quantised:
            return {}
        return {"max_seqlen_k": max(keys for _, keys in self.requests), "max_seqlen_q": self.tokens}

    def first_key(self, position: int) -> int:
        """The earliest key that a query at `position` sees."""
        return max(0, position - self.spec.reach[0])

    @property
    def tokens(self) -> int:
        return sum(queries for queries, _ in self.requests)

    @property
    def common_prefix(self) -> int:
        """The tokens that the whole batch begins with."""
        return sum(tokens for tokens, copies in self.prefixes if copies == 1)

    @property
    def cache_bytes(self) -> int:
        """Of the distinct keys and values that some query sees."""
        spec = self.spec
        seen = sum(keys - self.first_key(keys - queries) for queries, keys in self.requests)
        seen -= sum(tokens * (len(self.requests) - copies) for tokens, copies in self.prefixes)
        if spec.sparse:
            seen = self.tokens * self.top_k
        size = spec.format.token_bytes(spec.head_size, spec.head_size_v, spec.block_size or 1)
        return seen * spec.num_kv_heads * size

    @property
    def moved_bytes(self) -> int:
        """The cache and the queries read once, and the output written once."""
        spec = self.spec
        per_token = spec.num_heads * (spec.depth + spec.head_size_v) * spec.dtype.itemsize
        return self.cache_bytes + self.tokens * per_token

    @property
    def flops(self) -> int:
        """Of both products, with no masked pair counted."""
        spec = self.spec

        def pairs_before(position: int) -> int:
            widest = min(position, spec.reach[0] + 1)
            return widest * (widest + 1) // 2 + (position - widest) * widest

        pairs = sum(pairs_before(n) - pairs_before(n - queries) for queries, n in self.requests)
        if spec.sparse:
            pairs = self.tokens * self.top_k
        return 2 * pairs * spec.num_heads * (spec.depth + spec.head_size_v)


def layer(heads: int, kv_heads: int, size: int, sinks: bool = False) -> AttentionSpec:
    return AttentionSpec(
        num_heads=heads,
        num_kv_heads=kv_heads,
        head_size=size,
        head_size_v=size,
        dtype=torch.bfloat16,
        kv_dtype=torch.bfloat16,
        block_size=64,
        sinks=sinks,
    )


def latent(heads: int, sparse: bool = False) -> AttentionSpec:
    size, size_v = LATENT_SIZES
    return replace(layer(heads, 1, size), head_size_v=size_v, latent=True, sparse=sparse)


def windowed(spec: AttentionSpec, keys: int) -> AttentionSpec:
    return replace(spec, window=(keys - 1, -1))


def over(spec: AttentionSpec, kv: str) -> AttentionSpec:
    """The same layer over a cache of this format. Batch invariance reads a skim cache whole."""
    return replace(spec, skim=0 if spec.batch_invariant else spec.skim).with_format(FORMATS[kv])


def fp8(spec: AttentionSpec) -> AttentionSpec:
    return over(spec, "fp8_e4m3")


def decodes(count: int, keys: int, queries: int = 1) -> Requests:
    return count * ((queries, keys),)


def prompts(count: int, tokens: int) -> Requests:
    return count * ((tokens, tokens),)


def _all_over(calls: Calls, kv: str, suffix: str = "") -> Calls:
    return {name + suffix: (over(spec, kv), requests) for name, (spec, requests) in calls.items()}


LLAMA = layer(32, 8, 128)  # Llama 3.1 8B.
_TP8 = layer(8, 1, 128)  # Llama 3.1 70B, on one of eight GPUs.
_QWEN = layer(28, 4, 128)
_QWEN_35 = layer(16, 2, 256)
_GPT_OSS = layer(64, 8, 64, sinks=True)
_GEMMA = windowed(layer(16, 8, 256), K)
_GEMMA_4 = layer(32, 4, 512)
_DEEPSEEK = latent(16)  # V3, on one of eight GPUs. There Kimi K2 and GLM-5 have 8 heads.
_DEEPSEEK_32 = latent(16, sparse=True)
_CHAT = tuple((1, keys) for keys in chat_lengths(128))
_UNEVEN = ((1, 20 * K), (1, 45 * K), (1, 110 * K))

_SHARED: dict[str, tuple[AttentionSpec, Requests, Prefixes]] = {
    "llama 64x(8k+256)": (LLAMA, decodes(64, 8 * K + 256), ((8 * K, 1),)),
    "llama 64x(8k+256) p16": (
        replace(LLAMA, block_size=16),
        decodes(64, 8 * K + 256),
        ((8 * K, 1),),
    ),
    "llama 256x(2k+512)": (LLAMA, decodes(256, 2 * K + 512), ((2 * K, 1),)),
    "llama 8x8x(16k+200)": (LLAMA, decodes(64, 16 * K + 200), ((16 * K, 8),)),
    "llama 32x4x(2k+1k)": (LLAMA, decodes(128, 3 * K), ((2 * K, 32),)),
    "llama tree 4k,12x4k,500": (LLAMA, decodes(96, 8 * K + 500), ((4 * K, 1), (4 * K, 12))),
    "llama 4x(64k+1k)": (LLAMA, decodes(4, 65 * K), ((64 * K, 1),)),
    "llama 32x(8k+512) q4": (LLAMA, decodes(32, 8 * K + 512, 4), ((8 * K, 1),)),
    "llama 48x(16k+1k)+2x300": (
        LLAMA,
        decodes(48, 17 * K) + decodes(2, 17 * K, 300),
        ((16 * K, 1),),
    ),
    "llama 64x(8k+256) fp8": (fp8(LLAMA), decodes(64, 8 * K + 256), ((8 * K, 1),)),
    "tp8 64x(32k+1k)": (_TP8, decodes(64, 33 * K), ((32 * K, 1),)),
    "gpt-oss 128x(8k+512)": (_GPT_OSS, decodes(128, 8 * K + 512), ((8 * K, 1),)),
    "qwen3.5 32x(32k+512)": (_QWEN_35, decodes(32, 32 * K + 512), ((32 * K, 1),)),
}
_PREFILL: Calls = {
    "llama 8k": (LLAMA, prompts(1, 8 * K)),
    "llama 8k p16": (replace(LLAMA, block_size=16), prompts(1, 8 * K)),
    "llama 8k p128": (replace(LLAMA, block_size=128), prompts(1, 8 * K)),
    "llama 8x1k": (LLAMA, prompts(8, K)),
    "llama 32x200": (LLAMA, prompts(32, 200)),
    "llama 2k of 32k": (LLAMA, ((2 * K, 32 * K),)),
    "tp8 256 of 32k": (_TP8, ((256, 32 * K),)),
    "gpt-oss 8k": (_GPT_OSS, prompts(1, 8 * K)),
    "gemma 8k w1k": (_GEMMA, prompts(1, 8 * K)),
    "qwen3.5 8k": (_QWEN_35, prompts(1, 8 * K)),
}
_LONG_PROMPTS: Calls = {
    "llama 32k": (LLAMA, prompts(1, 32 * K)),
    "llama 16k of 128k": (LLAMA, ((16 * K, 128 * K),)),
    "llama 2k of 100k": (LLAMA, ((2 * K, 100 * K),)),
    "llama 500 of 64k": (LLAMA, ((500, 64 * K),)),
    "llama 6x60k+2k of 80k": (LLAMA, (*decodes(6, 60 * K), (2 * K, 80 * K))),
    "gpt-oss 8k of 64k": (_GPT_OSS, ((8 * K, 64 * K),)),
    "qwen3.5 8k of 128k": (_QWEN_35, ((8 * K, 128 * K),)),
}
_LONG_DECODES: Calls = {
    "llama 1x128k": (LLAMA, decodes(1, 128 * K)),
    "llama 4x100k": (LLAMA, decodes(4, 100 * K)),
    "llama 16x64k": (LLAMA, decodes(16, 64 * K)),
    "llama 32x24k": (LLAMA, decodes(32, 24 * K)),
    "llama 12 of 10k to 120k": (LLAMA, tuple((1, 10_000 * n) for n in range(1, 13))),
    "llama 8x64k q4": (LLAMA, decodes(8, 64 * K, 4)),
    "tp8 32x100k": (_TP8, decodes(32, 100 * K)),
    "gpt-oss 16x64k": (_GPT_OSS, decodes(16, 64 * K)),
    "qwen3.5 8x128k": (_QWEN_35, decodes(8, 128 * K)),
}
_UNSHARED: dict[str, Calls] = {
    "short": {
        "llama 1x1k": (LLAMA, decodes(1, K)),
        "llama 1x8k": (LLAMA, decodes(1, 8 * K)),
        "llama 8x2k": (LLAMA, decodes(8, 2 * K)),
        "llama 32x512": (LLAMA, decodes(32, 512)),
        "tp8 1x32k": (_TP8, decodes(1, 32 * K)),
        "tp8 32x2k": (_TP8, decodes(32, 2 * K)),
        "gpt-oss 64x4k w128": (windowed(_GPT_OSS, 128), decodes(64, 4 * K)),
    },
    "long": {
        "llama 1x128k": (LLAMA, decodes(1, 128 * K)),
        "llama 64x4k": (LLAMA, decodes(64, 4 * K)),
        "llama 64x4k p16": (replace(LLAMA, block_size=16), decodes(64, 4 * K)),
        "llama 256x1k": (LLAMA, decodes(256, K)),
        "llama chat128": (LLAMA, _CHAT),
        "llama 128k+31x4k": (LLAMA, decodes(1, 128 * K) + decodes(31, 4 * K)),
        "qwen 40x3k": (_QWEN, decodes(40, 3 * K)),
        "gpt-oss 64x4k": (_GPT_OSS, decodes(64, 4 * K)),
        "gemma 64x4k w1k": (_GEMMA, decodes(64, 4 * K)),
        "qwen3.5 32x8k": (_QWEN_35, decodes(32, 8 * K)),
    },
    "few": {
        "llama 3x50k": (LLAMA, decodes(3, 50 * K)),
        "llama 20k+45k+110k": (LLAMA, _UNEVEN),
        "llama 3x50k fp8": (fp8(LLAMA), decodes(3, 50 * K)),
        "llama 1x100k fp8": (fp8(LLAMA), decodes(1, 100 * K)),
        "llama 3x50k anchored": (over(LLAMA, "anchored"), decodes(3, 50 * K)),
        "llama 20k+45k+110k anchored": (over(LLAMA, "anchored"), _UNEVEN),
        "llama 1x100k anchored": (over(LLAMA, "anchored"), decodes(1, 100 * K)),
    },
    "spec": {
        "llama 32x4k q4": (LLAMA, decodes(32, 4 * K, 4)),
        "tp8 8x16k q8": (_TP8, decodes(8, 16 * K, 8)),
        "qwen3.5 16x8k q3": (_QWEN_35, decodes(16, 8 * K, 3)),
    },
    "wide": {
        "48/1 128x8k": (layer(48, 1, 128), decodes(128, 8 * K)),
        "64/1 16x8k": (layer(64, 1, 128), decodes(16, 8 * K)),
        "32/2 64x8k q2": (layer(32, 2, 128), decodes(64, 8 * K, 2)),
        "llama 32x4k q16": (LLAMA, decodes(32, 4 * K, 16)),
        "gpt-oss 64x4k q4": (_GPT_OSS, decodes(64, 4 * K, 4)),
    },
    HEAD512: {
        "gemma4 1x32k": (_GEMMA_4, decodes(1, 32 * K)),
        "gemma4 32x8k": (_GEMMA_4, decodes(32, 8 * K)),
        "gemma4 8k": (_GEMMA_4, prompts(1, 8 * K)),
    },
    "prefill": _PREFILL,
    "prefill-anchored": _all_over(_PREFILL, "anchored"),
    "prefill-skim": _all_over(_PREFILL, "skim"),
    "long-prompts": _LONG_PROMPTS | _all_over(_LONG_PROMPTS, "anchored", " anchored"),
    "mixed": {
        "llama 128x2k+512": (LLAMA, decodes(128, 2 * K) + prompts(1, 512)),
        "llama 64x4k+2k of 8k": (LLAMA, (*decodes(64, 4 * K), (2 * K, 8 * K))),
        "llama chat128+2x1k": (LLAMA, _CHAT + prompts(2, K)),
        "tp8 16x32k+1k": (_TP8, decodes(16, 32 * K) + prompts(1, K)),
        "gpt-oss 128x4k+1k": (_GPT_OSS, decodes(128, 4 * K) + prompts(1, K)),
    },
    "fp8": {
        "llama 8x2k": (fp8(LLAMA), decodes(8, 2 * K)),
        "llama 64x4k": (fp8(LLAMA), decodes(64, 4 * K)),
        "llama chat128": (fp8(LLAMA), _CHAT),
        "gpt-oss 64x4k": (fp8(_GPT_OSS), decodes(64, 4 * K)),
        "qwen3.5 32x8k": (fp8(_QWEN_35), decodes(32, 8 * K)),
        "llama 128x2k+512": (fp8(LLAMA), decodes(128, 2 * K) + prompts(1, 512)),
        "llama 8k": (fp8(LLAMA), prompts(1, 8 * K)),
        "qwen3.5 8k": (fp8(_QWEN_35), prompts(1, 8 * K)),
    },
    "nvfp4": {
        "llama 8x2k": (over(LLAMA, "nvfp4"), decodes(8, 2 * K)),
        "llama 64x4k": (over(LLAMA, "nvfp4"), decodes(64, 4 * K)),
        "llama 1x128k": (over(LLAMA, "nvfp4"), decodes(1, 128 * K)),
        "llama 8k": (over(LLAMA, "nvfp4"), prompts(1, 8 * K)),
    },
}
_UNSHARED["anchored"] = _all_over(_UNSHARED["fp8"], "anchored")
_UNSHARED["fp8-skim"] = _all_over(_UNSHARED["fp8"], "skim")
STANDARD = [Workload("shared", name, *call) for name, call in _SHARED.items()] + [
    Workload(group, name, *call)
    for group, calls in _UNSHARED.items()
    for name, call in calls.items()
]
STANDARD += [
    Workload(group, name, *call, peers_kv=kv)
    for group, calls, kv in (
        (SKIM, _LONG_DECODES, "fp8_e4m3"),
        (SKIM_PREFILL, _LONG_PROMPTS, "bf16"),
    )
    for name, call in _all_over(calls, "skim").items()
]
STANDARD += [
    Workload(MLA, "h16 1x8k", _DEEPSEEK, decodes(1, 8 * K)),
    Workload(MLA, "h16 1x128k", _DEEPSEEK, decodes(1, 128 * K)),
    Workload(MLA, "h16 16x4k", _DEEPSEEK, decodes(16, 4 * K)),
    Workload(MLA, "h16 64x8k", _DEEPSEEK, decodes(64, 8 * K)),
    Workload(MLA, "h16 chat128", _DEEPSEEK, _CHAT),
    Workload(MLA, "h8 32x16k", latent(8), decodes(32, 16 * K)),
    Workload(MLA, "h20 32x4k", latent(20), decodes(32, 4 * K)),
    Workload(MLA, "h16 32x8k q2", _DEEPSEEK, decodes(32, 8 * K, 2)),
    Workload(MLA, "h16 32x8k q4", _DEEPSEEK, decodes(32, 8 * K, 4)),
    Workload(MLA, "h128 64x4k", latent(128), decodes(64, 4 * K)),
    Workload(MLA, "h16 64x8k fp8", fp8(_DEEPSEEK), decodes(64, 8 * K)),
    Workload(MLA, "h16 8x4k fp8", fp8(_DEEPSEEK), decodes(8, 4 * K)),
    Workload(MLA_SHARED, "h16 64x(16k+512)", _DEEPSEEK, decodes(64, 16 * K + 512), ((16 * K, 1),)),
    Workload(SPARSE, "h16 4x32k", _DEEPSEEK_32, decodes(4, 32 * K)),
    Workload(SPARSE, "h16 64x32k", _DEEPSEEK_32, decodes(64, 32 * K)),
    Workload(SPARSE, "h8 32x32k q2", latent(8, sparse=True), decodes(32, 32 * K, 2)),
    Workload(SPARSE, "h16 4x32k fp8", over(_DEEPSEEK_32, "fp8_ds_mla"), decodes(4, 32 * K)),
    Workload(SPARSE, "h16 64x32k fp8", over(_DEEPSEEK_32, "fp8_ds_mla"), decodes(64, 32 * K)),
    Workload(
        SPARSE, "h64 64x32k fp8", over(latent(64, sparse=True), "fp8_ds_mla"), decodes(64, 32 * K)
    ),
]

_MODEL_BATCHES = (
    ("short", "1x1k", decodes(1, K)),
    ("short", "1x8k", decodes(1, 8 * K)),
    ("short", "8x2k", decodes(8, 2 * K)),
    ("long", "64x4k", decodes(64, 4 * K)),
    ("long", "chat128", _CHAT),
    ("spec", "32x4k q4", decodes(32, 4 * K, 4)),
    ("prefill", "8k", prompts(1, 8 * K)),
    ("prefill", "8x1k", prompts(8, K)),
    ("mixed", "128x2k+512", decodes(128, 2 * K) + prompts(1, 512)),
)
_LATENT_BATCHES = {
    "1x8k": decodes(1, 8 * K),
    "16x4k": decodes(16, 4 * K),
    "64x8k": decodes(64, 8 * K),
    "32x8k q2": decodes(32, 8 * K, 2),
}


def for_layers(layers: Sequence[AttentionSpec]) -> list[Workload]:
    """Typical batches on each distinct layer of a model."""

    def label(spec: AttentionSpec) -> str:
        window = f" w{spec.window[0] + 1}" if spec.window[0] >= 0 else ""
        return f"{spec.num_heads}:{spec.num_kv_heads}:{spec.head_size}{window}"

    return [
        Workload(group, f"{label(spec)} {name}", spec, requests)
        for group, name, requests in _MODEL_BATCHES
        for spec in layers
        if not spec.latent
    ] + [
        Workload(SPARSE if spec.sparse else MLA, f"h{spec.num_heads} {name}", spec, requests)
        for name, requests in _LATENT_BATCHES.items()
        for spec in layers
        if spec.latent
    ]
