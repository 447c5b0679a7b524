"""Masks that a spec cannot state. Each gives a step's queries their own ranges of keys.

Positions come from the lengths on the device, since the host's are only bounds under speculation.
Nothing here waits for the device, and results stay in memory that CUDA graphs can rely on.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from vllm.config import VllmConfig
from vllm.utils.math_utils import next_power_of_2
from vllm.utils.torch_utils import async_tensor_h2d
from vllm.v1.attention.backend import AttentionType, CommonAttentionMetadata
from vllm.v1.attention.backends.utils import fill_mm_prefix_query_ranges

from ..core.spec import MAX_LENGTH, AttentionSpec
from . import context_parallel


@dataclass(frozen=True)
class Sight:
    """What one step's queries see: the keys that `spec` shows and `ranges` do not hide."""

    spec: AttentionSpec
    lengths: Tensor
    table: Tensor
    ranges: Tensor  # It has more rows than the step has tokens.


class Mask(ABC):
    name: ClassVar[str]
    invariant: ClassVar[bool] = True  # Whether a token's tiles are the same in any step.
    ranges: Tensor

    def __init__(self, layer: Any) -> None:
        self.config: VllmConfig = layer.impl.config

    def __str__(self) -> str:
        """Layers with equal specs share a mask if this is equal too."""
        return self.name

    def allocate(self, device: torch.device) -> None:
        # vLLM may pad a step to a multiple of the ranks.
        tokens = self.config.scheduler_config.max_num_batched_tokens
        tokens += self.config.parallel_config.tensor_parallel_size
        self.ranges = torch.zeros(tokens, 2, 2, dtype=torch.int32, device=device)

    def specs(self, spec: AttentionSpec) -> tuple[AttentionSpec, ...]:
        """Specs that select the kernels of every sight which does not keep the causal `spec`."""
        return ()

    @abstractmethod
    def sight(self, spec: AttentionSpec, step: CommonAttentionMetadata) -> Sight | None:
        """`spec` is the layer's causal one. None if the step needs no ranges."""

    def _rows(self, step: CommonAttentionMetadata, lengths: Tensor) -> tuple[Tensor, ...]:
        """For each token: its two ranges, which are to be filled, its request and its position."""
        ranges = self.ranges[: step.num_actual_tokens]
        ends = step.query_start_loc[1 : step.num_reqs + 1]
        tokens = torch.arange(len(ranges), dtype=torch.int32, device=ranges.device)
        requests = torch.searchsorted(ends, tokens, right=True).clamp_(max=step.num_reqs - 1)
        return *ranges.unbind(1), requests, tokens + (lengths[: step.num_reqs] - ends)[requests]


class Blocks(Mask):
    """Causal, but the tokens of one block, which is an image or a video's frame, see each other."""

    name = "bidirectional multimodal prefixes"
    invariant = False

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.clamped = bool(layer.mm_prefix_clamp_sliding_window)

    def __str__(self) -> str:
        return f"{self.name} within the window" if self.clamped else self.name

    def allocate(self, device: torch.device) -> None:
        super().allocate(device)
        self.staged = np.empty((len(self.ranges), 2), np.int32)

    def specs(self, spec: AttentionSpec) -> tuple[AttentionSpec, ...]:
        return (self._covering(spec, 1),)

    def _covering(self, spec: AttentionSpec, distance: int) -> AttentionSpec:
        """For blocks whose ends are so far apart. Rounding keeps the specs few."""
        left, right = spec.window[0], next_power_of_2(distance)
        if 0 <= left < distance and not self.clamped:
            left = right
        return replace(spec, causal=False, window=(left, right))

    def sight(self, spec: AttentionSpec, step: CommonAttentionMetadata) -> Sight | None:
        # A lone query has no later key, and vLLM drops a block that outgrows an unclamped window.
        if step.max_query_len <= 1 or not step.mm_req_doc_ranges or not step.causal:
            return None
        assert step.seq_lens_cpu_upper_bound is not None  # Exact for prompts, where blocks lie.
        count = fill_mm_prefix_query_ranges(
            self.staged,
            step.mm_req_doc_ranges,
            step.query_start_loc_cpu[: step.num_reqs + 1],
            step.seq_lens_cpu_upper_bound,
        )
        if not count:
            return None
        staged = self.staged[:count]
        covering = self._covering(spec, int(np.diff(staged).max()))
        staged[:, 1] += 1  # vLLM names a block's last token.
        earlier, block, _, positions = self._rows(step, step.seq_lens)
        earlier[:, 0], earlier[:, 1] = positions - spec.reach[0], positions + 1
        block[:count] = async_tensor_h2d(staged, block.device)
        return Sight(covering, step.seq_lens, step.block_table_tensor, self.ranges)


