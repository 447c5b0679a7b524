"""The source text that instantiates each variant."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, fields

from ..catalog.variants import QUANTISED_FORMATS, QUERY_DTYPES, PrefillVariant, Variant

DEFAULT_DTYPES = "bf16,fp16,bf16:fp8_e4m3,bf16:fp8_e5m2,bf16:nvfp4"

_QUERY_TYPES = {"bf16": "Bf16", "fp16": "Fp16"}
_KV_FORMATS = {"": "Native", "fp8_e4m3": "E4m3", "fp8_e5m2": "E5m2", "nvfp4": "Nvfp4"}
_NAMESPACES = {"hopper": "sm90", "portable": "sm80"}
_ENTRIES = [*QUERY_DTYPES, *(f"{q}:{kv}" for q in QUERY_DTYPES for kv in QUANTISED_FORMATS)]


@dataclass(frozen=True)
class Unit:
    name: str  # A file name, without its suffix.
    text: str
    tier: str  # "hopper" or "portable"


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


def _unit(variant: Variant, dtypes: Sequence[str], tier: str) -> Unit:
    phase = "Prefill" if isinstance(variant, PrefillVariant) else "Decode"
    namespace = _NAMESPACES[tier]
    kernels = ",\n".join(
        f"    {namespace}::{phase}<Variant, {_QUERY_TYPES[query]}, {_KV_FORMATS[kv]}>"
        for query, _, kv in (entry.partition(":") for entry in dtypes)
    )
    text = (
        f'#include "{namespace}/{phase.lower()}.cuh"\n\n'
        "namespace quire {\n"
        f"using Variant = {phase}Variant<{str(variant).replace(',', ', ')}>;\n"
        f"static const Registration<\n{kernels}>\n    registration;\n"
        "}  // namespace quire\n"
    )
    return Unit(f"{phase.lower()}_{namespace}_{_name(variant)}", text, tier)


def translation_units(
    variants: Iterable[Variant], dtypes: Sequence[str], hopper: bool
) -> list[Unit]:
    """One unit per variant and tier. Decode is one kernel for every architecture."""
    units = []
    for variant in variants:
        # A row's NVFP4 scales are copied four at a time.
        usable = [each for each in dtypes if variant.headsize % 64 == 0 or "nvfp4" not in each]
        if not usable:
            continue
        if hopper and isinstance(variant, PrefillVariant):
            units.append(_unit(variant, usable, "hopper"))
        units.append(_unit(variant, usable, "portable"))
    return units
