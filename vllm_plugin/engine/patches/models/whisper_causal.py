"""Causal Whisper pools pages only for the backends that it lists."""

from functools import cache
from typing import Any


@cache
def apply(whisper: Any) -> None:
    """The module uses this name only in `issubclass`, which takes nested tuples."""
    from ...backend import QuireBackend

    whisper.CPUAttentionBackend = whisper.CPUAttentionBackend, QuireBackend
