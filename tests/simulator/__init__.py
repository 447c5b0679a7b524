"""Runs the sources in csrc/ on the CPU, with csrc/ptx/ replaced by a model of the instructions.

It shows that indexing, layouts and synchronisation are right under that model. It says nothing
about speed, memory fences, or the PTX text itself.
"""

from contextlib import contextmanager
from ctypes import CDLL
from functools import cache
from importlib.util import module_from_spec, spec_from_file_location
from unittest.mock import patch

import torch

from tests.simulator.build import build
from vllm_plugin.runtime.device import Device, compiled_kernels, device_at


class SimulatedDevice(Device):
    def stream(self):
        return 0


@cache
def load():
    spec = spec_from_file_location("tests.simulator._C", build())
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def last_kernel_released_early():
    """Whether it would have let the next kernel start before the one ahead of it had ended."""
    return bool(CDLL(load().__file__).last_kernel_released_early())


@cache
def device(tier, sm_count):
    kernels = [k for k in compiled_kernels(load()) if tier == "hopper" or k.tier == tier]
    return SimulatedDevice(torch.device("cpu"), load(), tuple(kernels), sm_count, tier == "hopper")


@contextmanager
def installed(tier, sm_count=4):
    """Within this block, the kernels of `tier` serve tensors on the CPU."""
    simulated = device(tier, sm_count)
    device_at.cache_clear()
    try:
        with patch("vllm_plugin.runtime.device.Device", return_value=simulated):
            device_at(simulated.place)
        yield simulated
    finally:
        device_at.cache_clear()
