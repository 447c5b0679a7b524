"""The ways to store keys and values, a module for each. They take torch from deferred.py."""

from .anchored import Anchored
from .base import Format as Format
from .ds_mla import DsMla
from .fp8 import E4m3, E5m2
from .native import Bf16, Fp16, Fp32
from .nvfp4 import Nvfp4
from .skim import Skim

BF16, FP16, FP32, E4M3, E5M2 = Bf16(), Fp16(), Fp32(), E4m3(), E5m2()
NVFP4, ANCHORED, SKIM, DS_MLA = Nvfp4(), Anchored(), Skim(), DsMla()

# A dtype alone means the first format here that has it.
FORMATS = {
    each.name: each for each in (BF16, FP16, FP32, E4M3, E5M2, NVFP4, ANCHORED, SKIM, DS_MLA)
}
CUSTOM_FORMATS = {name: each for name, each in FORMATS.items() if each.custom}
VLLM_FORMATS = {name: f for f in FORMATS.values() for name in f.vllm_names} | CUSTOM_FORMATS
