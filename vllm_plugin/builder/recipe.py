"""What the environment asks to be built."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from ..catalog import config_file
from ..catalog.variants import Variant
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


def _chosen(variable: str, preset: str) -> Path:
    name = os.environ.get(variable, "").strip()
    path = config_file.locate(name) if name else config_file.PRESETS / preset
    if not path.is_file():
        raise BuildError(
            f"{variable} is {name!r}, but there is no file {path.absolute()}; give an absolute "
            "path, as pip builds in the source folder, or a preset's name"
        )
    return path


def recipe_from_environment() -> Recipe | None:
    """None if only the PyTorch fallback is to be installed. Bad settings raise even then."""
    variants: list[Variant] = [
        *config_file.read_prefill(
            _chosen(config_file.PREFILL_VARIABLE, "chunk_prefill_default.conf")
        ),
        *config_file.read_decode(_chosen(config_file.DECODE_VARIABLE, "paged_decode_default.conf")),
    ]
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
        return Recipe(toolkit, architectures, units, settings.switch("QUIRE_WERROR"))
    logger.warning("Quire compiles no kernels, and PyTorch will serve every call: %s", reason)
    return None
