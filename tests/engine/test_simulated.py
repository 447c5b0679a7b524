"""The engine over the real kernels, run by the simulator, with fallback forbidden."""

from itertools import pairwise

import pytest
import torch

from tests import oracle

from . import jobs, models

HEADS, KV_HEADS, SIZE, PAGE = 4, 2, 64, 16


@pytest.mark.parametrize(("tier", "style"), [("hopper", "llama"), ("portable", "granite-sinks")])
def test_generation(on_cpu, saved, tier, style):
    folder, model = saved(style)
    prompts = models.prompts(70, 9)
    options = dict(dtype="bfloat16", block_size=PAGE, max_num_batched_tokens=48, tokens=6)
    run = on_cpu(jobs.generate_simulated, tier, folder, prompts, **options)
    assert run.launches > 0
    (line,) = run.log
    assert "prefill kernel" in line and "decode kernel" in line and "fallback" not in line
    # The model's own bfloat16 rounding is the yardstick.
    fallback = on_cpu(jobs.generate, folder, prompts, **options)
    errors = [models.logprob_error(model, prompts, each.rounds[0]) for each in (run, fallback)]
    assert errors[0] < 2 * errors[1]


class Step:
    """A runner's persistent buffers, as a CUDA graph would hold them."""

    def __init__(self, requests=4, tokens=48):
        self.offsets = torch.zeros(requests + 1, dtype=torch.int32)
        self.lengths = torch.zeros(requests, dtype=torch.int32)
        self.table = torch.randperm(requests * 8, dtype=torch.int32).view(requests, 8)
        self.q = torch.randn(tokens, HEADS, SIZE).bfloat16()
        self.cache = torch.randn(requests * 8, KV_HEADS, PAGE, 2 * SIZE).bfloat16()

    def set(self, seqs):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        self.seqs = seqs
        queries, keys = torch.tensor(seqs).T
        self.offsets[1 : len(seqs) + 1], self.lengths[: len(seqs)] = queries.cumsum(0), keys
        return CommonAttentionMetadata(
            query_start_loc=self.offsets,
            query_start_loc_cpu=self.offsets,
            seq_lens=self.lengths,
            num_reqs=len(seqs),
            num_actual_tokens=len(self.q),
            max_query_len=int(queries.max()),
            max_seq_len=int(keys.max()),
            block_table_tensor=self.table,
            slot_mapping=None,
        )

    def check(self, layer, metadata):
        out = torch.full_like(self.q, torch.nan)
        layer.impl.forward(layer, self.q, None, None, self.cache, metadata, out)
        plain = dict(causal=True, window=(-1, -1), softcap=0, slopes=None, sinks=None)
        for row, (queries, keys) in enumerate(self.seqs):
            rows = slice(self.offsets[row], self.offsets[row] + queries)
            tokens = self.cache[self.table[row]].transpose(1, 2).flatten(0, 1)[:keys].double()
            expected, _, spread = oracle.attention(
                self.q[rows].double(), *tokens.chunk(2, -1), scale=SIZE**-0.5, **plain
            )
            oracle.assert_rows_close(out[rows], expected.transpose(0, 1), spread.T)


def replay(folder, mode, captured, replays, ragged_bound=1, in_place=False):
    """A graph is the launches of one step's metadata, made again after later steps are planned."""
    from vllm.config import CUDAGraphMode

    from tests import simulator
    from vllm_plugin.engine.layers import quire_layers

    options = dict(dtype="bfloat16", block_size=PAGE, variables={"QUIRE_NO_FALLBACK": "1"})
    with simulator.installed("hopper"), jobs.engine(folder, jobs.Run(), **options) as llm:
        (builder,) = jobs.builders(llm)
        builder.vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode[mode]
        builder.ragged_decode_bound = ragged_bound
        layer = next(iter(quire_layers(builder.vllm_config).values()))
        torch.manual_seed(0)
        step = Step()
        graph = builder.build_for_cudagraph_capture(step.set(captured))
        for seqs in replays:
            common = step.set(seqs)
            if in_place:
                builder.update_draft_decode_metadata(graph)
            else:
                builder.build(0, common)
            step.check(layer, graph)
            assert jobs.worker(llm).fault_watch.take() is None
        return builder.get_cudagraph_support(builder.vllm_config, builder.kv_cache_spec).name


DECODES = [(1, 100), (1, 3), (1, 64), (0, 0)]
DRAFTS = [(4, 100), (4, 4), (0, 0), (0, 0)]
RAGGED = [(2, 100), (1, 3), (3, 64), (1, 17)]
MIXED = [(1, 128), (40, 77), (5, 5), (0, 0)]


@pytest.mark.parametrize(
    ("mode", "captured", "replays", "options"),
    [
        ("FULL_AND_PIECEWISE", [(1, 1)] * 4, [DECODES], {}),
        ("FULL_AND_PIECEWISE", [(4, 4)] * 4, [DRAFTS], {}),
        ("FULL_AND_PIECEWISE", [(1, 1)] * 4, [DECODES], dict(in_place=True)),
        ("FULL_AND_PIECEWISE", [(8, 8)] * 4, [RAGGED, DECODES], dict(ragged_bound=8)),
        ("FULL", [(12, 12)] * 4, [MIXED, DECODES, DRAFTS], {}),
    ],
    ids=["decode", "speculation", "drafter", "adaptive-verification", "mixed"],
)
def test_a_captured_step_follows_later_plans(on_cpu, saved, mode, captured, replays, options):
    assert on_cpu(replay, saved("llama")[0], mode, captured, replays, **options) == "ALWAYS"


