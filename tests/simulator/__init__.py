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


def released_early(back=0):
    """Whether the kernel `back` before the last let the next start before it had waited itself."""
    return bool(CDLL(load().__file__).released_early(back))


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
