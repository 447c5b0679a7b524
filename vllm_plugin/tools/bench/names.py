"""The names of the contenders and of the groups, as options and results files have them."""

QUIRE, FA3, FA4, CASCADE = "Quire", "FA3", "FA4", "Cascade"
FLASHINFER, XQA, TRITON = "FlashInfer", "XQA", "Triton"
PEERS = (FA3, FA4, CASCADE, FLASHINFER, XQA, TRITON)
BEST_FA = "Best FA"  # On each row, the faster of FA3 and FA4, or the one that ran.

HEAD512 = "head512"
GROUPS = (
    "shared",
    "short",
    "long",
    "spec",
    "wide",
    HEAD512,
    "prefill",
    "mixed",
    "fp8",
    "nvfp4",
    "anchored",
)
OVERHEADS = "overheads"  # The group of what a step pays beside attention.
