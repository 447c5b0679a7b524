"""The anchored cache's keys in PyTorch. docs/quantised-caches.md gives the layout.

The writer kernel makes the same bytes, so sums here are taken in its order: by pairs.
"""

import torch
from torch import Tensor

BLOCK = 64  # Channels that are rotated together, and share a step and a share of the anchor.
MAX_KEY = 57344.0  # Keeps every sum that a reader forms within float16.
_MAX_SHARE = 2.0
_ZERO = 32  # The code of 0.
_REACHES = (32, 31.5, 32.5, 31, 33)  # Steps tried to the largest value. Ties go to the earliest.


def _cut(x: Tensor, *shape: int) -> Tensor:
    """The last dimension in parts of this shape."""
    return torch.unflatten(x, -1, (-1, *shape))


def hadamard(blocks: Tensor) -> Tensor:
    """(..., 64) times Sylvester's matrix. Doing this twice multiplies by 64."""
    for bit in range(6):
        low, high = _cut(blocks, 2, 1 << bit).unbind(-2)
        blocks = torch.stack((low + high, low - high), -2).flatten(-3)
    return blocks


def _rotated(keys: Tensor) -> Tensor:
    finite = keys.nan_to_num(0.0).clamp(-MAX_KEY, MAX_KEY)
    return hadamard(_cut(finite, BLOCK)) / BLOCK


def _total(x: Tensor) -> Tensor:
    while x.shape[-1] > 1:
        x = x[..., 0::2] + x[..., 1::2]
    return x


def _levels(rest: Tensor, step: Tensor) -> Tensor:
    inverse = torch.where(step != 0, 1 / step, 0.0)
    return (rest * inverse).round().clamp(-_ZERO, _ZERO - 1)


def _best_step(rest: Tensor) -> Tensor:
    """Levels run from -32 to 31, so its sign gives the longer side to the largest value."""
    bottom, top = rest.aminmax(dim=-1, keepdim=True)
    # The divisor is a tensor because torch multiplies by a Python number's reciprocal.
    steps = (torch.where(top > -bottom, top, bottom) / -rest.new_tensor(_REACHES)).half().float()
    misses = (_levels(rest, step) * step - rest for step in torch.split(steps, 1, -1))
    errors = torch.cat([_total(miss * miss) for miss in misses], -1)
    step = steps.gather(-1, errors.argmin(-1, keepdim=True))
    return torch.where(step == 0, 0.0, step)  # Zeros of both signs compare equal above.


def encode_anchors(keys: Tensor) -> Tensor:
    """The float16 anchors of pages with these float32 first keys."""
    return _rotated(keys).flatten(-2).half()


def encode_keys(keys: Tensor, anchors: Tensor) -> tuple[Tensor, Tensor]:
    """Float32 (..., size) as int8 data (..., 3/4 size) and uint8 factors (..., size / 16)."""
    rotated, anchor = _rotated(keys), _cut(anchors.float(), BLOCK)
    length = _total(anchor * anchor)
    share = torch.where(length > 0, _total(rotated * anchor) / length, 0.0)
    share = share.clamp(-_MAX_SHARE, _MAX_SHARE).half()
    rest = rotated - share.float() * anchor
    step = _best_step(rest)
    *whole, split = _cut((_levels(rest, step) + _ZERO).to(torch.uint8), 16).unbind(-2)
    data = torch.cat([part | split >> 2 * i << 6 for i, part in enumerate(whole)], -1)
    factors = torch.cat((step.half(), share), -1)
    return data.flatten(-2).view(torch.int8), factors.flatten(-2).view(torch.uint8)


def decode_keys(data: Tensor, factors: Tensor, anchors: Tensor) -> Tensor:
    parts = _cut(data.view(torch.uint8), 3, 16)
    low, middle, high = (parts >> 6).unbind(-2)
    codes = torch.cat(((parts & 63).flatten(-2), low | middle << 2 | high << 4), -1)
    step, share = _cut(factors.view(torch.float16).float(), 2, 1).unbind(-2)
    rotated = (codes.float() - _ZERO) * step + share * _cut(anchors.float(), BLOCK)
    return hadamard(rotated).flatten(-2)
