"""What KV connectors may do with Quire's pages.

They reorder, join and split a page as rows of (token, head). A page that is such rows gets the
layout that vLLM's own backends would. A packed page may only be moved whole, or cut by KV head.
"""

from collections.abc import Iterator

from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.distributed.kv_transfer.kv_connector.utils import get_kv_connector_cache_layout
from vllm.v1.kv_cache_layout import KVCacheLayout

from ..core.formats import ANCHORED, SKIM, VLLM_FORMATS, Format

# These copy a packed page's bytes as they lie, or leave them alone.
_ANY_LAYOUT = {
    "DecodeBenchConnector",
    "ExampleHiddenStatesConnector",
    "OffloadingConnector",
    "PrefillBenchConnector",
    "SimpleCPUOffloadConnector",
    "UMBPStoreConnector",
}
# These follow the strides, which say where a packed page's heads are only if it is head-major.
_HEAD_MAJOR = {
    "ExampleConnector",
    "HF3FSKVConnector",
    "MooncakeConnector",
    "MooncakePullConnector",
    "MooncakeStoreConnector",
    "MoRIIOConnector",
    "NixlConnector",
    "NixlPullConnector",
    "NixlPushConnector",
}


def _connectors(transfer: KVTransferConfig | None) -> Iterator[KVTransferConfig]:
    if transfer is None or transfer.kv_connector is None:
        return
    if transfer.kv_connector != "MultiConnector":
        yield transfer
        return
    for child in transfer.get_from_extra_config("connectors", []):
        yield from _connectors(KVTransferConfig(**child))


def names_in(config: VllmConfig) -> set[str | None]:
    return {each.kv_connector for each in _connectors(config.kv_transfer_config)}


def _cache_dtypes(config: VllmConfig) -> list[str]:
    """The model's and the drafter's. From the config, so that all pipeline stages agree."""
    cache, drafter = config.cache_config, getattr(config.speculative_config, "kv_cache_dtype", None)
    names = filter(None, (cache.cache_dtype, cache.sliding_window_cache_dtype, drafter))
    own = str(config.model_config.dtype).removeprefix("torch.")
    return [own if name == "auto" else name for name in names]


def packed_formats(config: VllmConfig) -> list[Format]:
    formats = map(VLLM_FORMATS.get, _cache_dtypes(config))
    return [format for format in formats if format and not format.rows]


def layouts(config: VllmConfig | None) -> tuple[KVCacheLayout, ...] | None:
    """Those that Quire may have, the best first. None leaves the choice to vLLM."""
    # A head's part of a page is then one run of bytes, which the kernels read faster.
    fastest = tuple(sorted(KVCacheLayout, key=lambda layout: layout != KVCacheLayout.LBHNC))
    if config is None or not (names := names_in(config)):
        return fastest
    if not packed_formats(config):
        return None
    return tuple(each for each in fastest if each.is_block_contiguous or names <= _ANY_LAYOUT)


def _shards_its_store(transfer: KVTransferConfig) -> str | None:
    """The setting with which Mooncake Store cuts pages, and names their layout in its keys."""
    settings = transfer.kv_connector_extra_config
    if settings.get("enable_store_tp_lcm") is True:
        return "enable_store_tp_lcm"
    return None if settings.get("store_tp_size") is None else "store_tp_size"


def _misreads(config: VllmConfig, transfer: KVTransferConfig, format: Format) -> Iterator[str]:
    """The settings of one connector that take a packed page for rows."""
    name, settings = transfer.kv_connector, transfer.kv_connector_extra_config
    if name not in _ANY_LAYOUT | _HEAD_MAJOR or transfer.kv_connector_module_path:
        yield f"the KV connector {name}"
    if name == "OffloadingConnector" and settings.get("canonical_layout"):
        yield f"{name}'s canonical_layout"
    if name == "MooncakeStoreConnector":
        if settings.get("store_chunk_size"):
            yield f"{name}'s store_chunk_size"
        if setting := _shards_its_store(transfer):
            if config.cache_config.prefix_match_unit:  # That becomes the size of a chunk.
                yield f"{name}'s {setting} with --prefix-match-unit"
            if format.head_slots > 1:  # It takes them for heads.
                yield f"{name}'s {setting}"


def check_packed_pages_stay_whole(config: VllmConfig) -> None:
    transfer = config.kv_transfer_config
    # vLLM tells a layer's format only by its dtype, and these have the same.
    if names_in(config) and {ANCHORED, SKIM} <= set(packed_formats(config)):
        raise ValueError(
            "a KV connector cannot tell anchored pages from skim pages in one engine: "
            "give all layers one of the two"
        )
    for format in packed_formats(config):
        causes = [x for each in _connectors(transfer) for x in _misreads(config, each, format)]
        if transfer and transfer.enable_kv_checksum:  # vLLM skips such pages, or some live bytes.
            causes.append("enable_kv_checksum")
        if causes:
            raise ValueError(
                f"Quire cannot serve --kv-cache-dtype {format.name} with {causes[0]}, which may "
                "take a page for rows of tokens and heads: leave that out, or use "
                "--kv-cache-dtype fp8 or auto"
            )


def page_name(config: VllmConfig) -> str:
    """For a store whose keys do not say what its pages are."""
    cache = config.cache_config
    return "-".join(("quire", *_cache_dtypes(config), str(cache.kv_cache_layout)))


def mooncake_prefix(config: VllmConfig, store: KVTransferConfig) -> str:
    """What sets Quire's keys apart in a Mooncake Store. Empty where they may be vLLM's own.

    Those do not name a layout. Under them, the default backend stores token-major pages and Quire
    0.2 head-major ones, which no reader can tell apart.
    """
    model, cache, sharded = config.model_config, config.cache_config, _shards_its_store(store)
    models = model, getattr(config.speculative_config, "draft_model_config", None) or model
    one_layout = (
        sharded
        or envs.VLLM_KV_CACHE_LAYOUT
        or get_kv_connector_cache_layout(config)
        or all(each.use_mla for each in models)  # With one head, the two are the same.
    )
    # The default backend for a sparse model takes these names to mean fp8_ds_mla.
    sparse = hasattr(model.hf_text_config, "index_topk")
    own_format = packed_formats(config) or (sparse and cache.cache_dtype in ("fp8", "fp8_e4m3"))
    if one_layout and not own_format:
        return ""
    sizes = f"-block{cache.block_size}-tp{config.parallel_config.tensor_parallel_size}"
    return page_name(config) + ("" if sharded else sizes)
