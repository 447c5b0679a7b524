"""flash-attn's functions for tensors of (batch, tokens, heads, head size)."""

import inspect
import math
from unittest.mock import patch

import pytest
import torch

from tests import oracle
from vllm_plugin import IndexFault, flash_attn_func, flash_attn_with_kvcache


def randn(tier, *shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(tier.place, dtype)


def ints(tier, values):
    return torch.tensor(values, dtype=torch.int32, device=tier.place)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def check(out, lse, q, keys, values, rows=None, **options):
    """`keys` and `values` hold each request's live ones."""
    assert out.shape == (*q.shape[:3], values[0].shape[-1])
    slopes = options.get("alibi_slopes")
    for row in range(len(q)) if rows is None else rows:
        expected, expected_lse, spread = oracle.attention(
            *(x[row].double() for x in (q, keys, values)),
            scale=options.get("softmax_scale", q.shape[-1] ** -0.5),
            causal=options.get("causal", False),
            window=options.get("window_size", (-1, -1)),
            softcap=options.get("softcap", 0.0),
            slopes=None if slopes is None else slopes.expand(len(q), -1)[row].double(),
            sinks=None,
        )
        oracle.assert_rows_close(out[row], expected.transpose(0, 1), spread.T)
        if lse is not None:
            oracle.assert_lse_close(lse[row], expected_lse)


def test_arguments_are_those_of_flash_attn_2():
    def spelled(function):
        parameters = inspect.signature(function).parameters.values()
        return " ".join(
            p.name + ("" if p.default is p.empty else f"={p.default}") for p in parameters
        )

    assert spelled(flash_attn_func) == (
        "q k v dropout_p=0.0 softmax_scale=None causal=False window_size=(-1, -1) softcap=0.0 "
        "alibi_slopes=None deterministic=False return_attn_probs=False"
    )
    assert spelled(flash_attn_with_kvcache) == (
        "q k_cache v_cache k=None v=None rotary_cos=None rotary_sin=None cache_seqlens=None "
        "cache_batch_idx=None cache_leftpad=None block_table=None softmax_scale=None causal=False "
        "window_size=(-1, -1) softcap=0.0 rotary_interleaved=True alibi_slopes=None num_splits=0 "
        "return_softmax_lse=False"
    )


LAYOUTS = {
    "plain": lambda x: x,
    "head-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "token-major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "sliced": lambda x: torch.cat([x, x[:, :5] * math.nan], 1)[:, : x.shape[1]],
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "expanded": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize(
    ("queries", "keys", "size", "layout", "options"),
    [
        (33, 33, 64, "plain", {}),
        (20, 70, 128, "head-major", {"causal": True, "alibi_slopes": (3, 4)}),
        (30, 11, 64, "token-major", {"causal": True}),
        (25, 40, 64, "sliced", {"window_size": (7, 3), "softcap": 2.0, "alibi_slopes": (4,)}),
        (1, 50, 64, "strided", {"softmax_scale": 0.3}),
        (9, 9, 60, "expanded", {}),
    ],
)
def test_batch_is_right_in_any_layout(tier, queries, keys, size, layout, options):
    shapes = (queries, 4), (keys, 2), (keys, 2)
    q, k, v = (LAYOUTS[layout](randn(tier, 3, *shape, size)) for shape in shapes)
    if "alibi_slopes" in options:
        options = options | {"alibi_slopes": torch.rand(options["alibi_slopes"]).to(tier.place)}
    with tier.serving():
        out, lse, probabilities = flash_attn_func(q, k, v, **options, return_attn_probs=True)
    check(out, lse, q, k, v, **options)
    assert probabilities.numel() == 0


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 3, 0)])
def test_nothing_to_attend_to_gives_zeros(tier, batch, queries, keys):
    q, k = randn(tier, batch, queries, 4, 64), randn(tier, batch, keys, 2, 64)
    for function in (flash_attn_func, flash_attn_with_kvcache):
        assert function(q, k, k).equal(torch.zeros_like(q))


