"""What the environment asks to be built."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ..catalog import config_file
from ..catalog.variants import DecodeVariant, LatentVariant, PrefillVariant, Variant
from ..core import settings
from .architectures import Architecture, target_architectures
from .errors import BuildError
from .toolkit import Toolkit, find_toolkit
from .units import Unit, parse_dtypes, translation_units

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    toolkit: Toolkit
    architectures: list[Architecture]
    units: list[Unit]
    werror: bool = False
    skipped: tuple[str, ...] = ()  # Config lines, each with its place and cause.


def _given(kind: type[Variant]) -> str:
    return os.environ.get(kind.variable, "").strip()


def _chosen(kind: type[Variant]) -> Path:
    name = _given(kind)
    path = config_file.locate(name) if name else config_file.PRESETS / kind.preset
    if not path.is_file():
        raise BuildError(
            f"{kind.variable} is {name!r}, but there is no file {path.absolute()}; give an "
            "absolute path, as pip builds in the source folder, or a preset's name"
        )
    return path


def _latent() -> config_file.Config[LatentVariant]:
    """Whoever chose the other kernels gets no latent ones that they did not choose too."""
    if not _given(LatentVariant) and (_given(PrefillVariant) or _given(DecodeVariant)):
        return config_file.Config([], [])
    return config_file.load(LatentVariant, _chosen(LatentVariant))


def _listed() -> tuple[list[Variant], tuple[str, ...]]:
    """The variants of the config files, and their skipped lines."""
    prefill_path, decode_path = _chosen(PrefillVariant), _chosen(DecodeVariant)
    prefill = config_file.load(PrefillVariant, prefill_path)
    decode = config_file.load(DecodeVariant, decode_path)
    latent = _latent()
    if not prefill.variants and not any(variant.sparse for variant in latent.variants):
        raise BuildError(
            f"{prefill_path} lists no variant, and all but sparse models need a prefill kernel; "
            f"add a line of {config_file.header(PrefillVariant)}"
        )
    if not decode.variants and any(variant.paged for variant in prefill.variants):
        raise BuildError(
            f"{decode_path} lists no variant, and the paged lines of {prefill_path} need a "
            f"decode kernel; add a line of {config_file.header(DecodeVariant)}"
        )
    skipped = tuple(map(str, prefill.mistakes + decode.mistakes + latent.mistakes))
    return [*prefill.variants, *decode.variants, *latent.variants], skipped


def recipe_from_environment() -> Recipe | None:
    """None if only the PyTorch fallback is to be installed. Bad settings raise even then."""
    variants, skipped = _listed()
    dtypes = parse_dtypes(os.environ.get("QUIRE_DTYPES", ""))
    if settings.switch("QUIRE_NO_KERNELS"):
        reason = "QUIRE_NO_KERNELS is set"
    elif not (architectures := target_architectures()):
        reason = "no target GPU has compute capability 8.0 or more"
    elif (toolkit := find_toolkit()) is None:
        reason = "there is no nvcc on PATH, and CUDA_HOME is not set"
    else:
        hopper = any(each.number == 90 for each in architectures)
        units = translation_units(variants, dtypes, hopper)
        if not units:
            raise BuildError(
                f"QUIRE_DTYPES is {','.join(dtypes)!r}, which suits no head size listed"
            )
        return Recipe(toolkit, architectures, units, settings.switch("QUIRE_WERROR"), skipped)
    logger.warning("Quire compiles no kernels, and PyTorch will serve every call: %s", reason)
    return None
