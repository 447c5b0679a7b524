"""Attention and the cache formats from their definitions. Nothing here comes from vllm_plugin."""

import math

import numpy as np
import torch

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
# Unsigned E4M3 is torch's float8_e4m3fn up to 0x7E, and carries on to 480.
SCALES = [*torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist(), 480.0]

# Of a row's length. Rounding weights and outputs to bfloat16 costs about 0.0023.
TOLERANCE = {torch.bfloat16: 0.005, torch.float16: 0.001, torch.float32: 2e-5}
LSE_TOLERANCE = 2e-3


def attention(q, k, v, *, scale, causal, window, softcap, slopes, sinks):
    """One request in float64: (output, LSE, spread), each with heads before queries.

    `spread` is how long an output row would be if its terms did not cancel.
    """
    (queries, heads, _), (keys, kv_heads, size) = q.shape, v.shape
    out, spread = q.new_zeros(heads, queries, size), q.new_zeros(heads, queries)
    lse = q.new_zeros(heads, queries)
    key = torch.arange(keys, device=q.device)
    group = heads // kv_heads
    sinks = q.new_full((heads,), -math.inf) if sinks is None else q.new_tensor(sinks)
    step = max(1, (1 << (24 if q.is_cuda else 22)) // max(keys * group, 1))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        position = (keys - queries + torch.arange(queries, device=q.device))[rows, None]
        visible = (key <= position) | (not causal)
        if window[0] >= 0:
            visible &= key >= position - window[0]
        if window[1] >= 0:
            visible &= key <= position + window[1]
        for kv_head in range(kv_heads):
            own = slice(kv_head * group, (kv_head + 1) * group)
            k_head, v_head = k[:, kv_head], v[:, kv_head]
            scores = scale * q[rows, own].transpose(0, 1) @ k_head.T
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if slopes is not None:
                scores = scores - slopes[own].reshape(group, 1, 1) * (position - key).abs()
            sink = sinks[own, None, None].expand(group, len(position), 1)
            scores = torch.cat([scores.where(visible, -math.inf), sink], dim=-1)
            lse[own, rows] = scores.logsumexp(-1)
            weights = scores.softmax(-1)[..., :-1].nan_to_num(0.0)
            out[own, rows] = weights @ v_head
            spread[own, rows] = (weights.square() @ v_head.square().sum(1)).sqrt()
    return out, lse, spread


def assert_rows_close(actual, expected, spread=None):
    """Every (token, head) row is judged alone, so that none can hide in an average."""
    assert actual.shape == expected.shape
    # A short row has too few values for their rounding errors to average out.
    tolerance = TOLERANCE[actual.dtype] * (1 if actual.shape[-1] >= 64 else 2)
    length = expected.norm(dim=-1)
    if spread is not None:
        length = length.maximum(spread)
    error = (actual.double() - expected).norm(dim=-1)
    underflow = torch.finfo(actual.dtype).tiny * (length > 0)
    wrong = (~(error <= tolerance * length + underflow)).nonzero().tolist()
    assert not wrong, (
        f"{len(wrong)} of {error.numel()} rows are wrong, from (token, head) {wrong[:6]} to "
        f"{wrong[-1]}; the first is off by {error[*wrong[0]]:.3g} in {length[*wrong[0]]:.3g}"
    )


def assert_lse_close(actual, expected):
    assert actual.dtype == torch.float32
    torch.testing.assert_close(actual.double(), expected, atol=LSE_TOLERANCE, rtol=1e-6)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    as_bytes = (x.cpu().contiguous().view(torch.uint8) for x in (actual, expected))
    torch.testing.assert_close(*as_bytes, atol=0, rtol=0)


def nvfp4_values(data, scales):
    nibbles = torch.stack([data % 16, data // 16], dim=-1).flatten(-2).long()
    grid, sizes = (torch.tensor(x, device=data.device).double() for x in (E2M1, SCALES))
    values = grid[nibbles % 8] * (1 - 2 * (nibbles // 8))
    return values * sizes[scales.long() % 128].repeat_interleave(16, -1)


def plain_nvfp4(x):
    """Textbook NVFP4, with the scale that maps a block's largest value to 6."""
    blocks = x.float().unflatten(-1, (-1, 16))
    scales = (blocks.abs().amax(-1) / 6).to(torch.float8_e4m3fn)
    ratio = (blocks.abs() / scales.float()[..., None]).nan_to_num(0.0)
    grid = torch.tensor(E2M1, device=x.device)
    codes = torch.bucketize(ratio.contiguous(), (grid[1:] + grid[:-1]) / 2) + 8 * (blocks < 0)
    codes = codes.flatten(-2).to(torch.uint8)
    return codes[..., 0::2] + 16 * codes[..., 1::2], scales.view(torch.uint8)


def nearest_even(grid, x):
    return min(range(len(grid)), key=lambda code: (abs(grid[code] - float(x)), code % 2))


def written_nvfp4_block(block):
    """The 8 data bytes and the scale byte that the writers must make of 16 float32 values."""
    x = [np.float32(0.0 if math.isnan(each) else min(max(each, -2688), 2688)) for each in block]
    first = nearest_even(SCALES[:127], max(map(abs, x)) / np.float32(6))
    fits = []
    for offset in (0, -1, 1, 2, 3, 4, 5):
        byte = min(max(first + offset, 0), 0x7E)
        scale, error = np.float32(SCALES[byte]), np.float32(0)
        codes = [nearest_even(E2M1, min(abs(each) / scale, 6)) if scale else 0 for each in x]
        for code, each in zip(codes, x, strict=True):
            miss = np.float32(E2M1[code]) * scale - abs(each)
            error += miss * miss
        fits.append((error, codes, byte))
    _, codes, byte = min(fits, key=lambda fit: fit[0])
    nibbles = [code + 8 * int(np.signbit(each)) for code, each in zip(codes, x, strict=True)]
    return [low + 16 * high for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)], byte
