"""Exact attention's mask and weights over the keys that a skimmed call chose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.skimming import Choice


def bias(choices: Sequence[Choice], tokens: list[int], heads: range, keys: int) -> Tensor:
    """What one request's choices add to the scores of these tokens and heads, in float64.

    The heads are whole groups. A strip that was read weighs 1 over its chance, and others nothing.
    """
    size = choices[0].strip_keys
    shape = len(tokens), len(heads), -(-keys // size)
    weights = choices[0].chances.new_zeros(shape, dtype=torch.float64)
    for choice in (each for each in choices if each.heads.start in heads):
        own = slice(choice.heads.start - heads.start, choice.heads.stop - heads.start)
        for row in (row for row, token in enumerate(tokens) if token in choice.tokens):
            weights[row, own][:, choice.strips] = 1 / choice.chances.double()
    return weights.log().repeat_interleave(size, -1)[..., :keys]
