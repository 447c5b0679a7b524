"""Kernel config files: one line is one variant. The build imports this, so it needs no torch."""

import logging
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Generic, TypeVar

from ..core import settings
from .variants import (
    HEAD_SIZES,
    PAGE_SIZES,
    QGROUPS,
    DecodeVariant,
    PrefillVariant,
    all_decode,
    all_prefill,
    qgroups_for,
)

logger = logging.getLogger(__name__)

V = TypeVar("V", PrefillVariant, DecodeVariant)

PREFILL_VARIABLE = "VLLM_CHUNK_PREFILL_CONFIG"
DECODE_VARIABLE = "VLLM_PAGED_DECODE_CONFIG"

# A wheel carries the presets inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_SIZES = {"headsize": HEAD_SIZES, "qgroup": QGROUPS, "pagesize": PAGE_SIZES}
_FLAGS = {"true": True, "false": False}


class ConfigError(ValueError):
    """A config file cannot be used."""


@dataclass(frozen=True)
class Mistake:
    path: Path
    line: int
    text: str
    cause: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}: {self.text!r}: {self.cause}"


@dataclass(frozen=True)
class Config(Generic[V]):
    variants: list[V]  # Sorted, each once.
    mistakes: list[Mistake]


def header(kind: type[V]) -> str:
    return ",".join(field.name for field in fields(kind))


def locate(name: str | Path) -> Path:
    """The user's file of that name, or else the preset."""
    path = Path(name).expanduser()
    preset = PRESETS / path.name
    return preset if str(name) == path.name and not path.exists() and preset.is_file() else path


def entries(path: Path) -> list[tuple[int, str]]:
    """The numbered lines that are neither blank nor only a comment."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"cannot read {path.absolute()}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    # Not splitlines(), which would end a comment at characters such as U+2028.
    lines = (line.partition("#")[0].strip() for line in text.split("\n"))
    return [(number, line) for number, line in enumerate(lines, 1) if line]


def _value(name: str, word: str) -> int:
    choices = {str(size): size for size in _SIZES[name]} if name in _SIZES else _FLAGS
    if word.lower() not in choices:
        what = "size" if name in _SIZES else "boolean"
        raise ValueError(f"bad {what} {word!r} for {name}; allowed are {', '.join(choices)}")
    return choices[word.lower()]


def _variant(kind: type[V], line: str) -> V:
    names, words = header(kind).split(","), [word.strip() for word in line.split(",")]
    if len(words) != len(names):
        count = "1 field" if len(words) == 1 else f"{len(words)} fields"
        raise ValueError(f"{count}, but a line has {len(names)}: {header(kind)}")
    variant = kind(*map(_value, names, words))  # type: ignore[arg-type]
    if isinstance(variant, PrefillVariant):
        if variant.b16 and not variant.paged:
            raise ValueError("b16 needs paged: it is the tile policy for 16-token pages")
    elif variant.qgroup not in (fitting := qgroups_for(variant.headsize)):
        raise ValueError(f"headsize {variant.headsize} takes a qgroup of at most {max(fitting)}")
    return variant


def parse(kind: type[V], path: Path) -> Config[V]:
    variants: set[V] = set()
    mistakes = []
    for number, line in entries(path):
        if line.lower() == "all":
            variants.update(v for v in (*all_prefill(), *all_decode()) if isinstance(v, kind))
            continue
        try:
            variants.add(_variant(kind, line))
        except ValueError as error:
            mistakes.append(Mistake(path, number, line, str(error)))
    return Config(sorted(variants), mistakes)


def _read(kind: type[V], path: str | Path) -> list[V]:
    config: Config[V] = parse(kind, Path(path))
    if settings.switch("QUIRE_STRICT_CONFIG") and config.mistakes:
        raise ConfigError("\n".join(["QUIRE_STRICT_CONFIG is set:", *map(str, config.mistakes)]))
    for mistake in config.mistakes:
        logger.warning("warning: skipping %s", mistake)
    return config.variants


def read_prefill(path: str | Path) -> list[PrefillVariant]:
    """The file's variants. A malformed line is a warning, or under QUIRE_STRICT_CONFIG an error."""
    return _read(PrefillVariant, path)


def read_decode(path: str | Path) -> list[DecodeVariant]:
    """As `read_prefill`."""
    return _read(DecodeVariant, path)
