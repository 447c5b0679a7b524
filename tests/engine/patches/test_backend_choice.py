"""Which of Quire's backends a GPU gives a layer."""

import pytest
import torch

from vllm_plugin import engine


def chosen_on(kind, name, **needs):
    from vllm.platforms.interface import Platform, PlatformEnum
    from vllm.v1.attention.backends.registry import AttentionBackendEnum
    from vllm.v1.attention.selector import AttentionSelectorConfig

    from vllm_plugin.engine.patches import backend_choice

    class Gpu(Platform):  # vLLM's own imports only on such a machine.
        _enum = PlatformEnum[kind]

        @classmethod
        def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
            return "its own"

    engine.register()
    backend_choice.apply(platform := Gpu())
    layer = AttentionSelectorConfig(128, torch.float32, "auto", 64, **needs)
    backend = AttentionBackendEnum[name]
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
