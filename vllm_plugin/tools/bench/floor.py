"""The least time that a call can take."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Ceilings:
    """The best that a GPU does. The defaults were measured on an H100 80GB HBM3."""

    tb_per_s: float = 3.12  # A kernel that only reads.
    tflops: float = 800.0  # A large bfloat16 product.
    launch_us: float = 1.5

    def floor_us(self, moved_bytes: int, flops: int) -> float:
        return max(self.launch_us + moved_bytes / self.tb_per_s / 1e6, flops / self.tflops / 1e6)
