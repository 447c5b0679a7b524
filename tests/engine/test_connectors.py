"""Pages that a connector moves are read rightly, or the setting is refused before any is read."""

from unittest import mock

import pytest
import torch

from vllm_plugin.core.formats import VLLM_FORMATS

from . import jobs, models, mooncake

PROMPTS = models.prompts(150)
STORE = "MooncakeStoreConnector"
PACKED = [name for name, format in VLLM_FORMATS.items() if not format.rows]


def transfer(connector, permute=False, checksum=False, **settings):
    config = dict(kv_connector=connector, kv_role="kv_both", kv_connector_extra_config=settings)
    return config | dict(enable_permute_local_kv=permute, enable_kv_checksum=checksum)


def named(layout):
    return dict(variables={"VLLM_KV_CACHE_LAYOUT": layout})


def in_turn(model, connector, replicas):
    """Each replica answers the same prompt, and then stores its pages."""
    runs = []
    for options in replicas:
        options = dict(kv_transfer_config=dict(connector)) | options
        runs.append(jobs.generate(model, PROMPTS, tokens=6, **options))
    return runs


def on_one_store(model, connector, *replicas):
    with mooncake.installed():
        return in_turn(model, connector, replicas)


def moved(runs):
    return [run.rounds[0][0].cached for run in runs]


def assert_answers_as(run, alone):
    (result,), (expected,) = run.rounds[0], alone.rounds[0]
    assert result.tokens == expected.tokens
    assert result.logprobs == pytest.approx(expected.logprobs, abs=0.02)


# With a layout named, Quire's keys and pages are those of any backend that has the layout.
DEFAULT_BACKEND, RELEASE_0_2 = named("LBNHC"), named("LBHNC")


@pytest.mark.parametrize("other", [DEFAULT_BACKEND, RELEASE_0_2], ids=["default", "0.2"])
def test_a_shared_store_gives_no_page_of_unknown_layout(on_cpu, saved, other):
    folder, model = saved("llama")
    runs = on_cpu(on_one_store, folder, transfer(STORE), other, {}, {})
    for run in runs:
        models.assert_greedy(model, PROMPTS, run.rounds[0])
    assert moved(runs) == [0, 0, 128]


def test_pages_are_the_default_backends_where_keys_name_the_layout(on_cpu, saved):
    replicas = (dict(kv_cache_dtype="fp8") | each for each in (DEFAULT_BACKEND, {}))
    sharded = transfer(STORE, store_tp_size=2)
    runs = on_cpu(on_one_store, saved("llama")[0], sharded, *replicas)
    assert moved(runs) == [0, 128]
    assert_answers_as(runs[1], runs[0])


@pytest.mark.parametrize("settings", [{}, dict(store_tp_size=2)], ids=["whole", "by-head"])
def test_a_store_keeps_formats_apart(on_cpu, saved, settings):
    plain, packed = (
        dict(kv_cache_dtype=x, block_size=64) | RELEASE_0_2 for x in ("auto", "anchored")
    )
    store = transfer(STORE, **settings)
    runs = on_cpu(on_one_store, saved("llama")[0], store, plain, packed, packed)
    assert moved(runs) == [0, 0, 128]
    assert_answers_as(runs[2], runs[1])


@pytest.mark.parametrize("cache", PACKED)
def test_files_of_packed_pages_are_read_only_at_their_block_size(on_cpu, saved, tmp_path, cache):
    files = transfer("ExampleConnector", shared_storage_path=str(tmp_path))
    replicas = [dict(kv_cache_dtype=cache, block_size=size) for size in (64, 128, 64)]
    runs = on_cpu(in_turn, saved("llama")[0], files, replicas)
    assert moved(runs) == [0, 0, 128]
    assert_answers_as(runs[2], runs[0])


def test_packed_pages_of_window_and_full_layers_come_back_from_a_store(on_cpu, saved):
    replicas = 2 * [dict(kv_cache_dtype="anchored")]
    runs = on_cpu(on_one_store, saved("granite-sinks")[0], transfer(STORE), *replicas)
    assert moved(runs) == [0, 128]
    assert_answers_as(runs[1], runs[0])


def config_of(model, connector, cache, **options):
    from vllm import EngineArgs
    from vllm.config import KVTransferConfig

    config = EngineArgs(str(model), **jobs.DEFAULTS, kv_cache_dtype=cache, **options)
    config = config.create_engine_config()
    config.kv_transfer_config = connector and KVTransferConfig(**connector)
    return config


def prefix_in_store(model, connector, cache):
    from vllm.config import KVTransferConfig

    from vllm_plugin.engine.connectors import mooncake_prefix

    return mooncake_prefix(config_of(model, connector, cache), KVTransferConfig(**transfer(STORE)))