class Cache:
    """Three requests, with NaN wherever no key is stored."""

    def __init__(self, tier, kind, size=64):
        paged, self.room = kind == "paged", 50 if "odd" in kind else 48
        self.lengths, self.starts, self.rows = [17, 40, 5], [0, 0, 0], [0, 1, 2]
        self.arguments = {"cache_seqlens": ints(tier, self.lengths)}
        if "leftpad" in kind:
            self.starts = [3, 21, 5]
            self.arguments["cache_leftpad"] = ints(tier, self.starts)
        if "indexed" in kind:
            self.rows = [3, 0, 2]
            self.arguments["cache_batch_idx"] = ints(tier, self.rows)
        self.table = torch.randperm(12).view(4, 3) if paged else torch.arange(4)[:, None]
        if paged:
            self.arguments["block_table"] = ints(tier, self.table[:3].tolist())
        self.plain = torch.full((2, 4, self.room, 2, size), math.nan).to(tier.place, torch.bfloat16)
        for row, start, end in zip(self.rows, self.starts, self.lengths, strict=True):
            self.plain[:, row, start:end] = randn(tier, 2, end - start, 2, size)
        layout = LAYOUTS["head-major" if "head-major" in kind else "plain"]
        self.k, self.v = map(layout, self.stored())

    def stored(self):
        pages = self.plain.reshape(2, self.table.numel(), -1, *self.plain.shape[3:])
        return pages[:, self.table.flatten().argsort()]

    def append(self, k, v, requests=range(3)):
        """What the caches should hold from now on."""
        for i in requests:
            end = self.lengths[i] + k.shape[1]
            self.plain[:, self.rows[i], self.lengths[i] : end] = torch.stack([k[i], v[i]])
            self.lengths[i] = end

    def live(self):
        spans = list(zip(self.rows, self.starts, self.lengths, strict=True))
        return [[side[row, start:end] for row, start, end in spans] for side in self.plain]

    def assert_stored(self):
        oracle.assert_same_bits(torch.stack([self.k, self.v]), self.stored())


def step(tier, tokens, size=64):
    return [randn(tier, 3, tokens, heads, size) for heads in (4, 2, 2)]


KINDS = ["paged", "rows", "indexed head-major", "odd", "odd indexed", "leftpad head-major"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("tokens", "options"),
    [(1, {}), (5, {"causal": True, "window_size": (20, -1), "softcap": 3.0}), (8, {})],
)
def test_new_keys_are_stored_and_attended_to(tier, kind, tokens, options):
    cache, (q, k, v) = Cache(tier, kind), step(tier, tokens)
    options = options | {"alibi_slopes": torch.rand(3, 4).to(tier.place) / 8}
    with tier.serving():
        out, lse = flash_attn_with_kvcache(
            q, cache.k, cache.v, k, v, **cache.arguments, **options, return_softmax_lse=True
        )
    assert cache.arguments["cache_seqlens"].tolist() == cache.lengths
    cache.append(k, v)
    cache.assert_stored()
    check(out, lse, q, *cache.live(), **options)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_size_that_is_no_multiple_of_8_is_served_over_every_cache(tier, kind):
    cache, (q, k, v) = Cache(tier, kind, 59), step(tier, 2, 59)
    with tier.serving():
        out = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments, causal=True)
    cache.append(k, v)
    cache.assert_stored()
    check(out, None, q, *cache.live(), causal=True)


@pytest.mark.parametrize("room", [32, 35])
@pytest.mark.parametrize("length", [None, 9])
def test_one_length_or_none_holds_for_every_request(tier, room, length):
    q, (k, v) = step(tier, 1)[0], randn(tier, 2, 3, room, 2, 64)
    with tier.serving():
        out = flash_attn_with_kvcache(q, k, v, cache_seqlens=length)
    check(out, None, q, k[:, :length], v[:, :length])


@pytest.mark.parametrize(
    ("kind", "interleaved", "pairs", "options"),
    [
        ("paged", True, 32, {"causal": True}),
        ("leftpad", False, 16, {"window_size": (9, 9)}),
        ("rows", False, 32, {}),
    ],
)
def test_rotary_turns_queries_and_new_keys(tier, kind, interleaved, pairs, options):
    cache, (q, k, v) = Cache(tier, kind), step(tier, 3)
    # Products of bfloat16 are exact in float32, so the keys can be compared bit by bit.
    angles = randn(tier, cache.room, pairs) * 3
    cos, sin = angles.cos(), angles.sin()
    with tier.serving():
        out = flash_attn_with_kvcache(
            *(q, cache.k, cache.v, k, v, cos, sin),
            **cache.arguments | options,
            rotary_interleaved=interleaved,
        )

    def turned(x, advance):
        at = torch.tensor(cache.lengths)[:, None] + advance * torch.arange(3)
        real = 2 * torch.arange(pairs) if interleaved else torch.arange(pairs)
        imaginary, x = real + (1 if interleaved else pairs), x.double()
        turn = torch.complex(cos.double(), sin.double())[at][:, :, None]
        product = torch.complex(x[..., real], x[..., imaginary]) * turn
        x[..., real], x[..., imaginary] = product.real, product.imag
        return x.float().bfloat16()

    q = turned(q, advance=bool(options))
    cache.append(turned(k, advance=1), v)
    cache.assert_stored()
    check(out, None, q, *cache.live(), **options)


BAD_VALUES = [
    ("paged", "cache_seqlens", 47),
    ("rows", "cache_seqlens", -1),
    ("odd", "cache_seqlens", 49),
    ("odd", "cache_seqlens", 2**31 - 1),
    ("indexed", "cache_batch_idx", 4),
    ("odd indexed", "cache_batch_idx", -1),
    ("leftpad", "cache_leftpad", -2),
    ("leftpad", "cache_leftpad", 41),
]


