"""Models that check the backend against a list of vLLM's own, which no plugin can add to, and
that need nothing that Quire lacks. Each is patched only when it is to be served."""

import sys
from functools import cache
from typing import Any

from vllm.config import VllmConfig

from .. import after
from . import rnj1, unlimited_ocr, whisper_causal


@cache
def before_configuring() -> None:
    from vllm.engine.arg_utils import EngineArgs

    def patch(args: Any, model: Any) -> None:
        if model.architecture == "UnlimitedOCRForCausalLM":
            unlimited_ocr.apply()

    after(EngineArgs, "create_model_config", patch)


def before_building(config: VllmConfig) -> None:
    from vllm.model_executor.model_loader import get_model_cls

    get_model_cls(config.model_config)  # It imports the modules that the model is made from.
    for name, apply in (("rnj1", rnj1.apply), ("whisper_causal", whisper_causal.apply)):
        if module := sys.modules.get(f"vllm.model_executor.models.{name}"):
            apply(module)
