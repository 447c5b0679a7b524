"""What the CUDA graphs that follow a workspace need of the plans made in it."""

from dataclasses import dataclass

from torch import Tensor

from ..core.call import Batch


@dataclass(slots=True)
class History:
    # Kernels compare a schedule with the tensors it was made from, even if its Plan is gone.
    batch: Batch | None = None
    # The most requests of a step that was captured without sharing. Its graph may lack the kernel
    # for groups, so the plans that it can follow must have none.
    unshared_requests: int = 0

    def admit(self, batch: Batch) -> None:
        if batch.size <= self.unshared_requests:
            batch.block_table = None
        self.batch = batch


def history_of(workspace: Tensor) -> History:
    """It rides on the storage, which outlives any view that a caller passes."""
    histories: dict[int, History] = vars(workspace.untyped_storage()).setdefault("quire", {})
    return histories.setdefault(int(workspace.storage_offset()), History())
