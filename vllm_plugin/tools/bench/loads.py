"""The whole-engine benchmark: its model, its loads and their targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

from .lengths import K, chat_lengths

# Eight of Llama 3.1 8B's 32 layers, as a Hugging Face config.
MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "num_hidden_layers": 8,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 128 * K,
}

Load = Sequence[tuple[int, int]]  # Each request's prompt length, and the tokens to generate.

_draw = Random(1).randint
LOADS: dict[str, Load] = {
    "one": [(K, 256)],
    "chat": [(length, _draw(64, 512)) for length in chat_lengths(128)],
    "long": 64 * [(8 * K, 2 * K)],
}


@dataclass(frozen=True)
class Engine:
    quire: bool  # Otherwise vLLM chooses the backend.
    kv_cache_dtype: str

    def __str__(self) -> str:
        return f"{'Quire' if self.quire else 'default'}, {self.kv_cache_dtype} cache"


@dataclass(frozen=True)
class Contest:
    """Quire's tokens per second over the default backend's are to reach `target`."""

    load: str
    ours: Engine
    theirs: Engine
    target: float


CONTESTS = {
    "one": Contest("one", Engine(True, "auto"), Engine(False, "auto"), 1.0),
    "chat": Contest("chat", Engine(True, "auto"), Engine(False, "auto"), 1.0),
    "long": Contest("long", Engine(True, "auto"), Engine(False, "auto"), 1.02),
    "long-fp8": Contest("long", Engine(True, "fp8"), Engine(False, "fp8"), 1.05),
    "long-nvfp4": Contest("long", Engine(True, "nvfp4"), Engine(False, "auto"), 1.5),
}
