"""`quire quality` with more rows: keys with outliers, and one of vLLM's own small formats."""

import argparse
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from vllm_plugin.tools import quality
from vllm_plugin.tools.quality.attention import Layer, attend
from vllm_plugin.tools.quality.report import render
from vllm_plugin.tools.quality.scores import score
from vllm_plugin.tools.quality.subject import Cache, Subject

LARGE_CHANNELS, GAIN = [5, 37], 12
OFFSETS = {30: 45.0, 31: -70.0, 62: 95.0, 63: -125.0}


def with_outliers(inner: Callable[[Layer], Tensor], layer: Layer) -> Tensor:
    """Makes keys like those reported of Qwen2.5, in a way that leaves exact attention as it is.

    They reach the writer as float16: bfloat16 would itself round away much of an offset channel.
    """
    q, k = layer.q.float(), layer.k.float()
    q[..., LARGE_CHANNELS] /= GAIN
    k[..., LARGE_CHANNELS] *= GAIN
    k[..., list(OFFSETS)] += k.new_tensor(list(OFFSETS.values()))
    return inner(replace(layer, q=q.to(layer.q.dtype), k=k.half(), v=layer.v.half()))


def attend_int4(layer: Layer) -> Tensor:
    """Attends to keys and values as vLLM's writer of `int4_per_token_head` has stored them."""
    from vllm.v1.attention.ops.int4_per_token_head import reshape_and_cache_int4, single_rht

    (tokens, heads, size), place = layer.k.shape, layer.q.device
    codes = torch.zeros(2, 1, tokens, heads, size // 2, dtype=torch.uint8, device=place)
    scales = torch.zeros(2, 1, tokens, heads, device=place)
    reshape_and_cache_int4(
        *(layer.k, layer.v, codes[0], codes[1], torch.arange(tokens, device=place)),
        k_scale_cache=scales[0],
        v_scale_cache=scales[1],
    )
    zeros = scales.view(torch.int32) & 15  # A scale's last bits are its zero point.
    levels = torch.stack((codes & 15, codes >> 4), -1).flatten(-2) - zeros[..., None]
    k, v = single_rht(levels * scales[..., None], inverse=True)[:, 0] / (size & -size)
    return attend(None, replace(layer, k=k.to(layer.q.dtype), v=v.to(layer.q.dtype)))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    quality.add_arguments(parser)
    parser.add_argument("--outliers", action="store_true", help="each format with outliers too")
    parser.add_argument("--int4", action="store_true", help="also vLLM's int4_per_token_head")
    args = parser.parse_args(argv)
    try:
        if args.int4 and not torch.cuda.is_available():
            raise ValueError("--int4 needs a GPU")
        subject = Subject(args)
        caches, size = subject.caches(), subject.specs[0].head_size
        if args.outliers and size <= max(OFFSETS):
            raise ValueError(f"--outliers needs a head size of 64 or more, not {size}")
        if args.int4:  # Half a byte for each value, and a float32 for each row.
            caches["int4_per_token_head"] = Cache(attend_int4, 2 * size / (size / 2 + 4))
        if args.outliers:
            caches |= {
                f"{name}, outliers": replace(cache, attend=partial(with_outliers, cache.attend))
                for name, cache in caches.items()
            }
        print(render(score(subject, caches, args), args.json))
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
