"""Builds a layer's tensors so that any stray read shows, and checks a result against the oracle.

Unused memory holds NaN, unused table entries a huge id, and pages are shuffled. The oracle
is given each request's keys directly, so it shares no addressing with the code under test.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from tests import oracle
from vllm_plugin import (
    AttentionSpec,
    cache_views,
    flash_attn_varlen_func,
    page_shape,
    plan_attention,
    run_attention,
    workspace_bytes,
)

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
E4M3, E5M2, NVFP4 = torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8
ANCHORED, SKIM = torch.int8, "skim"
DS_MLA = torch.uint8  # In a latent layer.
BLOCK_SCALED = (NVFP4, ANCHORED, SKIM)
QUANTISED = (E4M3, E5M2, *BLOCK_SCALED)
CANARY = 0xA5


def constant(value):
    return lambda *shape: torch.full(shape, float(value))


def one_hot(keys, heads, size):
    """With Q = 0, these values make the output a histogram of the visible keys."""
    return torch.eye(size)[torch.arange(keys) % size, None].expand(keys, heads, size)


def label(value):
    """A short test id."""
    if isinstance(value, dict):
        return ",".join(f"{name}={label(each)}" for name, each in value.items()) or "plain"
    return str(getattr(value, "__name__", value)).removeprefix("torch.").replace(" ", "")


@dataclass(frozen=True)
class Case:
    requests: list  # Of (queries, keys).
    heads: tuple = (8, 2)
    head_size: int = 128
    head_size_v: int | None = None
    dtype: torch.dtype = BF16
    kv: torch.dtype | None = None
    block_size: int | None = 16
    causal: bool = True
    window: tuple = (-1, -1)
    scale: float | None = None
    softcap: float = 0.0
    alibi: str | None = None  # Slopes per "head" or per "request".
    alibi_sqrt: bool = False
    key_ranges: Callable | None = None  # Makes a query's two ranges from its position.
    sinks: bool | float = False  # True draws them.
    lse: bool = False
    descales: str | None = None  # Per "tensor", "head" or "request".
    q_dtype: torch.dtype | None = None
    layout: str = "token"  # Of a page: "token"-major, "head"-major, or K and V "fused" in a row.
    garbage: float = math.nan
    unused_id: int = 2147480000
    spare_columns: int = 2
    padding: int = 0  # Rows of q past the last request.
    num_splits: int = 0
    sm_margin: int = 0
    q: Callable | None = None  # These make values from a shape; by default they are normal.
    k: Callable | None = None
    v: Callable | None = None
    seed: int = 0
    latent: bool = False  # Values are scored too.
    # For each request, how its row of the table begins: (name, pages) of some runs. Runs of one
    # name start at one column, and are the same pages. With these, the plan is given the table.
    prefixes: list | None = None
    # Over a skim cache, this multiplies the thresholds and forces the skimming.
    skim: float | None = None

    def but(self, **changes):
        return replace(self, **changes)

    @property
    def spec(self):
        return AttentionSpec(
            num_heads=self.heads[0],
            num_kv_heads=self.heads[1],
            head_size=self.head_size,
            head_size_v=self.head_size_v or self.head_size,
            dtype=self.dtype,
            **({"kv_format": SKIM} if self.kv == SKIM else {"kv_dtype": self.kv or self.dtype}),
            **({} if self.skim is None else {"skim": self.skim, "force_skim": True}),
            block_size=self.block_size,
            causal=self.causal,
            window=self.window,
            sinks=self.sinks is not False,
            lse=self.lse,
            latent=self.latent,
        )

    def check(self, tier):
        """Run on `tier`, compare with the oracle, and return the output."""
        layer = Layer(self, tier.place)
        out, lse = layer.run(tier)
        layer.assert_right(out, lse)
        return out


class Layer:
    """A case's tensors. `lengths` and `tensors` are the arguments of planning and of running."""

    def __init__(self, case, place):
        self.case, self.spec, self.place = case, case.spec, place
        self._random = torch.Generator().manual_seed(case.seed)
        self._normal = torch.Generator(place).manual_seed(case.seed + 1)
        queries, keys = ([request[side] for request in case.requests] for side in (0, 1))
        self.starts, self.key_starts = [0, *accumulate(queries)], [0, *accumulate(keys)]
        self.lengths = {"cu_seqlens_q": self._int32(self.starts)}
        self.lengths["max_seqlen_q"] = max(queries, default=0)
        self.tensors = {"softmax_scale": case.scale, "softcap": case.softcap}
        if case.block_size:
            self.lengths["seqused_k"] = self._int32(keys)
        else:
            self.lengths["cu_seqlens_k"] = self._int32(self.key_starts)

        q = self._values(case.q, sum(queries), case.heads[0], case.head_size)
        q = torch.cat([q, q.new_full((case.padding, *q.shape[1:]), case.garbage)])
        self.tensors["q"] = q.to(case.q_dtype or case.dtype)
        if case.latent:
            q_v = self._values(case.q, len(q), case.heads[0], case.head_size_v)
            self.tensors["q_v"] = q_v.to(case.q_dtype or case.dtype)
        self.choices = []  # Of the last `run`.
        self._store_keys_and_values(keys)
        self._draw_factors()
        if case.alibi_sqrt:
            self.tensors["alibi_sqrt"] = True
        if case.key_ranges:
            positions = [at for new, total in case.requests for at in range(total - new, total)]
            ranges = [case.key_ranges(at) for at in positions + [0] * case.padding]
            self.tensors["key_ranges"] = self._int32(ranges)

    def _int32(self, values):
        return torch.tensor(values, dtype=torch.int32, device=self.place)

    def _values(self, make, *shape):
        if make:
            return make(*shape).float().to(self.place)
        return torch.randn(shape, generator=self._normal, device=self.place)

    def _store_keys_and_values(self, keys):
        case, spec = self.case, self.spec
        parts, self.exact = [], []
        for side, (make, size) in enumerate(((case.k, spec.head_size), (case.v, spec.head_size_v))):
            each = [self._values(make, count, spec.num_kv_heads, size) for count in keys]
            for request, first, columns in self._repeated_runs():
                keys_there = slice(columns.start * case.block_size, columns.stop * case.block_size)
                each[request][keys_there] = each[first][keys_there]
            x = torch.cat([torch.empty(0, spec.num_kv_heads, size, device=self.place), *each])
            stored, exact = self._encode(x, side, keys)
            parts.append(stored)
            self.exact.append(exact)

        live, slots, shape = self._place_keys()
        pools = [
            self._pools(shape, k_part, v_part, live, slots)
            for k_part, v_part in zip(*parts, strict=False)
        ]
        self.tensors["k"], self.tensors["v"] = pools[0]
        if len(pools) > 1:
            self.tensors["block_scales"] = pools[1]
        if case.kv in (ANCHORED, SKIM):
            self.stored_keys = parts[0]
            anchors = parts[0][2]
            pool = anchors.new_full((shape[0], 1, *anchors.shape[1:]), math.nan)
            pool[slots // shape[1], 0] = anchors[live]
            self.tensors["block_scales"] += (pool,)
        if case.kv == SKIM:
            factors, *others = self.tensors["block_scales"]
            self.tensors["k"], fine = oracle.skim_keys(self.tensors["k"], factors)
            self.tensors["block_scales"] = spec.format.Views(fine, *others)

    def _encode(self, x, side, keys):
        """The tensors that store keys or values, and what they stand for."""
        kv = self.spec.kv_dtype
        if kv == DS_MLA and self.case.latent:
            stored, exact = oracle.plain_ds_mla(x, side)
            return (stored,), exact
        if kv == NVFP4:
            stored = oracle.plain_nvfp4(x)
            return stored, oracle.nvfp4_values(*stored)
        if kv != ANCHORED:
            return (x.to(kv),), x.to(kv).double()
        if side == 1:
            data, scales = oracle.plain_nvfp4(x, oracle.WIDE_SCALES)
            return (data.view(kv), scales), oracle.nvfp4_values(data, scales, oracle.WIDE_SCALES)
        offsets = torch.cat([torch.arange(count) for count in (0, *keys)]) % self.case.block_size
        stored = oracle.plain_anchored(x, x[torch.arange(len(x)) - offsets])
        return stored, oracle.anchored_keys(*stored)

    def _repeated_runs(self):
        """(request, the first request that has the same run, its columns)"""
        firsts = {}
        for request, runs in enumerate(self.case.prefixes or ()):
            for (name, pages), end in zip(runs, accumulate(n for _, n in runs), strict=True):
                if firsts.setdefault(name, request) != request:
                    yield request, firsts[name], slice(end - pages, end)

    def _place_keys(self):
        """Which keys some query sees, the slot of each, and the pool's (pages, block size)."""
        case, left = self.case, self.case.window[0]
        spans = [
            torch.arange(keys if not queries else max(0, keys - queries - left) * (left >= 0), keys)
            for queries, keys in case.requests
        ]
        none = torch.arange(0)
        live = torch.cat([none, *(s + at for s, at in zip(spans, self.key_starts, strict=False))])
        if not case.block_size:
            return live, live, (self.key_starts[-1] + 3,)
        size = case.block_size
        width = -(-max((keys for _, keys in case.requests), default=0) // size) + case.spare_columns
        used = torch.zeros(len(spans), width, dtype=torch.bool)
        for row, span in zip(used, spans, strict=True):
            row[span // size] = True
        for request, first, columns in self._repeated_runs():
            used[first, columns] |= used[request, columns]
            used[request, columns] = False
        table = torch.full(used.shape, case.unused_id)
        pages = int(used.sum()) + 2  # Page 0 is the null block, and one more stays unused.
        table[used] = 1 + torch.randperm(pages - 1, generator=self._random)[:-1]
        for request, first, columns in self._repeated_runs():
            table[request, columns] = table[first, columns]
        self.tensors["block_table"] = table.int().to(self.place)
        slots = [
            row[span // size] * size + span % size for row, span in zip(table, spans, strict=True)
        ]
        return live, torch.cat([none, *slots]), (pages, size)

    def _pools(self, shape, k, v, live, slots):
        """K's and V's pools, full of garbage but for the live keys."""
        case, heads, widths = self.case, k.shape[1], (k.shape[2], v.shape[2])

        def pool(width):
            garbage = 0xFF * (case.garbage != 0) if case.kv in BLOCK_SCALED else case.garbage
            whole = torch.tensor(garbage).to(k.dtype).to(self.place).expand(*shape, heads, width)
            if case.layout == "head":
                return whole.transpose(-2, -3).contiguous().transpose(-2, -3)
            return whole.contiguous()

        fused = case.layout == "fused"
        pools = pool(sum(widths)).split(widths, -1) if fused else tuple(map(pool, widths))
        where = (slots // shape[1], slots % shape[1]) if case.block_size else (slots,)
        for stored, values in zip(pools, (k, v), strict=True):
            stored.view(torch.uint8)[where] = values.view(torch.uint8)[live]
        return pools

    def _draw_factors(self):
        case, requests, (heads, kv_heads) = self.case, len(self.case.requests), self.case.heads

        def draw(low, high, *shape):
            return (low + (high - low) * torch.rand(shape, generator=self._random)).to(self.place)

        if case.alibi:
            shape = (heads,) if case.alibi == "head" else (requests, heads)
            self.tensors["alibi_slopes"] = draw(0.005, 0.3, *shape)
        if case.sinks is not False:
            sinks = draw(-2, 5, heads)
            self.tensors["sinks"] = sinks if case.sinks is True else sinks.fill_(case.sinks)
        if case.descales:
            shape = {"tensor": (), "head": (kv_heads,), "request": (requests, kv_heads)}
            for name, value in (("q_descale", 2.0), ("k_descale", 0.25), ("v_descale", 0.5)):
                spread = 0 if case.descales == "tensor" else 0.5
                self.tensors[name] = value * draw(1 - spread, 1 + spread, *shape[case.descales])

    def plan(self, workspace=None, **options):
        options |= {"num_splits": self.case.num_splits, "sm_margin": self.case.sm_margin}
        if self.case.prefixes:
            options["block_table"] = self.tensors["block_table"]
        return plan_attention(self.spec, **self.lengths, **options, workspace=workspace)

    def run(self, tier, **changes):
        """Plan and run, with NaN in the output and workspace and a canary after each."""
        spec, tensors = self.spec, self.tensors | changes
        size = workspace_bytes(spec, len(self.case.requests), self.place)
        workspace = torch.full((size + 256,), 0xFF, dtype=torch.uint8, device=self.place)
        workspace[size:] = CANARY
        shape = (len(tensors["q"]) + 2, spec.num_heads, spec.head_size_v)
        room = torch.full(shape, math.nan, dtype=spec.dtype, device=self.place)
        self.last_plan = plan = self.plan(workspace[:size])
        self.choices = []
        if spec.skims:
            tensors["choices"] = self.choices
        with tier.serving():
            result = run_attention(plan, **({"out": room[1:-1]} | tensors))
        assert (workspace[size:] == CANARY).all(), "written past the workspace"
        assert room[[0, -1]].isnan().all(), "written outside the output"
        return result

    def flash_arguments(self):
        """The same call, for flash_attn_varlen_func."""
        case, arguments = self.case, self.lengths | self.tensors
        arguments["s_aux"] = arguments.pop("sinks", None)
        return arguments | {
            "max_seqlen_k": max((keys for _, keys in case.requests), default=0),
            "causal": case.causal,
            "window_size": list(case.window),
            "return_softmax_lse": case.lse,
            "num_splits": case.num_splits,
        }

    def expected(self):
        """The oracle's output (tokens, heads, size), LSE (heads, tokens) and spread."""
        case, spec, tensors = self.case, self.spec, self.tensors
        q, requests = tensors["q"].double(), len(case.requests)
        if case.latent:
            q = torch.cat([q, tensors["q_v"].double()], -1)
        out = q.new_zeros(spec.num_heads, len(q), spec.head_size_v)
        lse, spread = q.new_full(out.shape[:2], -math.inf), q.new_zeros(out.shape[:2])

        def factor(name, request, count, applies=True):
            if name not in tensors or not applies:
                return q.new_ones(count, 1)
            return tensors[name].double().expand(requests, count)[request, :, None]

        for index in range(requests):
            rows, keys = slice(*self.starts[index : index + 2]), self.key_starts[index : index + 2]
            q_descale = factor("q_descale", index, spec.num_kv_heads, case.q_dtype in QUANTISED)
            k, v = (
                exact[slice(*keys)] * factor(name, index, spec.num_kv_heads, case.kv in QUANTISED)
                for exact, name in zip(self.exact, ("k_descale", "v_descale"), strict=True)
            )
            if case.latent:
                scored = self.exact[1][slice(*keys)]
                scored = scored * factor(
                    "k_descale", index, spec.num_kv_heads, case.kv in QUANTISED
                )
                k = torch.cat([k, scored], -1)
            out[:, rows], lse[:, rows], spread[:, rows] = oracle.attention(
                q[rows] * q_descale.repeat_interleave(spec.group, 0),
                k,
                v,
                scale=case.scale or 1 / math.sqrt(q.shape[-1]),
                causal=case.causal,
                window=case.window,
                softcap=case.softcap,
                slopes=factor("alibi_slopes", index, spec.num_heads) if case.alibi else None,
                sinks=tensors["sinks"].tolist() if "sinks" in tensors else None,
                sqrt=case.alibi_sqrt,
                ranges=tensors["key_ranges"][rows] if case.key_ranges else None,
                choices=[each for each in self.choices if each.request == index],
            )
        return out.transpose(0, 1), lse, spread.T

    def assert_right(self, out, lse=None):
        expected, expected_lse, spread = self.expected()
        assert out.dtype == self.case.dtype
        oracle.assert_rows_close(out, expected, spread)
        assert (lse is not None) == self.case.lse
        if lse is not None:
            oracle.assert_lse_close(lse, expected_lse)


def empty_cache(kv, pages, heads, head_size, place, block_size=16):
    """(k, v, block scales) in vLLM's layout, with 0x55 in every byte."""
    if kv in (ANCHORED, SKIM):
        name = SKIM if kv == SKIM else "anchored"
        shape = (pages, *page_shape(name, heads, block_size, head_size))
        return cache_views(name, torch.full(shape, 0x55, dtype=ANCHORED, device=place), head_size)
    width = head_size * 9 // 16 if kv == NVFP4 else head_size * kv.itemsize
    pool = torch.full((pages, block_size, 2 * heads, width), 0x55, dtype=torch.uint8, device=place)
    if kv == NVFP4:
        return cache_views("nvfp4", pool.transpose(1, 2), head_size)
    return *pool.view(kv).view(pages, block_size, heads, -1).split(head_size, -1), None


def read_back(tier, k, v, queries, **arguments):
    """Each token's own V, through a window of one key, by requests of `queries` tokens."""
    pages, block_size, heads, _ = k.shape
    tokens, size = pages * block_size, v.shape[-1] * (2 if v.dtype in BLOCK_SCALED else 1)
    starts = torch.arange(0, tokens + 1, queries, dtype=torch.int32, device=tier.place)
    table = torch.arange(pages, dtype=torch.int32, device=tier.place).repeat(len(starts) - 1, 1)
    q = torch.zeros(tokens, heads, size, dtype=BF16, device=tier.place)
    with tier.serving():
        return flash_attn_varlen_func(
            *(q, k, v, queries, starts, tokens),
            seqused_k=starts[1:],
            block_table=table,
            causal=True,
            window_size=(0, 0),
            **arguments,
        )
