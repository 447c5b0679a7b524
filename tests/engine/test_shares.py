"""Decode context parallelism on the kernels. Each rank's share is run in turn on one device, with
the specs that the engine's layers use, and the shares together must give whole attention."""

import math
from dataclasses import replace

import pytest
import torch

from tests import oracle
from vllm_plugin import AttentionSpec, latent_views, plan_attention, run_attention

RANKS, HEADS, PAGE = 2, 8, 64  # HEADS is one rank's. A share is read for those of all ranks.
SPEC = AttentionSpec(
    num_heads=RANKS * HEADS,
    num_kv_heads=1,
    head_size=128,
    head_size_v=128,
    dtype=torch.bfloat16,
    kv_dtype=torch.bfloat16,
    block_size=PAGE,
    lse=True,
)
LATENT = replace(SPEC, head_size=64, head_size_v=512, latent=True)
PLAIN = dict(causal=True, window=(-1, -1), softcap=0, slopes=None, sinks=None)


def draw(tier, *shape):
    return torch.randn(shape).bfloat16().to(tier.place)


def int32(tier, values):
    return torch.as_tensor(values).to(tier.place, torch.int32)


def offsets(tier, counts):
    return int32(tier, torch.tensor([0, *counts]).cumsum(0))


def owned(count, rank, interleave):
    """Which of a request's first positions a rank caches."""
    positions = torch.arange(count)
    return positions[positions // interleave % RANKS == rank]


def paged(tier, shares):
    """A cache of shuffled pages with NaN between the requests' rows, and its table."""
    columns = max(map(len, shares)) // PAGE + 1
    table = torch.randperm(len(shares) * columns).view(len(shares), columns)
    cache = shares[0].new_full((table.numel(), PAGE, shares[0].shape[-1]), math.nan)
    for pages, rows in zip(table, shares, strict=True):
        at = torch.arange(len(rows))
        cache[pages[at // PAGE], at % PAGE] = rows
    return cache, int32(tier, table)


def assert_whole(parts, expected):
    """`parts` are outputs with their LSEs, and `expected` the oracle's answer for each request.
    As in vLLM's merge, an empty part counts for nothing only if it is finite."""
    outs, lses = (torch.stack(each).double() for each in zip(*parts, strict=True))
    out, lse, spread = (torch.cat(each, 1) for each in zip(*expected, strict=True))
    oracle.assert_lse_close(lses.logsumexp(0).float(), lse)
    merged = (outs * lses.softmax(0).transpose(1, 2)[..., None]).sum(0)
    oracle.assert_rows_close(merged.bfloat16(), out.transpose(0, 1), spread.T)


@pytest.mark.parametrize(
    ("interleave", "queries"), [(1, (1, 1, 1, 1)), (PAGE, (1, 20, 3, 9))], ids=["decode", "mixed"]
)
def test_shares_of_the_context_join_a_ranks_new_keys(kernel_tier, interleave, queries):
    tier, contexts = kernel_tier, (kernel_tier.size(9000, 200), 70, 1, 0)
    torch.manual_seed(0)
    q = draw(tier, sum(queries), RANKS * HEADS, 128)
    earlier, new = [draw(tier, n, 256) for n in contexts], draw(tier, sum(queries), 256)
    starts, parts = offsets(tier, queries), []
    for rank in range(RANKS):
        shares = [rows[owned(len(rows), rank, interleave)] for rows in earlier]
        cache, table = paged(tier, shares)
        lengths = dict(seqused_k=int32(tier, [*map(len, shares)]), block_table=table)
        with tier.serving():
            plan = plan_attention(replace(SPEC, causal=False), starts, max(queries), **lengths)
            out, lse = run_attention(plan, q, *cache[:, :, None].chunk(2, -1), block_table=table)
        parts.append((out[:, -HEADS:], lse[-HEADS:]))

    own, spec = q[:, -HEADS:].contiguous(), replace(SPEC, num_heads=HEADS, block_size=None)
    with tier.serving():
        plan = plan_attention(spec, starts, max(queries), cu_seqlens_k=starts)
        parts.append(run_attention(plan, own, *new[:, None].chunk(2, -1)))
    wholes = (torch.cat(pair)[:, None] for pair in zip(earlier, new.split(queries), strict=True))
    expected = [
        oracle.attention(rows.double(), *whole.double().chunk(2, -1), scale=128**-0.5, **PLAIN)
        for rows, whole in zip(own.split(queries), wholes, strict=True)
    ]
    assert_whole(parts, expected)


@pytest.mark.parametrize(
    ("interleave", "sparse"), [(PAGE, False), (1, True)], ids=["dense", "sparse"]
)
def test_shares_of_latent_rows_join(kernel_tier, interleave, sparse):
    tier, counts = kernel_tier, (kernel_tier.size(9000, 150), 70, 1)
    torch.manual_seed(0)
    q = draw(tier, len(counts), RANKS * HEADS, 576)
    rows = [draw(tier, count, 576) for count in counts]
    width = tier.size(2048, 96) if sparse else max(counts)
    chosen = [torch.randperm(count)[:width] for count in counts]
    starts, parts = offsets(tier, [1] * len(counts)), []
    for rank in range(RANKS):
        positions = [owned(count, rank, interleave) for count in counts]
        cache, table = paged(tier, [x[at] for x, at in zip(rows, positions, strict=True)])
        lengths = [*map(len, positions)]
        if sparse:  # A list has the rank's own slots first, and is planned at its whole length.
            lists, lengths = table.new_full((len(counts), width), -1), [*map(len, chosen)]
            for slots, pages, own, keys in zip(lists, table, positions, chosen, strict=True):
                at = torch.isin(own, keys).nonzero()[:, 0].to(tier.place)
                slots[: len(at)] = pages[at // PAGE] * PAGE + at % PAGE
            table = lists
        with tier.serving():
            spec = replace(LATENT, sparse=sparse)
            plan = plan_attention(spec, starts, 1, seqused_k=int32(tier, lengths))
            k, v = latent_views(cache, 512)
            parts.append(
                run_attention(plan, q[..., 512:], k, v, q_v=q[..., :512], block_table=table)
            )
    seen = (x[at, None].double() for x, at in zip(rows, chosen, strict=True))
    expected = [
        oracle.attention(query[None].double(), keys, keys[..., :512], scale=576**-0.5, **PLAIN)
        for query, keys in zip(q, seen, strict=True)
    ]
    assert_whole(parts, expected)
