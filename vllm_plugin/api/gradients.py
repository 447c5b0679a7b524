"""Quire has no backward pass."""

from typing import Any, NoReturn

import torch
from torch import Tensor


class _NoBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        return result.clone()  # Autograd forbids changing a returned input in place.

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> NoReturn:
        raise NotImplementedError(
            "Quire has no backward pass, so gradients cannot flow through its attention"
        )


def refusing_gradients(result: Tensor, *inputs: Tensor | None) -> Tensor:
    """Inference works without `no_grad`, and training fails rather than lose a gradient."""
    tracked = [x for x in inputs if x is not None and x.requires_grad]
    if tracked and torch.is_grad_enabled():
        result = _NoBackward.apply(result, *tracked)
    return result
