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
    bits: tuple[float, float] | None = (
        None  # Of a key's and a value's numbers, if not an element's.
    )
    scale_block: int = 0  # Values that share a scale byte; 0 without block scales.
    max_scale_byte: int = 0  # The largest that the writers make.
    anchored: bool = False  # Whether keys are stored against their page's first.
    latent: bool = False  # Whether only a latent cache may have it.

    def data_width(self, head_size: int, side: int) -> int:
        """Stored elements of one token and head. `side` is 0 for keys and 1 for values."""
        return int(head_size * self.bits[side] // 8) if self.bits else head_size

    def head_size(self, data_width: int, side: int) -> int:
        return int(data_width * 8 // self.bits[side]) if self.bits else data_width

    def scale_width(self, head_size: int) -> int:
        """Scale bytes of one token and head."""
        return head_size // self.scale_block if self.scale_block else 0

    def row_bytes(self, head_size: int, side: int = 0) -> int:
        """What one token and head takes, of keys or of values."""
        return self.data_width(head_size, side) * self.element_bytes + self.scale_width(head_size)

    def token_bytes(self, head_size: int, head_size_v: int, block_size: int) -> int:
        """A token's part of one head's page: key, value, and its part of any anchor, rounded up."""
        anchor = -(-2 * head_size // block_size) if self.anchored else 0
        return self.row_bytes(head_size, 0) + self.row_bytes(head_size_v, 1) + anchor


BF16 = Format("bf16", "Bf16", "bfloat16", 2, head_step=8)
FP16 = Format("fp16", "Fp16", "float16", 2, head_step=8)
FP32 = Format("fp32", "", "float32", 4, head_step=8)
E4M3 = Format("fp8_e4m3", "E4m3", "float8_e4m3fn", 1, head_step=16, quantised=True)
E5M2 = Format("fp8_e5m2", "E5m2", "float8_e5m2", 1, head_step=16, quantised=True)
NVFP4 = Format(
    *("nvfp4", "Nvfp4", "uint8", 1),
    head_step=64,
    quantised=True,
    bits=(4, 4),
    scale_block=16,
    max_scale_byte=0x7E,  # 448. To torch, 0x7F is NaN and bit 7 is a sign.
)
ANCHORED = Format(
    *("anchored", "Anchored", "int8", 1),
    head_step=64,
    quantised=True,
    bits=(6, 4),
    scale_block=16,
    max_scale_byte=0xE2,  # 10,240, so that every value is within float16.
    anchored=True,
)

# A key is bfloat16. A value is E4M3 codes, and then a float32 scale for each 128 of them.
DS_MLA = Format(
    *("fp8_ds_mla", "DsMla", "uint8", 1), head_step=64, quantised=True, bits=(16, 8.25), latent=True
)

FORMATS = {each.name: each for each in (BF16, FP16, FP32, E4M3, E5M2, NVFP4, ANCHORED, DS_MLA)}