def steps_in_turn(folder):
    from tests import simulator
    from vllm_plugin.engine.layers import quire_layers

    options = dict(dtype="bfloat16", block_size=PAGE, variables={"QUIRE_NO_FALLBACK": "1"})
    with simulator.installed("hopper"), jobs.engine(folder, jobs.Run(), **options) as llm:
        (builder,) = jobs.builders(llm)
        layer = next(iter(quire_layers(builder.vllm_config).values()))
        torch.manual_seed(0)
        first, second = Step(), Step()
        steps = [(first, DECODES[:2]), (first, DECODES), (first, DECODES[::-1])]
        steps += [(second, DECODES), (second, MIXED), (second, DECODES)]
        plans = []
        for step, seqs in steps:
            metadata = builder.build(0, step.set(seqs))
            step.check(layer, metadata)
            plans.append(next(iter(metadata.plans.values())))
        return [after is before for before, after in pairwise(plans)]


def test_plans_are_kept_only_for_the_same_tensors_and_sizes(on_cpu, saved):
    assert on_cpu(steps_in_turn, saved("llama")[0]) == [False, True, False, False, False]


def counts(folder):
    from unittest import mock

    from vllm import SamplingParams

    from tests import simulator

    options = dict(dtype="bfloat16", kv_cache_dtype="fp8", block_size=PAGE, max_num_seqs=32)
    prefix, settings = models.prompts(256)[0], SamplingParams(max_tokens=1)
    with (
        simulator.installed("hopper", sm_count=1),
        mock.patch("vllm.v1.worker.cpu_worker.CPUWorker._should_warm_up_model", return_value=True),
        jobs.engine(folder, jobs.Run(), **options) as llm,
    ):
        found = llm.collective_rpc("quire_counts")
        for tails, scale in (([3], 1.0), (range(4, 36), 1e-4)):
            jobs.load_scales(scale, 1.0, llm)
            prompts = [{"prompt_token_ids": [*prefix, tail]} for tail in tails]
            llm.generate(prompts, settings, use_tqdm=False)
            llm.llm_engine.engine_core.get_output()  # A server's loop takes this idle step.
            found += llm.collective_rpc("quire_counts")
    return found


def test_a_worker_counts_shared_keys_and_saturated_values_but_not_its_warm_up(on_cpu, saved):
    start, alone, shared = on_cpu(counts, saved("llama")[0])
    assert start["layers"] == dict(hopper=2, portable=0, torch=0, other=0)
    keys = [(each["keys_seen"], each["keys_read"]) for each in (start, alone, shared)]
    assert keys == [(0, 0), (257, 257), (33 * 257, 257 + 256 + 32)]
    assert start["saturated_values"] == alone["saturated_values"] == 0
    written = 32 * 2 * KV_HEADS * SIZE  # Tokens, layers, and the numbers in a token's keys.
    assert 0.9 * written < shared["saturated_values"] <= written
    assert shared["fallback_calls"] == shared["index_faults"] == 0


def graph_support(folder, **options):
    from tests import simulator

    with simulator.installed("hopper"), jobs.engine(folder, jobs.Run(), **options) as llm:
        (builder,) = jobs.builders(llm)
        return builder.get_cudagraph_support(builder.vllm_config, builder.kv_cache_spec).name


def test_no_graphs_when_a_layer_falls_back(on_cpu, saved):
    assert on_cpu(graph_support, saved("llama")[0], dtype="float32") == "NEVER"


def reserved_and_allocated(folder):
    from unittest import mock

    from tests import simulator
    from vllm_plugin.engine.impl import QuireImpl

    reserve, reserved = QuireImpl._reserve_workspace, {}

    def record(impl, *args):
        reserve(impl, *args)
        reserved[impl] = impl.reserved.numel()

    # A GPU worker always measures a forward pass first; the CPU's must be told to.
    with (
        simulator.installed("hopper"),
        mock.patch.object(QuireImpl, "_reserve_workspace", record),
        mock.patch("vllm.v1.worker.cpu_worker.CPUWorker._should_warm_up_model", return_value=True),
        jobs.engine(folder, jobs.Run(), dtype="bfloat16") as llm,
    ):
        kinds = [kind for builder in jobs.builders(llm) for kind in builder.kinds.values()]
        assert all(impl.reserved is None for impl in reserved)
        return sum(reserved.values()), [kind.planner.workspace.numel() for kind in kinds]


def test_workspaces_are_counted_before_the_cache_is_sized(on_cpu, saved):
    reserved, allocated = on_cpu(reserved_and_allocated, saved("granite-sinks")[0])
    assert len(allocated) == 2
    assert reserved == sum(allocated) > 0
