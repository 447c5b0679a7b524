"""A small cache write and attention call, compared with float64."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...api.attention import plan_attention, run_attention
from ...api.cache import write_kv_cache
from ...catalog.selection import Kernel, select
from ...catalog.variants import DecodeVariant, LatentVariant
from ...core.formats import DS_MLA, FORMATS, SKIM
from ...core.skimming import Choice
from ...core.spec import LATENT_SIZES, AttentionSpec, dtype_of
from ...runtime.device import Device
from .. import exact
from ..pages import empty_cache

# Of a row's norm. Rounding weights and output to bfloat16 alone gives about 0.003.
TOLERANCE = 0.01

_KEYS, _SKIMMED_KEYS = 150, 900
_SKIM = 16.0  # Thresholds this large leave about half of those unread.
_PROMPT = 40  # More rows than any decode tile.
_BASE = AttentionSpec(
    num_heads=4,
    num_kv_heads=2,
    head_size=64,
    head_size_v=64,
    dtype=torch.bfloat16,
    kv_dtype=torch.bfloat16,
    block_size=16,
    skim=0.0,
)
_LATENT = replace(
    _BASE, num_kv_heads=1, head_size=LATENT_SIZES[0], head_size_v=LATENT_SIZES[1], latent=True
)
_UNLISTED = slice(None, None, 3)  # The keys that a sparse query leaves out.


def _case(kernel: Kernel) -> tuple[AttentionSpec, int]:
    variant, dtypes = kernel.variant, kernel.dtypes.split(":")
    dtype, kv = dtype_of(FORMATS[dtypes[0]]), FORMATS[dtypes[-1]]
    types: dict[str, Any] = {"dtype": dtype, "kv_dtype": dtype_of(kv), "kv_format": kv.name}
    if isinstance(variant, LatentVariant):
        spec = replace(_LATENT, **types, sparse=variant.sparse)
        return spec, _PROMPT if variant.prefill else 1
    if isinstance(variant, DecodeVariant):
        block_size, queries = variant.pagesize, 1
    else:
        block_size, queries = (16 if variant.b16 else 64) * variant.paged, _PROMPT
    spec = replace(
        _BASE,
        head_size=variant.headsize,
        head_size_v=variant.headsize,
        **types,
        block_size=block_size or None,
        causal=variant.causal,
    )
    return spec, queries


def _job(kernel: Kernel) -> tuple[object, ...]:
    variant = kernel.variant
    flags = (variant.sparse, variant.prefill) if isinstance(variant, LatentVariant) else ()
    return type(variant), kernel.dtypes, *flags


def _skimmed(samples: list[tuple[AttentionSpec, int]]) -> list[tuple[AttentionSpec, int]]:
    """A prompt and a decode in each dtype, of those that can be skimmed."""
    forced = (
        (replace(spec, causal=True, skim=_SKIM, force_skim=True), queries)
        for spec, queries in samples
        if spec.format.skims and not spec.batch_invariant
    )
    return list({(spec.dtype, n): (spec, n) for spec, n in forced if spec.skims}.values())


def cases(device: Device) -> list[tuple[AttentionSpec, int]]:
    """A layer and query length for each kind of kernel in each compiled dtype."""
    if device.gap:
        sparse = replace(_LATENT, sparse=True).with_format(DS_MLA)
        skimmed = _skimmed([(_BASE.with_format(SKIM), queries) for queries in (_PROMPT, 1)])
        return [(_BASE, _PROMPT), (_BASE, 1), (_LATENT, _PROMPT), (sparse, 1), *skimmed]
    samples = list(map(_case, {_job(kernel): kernel for kernel in device.kernels}.values()))
    samples += _skimmed([_case(k) for k in device.kernels if k.dtypes.endswith(SKIM.name)])
    # Some kernels serve no call: latent ones under batch invariance, or prefill without decode.
    return [case for case in samples if not select(device.kernels, *case).gap]


def _exact_values(spec: AttentionSpec, side: int, generator: torch.Generator) -> Tensor:
    """Keys or values that the format stores exactly, so the reference decodes nothing."""
    grid = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6]) / 4
    keys = _SKIMMED_KEYS if spec.skims else _KEYS
    shape = (keys, spec.num_kv_heads, (spec.head_size, spec.head_size_v)[side])
    values = grid[torch.randint(len(grid), shape, generator=generator)]
    values[..., ::16] = grid[-1]  # Fixes each FP4 block's scale at 1/4.
    return spec.format.exact(side, values, spec.block_size or 1, generator).to(spec.dtype)


def _attend(spec: AttentionSpec, q: Tensor, k: Tensor, v: Tensor, choices: list[Choice]) -> Tensor:
    def ints(*values: int) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=q.device)

    keys, values, scales = empty_cache(spec, len(k), q.device)
    slots = torch.arange(len(k), device=q.device)
    if spec.format.latent:  # Which `write_kv_cache` does not write.
        where = slots // keys.shape[1], slots % keys.shape[1]
        spec.format.store(0, k, keys, scales, where)
        spec.format.store(1, v, values, scales, where)
    else:
        write_kv_cache(k, v, keys, values, slots, block_scales=scales)
    if spec.block_size:
        table = ints(*range(len(keys)))[None]
        if spec.sparse:
            slots[_UNLISTED] = -1
            table = slots.flip(0).int()[None]
        plan = plan_attention(spec, ints(0, len(q)), len(q), seqused_k=ints(len(k)))
    else:
        table, keys, values = None, keys.flatten(0, 1), values.flatten(0, 1)
        scales = scales and tuple(each.flatten(0, 1) for each in scales)
        plan = plan_attention(spec, ints(0, len(q)), len(q), cu_seqlens_k=ints(0, len(k)))
    q, q_v = q[..., : spec.head_size], q[..., spec.head_size :] if spec.latent else None
    return run_attention(
        plan, q, keys, values, q_v=q_v, block_table=table, block_scales=scales, choices=choices
    )[0]


def worst_error(device: Device, spec: AttentionSpec, queries: int) -> float:
    """The largest relative error of an output row; infinite if one holds NaN."""
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(queries, spec.num_heads, spec.depth, generator=generator).to(spec.dtype)
    k, v = (_exact_values(spec, side, generator) for side in (0, 1))
    choices: list[Choice] = []
    out = _attend(spec, q.to(device.place), k.to(device.place), v.to(device.place), choices).cpu()
    device.raise_fault()
    listed = torch.ones(len(k), dtype=torch.bool)
    listed[_UNLISTED] = not spec.sparse
    want = exact.attention(spec, q, k[listed], v[listed], choices)
    errors = (out.double() - want).norm(dim=-1) / want.norm(dim=-1)
    return float(errors.nan_to_num(torch.inf, torch.inf).max())
