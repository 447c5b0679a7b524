"""The compiled ops of vLLM's CPU model runner, written in PyTorch, as its PyPI wheel has none.

Throughout, `requests` maps a row of the batch to that request's row in the runner's state.
The runner refuses speculative decoding, so each request has one logit and no draft tokens.
"""

from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers import utils as layer_utils
from vllm.v1.sample.ops.topk_topp_sampler import apply_top_k_top_p_pytorch as keep_top

_Op = TypeVar("_Op", bound=Callable[..., Any])
_OPS: dict[str, Callable[..., Any]] = {
    "init_cpu_memory_env": lambda nodes: None,  # Binding memory to a NUMA node is only a tuning.
    "gelu_new": lambda out, x: out.copy_(functional.gelu(x, approximate="tanh")),
    "gelu_fast": lambda out, x: out.copy_(functional.gelu(x, approximate="tanh")),
    "gelu_quick": lambda out, x: out.copy_(x * torch.sigmoid(1.702 * x)),
    "cpu_topk_topp_exact": keep_top,  # On x86. Other processors call the next three.
    "cpu_topk_topp_sampling": keep_top,
    "cpu_topk_sampling": lambda logits, k: keep_top(logits, k, None),
    "cpu_topp_sampling": lambda logits, p: keep_top(logits, None, p),
}


def apply() -> None:
    for name, function in _OPS.items():
        setattr(torch.ops._C, name, function)
    # On a CPU with AMX, vLLM would otherwise hand linear layers to a compiled op.
    layer_utils.check_cpu_sgl_kernel = lambda n, k, dtype: False


def _op(function: _Op) -> _Op:
    _OPS[f"{function.__name__}_cpu"] = function
    return function


def _spans(requests: Tensor, offsets: Tensor) -> Iterator[tuple[int, int, int]]:
    """Each request's state row, and where its tokens start and end in the batch."""
    ends = offsets.tolist()
    return zip(requests.tolist(), ends, ends[1:], strict=False)


@_op
def gather_block_table(
    table: Tensor, out: Tensor, requests: Tensor, num_blocks: Tensor, padded_rows: int
) -> None:
    for row, request in enumerate(requests.tolist()):
        used = int(num_blocks[request])
        out[row, :used] = table[request, :used]


