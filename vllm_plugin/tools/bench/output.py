"""What both benchmarks write: tables, the machine's description and a results file."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib.metadata import distributions
from itertools import islice
from pathlib import Path

from ... import __version__

_PACKAGES = ("torch", "vllm", "triton", "flashinfer-python")


def table(header: Sequence[str], rows: Iterable[Sequence[str]], labels: int) -> str:
    """The first `labels` columns are aligned to the left, and the others to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            cell.ljust(width) if index < labels else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        ).rstrip()
        for line in lines
    )


def machine(gpu: str) -> dict[str, str]:
    # Of several copies on the path, Python imports the first.
    versions = {
        name: each.version for name in _PACKAGES for each in islice(distributions(name=name), 1)
    }
    date = datetime.now(UTC).date().isoformat()
    return {"gpu": gpu, "date": date, "quire": __version__, **versions}


def describe(machine: Mapping[str, str]) -> str:
    return ", ".join(
        value if name in ("gpu", "date") else f"{name} {value}" for name, value in machine.items()
    )


def as_json(results: Mapping[str, object]) -> str:
    return json.dumps(results, indent=2, allow_nan=False)


def check_new(path: Path | None) -> None:
    if path is not None and path.exists():
        raise ValueError(f"{path} exists, and results are never overwritten: name another file")
    if path is not None and not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: there is no folder {path.parent}")


@contextmanager
def saving(path: Path | None, results: Mapping[str, object]) -> Iterator[Callable[[], None]]:
    """Claim a new file now, and write `results` to it on each call and however the block ends."""
    complete = False

    def save() -> None:
        if path is not None:  # By a rename, so that a kill leaves the last whole file.
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            draft.write_text(as_json({**results, "complete": complete}) + "\n")
            draft.replace(path)

    if path is not None:
        path.touch(exist_ok=False)
    try:
        save()
        yield save
        complete = True
    finally:
        save()
