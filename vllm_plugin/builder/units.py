"""The source text that instantiates each variant."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields
from itertools import product

from ..catalog.variants import (
    QUANTISED_FORMATS,
    QUERY_DTYPES,
    DecodeVariant,
    LatentVariant,
    PrefillVariant,
    Variant,
    latent_kernels_read,
)
from ..core.formats import FORMATS, Format

_HEADERS = {
    "hopper::SplitD": "split_d/kernel.cuh",
    "hopper::Prefill": "prefill/hopper/kernel.cuh",
    "hopper::NarrowPrefill": "prefill/hopper/kernel.cuh",
    "portable::Prefill": "prefill/portable.cuh",
    "portable::Decode": "decode/kernel.cuh",
    "portable::Latent": "latent/kernel.cuh",
}
_ENTRIES = [*QUERY_DTYPES, *(f"{q}:{kv}" for q in QUERY_DTYPES for kv in QUANTISED_FORMATS)]
_ENTRIES += [f"{q}:{f.name}" for f in FORMATS.values() if f.latent for q in f.built_for]
_DEFAULT = {*QUERY_DTYPES, *(f"{q}:{f.name}" for f in FORMATS.values() for q in f.built_for)}
DEFAULT_DTYPES = ",".join(entry for entry in _ENTRIES if entry in _DEFAULT)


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


def _templates(variant: Variant, entry: str, tier: str) -> list[str]:
    if tier == "hopper":
        plain = entry in QUERY_DTYPES
        if not isinstance(variant, PrefillVariant) or (plain and variant.headsize == 512):
            return ["hopper::SplitD"]
        if plain and variant.headsize == 192 and not variant.paged:
            return ["hopper::Prefill", "hopper::NarrowPrefill"]
    return [f"{tier}::{variant.kind.title()}"]


def _unit(variant: Variant, dtypes: Sequence[str], tier: str) -> Unit:
    templates = [(t, each) for each in dtypes for t in _templates(variant, each, tier)]
    kernels = ",\n".join(f"    {t}<Variant, {_types(each)}>" for t, each in templates)
    includes = sorted({f'#include "{_HEADERS[t]}"\n' for t, _ in templates})
    text = (
        f"{''.join(includes)}"
        '#include "host/registration.cuh"\n\n'
        "namespace quire {\n"
        f"using Variant = {type(variant).__name__}<{str(variant).replace(',', ', ')}>;\n"
        f"static const Registration<\n{kernels}>\n    registration;\n"
        "}  // namespace quire\n"
    )
    return Unit(f"{variant.kind}_{tier}_{_name(variant)}", text, tier, _effort(variant, tier))


def _reads(variant: Variant, format: Format) -> bool:
    if isinstance(variant, LatentVariant):
        return latent_kernels_read(format, variant.sparse)
    if format.latent:
        return False
    paged = not isinstance(variant, PrefillVariant) or variant.paged
    return variant.headsize % format.head_step == 0 and (paged or not format.needs_pages)


def _compiled_as(variant: Variant, tier: str, format: Format) -> Variant:
    if isinstance(variant, LatentVariant):
        return variant.on_tier(tier, format.quantised)
    return variant.on_tier(tier) if isinstance(variant, PrefillVariant) else variant


def translation_units(
    variants: Iterable[Variant], dtypes: Sequence[str], hopper: bool
) -> list[Unit]:
    """One unit per variant and tier. Only decode has no kernel of its own for Hopper."""
    entries: dict[tuple[Variant, str], set[str]] = {}
    for variant in variants:
        both = hopper and not isinstance(variant, DecodeVariant)
        for tier, entry in product(("hopper", "portable") if both else ("portable",), dtypes):
            if _reads(variant, format := FORMATS[entry.rpartition(":")[2]]):
                entries.setdefault((_compiled_as(variant, tier, format), tier), set()).add(entry)
    return [
        _unit(variant, [entry for entry in dtypes if entry in own], tier)
        for (variant, tier), own in entries.items()
    ]