@_op
def compute_slot_mapping(
    table: Tensor,
    slots: Tensor,
    requests: Tensor,
    offsets: Tensor,
    positions: Tensor,
    block_size: int,
    enabled: bool,
    padding: int,
) -> None:
    slots.fill_(padding)
    for request, start, end in _spans(requests, offsets) if enabled else ():
        where = positions[start:end]
        pages = table[request, where // block_size].long()
        slots[start:end] = pages * block_size + where % block_size


@_op
def prepare_prefill_inputs(
    input_ids: Tensor,
    next_tokens: Tensor,
    requests: Tensor,
    offsets: Tensor,
    tokens: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    for request, start, end in _spans(requests, offsets):
        first, length = int(computed[request]), int(prefill_len[request])
        if first < length:
            after = first + end - start
            input_ids[start:end] = tokens[request, first:after]
            next_tokens[0, request] = tokens[request, after] if after < length else 0


@_op
def prepare_pos_seq_lens(
    requests: Tensor, offsets: Tensor, computed: Tensor, positions: Tensor, seq_lens: Tensor
) -> None:
    seq_lens.zero_()
    for row, (request, start, end) in enumerate(_spans(requests, offsets)):
        positions[start:end] = computed[request] + torch.arange(end - start)
        seq_lens[row] = computed[request] + end - start


@_op
def prepare_mrope_positions(
    positions: Tensor,
    prefill_positions: Tensor,
    delta: Tensor,
    requests: Tensor,
    offsets: Tensor,
    prefill_len: Tensor,
    computed: Tensor,
) -> None:
    axes = positions.shape[0]
    for request, start, end in _spans(requests, offsets):
        where = computed[request] + torch.arange(end - start)
        if computed[request] < prefill_len[request]:
            positions[:, start:end] = prefill_positions[request * axes :][:axes, where]
        else:
            positions[:, start:end] = where + delta[request]


@_op
def combine_sampled_and_draft_tokens(
    input_ids: Tensor,
    requests: Tensor,
    last_sampled: Tensor,
    offsets: Tensor,
    seq_lens: Tensor,
    prefill_len: Tensor,
    *drafts: Any,
) -> Tensor:
    """Feed decoding requests their last token, and return the rows that need logits."""
    last = offsets[1 : len(requests) + 1].long() - 1
    decoding = seq_lens[: len(requests)] > prefill_len[requests]
    input_ids[last[decoding]] = last_sampled[requests[decoding]].flatten().to(input_ids.dtype)
    return last


@_op
def post_update(
    requests: Tensor,
    computed: Tensor,
    last_sampled: Tensor,
    bin_counts: Tensor | None,
    sampled: Tensor,
    num_sampled: Tensor,
    num_rejected: Tensor,
    offsets: Tensor | None,
    tokens: Tensor,
    total_len: Tensor,
) -> None:
    for row, request in enumerate(requests.tolist()):
        if request < 0:
            continue
        for token in sampled[row, : int(num_sampled[row])].tolist():
            tokens[request, total_len[request]] = token
            last_sampled[request] = token
            total_len[request] += 1
            if bin_counts is not None:
                bin_counts[request, token] += 1
        queries = 0 if offsets is None else offsets[row + 1] - offsets[row]
        computed[request] += queries - num_rejected[row]


@_op
def get_prompt_logprobs_token_ids(
    num_tokens: int, offsets: Tensor, requests: Tensor, computed: Tensor, tokens: Tensor
) -> Tensor:
    """The token that follows each of the batch's tokens."""
    targets = torch.zeros(num_tokens, dtype=torch.int64)
    for request, start, end in _spans(requests, offsets):
        following = tokens[request, int(computed[request]) + 1 :][: end - start]
        targets[start : start + len(following)] = following
    return targets


@_op
def gumbel_sample(
    logits: Tensor,
    requests: Tensor,
    temperatures: Tensor,
    seeds: Tensor,
    positions: Tensor,
    apply_temperature: bool,
    is_drafting: bool,
    use_fp64: bool,
) -> Tensor:
    """The noise depends on the request's seed and position alone, not on its batch."""
    tokens = logits.argmax(dim=-1)
    for row, request in enumerate(requests.tolist()):
        if temperature := float(temperatures[request]):
            seed = hash((int(seeds[request]), int(positions[row])))
            noise = torch.empty(logits.shape[1], dtype=torch.float64)
            noise.exponential_(generator=torch.Generator().manual_seed(seed))
            scores = logits[row] / temperature if apply_temperature else logits[row]
            tokens[row] = (scores - noise.log()).argmax()
    return tokens


@_op
def apply_logit_bias(
    logits: Tensor,
    requests: Tensor,
    positions: Tensor,
    num_allowed: Tensor,
    allowed: Tensor,
    num_biased: Tensor,
    biased: Tensor,
    biases: Tensor,
    min_lens: Tensor,
    num_stops: Tensor,
    may_restore: Tensor,
    stops: Tensor,
    any_may_restore: bool,
) -> None:
    for row, position, request in zip(logits, positions, requests.tolist(), strict=True):
        if count := int(num_allowed[request]):
            banned = torch.ones_like(row, dtype=torch.bool)
            banned[allowed[request, :count]] = False
            row[banned] = -torch.inf
        count = int(num_biased[request])
        row[biased[request, :count]] += biases[request, :count]
        if position + 1 < min_lens[request]:
            stop = stops[request, : int(num_stops[request])]
            before = row[stop]
            row[stop] = -torch.inf
            if may_restore[request] and row.isneginf().all():  # A grammar allows only stopping.
                row[stop] = before
