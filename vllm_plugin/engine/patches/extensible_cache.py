"""Bound block ids and slots by the pages that the extensible cache has backed with memory.

Graphs are captured over views of all the address space that it reserves. It commits blocks for
each warm-up step, gives them back, and commits the final number after capture. It tells nobody.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def apply(cache: Any, layers: Iterable[Any]) -> None:
    """Give each layer a `page_limit` that every commit updates, so that a step does nothing.

    Call it while the layers view the whole reservation, and outside vLLM's memory pools, which
    are unmapped in sleep mode.
    """
    limits: dict[int, Tensor] = {}  # By how many of the kernels' pages one block is split into.
    for layer in layers:
        if layer.impl.paged:
            split = len(layer.kv_cache) // cache.capacity_blocks
            if split not in limits:
                with torch.inference_mode(False):
                    limits[split] = layer.kv_cache.new_empty(1, dtype=torch.int32)
            layer.impl.page_limit = limits[split]

    def update() -> None:
        for split, limit in limits.items():
            limit.fill_(cache.num_committed_blocks * split)

    commit = cache.commit

    def commit_and_update(*args: Any, **kwargs: Any) -> None:
        commit(*args, **kwargs)
        update()

    cache.commit = commit_and_update
    update()
