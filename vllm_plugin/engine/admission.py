"""Three of vLLM's models check the backend against a list, and need nothing that Quire lacks."""

import sys
from functools import cache, wraps
from importlib import import_module
from typing import Any

from vllm.config import VllmConfig
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from . import NAME

_MODELS = "vllm.model_executor.models"


@cache
def before_configuring() -> None:
    """Unlimited-OCR lists the backends that have R-SWA. For Triton's it changes no setting."""
    rules = import_module(f"{_MODELS}.config").UnlimitedOCRForCausalLMConfig
    verify = rules.verify_and_update_config

    @wraps(verify)
    def verify_and_update_config(vllm_config: Any) -> None:
        attention = vllm_config.attention_config
        chosen = attention.backend
        # Its successor has kernels of its own, and keeps its refusal.
        successor = getattr(vllm_config.model_config.hf_text_config, "unlimited_ocr2", False)
        if getattr(chosen, "name", None) != NAME or successor:
            verify(vllm_config)
            return
        attention.backend = AttentionBackendEnum.TRITON_ATTN
        try:
            verify(vllm_config)
        finally:
            attention.backend = chosen

    rules.verify_and_update_config = staticmethod(verify_and_update_config)


def before_building(config: VllmConfig) -> None:
    from vllm.model_executor.model_loader import get_model_cls

    get_model_cls(config.model_config)  # It imports the modules that the model is made from.
    for name, admit in (("rnj1", _admit_chunks), ("whisper_causal", _admit_pooling)):
        if module := sys.modules.get(f"{_MODELS}.{name}"):
            admit(module)


@cache
def _admit_chunks(rnj1: Any) -> None:
    """`Attention` takes `chunk_lookback` only for Triton's backend, so it is set afterwards."""
    attention = rnj1.Attention

    def make(*args: Any, chunk_lookback: int = -1, **kwargs: Any) -> Any:
        layer = attention(*args, **kwargs)
        if chunk_lookback >= 0:
            if not hasattr(layer.impl, "chunk_lookback"):
                raise ValueError(f"{layer.attn_backend.get_name()} has no chunks with a lookback")
            layer.impl.chunk_lookback = chunk_lookback
        return layer

    rnj1.Attention = make


@cache
def _admit_pooling(whisper: Any) -> None:
    """The module uses this name only in `issubclass`, which takes nested tuples."""
    from .backend import QuireBackend

    whisper.CPUAttentionBackend = whisper.CPUAttentionBackend, QuireBackend
