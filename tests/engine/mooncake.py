"""Stands in for Mooncake's client, with a dictionary, so that vLLM's own connector runs."""

import ctypes
import sys
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock


class Store:
    def __init__(self):
        self.objects = {}

    def setup(self, *args, **kwargs):
        return 0

    register_buffer = unregister_buffer = close = setup

    def batch_is_exist(self, keys):
        return [int(key in self.objects) for key in keys]

    def batch_put_from_multi_buffers(self, keys, addresses, sizes, config):
        for key, *runs in zip(keys, addresses, sizes, strict=True):
            self.objects.setdefault(key, b"".join(map(ctypes.string_at, *runs)))
        return [0] * len(keys)

    def batch_get_into_multi_buffers(self, keys, addresses, sizes):
        for key, *runs in zip(keys, addresses, sizes, strict=True):
            rest = self.objects[key]
            for address, size in zip(*runs, strict=True):
                part, rest = rest[:size], rest[size:]
                ctypes.memmove(address, part, len(part))
        return [len(self.objects[key]) for key in keys]


@contextmanager
def installed():
    """Engines in this block share one store."""
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store.worker import LookupKeyClient

    store, connect = Store(), LookupKeyClient.__init__

    def connect_and_close_later(lookups, config):  # Collected while open, it blocks for ever.
        config.kv_transfer_config.kv_connector_extra_config["lookup_timeout_s"] = 60
        connect(lookups, config)
        stack.callback(lookups.close)

    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())  # Short enough for a socket.
        Path(folder, "config").write_text("{}")
        variables = dict(MOONCAKE_CONFIG_PATH=f"{folder}/config", VLLM_RPC_BASE_PATH=folder)
        stack.enter_context(mock.patch.dict("os.environ", variables, PYTHONHASHSEED="0"))
        stack.enter_context(mock.patch("torch.cuda.Event"))
        stack.enter_context(mock.patch.object(LookupKeyClient, "__init__", connect_and_close_later))
        sys.modules["mooncake.store"] = SimpleNamespace(
            MooncakeDistributedStore=lambda: store, ReplicateConfig=SimpleNamespace
        )
        stack.callback(sys.modules.pop, "mooncake.store")
        yield
