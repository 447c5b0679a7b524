"""A kernel that shows up any dependent launch which reads before it waits."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer


@triton.jit(do_not_specialize=["value"])
def write_late(target, value):
    gdc_launch_dependents()
    deadline = globaltimer() + 300_000  # Nanoseconds: longer than the host takes to launch.
    while globaltimer() < deadline:
        pass
    tl.store(target, value)
