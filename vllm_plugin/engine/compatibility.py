"""Whether Quire can work with the installed vLLM."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version

VLLM_SERIES = "0.36"
REMEDY = f"pip install 'vllm=={VLLM_SERIES}.*'"

failures: list[Exception] = []  # Of `register`, kept until Quire is selected.


def vllm_age() -> int:
    """-1, 0 or 1, as the installed vLLM is older than, of or newer than the tested series."""
    installed, tested = (
        [int(number) for number in re.findall(r"\d+", text)[:2]]
        for text in (version("vllm"), VLLM_SERIES)
    )
    return (installed > tested) - (installed < tested)


def untested() -> str:
    return f"Quire is tested with vLLM {VLLM_SERIES}, and untested with {version('vllm')}"


@contextmanager
def naming_what_is_gone() -> Iterator[None]:
    """For a block that only looks up vLLM's interfaces."""
    try:
        yield
    except Exception as error:
        raise RuntimeError(
            f"vLLM {version('vllm')} lacks an interface that Quire needs ({error}): "
            f"upgrade Quire, run {REMEDY}, or select another attention backend"
        ) from error


def check_vllm() -> None:
    """Raise if this vLLM is too old, or if Quire could not be registered with it."""
    if vllm_age() < 0:
        raise RuntimeError(
            f"Quire needs vLLM {VLLM_SERIES} or newer, and {version('vllm')} is installed: "
            f"run {REMEDY}, or select another attention backend"
        )
    with naming_what_is_gone():
        if failures:
            raise failures[0]
