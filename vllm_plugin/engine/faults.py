"""No output of a step in which a kernel met a bad index leaves the engine.

The engine stops, as failing one request would be unsound: a device records only its first fault,
a slot's fault names no request, and the prefix cache already lists the pages of the faulty step.
"""

from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from vllm.v1.outputs import AsyncModelRunnerOutput

from ..core.errors import IndexFault
from ..runtime.device import Device
from . import logger

# Of indices that vLLM's own kernels read. Each has a `raise_fault`, as a device does.
GUARDS: WeakSet[Any] = WeakSet()


class FaultWatch:
    """The only reader of a device's fault record, until it is closed.

    Otherwise the next step's calls, which are launched meanwhile, could take a fault from under
    the thread that checks this step's output, and leave other ranks waiting in a collective.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.fault: IndexFault | None = None
        vars(device)["raise_fault"] = lambda: None

    def close(self) -> None:
        vars(self.device).pop("raise_fault", None)

    def take(self) -> IndexFault | None:
        try:
            Device.raise_fault(self.device)
            for guard in list(GUARDS):
                guard.raise_fault()
        except IndexFault as fault:
            return fault
        return None

    def check(self) -> None:
        """Raise for this step and all later ones, which may read what it wrote."""
        if self.fault is None and (fault := self.take()):
            self.fault = fault
            logger.error("Quire stops the engine, as a kernel met a fault: %s", fault)
        if self.fault is not None:
            raise self.fault

    def checked(self, output: Any, done: torch.Event | None) -> Any:
        """A worker's output, checked once it is ready and `done`, if given, has been reached."""
        if output is None:  # Sampling follows.
            return None
        if done is not None or isinstance(output, AsyncModelRunnerOutput):
            return _CheckedOutput(output, done, self)
        self.check()
        return output


@dataclass
class _CheckedOutput(AsyncModelRunnerOutput):
    output: Any
    done: torch.Event | None
    watch: FaultWatch

    def get_output(self) -> Any:
        output = self.output
        if isinstance(output, AsyncModelRunnerOutput):
            output = output.get_output()
        if self.done is not None:
            self.done.synchronize()
        self.watch.check()
        return output

    def get_kv_connector_output(self) -> Any:
        if isinstance(self.output, AsyncModelRunnerOutput):
            return self.output.get_kv_connector_output()
        return self.output.kv_connector_output