class ByRequest(Mask):
    """Each request is causal or not, as a flag on the device says."""

    name = "a causal mask chosen by request"

    def specs(self, spec: AttentionSpec) -> tuple[AttentionSpec, ...]:
        return (replace(spec, causal=False, window=(spec.window[0], spec.window[0])),)

    def sight(self, spec: AttentionSpec, step: CommonAttentionMetadata) -> Sight:
        seen, _, requests, positions = self._rows(step, step.seq_lens)
        if isinstance(step.causal, Tensor):
            seen[:, 1] = torch.where(step.causal[requests].bool(), positions + 1, MAX_LENGTH)
        else:
            seen[:, 1] = positions + (1 if step.causal else MAX_LENGTH)
        return Sight(self.specs(spec)[0], step.seq_lens, step.block_table_tensor, self.ranges)


class Chunks(Mask):
    """A query sees its own chunk and some before it, which together fill the layer's window."""

    name = "chunks with a lookback"

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.lookback: int = layer.impl.chunk_lookback
        self.size: int = layer.impl.window // (self.lookback + 1)
        if not self.size:
            raise ValueError(f"a window of {layer.impl.window} cannot hold its chunks")

    def __str__(self) -> str:
        return f"{self.name} of {self.lookback}"

    def sight(self, spec: AttentionSpec, step: CommonAttentionMetadata) -> Sight:
        seen, _, _, positions = self._rows(step, step.seq_lens)
        seen[:, 0], seen[:, 1] = (positions // self.size - self.lookback) * self.size, positions + 1
        return Sight(spec, step.seq_lens, step.block_table_tensor, self.ranges)


class PromptAndWindow(Mask):
    """R-SWA. vLLM frees the pages between the two, so they are cut out of a copy of the table."""

    name = "R-SWA"
    invariant = False

    def __init__(self, layer: Any) -> None:
        super().__init__(layer)
        self.window: int = layer.impl.config.model_config.rswa_window
        if layer.impl.window is not None or layer.impl.alibi_slopes is not None:
            raise ValueError("Quire does not support R-SWA with a sliding window or with ALiBi")

    def allocate(self, device: torch.device) -> None:
        super().allocate(device)
        self.lengths = self.ranges.new_zeros(self.config.scheduler_config.max_num_seqs)
        self.tables: dict[int, Tensor] = {}  # By width, which only a step tells.

    def sight(self, spec: AttentionSpec, step: CommonAttentionMetadata) -> Sight | None:
        if not step.causal:
            return None
        count, page = step.num_reqs, spec.column_keys
        lengths, table = step.seq_lens[:count], step.block_table_tensor[:count]
        # A step that is made up for a graph has no prompts, and must still take the ranges.
        prompts = lengths if step.rswa_prefix_lens is None else step.rswa_prefix_lens[:count]
        oldest = lengths - step.query_start_loc[: count + 1].diff() - (self.window - 1)
        kept = (prompts + (page - 1)) // page
        cut = (oldest // page - kept).clamp_(min=0)

        width = table.shape[1]
        if width not in self.tables:
            self.tables[width] = table.new_zeros(len(self.lengths), width)
        columns = torch.arange(width, device=table.device)
        columns = (columns + cut[:, None] * (columns >= kept[:, None])).clamp_(max=width - 1)
        torch.gather(table, 1, columns, out=self.tables[width][:count])
        self.lengths[:count] = lengths - cut * page

        prompt, recent, requests, positions = self._rows(step, self.lengths)
        prompt[:, 1] = prompts[requests]
        recent[:, 0], recent[:, 1] = positions - (self.window - 1), positions + 1
        return Sight(spec, self.lengths, self.tables[width], self.ranges)


def mask_of(layer: Any, spec: AttentionSpec) -> Mask | None:
    """The layer's, not yet allocated. Raises if Quire would apply it wrongly."""
    impl, model = layer.impl, layer.impl.config.model_config
    if layer.attn_type != AttentionType.DECODER:
        return None
    blocks = model.is_mm_prefix_lm and getattr(layer, "use_mm_prefix", False)
    uses: dict[type[Mask], object] = {
        # vLLM gives a diffusion model's steps no blocks.
        Blocks: blocks and not model.is_diffusion,
        ByRequest: model.is_diffusion,
        Chunks: impl.chunk_lookback >= 0 and impl.window is not None,
        PromptAndWindow: model.rswa_window is not None,
    }
    sorts = [sort for sort, used in uses.items() if used]
    if not sorts:
        return None
    names = " together with ".join(sort.name for sort in sorts)
    if len(sorts) > 1:
        raise ValueError(f"Quire does not support {names}")
    context_parallel.refuse({names: impl.sharded})
    if spec.batch_invariant and not sorts[0].invariant:
        raise ValueError(f"Quire is not batch invariant with {names}: unset VLLM_BATCH_INVARIANT")
    return sorts[0](layer)
