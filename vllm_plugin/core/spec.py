"""What stays the same about an attention layer from one step to the next."""

from dataclasses import dataclass, field

import torch

from . import settings

MAX_HEAD_SIZE = 512
MAX_HEADS = 1024
MAX_REQUESTS = 1 << 20
MAX_LENGTH = 1 << 24  # Keys of one request, and query tokens of one call.

DTYPE_NAMES = {
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8_e4m3",
    torch.float8_e5m2: "fp8_e5m2",
    torch.uint8: "nvfp4",
}
QUERY_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
QUANTISED_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2, torch.uint8)


def check_kv_dtype(name: str, kv_dtype: torch.dtype, dtype: torch.dtype) -> None:
    if kv_dtype in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz):
        raise ValueError(
            f"{name} is {kv_dtype}: the fnuz formats have another exponent bias; "
            "use torch.float8_e4m3fn or torch.float8_e5m2"
        )
    if kv_dtype != dtype and kv_dtype not in QUANTISED_DTYPES:
        raise ValueError(
            f"{name} is {kv_dtype}; allowed are {dtype}, torch.float8_e4m3fn, "
            "torch.float8_e5m2 and torch.uint8 (NVFP4)"
        )


def dtype_entry(dtype: torch.dtype, kv_dtype: torch.dtype) -> str:
    """The pair as QUIRE_DTYPES spells it: `bf16`, or `bf16:nvfp4`."""
    return ":".join(DTYPE_NAMES[each] for each in dict.fromkeys((dtype, kv_dtype)))


@dataclass(frozen=True, kw_only=True)
class AttentionSpec:
    """The shape and mask of a layer. Layers with equal specs can share a plan."""

    num_heads: int
    num_kv_heads: int
    head_size: int
    head_size_v: int
    dtype: torch.dtype  # Of the queries and the output.
    kv_dtype: torch.dtype  # torch.uint8 stands for NVFP4.
    block_size: int | None  # None: keys and values are not paged.
    causal: bool = True
    window: tuple[int, int] = (-1, -1)  # Keys visible to the left and right; -1 is all.
    sinks: bool = False
    lse: bool = False
    batch_invariant: bool = field(default_factory=lambda: settings.switch("VLLM_BATCH_INVARIANT"))

    def __post_init__(self) -> None:
        if not 1 <= self.num_kv_heads <= self.num_heads <= MAX_HEADS or (
            self.num_heads % self.num_kv_heads
        ):
            raise ValueError(
                f"{self.num_heads} query heads over {self.num_kv_heads} KV heads: query heads "
                f"must be a multiple of KV heads, from 1 to {MAX_HEADS}"
            )
        if self.dtype not in QUERY_DTYPES:
            raise ValueError(f"dtype is {self.dtype}; allowed are {QUERY_DTYPES}")
        check_kv_dtype("kv_dtype", self.kv_dtype, self.dtype)
        # Rows are copied 16 bytes at a time, and NVFP4's scales 4 at a time.
        step = 64 if self.kv_dtype == torch.uint8 else max(8, 16 // self.kv_dtype.itemsize)
        for name, size in (("head_size", self.head_size), ("head_size_v", self.head_size_v)):
            if not 0 < size <= MAX_HEAD_SIZE or size % step:
                raise ValueError(
                    f"{name} is {size}; with {DTYPE_NAMES[self.kv_dtype]} keys it must be a "
                    f"multiple of {step}, up to {MAX_HEAD_SIZE}"
                )
        if self.block_size is not None and (self.block_size <= 0 or self.block_size % 16):
            raise ValueError(f"block_size is {self.block_size}; it must be a multiple of 16")
        if len(self.window) != 2 or min(self.window) < -1:
            raise ValueError(f"window is {self.window}; it must be two numbers, each -1 or more")

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.num_heads // self.num_kv_heads

    @property
    def reach(self) -> tuple[int, int]:
        """How far a query sees to the left and right, with MAX_LENGTH for no limit."""
        left, right = (MAX_LENGTH if side < 0 else min(side, MAX_LENGTH) for side in self.window)
        return left, 0 if self.causal else right
