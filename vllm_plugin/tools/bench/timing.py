"""The clocks, in microseconds. Nothing else in the kernel benchmark needs a GPU to run."""

from collections.abc import Callable, Mapping
from random import Random
from time import perf_counter

import torch

Work = Callable[[], object]
Clock = Callable[[Work], float]

# Ten times an H100's L2, and long enough to read that the host queues even a tiny graph in time.
_SWEEP_FLOATS = 1 << 27


def wait() -> None:
    torch.cuda.synchronize()


def capture(work: Work) -> Work:
    """A replay of `work`, which must have run before so that nothing is left to compile."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay


def device_us(replay: Work) -> float:
    start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
    # L2 could keep another contender's keys throughout, if this one reads with a lower priority.
    torch.empty(_SWEEP_FLOATS, device="cuda").sum()
    replay()  # Keeps the GPU busy while the host queues the one that counts.
    start.record()
    replay()
    end.record()
    wait()
    return 1e3 * start.elapsed_time(end)


def host_us(work: Work) -> float:
    """How long `work` holds the host, when the GPU starts idle."""
    wait()
    start = perf_counter()
    work()
    return 1e6 * (perf_counter() - start)


def wall_us(work: Work) -> float:
    return host_us(lambda: (work(), wait()))  # type: ignore[func-returns-value]


def alternate(clock: Clock, works: Mapping[str, Work], rounds: int) -> dict[str, list[float]]:
    """Take turns, in a new order each round: a hungry contender throttles the one after it."""
    names, shuffle = list(works), Random(0).shuffle
    samples: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        for name in names:
            samples[name].append(clock(works[name]))
        shuffle(names)
    return samples
