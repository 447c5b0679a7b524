"""Kernel config files: one line is one variant. The build imports this, so it needs no torch."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from itertools import product
from pathlib import Path
from typing import Generic, TypeVar

from ..core import settings
from .variants import (
    HEAD_SIZES,
    LATENT_ROWS,
    PAGE_SIZES,
    QGROUPS,
    DecodeVariant,
    LatentVariant,
    PrefillVariant,
    qgroups_for,
)

logger = logging.getLogger(__name__)

V = TypeVar("V", PrefillVariant, DecodeVariant, LatentVariant)

# A wheel carries the presets inside the package, and a checkout beside it.
_PACKAGE = Path(__file__).parents[1]
PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"

_SIZES = {"headsize": HEAD_SIZES, "qgroup": QGROUPS, "pagesize": PAGE_SIZES, "rows": LATENT_ROWS}
_FLAGS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+")
_LONGEST_LINE = 200  # How far back from a comment's end a joined line is looked for.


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


def _lines(path: Path) -> list[str]:
    try:
        text = path.read_text(encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot read {path.absolute()}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    # Not splitlines(), which would end a comment at characters such as U+2028.
    return text.split("\n")


def _words(line: str) -> list[str]:
    """A line's fields, without the quotes and the empty last cells that spreadsheets add."""
    words = _SEPARATOR.split(line.replace('"', "").strip())
    while words and not words[-1]:
        words.pop()
    return words


def _value(name: str, word: str) -> int:
    choices = {str(size): size for size in _SIZES[name]} if name in _SIZES else _FLAGS
    if word.lower() not in choices:
        what = "size" if name in _SIZES else "boolean"
        raise ValueError(f"bad {what} {word!r} for {name}; allowed are {', '.join(choices)}")
    return choices[word.lower()]


def _variant(kind: type[V], words: list[str]) -> V:
    names = header(kind).split(",")
    if len(words) != len(names):
        count = "1 field" if len(words) == 1 else f"{len(words)} fields"
        raise ValueError(f"{count}, but a line has {len(names)}: {header(kind)}")
    variant = kind(*map(_value, names, words))  # type: ignore[arg-type]
    if isinstance(variant, PrefillVariant):
        if variant.b16 and not variant.paged:
            raise ValueError("b16 needs paged: it is the tile policy for 16-token pages")
    elif isinstance(variant, LatentVariant):
        if variant.sparse and variant.prefill:
            raise ValueError("sparse takes no prefill: each query is a decode of its own")
    elif variant.qgroup not in (fitting := qgroups_for(variant.headsize)):
        raise ValueError(f"headsize {variant.headsize} takes a qgroup of at most {max(fitting)}")
    return variant


def all_variants(kind: type[V]) -> list[V]:
    """What the word `all` lists: every valid line."""
    found: list[V] = []
    for values in product(*(_SIZES.get(field.name, (0, 1)) for field in fields(kind))):
        with suppress(ValueError):
            found.append(_variant(kind, list(map(str, values))))
    return found


def _variants(kind: type[V], words: list[str]) -> list[V]:
    """What one line lists. `cat` runs two together if the first file has no last newline."""
    found: list[V] = []
    count: int = len(fields(kind))
    while words:
        every = re.fullmatch("(?:all)+([0-9]*)", words[0].lower())
        if every and bool(every[1]) == (len(words) > 1):
            found += all_variants(kind)
            words = [every[1], *words[1:]] if every[1] else []
            continue
        last = words[count - 1] if len(words) >= count else ""
        seam = re.fullmatch(rf"({'|'.join(_FLAGS)})([0-9]+|all)", last.lower())
        if seam is None or (seam[2] != "all" and len(words) == count):
            break
        found.append(_variant(kind, [*words[: count - 1], seam[1]]))
        words = [seam[2], *words[count:]]
    if words:
        found.append(_variant(kind, words))
    return found


def _swallowed(kind: type[V], comment: str) -> V | None:
    """A variant that ends the comment with no space before it, as `cat` leaves one."""
    for digit in re.compile("[0-9]").finditer(comment, max(0, len(comment) - _LONGEST_LINE)):
        try:
            variant = _variant(kind, _words(comment[digit.start() :].partition("#")[0]))
        except ValueError:
            continue
        before = comment[: digit.start()][-1:]
        return variant if before.strip(' \t#"') else None
    return None


def parse(kind: type[V], path: Path) -> Config[V]:
    variants: set[V] = set()
    mistakes = []
    names = header(kind).split(",")
    for number, whole in enumerate(_lines(path), 1):
        # A byte order mark starts a file, also within several that were joined.
        for part in whole.split("\ufeff"):
            line, _, comment = part.partition("#")
            words = _words(line)
            if sorted(titles := [word.lower() for word in words]) == sorted(names):
                if titles != names:
                    raise ConfigError(f"{path}:{number}: the columns must be {header(kind)}")
                continue
            try:
                variants.update(_variants(kind, words))
            except ValueError as error:
                mistakes.append(Mistake(path, number, line.strip(), str(error)))
            if lost := _swallowed(kind, comment):
                cause = (
                    f"the comment runs into {lost}, as when files are joined; start a new line "
                    "there, or add a space if it belongs to the comment"
                )
                mistakes.append(Mistake(path, number, part.strip(), cause))
    return Config(sorted(variants), mistakes)


def load(kind: type[V], path: Path) -> Config[V]:
    """As `parse`, for a build. A malformed line is a warning, unless no line is sound."""
    config: Config[V] = parse(kind, path)
    if settings.switch("QUIRE_STRICT_CONFIG") and config.mistakes:
        raise ConfigError("\n".join(["QUIRE_STRICT_CONFIG is set:", *map(str, config.mistakes)]))
    if config.mistakes and not config.variants:
        raise ConfigError("\n".join([f"{path} has no valid line:", *map(str, config.mistakes)]))
    for mistake in config.mistakes:
        logger.warning("warning: skipping %s", mistake)
    return config
