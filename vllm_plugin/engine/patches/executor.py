"""Hear of a fault on any rank.

vLLM drops the replies and errors of all ranks but one, unless it has an aggregator, which only a
connector can ask for. An encoder-cache connector later puts its own in this place, with the same
effect. The setting for an executor's class holds one, and stays the user's.
"""

from typing import Any

from ..compatibility import naming_what_is_gone
from ..selection import selected
from . import after


class _OutputRank:
    def aggregate(self, outputs: list[Any], output_rank: int = 0) -> Any:
        return outputs[output_rank]


def _patch_executor(executor: Any, _: None) -> None:
    if selected(getattr(executor, "vllm_config", None)):
        with naming_what_is_gone():
            from . import example_connector

            example_connector.apply(executor.vllm_config)  # The scheduler has a connector too.
            if executor.parallel_config.world_size > 1 and executor.ec_output_aggregator is None:
                executor.ec_output_aggregator = _OutputRank()


def apply() -> None:
    from vllm.v1.executor.abstract import Executor

    after(Executor, "__init__", _patch_executor)