def test_keys_are_vllms_own_where_no_page_can_be_misread(on_cpu, saved):
    both = transfer("MultiConnector", connectors=[transfer("NixlConnector"), transfer(STORE)])
    assert not on_cpu(prefix_in_store, saved("llama")[0], both, "auto")
    assert "anchored" in on_cpu(prefix_in_store, saved("llama")[0], both, "anchored")
    assert not on_cpu(prefix_in_store, saved("deepseek")[0], transfer(STORE), "fp8")
    assert "fp8" in on_cpu(prefix_in_store, saved("glm-sparse")[0], transfer(STORE), "fp8")


def resolved_layouts(model, connector, cache, variables=()):
    """Quire's, and that of a backend with no preference, as FLASH_ATTN is."""
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backend import AttentionBackend
    from vllm.v1.attention.backends import utils

    from vllm_plugin.engine.backend import QuireBackend

    config, found = config_of(model, connector, cache), []
    with set_current_vllm_config(config), mock.patch.dict("os.environ", variables):
        for backend in (QuireBackend, AttentionBackend):
            config.cache_config.kv_cache_layout = None
            names = [each.name for each in utils.get_supported_kv_cache_layouts([backend])]
            found.append(utils.resolve_kv_cache_layout(config, [names]).name)
    return found


@pytest.mark.parametrize("cache", ["auto", "fp8"])
@pytest.mark.parametrize("connector", [STORE, "SimpleCPUOffloadConnector", "NixlConnector"])
def test_with_a_connector_rows_lie_as_the_default_backends(on_cpu, saved, connector, cache):
    ours, theirs = on_cpu(resolved_layouts, saved("llama")[0], transfer(connector), cache)
    assert ours == theirs


def test_with_no_connector_pages_are_head_major(on_cpu, saved):
    assert on_cpu(resolved_layouts, saved("llama")[0], None, "auto") == ["LBHNC", "LBNHC"]


@pytest.mark.parametrize("cache", PACKED)
def test_packed_pages_are_token_major_only_for_connectors_that_copy_bytes(on_cpu, saved, cache):
    """NIXL would slice such a page's heads by its strides, or reorder it on arrival."""
    model, variables = saved("llama")[0], DEFAULT_BACKEND["variables"]
    nixl = transfer("NixlConnector", permute=True)
    with pytest.raises(ValueError, match="VLLM_KV_CACHE_LAYOUT=LBNHC"):
        on_cpu(resolved_layouts, model, nixl, cache, variables)
    assert on_cpu(resolved_layouts, model, nixl, cache)[0] == "LBHNC"
    offload = transfer("OffloadingConnector")
    assert on_cpu(resolved_layouts, model, offload, cache, variables)[0] == "LBNHC"


def refusal(model, connector, cache, **options):
    from vllm_plugin.engine.connectors import check_packed_pages_stay_whole

    try:
        check_packed_pages_stay_whole(config_of(model, connector, cache, **options))
    except ValueError as error:
        return str(error)


