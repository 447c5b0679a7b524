"""`fp8_ds_mla`: a key is bfloat16, and a value E4M3 codes and then a float32 scale for each 128."""

from typing import Any

from .base import Format, Where, cut
from .deferred import Generator, Tensor, torch

_BLOCK = 128


class DsMla(Format):
    name, cxx_type, torch_dtype = "fp8_ds_mla", "DsMla", "uint8"
    bits, head_step, latent_sizes = (16, 8 + 32 / _BLOCK), 64, (64, 512)

    def store(self, side: int, x: Tensor, data: Tensor, views: Any, where: Where) -> None:
        """For the commands: in a server only vLLM writes it. Scales are powers of two."""
        if side == 0:
            data[where] = x.bfloat16().contiguous().view(data.dtype)
            return
        blocks, e4m3 = cut(x.float(), _BLOCK), torch.float8_e4m3fn
        scales = (blocks.abs().amax(-1).clamp(min=2**-20) / torch.finfo(e4m3).max).log2()
        scales = scales.ceil().exp2()
        codes = (blocks / scales[..., None]).to(e4m3).view(data.dtype).flatten(-2)
        data[where] = torch.cat((codes, scales.view(data.dtype)), -1)

    def load(self, side: int, data: Tensor, views: Any, where: Where) -> Tensor:
        stored = data[where]
        if side == 0:
            return stored.view(torch.bfloat16).float()
        size = self.head_size(stored.shape[-1], side)
        codes, scales = stored[..., :size].view(torch.float8_e4m3fn), stored[..., size:]
        return (cut(codes.float(), _BLOCK) * scales.view(torch.float32)[..., None]).flatten(-2)

    def exact(self, side: int, x: Tensor, block_size: int, generator: Generator) -> Tensor:
        """Each 128 numbers get another scale than their neighbours."""
        block = torch.arange(len(x))[:, None, None] + torch.arange(x.shape[-1]) // _BLOCK
        return x * 2.0 ** (block % 3 - 1)
