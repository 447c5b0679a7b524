"""Attention and the cache formats from their definitions. Nothing here comes from vllm_plugin."""

import math

import numpy as np
import torch

E2M1 = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
# Unsigned E4M3 is torch's float8_e4m3fn up to 0x7E, and carries on to 480.
SCALES = [*torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).tolist(), 480.0]
# E5M3 is the top of a positive float16. The anchored cache stops at 10,240.
WIDE_SCALES = (torch.arange(0xE3, dtype=torch.int16) * 128).view(torch.float16).tolist()
HADAMARD = [[(-1.0) ** (row & column).bit_count() for column in range(64)] for row in range(64)]

# Of a row's length. Rounding weights and outputs to bfloat16 costs about 0.0023.
TOLERANCE = {torch.bfloat16: 0.005, torch.float16: 0.001, torch.float32: 2e-5}
LSE_TOLERANCE = 2e-3


def attention(
    q, k, v, *, scale, causal, window, softcap, slopes, sinks, sqrt=False, ranges=None, choices=()
):
    """One request in float64: (output, LSE, spread), each with heads before queries.

    `spread` is how long an output row would be if its terms did not cancel. The rows of one of
    the `choices` see only its strips, each weighed up by its chance.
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
        if ranges is not None:
            (a, b), (c, d) = ranges[rows].permute(1, 2, 0)[..., None]
            visible &= (a <= key) & (key < b) | (c <= key) & (key < d)
        distance = (position - key).abs().double() ** (0.5 if sqrt else 1)
        for kv_head in range(kv_heads):
            own = slice(kv_head * group, (kv_head + 1) * group)
            k_head, v_head = k[:, kv_head], v[:, kv_head]
            scores = scale * q[rows, own].transpose(0, 1) @ k_head.T
            if softcap:
                scores = softcap * torch.tanh(scores / softcap)
            if slopes is not None:
                scores = scores - slopes[own].reshape(group, 1, 1) * distance
            for choice in choices:
                heads_in, tokens_in = (
                    slice(max(0, span.start - first), max(0, span.stop - first))
                    for span, first in ((choice.heads, own.start), (choice.tokens, start))
                )
                if scores[heads_in, tokens_in].numel():
                    scores[heads_in, tokens_in] += skim_bias(choice, keys)
            sink = sinks[own, None, None].expand(group, len(position), 1)
            scores = torch.cat([scores.where(visible, -math.inf), sink], dim=-1)
            lse[own, rows] = scores.logsumexp(-1)
            weights = scores.softmax(-1)[..., :-1].nan_to_num(0.0)
            out[own, rows] = weights @ v_head
            spread[own, rows] = (weights.square() @ v_head.square().sum(1)).sqrt()
    return out, lse, spread


def skim_bias(choice, keys):
    """Of each key. Those that a group reads have no estimate, and are all read."""
    bias = torch.full((-(-keys // choice.strip_keys),), -math.inf, device=choice.strips.device)
    bias[: int(choice.strips[0])] = 0
    bias = bias.double().index_put((choice.strips,), -choice.chances.double().log())
    return bias.repeat_interleave(choice.strip_keys)[:keys]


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


def nvfp4_values(data, scales, table=2 * SCALES):
    data = data.view(torch.uint8)
    nibbles = torch.stack([data % 16, data // 16], dim=-1).flatten(-2).long()
    grid, sizes = (torch.tensor(x, device=data.device).double() for x in (E2M1, table))
    values = grid[nibbles % 8] * (1 - 2 * (nibbles // 8))
    return values * sizes[scales.long()].repeat_interleave(16, -1)


def plain_nvfp4(x, table=SCALES[:127]):
    """Textbook NVFP4, with the scale that maps a block's largest value to 6."""
    blocks = x.float().unflatten(-1, (-1, 16))
    sizes = torch.tensor(table, device=x.device)
    scales = torch.bucketize(blocks.abs().amax(-1) / 6, (sizes[1:] + sizes[:-1]) / 2)
    ratio = (blocks.abs() / sizes[scales][..., None]).nan_to_num(0.0)
    grid = torch.tensor(E2M1, device=x.device)
    codes = torch.bucketize(ratio.contiguous(), (grid[1:] + grid[:-1]) / 2) + 8 * (blocks < 0)
    codes = codes.flatten(-2).to(torch.uint8)
    return codes[..., 0::2] + 16 * codes[..., 1::2], scales.to(torch.uint8)


def nearest_even(grid, x):
    return min(range(len(grid)), key=lambda code: (abs(grid[code] - float(x)), code % 2))


