"""Attention in float64, over all keys or over those that a skimmed call chose."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..core.skimming import Choice
from ..core.spec import AttentionSpec


def attention(
    spec: AttentionSpec,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    choices: Sequence[Choice],
    picked: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Of one request's queries, or of the `picked` ones. In a latent layer `q` ends with `q_v`."""
    picked = torch.arange(len(q), device=q.device) if picked is None else picked
    behind = (len(k) - len(q) + picked)[:, None] - torch.arange(len(k), device=q.device)
    hidden = (behind > spec.reach[0]) | (behind < -spec.reach[1])
    q, k = q[picked].double() * spec.depth**-0.5, torch.cat((k, v), -1) if spec.latent else k

    outputs = []
    for kv_head in range(spec.num_kv_heads):
        heads = slice(kv_head * spec.group, (kv_head + 1) * spec.group)
        scores = (q[:, heads] @ k[:, kv_head].double().T).masked_fill(hidden[:, None], -torch.inf)
        if choices:
            own = range(heads.start, heads.stop)
            scores += bias(choices, picked.tolist(), own, len(k)).to(q.device)
        lse = scores.logsumexp(-1)
        if sinks is not None:
            lse = lse.logaddexp(sinks[heads].double())
        outputs.append((scores - lse[..., None]).exp() @ v[:, kv_head].double())
    return torch.cat(outputs, 1)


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