@pytest.mark.parametrize(("kind", "name", "value"), BAD_VALUES)
@pytest.mark.parametrize("bad", [0, 1, 2])
def test_bad_value_is_reported_and_confined_to_its_request(kernel_tier, kind, name, value, bad):
    cache, (q, k, v) = Cache(kernel_tier, kind), step(kernel_tier, 2)
    cache.arguments[name][bad] = value
    # Kernels that end early would have the call raise the fault itself.
    with patch.object(type(kernel_tier.device), "raise_fault"), kernel_tier.serving():
        out = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments, causal=True)
    with pytest.raises(IndexFault):
        kernel_tier.device.raise_fault()
    sound = [row for row in range(3) if row != bad]
    cache.append(k, v, sound)
    cache.assert_stored()
    check(out, None, q, *cache.live(), sound, causal=True)


@pytest.mark.parametrize(("kind", "name", "value"), BAD_VALUES)
def test_validation_names_a_bad_value_before_any_write(tier, monkeypatch, kind, name, value):
    if tier.kernels:
        monkeypatch.setenv("QUIRE_VALIDATE", "1")
    cache, (q, k, v) = Cache(tier, kind), step(tier, 2)
    cache.arguments[name][1] = value
    with pytest.raises(ValueError, match=rf"{name}\[1\] is {value}"):
        flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments)
    cache.assert_stored()


def test_what_cannot_be_honoured_is_named(torch_tier):
    cache, (q, k, v) = Cache(torch_tier, "paged"), step(torch_tier, 1)
    with pytest.raises(NotImplementedError, match="dropout_p"):
        flash_attn_func(q, k, v, 0.1)
    with pytest.raises(ValueError, match="k has a batch of 2"):
        flash_attn_func(q, k[:2], v[:2])
    index, table = ints(torch_tier, [0, 1, 2]), torch.ones(48, 32)
    for message, changes in {
        "k is given, and needs v": {"v": None},
        "k is given, and needs cache_seqlens": {"cache_seqlens": None},
        "cache_seqlens is 48": {"cache_seqlens": 48},
        "cache_seqlens is torch.int64": {"cache_seqlens": index.long()},
        "cache_batch_idx is for a cache without pages": {"cache_batch_idx": index},
        "cache_leftpad is for a cache without pages": {"cache_leftpad": index},
        "needs rotary_sin": {"rotary_cos": table},
        "rotary_cos is given, and needs k": dict(
            rotary_cos=table, rotary_sin=table, k=None, v=None
        ),
        "rotary_cos has shape": {"rotary_cos": table[:9], "rotary_sin": table[:9]},
        "v has shape": {"v": v[:, :, :1]},
    }.items():
        with pytest.raises(ValueError, match=message):
            flash_attn_with_kvcache(
                q, cache.k, cache.v, **cache.arguments | dict(k=k, v=v) | changes
            )
    cache.assert_stored()


@pytest.mark.parametrize("function", [flash_attn_func, flash_attn_with_kvcache])
def test_backward_raises_and_forward_does_not(tier, function):
    q, k, v = step(tier, 4)
    with tier.serving():
        out = function(q, k, v.requires_grad_())
    check(out.detach(), None, q, k, v.detach())
    with pytest.raises(NotImplementedError, match="no backward pass"):
        (out.sum() + v.sum()).backward()


@pytest.mark.parametrize("kind", ["paged", "odd indexed leftpad"])
def test_whole_graph_compiles_so_no_value_is_read(tier, kind):
    cache, (q, k, v) = Cache(tier, kind), step(tier, 2)
    still = torch.ones(cache.room, 8, device=tier.place), torch.zeros(cache.room, 8).to(tier.place)

    def both(*tensors):
        return flash_attn_func(q, k, v), flash_attn_with_kvcache(*tensors, **cache.arguments)

    torch.compiler.reset()
    with tier.serving():
        compiled = torch.compile(both, fullgraph=True, backend="aot_eager")
        alone, cached = compiled(q, cache.k, cache.v, k, v, *still)
    cache.append(k, v)
    cache.assert_stored()
    check(alone, None, q, k, v)
    check(cached, None, q, *cache.live())


@pytest.mark.parametrize("kind", KINDS)
def test_cuda_graph_follows_the_lengths(gpu_tier, kind):
    cache, (q, k, v) = Cache(gpu_tier, kind), step(gpu_tier, 1)
    graph = torch.cuda.CUDAGraph()
    with gpu_tier.serving():
        flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments)
    with torch.cuda.graph(graph):
        out = flash_attn_with_kvcache(q, cache.k, cache.v, k, v, **cache.arguments)
    for _ in range(2):
        graph.replay()
        cache.append(k, v)
        check(out, None, q, *cache.live())
        cache.arguments["cache_seqlens"] += 1
    cache.assert_stored()
