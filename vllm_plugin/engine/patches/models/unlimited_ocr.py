"""Unlimited-OCR lists the backends that have R-SWA. For Triton's it changes no setting."""

from functools import cache, wraps
from logging import LogRecord
from typing import Any

from vllm.v1.attention.backends.registry import AttentionBackendEnum

from ...selection import is_quire


def _is_true(record: LogRecord) -> bool:
    return "TritonAttention" not in str(record.msg)


@cache
def apply() -> None:
    from vllm.model_executor.models import config

    rules: Any = config.UnlimitedOCRForCausalLMConfig
    verify = rules.verify_and_update_config

    @wraps(verify)
    def verify_and_update_config(vllm_config: Any) -> None:
        attention = vllm_config.attention_config
        chosen = attention.backend
        # Its successor has kernels of its own, and keeps its refusal.
        successor = getattr(vllm_config.model_config.hf_text_config, "unlimited_ocr2", False)
        if not is_quire(chosen) or successor:
            verify(vllm_config)
            return
        attention.backend = AttentionBackendEnum.TRITON_ATTN
        config.logger.addFilter(_is_true)
        try:
            verify(vllm_config)
        finally:
            attention.backend = chosen
            config.logger.removeFilter(_is_true)

    rules.verify_and_update_config = staticmethod(verify_and_update_config)
