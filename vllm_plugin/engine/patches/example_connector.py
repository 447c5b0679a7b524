"""Give each packed format and block size a folder of its own under ExampleConnector's path.

Its files are named for their tokens alone, and it deals their rows out to pages of any size. The
path cannot be set in the config, which is made before the block size is chosen.
"""

import os
from functools import cache
from typing import Any

from vllm.config import VllmConfig

from ..connectors import names_in, packed_formats, page_name
from ..selection import selected
from . import after


def _set_apart(connector: Any, _: None) -> None:
    config = connector._vllm_config
    if selected(config) and packed_formats(config):
        folder = f"{page_name(config)}-block{connector._block_size}"
        connector._storage_path = os.path.join(connector._storage_path, folder)


@cache
def _patch() -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1.example_connector import ExampleConnector

    after(ExampleConnector, "__init__", _set_apart)


def apply(config: VllmConfig) -> None:
    if "ExampleConnector" in names_in(config):
        _patch()
