"""Which drafters Quire serves."""

from vllm.config import SpeculativeConfig, VllmConfig
from vllm.v1.worker.gpu.spec_decode.dflash.config import DFlashSpeculatorConfig
from vllm.v1.worker.gpu.spec_decode.single_forward.config import SingleForwardSpeculatorConfig

from . import NAME
from .selection import is_quire


def _is_beam(speculation: SpeculativeConfig) -> bool:
    """DFlash2's drafter for Beam writes pages itself, and asserts that they are vLLM's own."""
    drafter = speculation.draft_model_config
    return drafter is not None and "DFlash2BeamDraftModel" in drafter.architectures


def choose_backend(config: VllmConfig) -> None:
    """Other drafters inherit the model's backend. DFlash and its kin would get vLLM's default."""
    speculation, backend = config.speculative_config, config.attention_config.backend
    if speculation is None or speculation.attention_backend is not None or not is_quire(backend):
        return
    dflash = isinstance(speculation.speculator_config, DFlashSpeculatorConfig)
    if dflash and not _is_beam(speculation):
        speculation.attention_backend = backend


def check(config: VllmConfig) -> None:
    if (speculation := config.speculative_config) is None:
        return
    if _is_beam(speculation) and is_quire(speculation.attention_backend):
        raise ValueError(
            "DFlash2's drafter for Beam needs FLASH_ATTN or FLASHINFER: leave "
            f"attention_backend={NAME} out of --speculative-config"
        )
    if isinstance(speculation.speculator_config, SingleForwardSpeculatorConfig):
        raise ValueError(
            f"ZAYA's {speculation.method} drafting reads FLASH_ATTN's own metadata: select that "
            "backend, or leave out --speculative-config"
        )
