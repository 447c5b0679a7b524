"""Which of Quire's backends a GPU gives a layer."""

from typing import get_args
from unittest import mock

import pytest
import torch

from vllm_plugin import engine


def chosen_on(kind, name, cache="auto", deep_gemm=True, **needs):
    from vllm.platforms.interface import Platform, PlatformEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from vllm_plugin.engine.patches import backend_choice

    class Gpu(Platform):  # vLLM's own imports only on such a machine.
        _enum = PlatformEnum[kind]

        @classmethod
        def support_deep_gemm(cls):
            return deep_gemm

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            return "its own"

    engine.register()
    backend_choice.apply(platform := Gpu())
    layer = AttentionSelectorConfig(128, torch.float32, cache, 64, **needs)
    backend = AttentionBackendEnum[name]
    with mock.patch("vllm_plugin.engine.latent.sparse.current_platform", platform):
        return platform.get_attn_backend_cls(backend, attn_selector_config=layer, num_heads=None)


def test_xpu_gives_quire_the_layers_that_select_it(on_cpu):
    assert on_cpu(chosen_on, "XPU", "QUIRE").endswith("QuireBackend")
    assert on_cpu(chosen_on, "XPU", "TRITON_ATTN") == "its own"
    with pytest.raises(ValueError, match="sparse"):
        on_cpu(chosen_on, "XPU", "QUIRE", use_sparse=True)


def test_a_gpu_gives_latent_layers_their_own_backends(on_cpu):
    assert on_cpu(chosen_on, "CUDA", "QUIRE", use_mla=True).endswith("QuireDenseBackend")
    sparse = on_cpu(chosen_on, "CUDA", "QUIRE", use_mla=True, use_sparse=True)
    assert sparse.endswith("QuireSparseBackend")
    assert on_cpu(chosen_on, "CUDA", "FLASHMLA", use_mla=True) == "its own"
    with pytest.raises(ValueError, match="sliding window"):
        on_cpu(chosen_on, "CUDA", "QUIRE", use_mla=True, has_sliding_window=True)


def test_sparse_layers_are_refused_where_their_indexer_cannot_run(on_cpu):
    """As on compute capability 8.0, 8.6 and 8.9."""
    latent = dict(deep_gemm=False, use_mla=True)
    assert on_cpu(chosen_on, "CUDA", "QUIRE", **latent).endswith("QuireDenseBackend")
    with pytest.raises(ValueError, match=r"indexer.* needs DeepGEMM"):
        on_cpu(chosen_on, "CUDA", "QUIRE", use_sparse=True, **latent)


def refusals_by_cache(**needs):
    from vllm.config.cache import CacheDType

    found = {}
    for cache in get_args(CacheDType):
        try:
            chosen_on("CUDA", "QUIRE", cache, **needs)
        except ValueError as error:
            found[cache] = str(error)
    return found


@pytest.mark.parametrize("latent", [False, True])
def test_a_refused_cache_dtype_is_named_with_those_that_serve(on_cpu, latent):
    refused = on_cpu(refusals_by_cache, use_mla=latent)
    assert "fp8_per_token_head" in refused and ("nvfp4" in refused) == latent
    for cache, message in refused.items():
        offered = message.partition(f"--kv-cache-dtype {cache}, use one of ")[2].split(", ")
        assert "fp8" in offered and refused.keys().isdisjoint(offered)
