"""A drafter's layer and builder on the simulated kernels, called as vLLM's speculators do."""

from unittest import mock

import pytest
import torch
import transformers as hf

from . import models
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


def drafters_backend(folder, **speculation):
    from vllm import EngineArgs
    from vllm.model_executor.models import registry

    from vllm_plugin.engine import drafters
    from vllm_plugin.engine.dry_run import mocks

    args = EngineArgs(str(folder), skip_tokenizer_init=True, speculative_config=speculation)
    with mocks.assumed_gpu(), mock.patch.object(registry, "_run_in_subprocess", lambda job: job()):
        config = args.create_engine_config()
    drafters.check(config)
    return getattr(config.speculative_config.attention_backend, "name", None)


def test_the_beam_drafter_keeps_vllms_backend_where_dflash_takes_quire(on_cpu, saved, tmp_path):
    def backend(architecture, **options):
        config = models.like(hf.Qwen3Config, architectures=[architecture])()
        config.dflash_config = dict(mask_token_id=3, target_layer_ids=[0])
        config.save_pretrained(tmp_path / architecture)
        options |= dict(model=str(tmp_path / architecture), num_speculative_tokens=3)
        return on_cpu(drafters_backend, saved("qwen")[0], method="dflash", **options)

    assert backend("DFlashDraftModel") == "QUIRE"
    assert backend("DFlash2BeamDraftModel") is None
    with pytest.raises(ValueError, match="Beam needs FLASH_ATTN or FLASHINFER"):
        backend("DFlash2BeamDraftModel", attention_backend="QUIRE")


@pytest.mark.parametrize("method", ["single_forward", "double_forward"])
def test_zayas_drafting_is_refused_by_name(on_cpu, tmp_path, method):
    config = hf.ZayaConfig(architectures=["ZayaForCausalLM"], num_hidden_layers=2)
    config.single_forward = dict(block_size=8, mask_token_id=3)
    config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=f"ZAYA's {method} drafting reads FLASH_ATTN's"):
        on_cpu(drafters_backend, tmp_path, method=method)