def written_nvfp4_block(block, table=SCALES[:127]):
    """The 8 data bytes and the scale byte that the writers must make of 16 float32 values."""
    top = 6 * table[-1]
    x = [np.float32(0.0 if math.isnan(each) else min(max(each, -top), top)) for each in block]
    first = nearest_even(table, max(map(abs, x)) / np.float32(6))
    fits = []
    for offset in (0, -1, 1, 2, 3, 4, 5):
        byte = min(max(first + offset, 0), len(table) - 1)
        scale, error = np.float32(table[byte]), np.float32(0)
        codes = [nearest_even(E2M1, min(abs(each) / scale, 6)) if scale else 0 for each in x]
        for code, each in zip(codes, x, strict=True):
            miss = np.float32(E2M1[code]) * scale - abs(each)
            error += miss * miss
        fits.append((error, codes, byte))
    _, codes, byte = min(fits, key=lambda fit: fit[0])
    nibbles = [code + 8 * int(np.signbit(each)) for code, each in zip(codes, x, strict=True)]
    return [low + 16 * high for low, high in zip(nibbles[::2], nibbles[1::2], strict=True)], byte


def rotated(x):
    """Each 64 channels times the Hadamard matrix, in float64: (..., blocks, 64)."""
    x = x.double()
    return x.unflatten(-1, (-1, 64)) @ x.new_tensor(HADAMARD)


def anchored_codes(data):
    """(..., blocks, 64)"""
    stored = data.view(torch.uint8).unflatten(-1, (-1, 48)).long()
    last = sum(stored[..., 16 * i : 16 * i + 16] // 64 * 4**i for i in range(3))
    return torch.cat([stored % 64, last], -1)


def skim_keys(data, factors):
    """An anchored cache's `k` and factors, as the `k` and `k_fine` of a skim cache."""
    codes = anchored_codes(data).to(torch.uint8)
    planes = {}
    for name, lowest, bits in (("top", 4, 2), ("third", 3, 1), ("fourth", 2, 1), ("low", 0, 2)):
        plane = planes[name] = codes.new_zeros(*codes.shape[:-1], 8 * bits)
        for channel in range(64):
            word, n = channel // 4 % 4, channel // 16 * 4 + channel % 4
            at = 16 * word + n if bits == 1 else 32 * word + 16 * (n % 2) + 2 * (n // 2)
            plane[..., at // 8] += (codes[..., channel] >> lowest) % 2**bits << at % 8

    def records(*fields):
        pages, size, heads = codes.shape[:3]
        # To (pages, heads, strips, blocks, bytes of 16 keys).
        strips = [x.unflatten(1, (-1, 16)).permute(0, 3, 1, 4, 2, 5).flatten(-2) for x in fields]
        return torch.cat(strips, -1).reshape(pages, heads, size, -1).transpose(1, 2)

    coarse = records(factors.unflatten(-1, (-1, 4)), planes["top"], planes["third"])
    return coarse.view(torch.int8), records(planes["fourth"], planes["low"])


def anchored_keys(data, factors, anchors, coarse=False):
    """The keys that these bytes, or their three high bits, stand for. `anchors` broadcasts."""
    codes = anchored_codes(data)
    levels = (codes // 8 * 8 + 3.5 if coarse else codes) - 32
    pairs = factors.view(torch.float16).double()
    step, share = pairs[..., 0::2, None], pairs[..., 1::2, None]
    blocks = step * levels + share * anchors.double().unflatten(-1, (-1, 64))
    return rotated(blocks.flatten(-2)).flatten(-2)


def plain_anchored(keys, firsts):
    """(data, factors, anchors) of keys whose pages start with `firsts`, fitted in float64."""
    blocks, anchors = rotated(keys) / 64, (rotated(firsts) / 64).half()
    base = anchors.double()
    share = torch.linalg.vecdot(blocks, base) / torch.linalg.vecdot(base, base)
    share = share.nan_to_num(0.0).clamp(-2, 2).half()[..., None]
    rest = blocks - share * base
    largest = rest.gather(-1, rest.abs().argmax(-1, keepdim=True))
    steps = torch.stack([largest / -reach for reach in (32, 31.5, 32.5, 31, 33)]).half()
    levels = (rest / steps).nan_to_num(0.0).round().clamp(-32, 31)
    best = (levels * steps - rest).square().sum(-1, keepdim=True).argmin(0, keepdim=True)
    step, codes = steps.take_along_dim(best, 0)[0], levels.take_along_dim(best, 0)[0].long() + 32
    tops = torch.cat([codes[..., 48:] // 4**i % 4 for i in range(3)], -1)
    data = (codes[..., :48] + 64 * tops).to(torch.uint8).flatten(-2).view(torch.int8)
    return data, torch.cat([step, share], -1).flatten(-2).view(torch.uint8), anchors.flatten(-2)


def plain_ds_mla(x, side):
    """The bytes of keys or of values in DeepSeek's FP8 rows, and what they stand for."""
    if side == 0:
        return x.bfloat16().view(torch.uint8), x.bfloat16().double()
    blocks = x.unflatten(-1, (4, 128))
    scales = blocks.abs().amax(-1) / 448
    codes = (blocks / scales[..., None]).to(torch.float8_e4m3fn)
    stored = torch.cat([codes.flatten(-2).view(torch.uint8), scales.view(torch.uint8)], -1)
    return stored, (codes.double() * scales.double()[..., None]).flatten(-2)
