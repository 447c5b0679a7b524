"""What a dry run of the engine found."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from ...core.spec import AttentionSpec
from ..auto import Choice


class MaskSpec(AttentionSpec):
    """Of a mask's ranges. It is never planned for a single query, so it needs no decode kernel."""


@dataclass(frozen=True)
class Report:
    layers: list[AttentionSpec] = field(default_factory=list)  # Quire's distinct ones, on a rank.
    served: int = 0  # Of the attention layers, a drafter's included.
    total: int = 0
    refusal: str = ""  # Empty if the engine starts.
    assumes: str = ""  # Empty on a GPU.
    only_quire: str = ""  # Why vLLM's default backend cannot serve the model. Empty if it may.
    rather_default: str = ""  # Why that should, whichever kernels Quire has.

    def auto(self, gaps: Sequence[str]) -> Choice:
        """What QUIRE_AUTO chooses, on a build with these gaps."""
        if self.only_quire:
            return Choice(True, self.only_quire)
        if reason := self.rather_default or self.refusal or "; ".join(gaps):
            return Choice(False, reason)
        return Choice(True, "its kernels cover every attention layer")

    def raise_refusal(self, model: str) -> None:
        if self.refusal:
            message = f"vLLM would refuse to serve {model} with Quire: {self.refusal}"
            raise ValueError(f"{message}\n{self.assumes}".strip())
