"""The whole-engine benchmark: its model, its loads and the engines that serve them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from random import Random
from typing import Any, NamedTuple
from zlib import crc32

from vllm_plugin.tools.bench.lengths import K, chat_lengths

# Llama 3.1 8B's shape, as a Hugging Face config.
LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "num_hidden_layers": 32,
    "vocab_size": 128256,
}
DEFAULT, QUIRE = "default", "quire"


class Request(NamedTuple):
    blocks: tuple[int, ...]  # What its prompt begins with. Equal ids are equal tokens.
    length: int  # Of the prompt. The tokens after the blocks are its own.
    output: int


@dataclass(frozen=True)
class Load:
    """A client takes a session, and sends each of its requests when the last is answered."""

    sessions: tuple[tuple[Request, ...], ...]
    block: int = 0  # Tokens.
    clients: int | None = None  # One for each session, if not given.
    fills: bool = False  # Only as many sessions run as the cache holds, and it has their blocks.

    @property
    def requests(self) -> list[Request]:
        return [request for session in self.sessions for request in session]

    @property
    def longest(self) -> int:
        return max(request.length + request.output for request in self.requests)

    @property
    def digest(self) -> str:
        return f"{crc32(repr(self).encode()):08x}"

    def prompts(self, vocabulary: int) -> list[list[Sequence[int]]]:
        """Of each session's requests: random, the same for every engine, and as NumPy arrays."""
        import numpy as np

        def draw(count: int, *seed: int) -> Any:
            return np.random.default_rng(seed).integers(vocabulary, size=count, dtype=np.int32)

        block = cache(lambda number: draw(self.block, 0, number))

        def prompt(request: Request, *place: int) -> Any:
            own = draw(max(0, request.length - len(request.blocks) * self.block), 1, *place)
            return np.concatenate([*map(block, request.blocks), own])[: request.length]

        return [
            [prompt(request, number, turn) for turn, request in enumerate(session)]
            for number, session in enumerate(self.sessions)
        ]


def batch(requests: Sequence[tuple[int, int]], prefix: int = 0, copies: int = 1) -> Load:
    """Requests of (own tokens, tokens to generate) at once, which take the prefixes in turn."""
    sessions = (
        (Request((number % copies,), prefix + own, output),)
        for number, (own, output) in enumerate(requests)
    )
    return Load(tuple(sessions), prefix)


def warm_up(longest: int) -> list[Load]:
    """Each shape of step for which some backend compiles a kernel on first use.

    FlashAttention-4 has them for up to 16 queries, up to 32 and more, each split and whole. So a
    prompt of two chunks and its short turns come alone, and then such turns beside decodes.
    """
    turns = (8, 24, 100)
    context = min(17 * K, (longest - max(turns) - 4) // 64 * 64)
    alone = tuple(Request((0,), context + own, 4) for own in turns)
    crowd = (tuple(Request((0,), K + own, 2 + n) for own in turns) for n in range(16))
    return [Load((alone,), context), Load(tuple(crowd), K), batch(128 * [(32, 8)], prefix=K)]


class Engine(NamedTuple):
    backend: str = DEFAULT  # As --attention-backend names it, in lower case.
    cache: str = "auto"  # As --kv-cache-dtype names it.

    @classmethod
    def parse(cls, text: str) -> "Engine":
        backend, _, cache = (part.strip() for part in text.lower().partition(":"))
        if not backend:
            raise ValueError(f"{text!r} names no backend")
        return cls(backend, cache or "auto")

    @property
    def quire(self) -> bool:
        return self.backend == QUIRE

    @property
    def lossy(self) -> bool:
        return self.cache not in ("auto", "bfloat16", "float16")

    def __str__(self) -> str:
        return self.backend if self.cache == "auto" else f"{self.backend}:{self.cache}"


@dataclass(frozen=True)
class Contest:
    """A load, and what serves it unless the command line says otherwise."""

    load: Load
    engines: tuple[Engine, ...] = (Engine(), Engine(QUIRE))
    config: Mapping[str, Any] | None = None  # Of the model, if not LLAMA.
    cache_gib: float = 44
    repeats: int = 3


def _long(ours: str, theirs: str) -> Contest:
    """Eight layers, so that the cache holds the whole load in any format."""
    engines = Engine(DEFAULT, theirs), Engine(QUIRE, ours)
    return Contest(batch(64 * [(8 * K, 2 * K)]), engines, LLAMA | {"num_hidden_layers": 8})


_draw = Random(1).randint
CONTESTS = {
    "full": Contest(replace(batch(128 * [(1, 256)], 64 * K, copies=128), fills=True), repeats=1),
    "agents": Contest(batch(128 * [(256, 256)], prefix=16 * K)),
    "documents": Contest(batch(64 * [(100, 256)], prefix=16 * K, copies=4)),
    "system": Contest(batch(128 * [(256, 256)], prefix=4 * K)),
    "chat": Contest(batch([(length, _draw(64, 512)) for length in chat_lengths(128)])),
    "one": Contest(batch([(K, 256)])),
    "long": _long("auto", "auto"),
    "long-fp8": _long("fp8", "fp8"),
    "long-nvfp4": _long("nvfp4", "auto"),
    "long-anchored": _long("anchored", "auto"),
    "long-int4": _long("anchored", "int4_per_token_head"),  # Against a small format of vLLM's own.
}
