"""A drafter's layer and builder on the simulated kernels, called as vLLM's speculators do."""

import pytest
import torch

from .test_masks import rig


def advance(folder, queries, causal):
    """A drafter's graph is built once. It then moves on in place, to later steps and batches."""

    def sees(request, position, keys):
        return (keys <= position) | (not causal)

    with rig(folder, "hopper") as layer:
        graph = layer.build([(queries, queries)] * 4, causal=causal)
        # The rows that pad a graph have no query, but vLLM advances their lengths too.
        for step, real in enumerate((3, 3, 1)):
            layer.seqs = [(queries, keys + step) for keys in (64, 4, 200)[:real]]
            layer.seqs += [(0, step)] * (4 - real)
            layer.table[real:] = 0
            counts, layer.lengths[:] = torch.tensor(layer.seqs).T
            layer.offsets[1:] = counts.cumsum(0)
            layer.builder.update_draft_decode_metadata(graph)
            layer.check(graph, sees)
        return layer.builder.supports_draft_decode_metadata_update


@pytest.mark.parametrize(
    ("queries", "causal"),
    [(1, True), (4, False), (16, False)],
    ids=["eagle", "block", "long-block"],
)
def test_a_drafters_graph_follows_lengths_that_change_in_place(on_cpu, saved, queries, causal):
    assert on_cpu(advance, saved("llama")[0], queries, causal)


def reserved_workspaces(folder, drafting):
    with rig(folder, "hopper") as layer:
        (kind,), impl = layer.builder.kinds.values(), layer.layer.impl
        layer.layer.is_draft_layer, impl.kinds = drafting, []  # As before any builder is made.
        layer.run(None)
        return impl.reserved.numel() / kind.planner.workspace.numel()


def test_a_drafters_own_workspace_is_counted_before_the_cache_is_sized(on_cpu, saved):
    counts = [on_cpu(reserved_workspaces, saved("llama")[0], each) for each in (False, True)]
    assert counts == [1, 2]
