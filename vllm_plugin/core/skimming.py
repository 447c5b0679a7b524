"""Skimming's thresholds, and what a call can say of its choices. See docs/skimming.md."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

# A strip with this share of a row's weight is certain to be read.
THRESHOLDS = {"prefill": 0.02, "decode": 0.004}
STRIP_KEYS = {"prefill": 64, "decode": 16}
CERTAIN = 4096  # Chances are whole numbers, out of this.
MAX_HEAD_SIZE = 256
COUNTED = ("prompt", "decode")  # `skim_counts` has the keys seen and the keys read of each.
SKIM_COUNTS = tuple(f"skim_{kind}_keys_{what}" for kind in COUNTED for what in ("seen", "read"))


def shares_read(counts: Sequence[float]) -> dict[str, float]:
    """From `skim_counts`, for each kind of request that was skimmed."""
    each = zip(COUNTED, counts[::2], counts[1::2], strict=True)
    return {name: read / seen for name, seen, read in each if seen}


@dataclass(frozen=True)
class Choice:
    """The strips that some rows of one request read. Strip i starts at key i x `strip_keys`."""

    request: int
    tokens: range  # Of the request's queries.
    heads: range  # Query heads.
    strip_keys: int
    strips: Tensor  # Those read, in order.
    chances: Tensor  # Of each of those. Its keys weigh as much more.
    rows: list[tuple[int, int]]  # The token and head of each row of `estimates`.
    # The logarithm of each strip's weight, in those rows. Keys that a group reads have -inf.
    estimates: Tensor
