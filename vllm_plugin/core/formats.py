"""What Quire knows about each way to store keys and values. The build needs no torch for it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Format:
    name: str  # As QUIRE_DTYPES and the compiled module spell it.
    cxx_type: str  # In csrc/. Empty if no kernel takes it.
    torch_dtype: str  # Of the tensor that holds it.
    element_bytes: int
    head_step: int  # Rows are copied 16 bytes at a time, and block scales 4 at a time.
    quantised: bool = False  # Otherwise it is also the queries' dtype, and takes no descale.
    packing: int = 1  # Values in a stored element.
    scale_block: int = 0  # Values that share a scale byte; 0 without block scales.

    def data_width(self, head_size: int) -> int:
        """Stored elements of one token and head."""
        return head_size // self.packing

    def scale_width(self, head_size: int) -> int:
        """Scale bytes of one token and head."""
        return head_size // self.scale_block if self.scale_block else 0

    def row_bytes(self, head_size: int) -> int:
        """What one token and head takes, of keys or of values."""
        return self.data_width(head_size) * self.element_bytes + self.scale_width(head_size)


BF16 = Format("bf16", "Bf16", "bfloat16", 2, head_step=8)
FP16 = Format("fp16", "Fp16", "float16", 2, head_step=8)
FP32 = Format("fp32", "", "float32", 4, head_step=8)
E4M3 = Format("fp8_e4m3", "E4m3", "float8_e4m3fn", 1, head_step=16, quantised=True)
E5M2 = Format("fp8_e5m2", "E5m2", "float8_e5m2", 1, head_step=16, quantised=True)
NVFP4 = Format(
    "nvfp4", "Nvfp4", "uint8", 1, head_step=64, quantised=True, packing=2, scale_block=16
)

FORMATS = {each.name: each for each in (BF16, FP16, FP32, E4M3, E5M2, NVFP4)}
