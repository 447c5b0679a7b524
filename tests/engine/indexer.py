"""Stand-ins for the parts of a sparse model that vLLM has only for GPUs: the indexer, and the
Triton kernels that turn its choice into slots."""

from contextlib import ExitStack, contextmanager
from functools import partial
from unittest import mock

import torch


def choice(positions, layer, width):
    """Some of the positions up to each query's own, in any order and with gaps."""
    lists = []
    for position in positions:
        random = torch.Generator().manual_seed(1000 * position + layer)
        order = torch.randperm(max(position + 1, width), generator=random)[:width]
        lists.append(order.where(order <= position, -1))
    return torch.stack(lists).int()


def in_transformers(model):
    """Makes the model choose as `in_vllm` does."""

    def choose(layer, states, *args, **kwargs):
        chosen = choice(range(states.shape[1]), layer, model.config.index_topk)
        return chosen.clamp(min=0)[None]  # A list with gaps has position 0 already.

    for number, layer in enumerate(model.model.layers):
        if layer.self_attn.indexer:
            layer.self_attn.indexer.forward = partial(choose, number)
    return model


def _choose(indexer, states, queries, positions, rotary):
    layer = int(indexer.prefix.split(".")[2])
    chosen = choice(positions.tolist(), layer, indexer.topk_tokens)
    indexer.topk_indices_buffer[: len(chosen)] = chosen


def _requests(offsets, out, mapped, tokens):
    found = torch.bucketize(torch.arange(tokens), offsets[1:-1], right=True)
    out[:tokens] = found.where(torch.arange(tokens) < mapped, 0)
    return out[:tokens]


def _slots(requests, table, chosen, *, BLOCK_SIZE, BLOCK_STRIDE_ROWS=None, out=None, **options):
    assert options["return_valid_counts"], "vLLM would leave the gaps where they are"
    chosen = chosen.gather(1, (chosen < 0).argsort(dim=1, stable=True))
    pages = table[requests[:, None], chosen // BLOCK_SIZE]
    slots = (pages * (BLOCK_STRIDE_ROWS or BLOCK_SIZE) + chosen % BLOCK_SIZE).where(chosen >= 0, -1)
    return slots if out is None else out.copy_(slots), (chosen >= 0).sum(1)


def _own_slots(requests, table, chosen, *, dcp_size, dcp_rank, **options):
    run = options["cp_kv_cache_interleave_size"]
    own = (chosen >= 0) & (chosen // run % dcp_size == dcp_rank)
    local = chosen // (run * dcp_size) * run + chosen % run
    return _slots(requests, table, local.where(own, -1), **options)


@contextmanager
def in_vllm():
    mla = "vllm.v1.attention.backends.mla"
    builder = mock.Mock(supports_update_block_table=False, reorder_batch_threshold=None)
    unordered = dict(Stream=mock.MagicMock(), Event=mock.Mock())
    stand_ins = {
        "vllm.model_executor.models.deepseek_v2.Indexer.forward": _choose,
        f"{mla}.indexer.DeepseekV32IndexerBackend.get_builder_cls": lambda: mock.Mock(
            return_value=builder, requires_block_table_width=False
        ),
        "vllm.v1.attention.ops.metadata.compute_token_to_req_indices": _requests,
        f"{mla}.sparse_utils.triton_convert_req_index_to_global_index": _slots,
        f"{mla}.sparse_utils.triton_filter_and_convert_dcp_index": _own_slots,
        f"{mla}.index_group.triton_convert_req_index_to_global_index": _slots,
        f"{mla}.index_group.current_stream": mock.Mock(),
        f"{mla}.index_group.torch": mock.Mock(wraps=torch, int32=torch.int32, **unordered),
        "vllm_plugin.engine.refusals.check_indexer_can_run": mock.Mock(),
    }
    with ExitStack() as stack:
        for name, stand_in in stand_ins.items():
            if name.endswith("get_builder_cls"):
                stand_in = staticmethod(stand_in)
            stack.enter_context(mock.patch(name, stand_in))
        yield
