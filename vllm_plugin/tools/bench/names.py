"""The names of the contenders and of the groups, as options and results files have them."""

QUIRE, FA3, FA4, CASCADE = "Quire", "FA3", "FA4", "Cascade"
FLASHINFER, XQA, TRITON = "FlashInfer", "XQA", "Triton"
FLASHMLA, FA2, FA2_TORCH = "FlashMLA", "FA2", "FA2-torch"
PEERS = (FA2, FA2_TORCH, FA3, FA4, CASCADE, FLASHINFER, XQA, TRITON, FLASHMLA)
BEST_FA, BEST_MLA = "Best FA", "Best MLA"
BEST_OF = {BEST_FA: (FA3, FA4), BEST_MLA: (FA3, FLASHMLA)}  # On each row, the faster that ran.

HEAD512, SKIM, SKIM_PREFILL = "head512", "skim", "skim-prefill"
MLA, MLA_SHARED, SPARSE = LATENT_GROUPS = ("mla", "mla-shared", "sparse")
GROUPS = (
    "shared",
    "short",
    "long",
    "few",
    "spec",
    "wide",
    HEAD512,
    "prefill",
    "prefill-anchored",
    "prefill-skim",
    "long-prompts",
    "mixed",
    "fp8",
    "nvfp4",
    "anchored",
    "fp8-skim",
    SKIM,
    SKIM_PREFILL,
    *LATENT_GROUPS,
)
OVERHEADS = "overheads"  # The group of what a step pays beside attention.
