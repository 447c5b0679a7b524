"""`Attention` takes `chunk_lookback` only for Triton's backend, so it is set afterwards."""

from functools import cache
from typing import Any


@cache
def apply(rnj1: Any) -> None:
    attention = rnj1.Attention

    def make(*args: Any, chunk_lookback: int = -1, **kwargs: Any) -> Any:
        layer = attention(*args, **kwargs)
        if chunk_lookback >= 0:
            if not hasattr(layer.impl, "chunk_lookback"):
                raise ValueError(f"{layer.attn_backend.get_name()} has no chunks with a lookback")
            layer.impl.chunk_lookback = chunk_lookback
        return layer

    rnj1.Attention = make
