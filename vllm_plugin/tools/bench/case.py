"""The tensors of one workload, which all contenders share."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from random import Random

import torch
from torch import Tensor

from ...api.cache import cache_views, page_shape, write_kv_cache
from ...core.formats import NVFP4, Format
from ..pages import empty_cache
from .names import SKIM
from .workloads import Workload

CACHE_BYTES = 400_000_000  # Distinct bytes in each replay: eight times an H100's L2.
_TOKENS_AT_ONCE = 1 << 16


@dataclass(frozen=True)
class Cache:
    """One layer's cache, as views of shape (pages, block size, KV heads, size)."""

    format: Format
    k: Tensor
    v: Tensor
    block_scales: tuple[Tensor, ...] | None = None

    def read(self, pages: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and values in these slots, exactly, as float32."""
        load, views, where = self.format.load, self.block_scales, (pages, offsets)
        return load(0, self.k, views, where), load(1, self.v, views, where)


class Case:
    """Random queries, and a random cache per layer in vLLM's packed layout with shuffled pages."""

    def __init__(
        self,
        workload: Workload,
        place: torch.device,
        head_major: bool = False,
        max_layers: int = sys.maxsize,
        write: Callable[..., None] = write_kv_cache,
    ) -> None:
        spec = workload.spec
        assert spec.block_size is not None
        self.workload, self.spec, self.place, self.head_major = workload, spec, place, head_major
        self.block_size = spec.block_size
        self._write = write
        self._generator = torch.Generator(place).manual_seed(0)

        order = list(range(len(workload.requests)))
        if workload.prefixes:
            Random(0).shuffle(order)  # Requests that share need not be neighbours.
        self.requests = [workload.requests[index] for index in order]
        table = self._block_table()[order].to(place)
        pages = int(table.max()) + 1
        self.block_table = self._slot_lists(table) if spec.sparse else table
        if spec.sparse:
            self.requests = [(1, workload.top_k)] * workload.tokens
        queries, keys = zip(*self.requests, strict=True)
        self.max_seqlen_q, self.max_seqlen_k = max(queries), max(keys)
        self.starts = [0, *accumulate(queries)]
        self.cu_seqlens_q = torch.tensor(self.starts, dtype=torch.int32, device=place)
        self.seqused_k = torch.tensor(keys, dtype=torch.int32, device=place)

        self.q = self.random(workload.tokens, spec.num_heads, spec.head_size)
        self.q_v = self.random(*self.q.shape[:2], spec.head_size_v) if spec.latent else None
        # Large enough beside thousands of keys that ignoring them fails the check.
        self.sinks = self.random(spec.num_heads) + 6 if spec.sinks else None
        self.unit_scale = torch.ones(1, device=place)  # As in a checkpoint with no calibration.
        # A skimmed decode reads about a third of its cache.
        skimmed = workload.group == SKIM
        read = workload.cache_bytes // 3 if skimmed else workload.cache_bytes
        layers = min(max_layers, max(2, -(-CACHE_BYTES // read)))
        self.caches = [self._cache(pages) for _ in range(layers)]

    def random(self, *shape: int) -> Tensor:
        values = torch.empty(shape, dtype=self.spec.dtype, device=self.place)
        return values.normal_(generator=self._generator)

    def slots(self, request: int, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """The page, and the offset in it, of each of a request's keys in this range."""
        if self.spec.sparse:
            listed = self.block_table[request, start:stop].long()
            return listed // self.block_size, listed % self.block_size
        keys = torch.arange(start, stop, device=self.place)
        return self.block_table[request, keys // self.block_size].long(), keys % self.block_size

    def _block_table(self) -> Tensor:
        """As in vLLM, entries before a window or past the last key name page 0."""
        size, longest = self.block_size, max(keys for _, keys in self.workload.requests)
        # vLLM pads tables to 128 tokens, and FlashInfer's kernels count on that.
        width = -(-(longest + -longest % 128) // size)
        live = torch.zeros(len(self.workload.requests), width, dtype=torch.bool)
        for row, (queries, keys) in zip(live, self.workload.requests, strict=True):
            row[self.workload.first_key(keys - queries) // size : -(-keys // size)] = True
        # Number the entries, give all readers of a page one number, and deal pages to the numbers.
        entries = torch.arange(live.numel()).view(live.shape)
        count, start = len(entries), 0
        for tokens, copies in self.workload.prefixes:
            columns = slice(start, start + tokens // size)
            entries[:, columns] = entries[torch.arange(count) * copies // count, columns]
            start = columns.stop
        distinct, pages = torch.unique(entries[live], return_inverse=True)
        shuffled = torch.randperm(len(distinct), generator=torch.Generator().manual_seed(0))
        table = torch.zeros(live.shape, dtype=torch.int32)
        table[live] = shuffled[pages].int() + 1
        return table

    def _slot_lists(self, table: Tensor) -> Tensor:
        """A row for each query, in no order, as an indexer leaves them."""
        size, top_k, lists = self.block_size, self.workload.top_k, []
        for pages, (queries, keys) in zip(table, self.requests, strict=True):
            shuffled = torch.randperm(keys, generator=self._generator, device=self.place)
            picked = shuffled[: queries * top_k].view(queries, top_k)
            lists.append(pages[picked // size] * size + picked % size)
        return torch.cat(lists).int()

    def _cache(self, pages: int) -> Cache:
        spec = self.spec
        if spec.format is NVFP4:
            return self._nvfp4_cache(pages)
        if spec.latent or spec.format.extras:
            return self._written_cache(pages)
        rows = self._page_rows(spec.num_kv_heads)
        packed = self.random(pages, *rows, spec.head_size + spec.head_size_v).to(spec.kv_dtype)
        if self.head_major:
            packed = packed.transpose(1, 2)
        return Cache(spec.format, packed[..., : spec.head_size], packed[..., spec.head_size :])

    def _nvfp4_cache(self, pages: int) -> Cache:
        spec, size = self.spec, self.spec.head_size
        slots, _, width = page_shape(
            NVFP4.name, spec.num_kv_heads, self.block_size, size, spec.head_size_v
        )
        shape = (pages, *self._page_rows(slots), width)
        packed = torch.empty(shape, dtype=torch.uint8, device=self.place)
        packed.random_(generator=self._generator)
        k, v, scales = cache_views(
            NVFP4.name, packed if self.head_major else packed.transpose(1, 2), size
        )
        for side in scales or ():
            # Scales from 1/4 to 1/2 give the values a deviation near 1.
            side.bitwise_and_(0x07).bitwise_or_(0x28)
        return Cache(spec.format, k, v, scales)

    def _written_cache(self, pages: int) -> Cache:
        """A format that only its writer can fill. Its pages are the same in every layout."""
        spec, tokens = self.spec, pages * self.block_size
        k, v, scales = empty_cache(spec, tokens, self.place)
        for slots in torch.split(torch.arange(tokens, device=self.place), _TOKENS_AT_ONCE):
            sizes = spec.head_size, spec.head_size_v
            key, value = (self.random(len(slots), spec.num_kv_heads, size) for size in sizes)
            if spec.latent:  # `write_kv_cache` does not write every latent format.
                where = slots // self.block_size, slots % self.block_size
                spec.format.store(0, key, k, None, where)
                spec.format.store(1, value, v, None, where)
            else:
                self._write(key, value, k, v, slots, block_scales=scales)
        return Cache(spec.format, k, v, scales)

    def _page_rows(self, heads: int) -> tuple[int, int]:
        return (heads, self.block_size) if self.head_major else (self.block_size, heads)
