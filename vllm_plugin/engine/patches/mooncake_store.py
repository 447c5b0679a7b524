"""Set Quire's keys apart in a Mooncake Store, where another's pages would be misread.

The store's keys name neither a layout nor a format, and it asks the backend for nothing. The
setting for a prefix holds one, and stays the user's; "auto" is resolved only here.
"""

from functools import cache, wraps

from vllm.config import VllmConfig, get_current_vllm_config

from ..connectors import mooncake_prefix, names_in
from ..selection import selected


@cache
def _patch() -> None:
    from vllm.distributed.kv_transfer.kv_connector.v1.mooncake_store import worker

    resolve = worker._resolve_cache_prefix

    @wraps(resolve)
    def _resolve_cache_prefix(vllm_config: VllmConfig) -> str:
        users, store = resolve(vllm_config), vllm_config.kv_transfer_config
        if store is None or not selected(vllm_config):
            return users
        # Within a MultiConnector, the argument lacks the others, which may decide the layout.
        return "@".join(filter(None, (users, mooncake_prefix(get_current_vllm_config(), store))))

    worker._resolve_cache_prefix = _resolve_cache_prefix


def apply(config: VllmConfig) -> None:
    if "MooncakeStoreConnector" in names_in(config):
        _patch()