CHUNKS = transfer(STORE, store_tp_size=1, store_chunk_size=16)
REFUSED = {
    "store_chunk_size": (transfer("MultiConnector", connectors=[CHUNKS]), {}),
    "--prefix-match-unit": (transfer(STORE, store_tp_size=1), dict(prefix_match_unit=16)),
    "canonical_layout": (transfer("OffloadingConnector", canonical_layout=True), {}),
    "enable_kv_checksum": (transfer("NixlConnector", checksum=True), {}),
    "connector Theirs": (transfer("Theirs") | dict(kv_connector_module_path="theirs"), {}),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_setting_that_takes_pages_for_rows_is_refused_by_name(on_cpu, saved, cause):
    model, (connector, options) = saved("llama")[0], REFUSED[cause]
    for cache in PACKED:
        message = on_cpu(refusal, model, connector, cache, **options)
        assert cause in message and f"--kv-cache-dtype {cache}" in message
    assert on_cpu(refusal, model, connector, "fp8", **options) is None


def test_a_store_may_not_take_nvfp4s_slots_for_heads(on_cpu, saved):
    lcm = transfer(STORE, enable_store_tp_lcm=True, prefill_tp_sizes=[1, 2])
    assert "enable_store_tp_lcm" in on_cpu(refusal, saved("llama")[0], lcm, "nvfp4")


def test_an_engine_does_not_start_with_a_refused_setting(on_cpu, saved):
    with pytest.raises(ValueError, match=r"anchored with .* store_chunk_size"):
        on_cpu(on_one_store, saved("llama")[0], CHUNKS, dict(kv_cache_dtype="anchored"))


def refused_connectors(model):
    from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory

    names = KVConnectorFactory._registry
    return {name for name in names if refusal(model, transfer(name), "anchored")}


def test_of_vllms_connectors_only_these_are_refused_packed_pages(on_cpu, saved):
    """A connector that vLLM adds is refused, and fails this test, until it has been read."""
    expected = {
        "FlexKVConnectorV1",
        "HiSparseConnector",
        "LMCacheConnectorV1",
        "LMCacheMPConnector",
    }
    assert on_cpu(refused_connectors, saved("llama")[0]) == expected


def through_nixl(model, cache, sender, receiver):
    """Each side is its tensor parallelism and block size. Moves one page as NIXL's worker does, and
    returns whether the receivers then hold what they would have written themselves."""
    from vllm.config import set_current_vllm_config
    from vllm.distributed.kv_transfer.kv_connector import utils
    from vllm.v1.kv_cache_interface import AttentionSpec, get_kv_quant_mode

    from vllm_plugin import cache_views, write_kv_cache
    from vllm_plugin.engine.backend import QuireBackend

    keys, values = torch.randn(2, 128, 4, 64, generator=torch.Generator().manual_seed(0))
    dtype = getattr(torch, VLLM_FORMATS[cache].torch_dtype)
    sizes = dict(head_size=64, dtype=dtype, kv_quant_mode=get_kv_quant_mode(cache))

    def ranks(count, tokens):
        spec = AttentionSpec(block_size=tokens, num_kv_heads=4 // count, **sizes)
        spec, pages = QuireBackend.customize_spec(spec), []
        for k, v in zip(keys.chunk(count, 1), values.chunk(count, 1), strict=True):
            page = torch.zeros(1, spec.num_heads, tokens, spec.state_content_bytes, dtype=dtype)
            *data, scales = cache_views(cache, page, 64)
            write_kv_cache(k[:tokens], v[:tokens], *data, torch.arange(tokens), block_scales=scales)
            pages.append(page)
        return spec.slice_for_tp_transfer(utils.byte_view(page)), torch.stack(pages).flatten(1)

    with set_current_vllm_config(config_of(model, None, cache)):
        (theirs, sent), (ours, expected) = ranks(*sender), ranks(*receiver)
    if utils.view_block_size_ratio(ours, theirs) != 1:
        return "NIXL joins the pages as rows"
    received = torch.zeros_like(expected)
    for rank, page in enumerate(received):
        shards = utils.pair_shards(ours, receiver[0], rank, theirs, sender[0], receiving=True)
        for other, pairs in shards.items():
            for to, start, size in utils.contiguous_byte_ranges(pairs):
                page[to : to + size] = sent[other, start : start + size]
    return torch.equal(received, expected)


@pytest.mark.parametrize("cache", PACKED)
@pytest.mark.parametrize(("sender", "receiver"), [(1, 2), (4, 2), (2, 2)])
def test_packed_pages_cross_unlike_tensor_parallelism(on_cpu, saved, cache, sender, receiver):
    assert on_cpu(through_nixl, saved("llama")[0], cache, (sender, 64), (receiver, 64)) is True


@pytest.mark.parametrize("cache", PACKED)
def test_packed_pages_are_not_joined_into_larger_ones(on_cpu, saved, cache):
    with pytest.raises(NotImplementedError, match=f"{cache} pages of --block-size 128"):
        on_cpu(through_nixl, saved("llama")[0], cache, (1, 64), (1, 128))


def with_a_layer_of_its_own(model, **options):
    """As MiniMax-M3's sparse layers are, the first is made with a backend that the model names."""
    from vllm.model_executor.layers.attention import Attention
    from vllm.v1.attention.backend import AttentionBackend

    from vllm_plugin.engine.backend import QuireBackend

    class Own(QuireBackend):
        get_name = staticmethod(lambda: "OWN")
        customize_spec = AttentionBackend.customize_spec

    make = Attention.__init__

    def init(layer, *args, **kwargs):
        make(layer, *args, **kwargs)
        if ".0." in layer.layer_name:
            layer.attn_backend, layer.impl = Own, mock.Mock()

    with mock.patch.object(Attention, "__init__", init):
        return jobs.generate(model, **options)


def test_a_layer_with_its_own_backend_is_refused_a_format_of_quires(on_cpu, saved):
    with pytest.raises(ValueError, match=r"anchored, and the layer model.layers.0.* backend OWN"):
        on_cpu(with_a_layer_of_its_own, saved("llama")[0], kv_cache_dtype="anchored")
