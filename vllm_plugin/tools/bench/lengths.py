"""Request lengths that the kernel and engine benchmarks share."""

from random import Random

K = 1024


def chat_lengths(count: int) -> list[int]:
    """Contexts as a chat service sees them: a median near 1k tokens, and a long tail."""
    draw = Random(0).lognormvariate
    return [min(16 + int(draw(7.0, 1.1)), 32 * K) for _ in range(count)]
