"""The whole-engine benchmark: its model, its loads and the engines that serve them."""

from dataclasses import dataclass
from random import Random

from vllm_plugin.tools.bench.lengths import K, chat_lengths

# Llama 3.1 8B's shape, as a Hugging Face config. An engine says how many layers it has.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 128 * K,
}


@dataclass(frozen=True)
class Load:
    requests: tuple[tuple[int, int], ...]  # Each one's own prompt tokens, and tokens to generate.
    prefix: int = 0  # Tokens before each request's own.
    copies: int = 1  # Distinct prefixes, which the requests take in turn.

    @property
    def longest(self) -> int:
        return self.prefix + max(map(sum, self.requests))

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """Random, and the same for every engine."""
        draw, tokens = Random(0).choices, range(vocabulary)
        prefixes = [draw(tokens, k=self.prefix) for _ in range(self.copies)]
        return [
            prefixes[index % self.copies] + draw(tokens, k=own)
            for index, (own, _) in enumerate(self.requests)
        ]


@dataclass(frozen=True)
class Engine:
    quire: bool  # Otherwise vLLM chooses the backend.
    kv_cache_dtype: str = "auto"
    layers: int = 32
    cache_gib: int = 18

    def __str__(self) -> str:
        return f"{'Quire' if self.quire else 'default'}, {self.kv_cache_dtype} cache"


@dataclass(frozen=True)
class Contest:
    load: Load
    ours: Engine = Engine(True)
    theirs: Engine = Engine(False)


def _long(ours: str, theirs: str) -> Contest:
    """Eight layers, whose keys and values come to 20 GiB in bfloat16. Each cache holds them."""
    load = Load(64 * ((8 * K, 2 * K),))

    def engine(quire: bool, cache: str) -> Engine:
        return Engine(quire, cache, 8, {"auto": 21, "fp8": 11, "anchored": 8}.get(cache, 7))

    return Contest(load, engine(True, ours), engine(False, theirs))


_draw = Random(1).randint
CONTESTS = {
    "agents": Contest(Load(128 * ((256, 256),), prefix=16 * K)),
    "documents": Contest(Load(64 * ((100, 256),), prefix=16 * K, copies=4)),
    "system": Contest(Load(128 * ((256, 256),), prefix=4 * K)),
    "chat": Contest(Load(tuple((length, _draw(64, 512)) for length in chat_lengths(128)))),
    "one": Contest(Load(((K, 256),))),
    "long": _long("auto", "auto"),
    "long-fp8": _long("fp8", "fp8"),
    "long-nvfp4": _long("nvfp4", "auto"),
    "long-anchored": _long("anchored", "auto"),
    "long-int4": _long("anchored", "int4_per_token_head"),  # Against a small format of vLLM's own.
}
# A lone request and a full batch, so that what vLLM compiles on first use is not timed.
WARM_UP = (Load(((K, 8),)), Load(128 * ((64, 8),), prefix=K))
