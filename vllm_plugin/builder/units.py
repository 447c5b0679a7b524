"""The source text that instantiates each variant."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields

from ..catalog.variants import (
    QUANTISED_FORMATS,
    QUERY_DTYPES,
    LatentVariant,
    PrefillVariant,
    Variant,
    latent_kernels_read,
)
from ..core.formats import DS_MLA, FORMATS, Format

DEFAULT_DTYPES = (
    "bf16,fp16,bf16:fp8_e4m3,bf16:fp8_e5m2,bf16:nvfp4,bf16:anchored,fp16:fp8_e4m3,"
    "fp16:fp8_e5m2,bf16:fp8_ds_mla"
)

_HEADERS = {
    ("Prefill", "hopper"): "prefill/hopper/kernel.cuh",
    ("Prefill", "portable"): "prefill/portable.cuh",
    ("Decode", "portable"): "decode/kernel.cuh",
    ("Latent", "portable"): "latent/kernel.cuh",
}
_ENTRIES = [*QUERY_DTYPES, *(f"{q}:{kv}" for q in QUERY_DTYPES for kv in QUANTISED_FORMATS)]
_ENTRIES += [f"bf16:{DS_MLA.name}"]  # Its keys are bfloat16.


@dataclass(frozen=True)
class Unit:
    name: str  # A file name, without its suffix.
    text: str
    tier: str  # "hopper" or "portable"
    effort: tuple[int, ...]  # Units that take longer to compile compare higher.


def parse_dtypes(text: str) -> list[str]:
    """The entries of QUIRE_DTYPES, each once and in a fixed order. Blank is the default."""
    given = {"".join(entry.split()).lower() for entry in text.replace("\n", ",").split(",")} - {""}
    if not given:
        return parse_dtypes(DEFAULT_DTYPES)
    if unknown := sorted(given.difference(_ENTRIES)):
        raise ValueError(
            f"QUIRE_DTYPES has {unknown[0]!r}; it is a comma-separated list out of "
            f"{', '.join(_ENTRIES)}"
        )
    return [entry for entry in _ENTRIES if entry in given]


def _name(variant: Variant) -> str:
    """Sizes by initial and the flags that are on, as in `h128_paged_causal`."""
    values = zip((field.name for field in fields(variant)), astuple(variant), strict=True)
    return "_".join(name if v is True else f"{name[0]}{v}" for name, v in values if v)


def _types(entry: str) -> str:
    """An entry of QUIRE_DTYPES as template arguments."""
    query, _, kv = entry.partition(":")
    return f"{FORMATS[query].cxx_type}, {FORMATS[kv].cxx_type if kv else 'Native'}"


def _effort(variant: Variant, tier: str) -> tuple[int, ...]:
    """Prefill has the most code, and a kernel's unrolled loops grow with its tile."""
    if isinstance(variant, PrefillVariant):
        return 1, tier == "hopper", variant.headsize
    if isinstance(variant, LatentVariant):
        return 0, variant.rows
    return 0, variant.qgroup * variant.headsize


def _unit(variant: Variant, dtypes: Sequence[str], tier: str) -> Unit:
    phase = type(variant).__name__.removesuffix("Variant")
    kernels = ",\n".join(f"    {tier}::{phase}<Variant, {_types(each)}>" for each in dtypes)
    text = (
        f'#include "{_HEADERS[phase, tier]}"\n'
        '#include "host/registration.cuh"\n\n'
        "namespace quire {\n"
        f"using Variant = {phase}Variant<{str(variant).replace(',', ', ')}>;\n"
        f"static const Registration<\n{kernels}>\n    registration;\n"
        "}  // namespace quire\n"
    )
    return Unit(f"{phase.lower()}_{tier}_{_name(variant)}", text, tier, _effort(variant, tier))


def _reads(variant: Variant, format: Format) -> bool:
    if isinstance(variant, LatentVariant):
        return latent_kernels_read(format, variant.sparse)
    if format.latent:
        return False
    paged = not isinstance(variant, PrefillVariant) or variant.paged
    return variant.headsize % format.head_step == 0 and (paged or not format.anchored)


def translation_units(
    variants: Iterable[Variant], dtypes: Sequence[str], hopper: bool
) -> list[Unit]:
    """One unit per variant and tier. Only prefill has a kernel of its own for Hopper."""
    units = []
    for variant in variants:
        usable = [each for each in dtypes if _reads(variant, FORMATS[each.rpartition(":")[2]])]
        if not usable:
            continue
        if isinstance(variant, PrefillVariant):
            tiers = ("hopper", "portable") if hopper else ("portable",)
            units += [_unit(variant.on_tier(tier), usable, tier) for tier in tiers]
        else:
            units.append(_unit(variant, usable, "portable"))
    return list(dict.fromkeys(units))
