"""Patch a worker once its device is set up, if its config selects Quire.

vLLM gives a plugin no config, and calls nothing of a backend before the model is being built.
"""

from typing import Any

from ..compatibility import naming_what_is_gone
from ..selection import selected
from . import after


def _patch_worker(wrapper: Any, _: None) -> None:
    if selected(getattr(wrapper, "vllm_config", None)):
        with naming_what_is_gone():
            from vllm.platforms import current_platform

            from . import backend_choice, worker

            backend_choice.apply(current_platform)
            worker.apply(wrapper.worker)


def apply() -> None:
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    after(WorkerWrapperBase, "init_device", _patch_worker)
