"""What the kernels aim for on an H100. A ratio is the peer's time over Quire's."""

from dataclasses import dataclass
from math import inf

QUIRE, FA3, FLASHINFER, XQA, TRITON = "Quire", "FA3", "FlashInfer", "XQA", "Triton"
PEERS = (FA3, FLASHINFER, XQA, TRITON)


@dataclass(frozen=True)
class Ceilings:
    """The best that a GPU does. The defaults were measured on an H100 80GB HBM3."""

    tb_per_s: float = 3.12  # A kernel that only reads.
    tflops: float = 800.0  # A large bfloat16 product.
    launch_us: float = 1.5

    def floor_us(self, moved_bytes: int, flops: int) -> float:
        return max(self.launch_us + moved_bytes / self.tb_per_s / 1e6, flops / self.tflops / 1e6)


@dataclass(frozen=True)
class Target:
    """A geometric mean against `peer`, and limits that every row of the group must keep."""

    peer: str
    mean: float
    least_ratio: float = 0.0
    least_ratio_to_best: float = 0.0
    most_over_floor: float = inf
    most_error: float = inf


TARGETS = {
    "short": Target(FA3, 1.5, least_ratio_to_best=1.0),
    "long": Target(FA3, 1.07, most_over_floor=1.06),
    "spec": Target(FA3, 1.1),
    "prefill": Target(FA3, 1.05, least_ratio=0.95),
    "mixed": Target(FA3, 1.3, least_ratio=1.0),
    "fp8": Target(FA3, 1.3, most_error=0.005),
    "nvfp4": Target(FLASHINFER, 2.2, most_error=0.005),
}

OVERHEADS = "overheads"  # The group of what a step pays beside attention.
PLAN_BUDGET_US = 10.0
