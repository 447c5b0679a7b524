"""The `tier` fixture runs one test on PyTorch, on the simulated kernels and on a GPU."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import pytest

TIERS = ["torch", "sim-hopper", "sim-portable", "cuda-hopper", "cuda-portable"]


def pytest_addoption(parser):
    parser.addoption(
        "--cases", type=int, default=30, help="random cases for each tier of a Hypothesis test"
    )
    parser.addoption("--case-seed", type=int, default=0, help="the seed of those cases")
    parser.addoption(
        "--small", action="store_true", help="give a GPU the simulator's sizes, for a sanitizer"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "sm_count(n): how many SMs the simulated GPU has")
    if "PYTEST_XDIST_WORKER" in os.environ:
        import torch

        torch.set_num_threads(1)  # The other workers have the other cores.


@pytest.hookimpl(tryfirst=True)  # xdist reads the marks in the same hook.
def pytest_collection_modifyitems(items):
    """One worker runs all engine tests: they share a child process, and engines are large."""
    for item in items:
        if item.path.parent.name == "engine":
            item.add_marker(pytest.mark.xdist_group("engine"))


@dataclass
class Tier:
    name: str
    device: object  # vllm_plugin.runtime.device.Device
    small: bool = False

    @property
    def place(self):
        return self.device.place

    @property
    def kernels(self):
        return self.name != "torch"

    @property
    def gpu(self):
        return self.name.startswith("cuda")

    def size(self, full, small):
        """The simulator, and PyTorch on a CPU, get the small one."""
        return full if self.gpu and not self.small else small

    def synchronize(self):
        import torch

        if self.gpu:
            torch.cuda.synchronize()

    @contextmanager
    def serving(self):
        """Assert that this tier serves what the block calls, and wait for the result."""
        if not self.kernels:
            assert self.device.module is None
            yield
            return
        launches = self.device.module.launch_count()
        yield  # A missing kernel raises FallbackError, as QUIRE_NO_FALLBACK is set.
        assert self.device.module.launch_count() > launches, "no kernel ran"
        self.synchronize()


def _tier(request, monkeypatch):
    import torch

    from vllm_plugin.runtime.device import device_at

    name = request.param
    kind, _, level = name.partition("-")
    if kind == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if name == "cuda-hopper" and torch.cuda.get_device_capability(0) != (9, 0):
        pytest.skip("needs a Hopper GPU")
    monkeypatch.delenv("QUIRE_VALIDATE", raising=False)
    monkeypatch.setenv("QUIRE_NO_FALLBACK", "0" if kind == "torch" else "1")
    with ExitStack() as stack:
        if kind == "sim":
            from tests import simulator

            marker = request.node.get_closest_marker("sm_count")
            device = stack.enter_context(
                simulator.installed(level, *(marker.args if marker else ()))
            )
        elif kind == "cuda":
            monkeypatch.setenv("QUIRE_TIER", level)
            device_at.cache_clear()
            stack.callback(device_at.cache_clear)
            device = device_at(torch.device("cuda:0"))
            assert not device.gap, device.gap
        else:
            device = device_at(torch.device("cpu"))
        tier = Tier(name, device, request.config.getoption("--small"))
        yield tier
        tier.synchronize()
        device.raise_fault()  # A guard that fired unnoticed fails the test that set it off.


@pytest.fixture(params=TIERS)
def tier(request, monkeypatch):
    yield from _tier(request, monkeypatch)


@pytest.fixture(params=TIERS[1:])
def kernel_tier(request, monkeypatch):
    yield from _tier(request, monkeypatch)


@pytest.fixture(params=TIERS[3:])
def gpu_tier(request, monkeypatch):
    yield from _tier(request, monkeypatch)


@pytest.fixture(params=TIERS[:1])
def torch_tier(request, monkeypatch):
    yield from _tier(request, monkeypatch)
