"""What a dry run of the engine found."""

from dataclasses import dataclass, field

from ...core.spec import AttentionSpec


class MaskSpec(AttentionSpec):
    """Of a mask's ranges. It is never planned for a single query, so it needs no decode kernel."""


@dataclass(frozen=True)
class Report:
    layers: list[AttentionSpec] = field(default_factory=list)  # Quire's distinct ones, on a rank.
    served: int = 0  # Of the attention layers, a drafter's included.
    total: int = 0
    refusal: str = ""  # Empty if the engine starts.
    assumes: str = ""  # Empty on a GPU.

    def raise_refusal(self, model: str) -> None:
        if self.refusal:
            message = f"vLLM would refuse to serve {model} with Quire: {self.refusal}"
            raise ValueError(f"{message}\n{self.assumes}".strip())
