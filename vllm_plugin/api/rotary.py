"""Rotary position embeddings from a caller's tables."""

import torch
from torch import Tensor

from ..core import checks


def check_tables(cos: Tensor, sin: Tensor, positions: int, q: Tensor) -> None:
    checks.check_rank("rotary_cos", cos, "positions", "rotated size / 2")
    dtype = torch.float32 if cos.dtype == torch.float32 else q.dtype
    checks.check_shape("rotary_cos", cos, tuple(cos.shape), dtype, q.device)
    checks.check_shape("rotary_sin", sin, tuple(cos.shape), dtype, q.device)
    if cos.shape[0] < positions or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos has shape {tuple(cos.shape)}; it must have a row for each of the cache's "
            f"{positions} positions, and at most {q.shape[-1] // 2} columns"
        )


def rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    """`x` is (batch, tokens, heads, head size), and `positions` broadcast to (batch, tokens)."""
    positions = positions.clamp(0, cos.shape[0] - 1)  # Only a faulty request's lie outside.
    cos, sin = cos[positions][:, :, None].float(), sin[positions][:, :, None].float()
    half = cos.shape[-1]
    shape, axis = ((half, 2), -1) if interleaved else ((2, half), -2)
    a, b = torch.unflatten(x[..., : 2 * half].float(), -1, shape).unbind(axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], dim=axis).flatten(-2)
    return torch.cat([turned.to(x.dtype), x[..., 2 * half :]], dim=-1)
