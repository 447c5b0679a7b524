"""Latent models in the real engine on a CPU: through the fallback, and over simulated kernels."""

from contextlib import contextmanager, nullcontext
from functools import partial
from unittest import mock

import pytest
import torch
import transformers as hf

from tests import oracle

from . import indexer, jobs, models

PAGE = 64
CHUNKED = dict(block_size=PAGE, max_num_batched_tokens=96)


@pytest.fixture
def reference(saved):
    def load(style):
        folder, model = saved(style)
        return folder, indexer.in_transformers(model) if "sparse" in style else model

    return load


def stand_ins(folder):
    return indexer.in_vllm() if "sparse" in folder.name else nullcontext()


def generate(folder, *rounds, tier=None, **options):
    """The run, and the sorts of attention that it asked for. Contexts come in chunks of 64."""
    from vllm.model_executor.layers.attention.mla_attention import MLACommonMetadataBuilder

    from vllm_plugin.engine.latent import impl, prefill

    sorts = set()

    def record(plan, *args, **kwargs):
        if plan.spec.latent:
            sorts.add("decodes" if plan.batch.max_seqlen_q == 1 else "short prompts")
        else:
            sorts.add("prompts" if plan.spec.causal else "context")
        return run_attention(plan, *args, **kwargs)

    run_attention, chunk = impl.run_attention, "determine_chunked_prefill_workspace_size"
    with (
        stand_ins(folder),
        mock.patch.object(impl, "run_attention", record),
        mock.patch.object(prefill, "run_attention", record),
        mock.patch.object(MLACommonMetadataBuilder, chunk, return_value=64),
    ):
        job = partial(jobs.generate_simulated, tier) if tier else jobs.generate
        return job(folder, *rounds, **CHUNKED | options), sorts


def test_a_dense_model_gives_transformers_tokens_from_chunks_and_cached_prefixes(on_cpu, saved):
    folder, model = saved("deepseek")
    first = models.prompts(1, 23, 250, 60)
    second = [first[2][:200] + tail for tail in models.prompts(3, 40, 35, seed=1)]
    run, sorts = on_cpu(generate, folder, first, second)
    models.assert_greedy(model, first + second, run.rounds[0] + run.rounds[1])
    assert [result.cached for result in run.rounds[1]] == [192] * 3
    assert sorts == {"decodes", "short prompts", "prompts", "context"}
    assert "serves 2 of 2 attention layers with the PyTorch fallback" in run.log[0]


def test_a_sparse_model_gives_transformers_tokens_for_the_same_choice_of_keys(on_cpu, reference):
    folder, model = reference("glm-sparse")
    rounds = models.prompts(1, 23, 150), models.prompts(5, 40, seed=1)
    run, sorts = on_cpu(generate, folder, *rounds)
    models.assert_greedy(model, rounds[0] + rounds[1], run.rounds[0] + run.rounds[1])
    assert sorts == {"decodes", "prompts"}  # A prompt within the lists' width sees every key.
    assert "serves 3 of 3 attention layers with" in run.log[0]


def test_a_sparse_model_on_a_cpu_is_refused_with_the_cause(on_cpu, saved):
    with pytest.raises(ValueError, match="needs a GPU, for vLLM's indexer"):
        on_cpu(jobs.generate, saved("glm-sparse")[0])


def test_an_fp8_cache_is_rounded_with_the_checkpoints_scale(on_cpu, saved):
    folder, exact = saved("deepseek")
    prompts, scales = models.prompts(9, 150), partial(jobs.load_scales, 0.3, 7.0)
    run, _ = on_cpu(generate, folder, prompts, kv_cache_dtype="fp8", prepare=scales)
    rounded = models.with_latent_cache(folder, 0.3)
    errors = [models.logprob_error(model, prompts, run.rounds[0]) for model in (rounded, exact)]
    assert errors[0] < errors[1] / 20


@pytest.mark.parametrize(
    ("tier", "style", "cache"),
    [
        ("hopper", "deepseek", "auto"),
        ("portable", "deepseek", "auto"),
        ("portable", "deepseek", "fp8"),
        ("hopper", "glm-sparse", "auto"),
    ],
)
def test_generation_on_the_kernels(on_cpu, reference, tier, style, cache):
    folder, model = reference(style)
    prompts = models.prompts(9, 85)
    options = dict(dtype="bfloat16", kv_cache_dtype=cache, tokens=5, max_num_batched_tokens=52)
    run, sorts = on_cpu(generate, folder, prompts, tier=tier, **options)
    (line,) = run.log
    assert run.launches > 0 and "kernel" in line and "fallback" not in line
    # Hopper reads so short a chunk from the latent rows, and a CPU cannot expand FP8.
    assert ("context" in sorts) == (tier == "portable" and cache == "auto")
    # The model's own bfloat16 rounding is the yardstick.
    fallback, _ = on_cpu(generate, folder, prompts, **options)
    errors = [models.logprob_error(model, prompts, each.rounds[0]) for each in (run, fallback)]
    assert errors[0] < 2 * errors[1]


@contextmanager
def simulated(folder, **options):
    """The engine, a builder of its latent layers, and the first of those."""
    from tests import simulator
    from vllm_plugin.engine.latent.builder import LatentBuilder

    options |= dict(dtype="bfloat16", block_size=PAGE, variables={"QUIRE_NO_FALLBACK": "1"})
    with (
        stand_ins(folder),
        simulator.installed("hopper"),
        jobs.engine(folder, jobs.Run(), **options) as llm,
    ):
        builder = next(each for each in jobs.builders(llm) if isinstance(each, LatentBuilder))
        torch.manual_seed(0)
        yield llm, builder, builder.context.layer


class Step:
    """A runner's persistent buffers, as a CUDA graph would hold them."""

    def __init__(self, layer, requests=4, tokens=12, columns=2):
        self.layer, impl = layer, layer.impl
        self.offsets = torch.zeros(requests + 1, dtype=torch.int32)
        self.lengths = torch.zeros(requests, dtype=torch.int32)
        self.table = torch.randperm(requests * columns, dtype=torch.int32).view(requests, -1)
        # Head-major, as DeepSeek V3.2's layer has it.
        self.q_v = torch.randn(impl.num_heads, tokens, 512).bfloat16().transpose(0, 1)
        self.q = torch.randn(tokens, impl.num_heads, impl.qk_rope_head_dim).bfloat16()
        rows = torch.randn(self.table.numel(), PAGE, 512 + impl.qk_rope_head_dim).bfloat16()
        if impl.kv_cache_dtype == "fp8_ds_mla":
            parts = oracle.plain_ds_mla(rows[..., :512].float(), 1)
            parts = zip(parts, oracle.plain_ds_mla(rows[..., 512:], 0), strict=True)
            stored, self.rows = (torch.cat(pair, -1) for pair in parts)
        else:
            stored, self.rows = rows, rows.double()
        # Another layer's pages lie between this one's.
        self.cache = torch.stack([stored, stored.flip(0)], 1)[:, 0]

    def set(self, seqs, causal=True):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        self.seqs, self.causal = seqs, causal
        queries, keys = torch.tensor(seqs).T
        self.offsets[1:], self.lengths[:] = queries.cumsum(0), keys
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
            causal=causal,
        )

    def check(self, metadata, layers=1):
        from vllm.forward_context import set_forward_context

        impl = self.layer.impl
        tokens = [
            (request, position if self.causal else keys - 1)
            for request, (queries, keys) in enumerate(self.seqs)
            for position in range(keys - queries, keys)
        ]
        seen = [torch.arange(position + 1) for _, position in tokens]
        if impl.is_sparse:
            chosen = impl.topk_indices_buffer.fill_(7)  # What is left past the real tokens.
            chosen[: len(tokens)] = indexer.choice([p for _, p in tokens], 0, chosen.shape[1])
            seen = [row[row >= 0] for row in chosen[: len(tokens)]]
        with set_forward_context(metadata, impl.config):
            for _ in range(layers):
                out, _ = impl.forward_mqa((self.q_v, self.q), self.cache, metadata, self.layer)
        plain = dict(causal=False, window=(-1, -1), softcap=0, slopes=None, sinks=None)
        for token, ((request, _), keys) in enumerate(zip(tokens, seen, strict=True)):
            rows = self.rows[self.table[request]].flatten(0, 1)[keys, None]
            q = torch.cat([self.q_v[token], self.q[token]], -1)[None].double()
            expected, _, spread = oracle.attention(
                q, rows, rows[..., :512], scale=impl.scale, **plain
            )
            oracle.assert_rows_close(out[token, None], expected.transpose(0, 1), spread.T)
        assert not out[len(tokens) :].any()


def replay(folder, **options):
    """A graph is the launches of one step's metadata, made again after later steps are planned."""
    decodes = [(1, 100), (1, 3), (1, 64), (0, 0)]
    drafts = [(3, 100), (3, 3), (0, 0), (0, 0)]
    ragged = [(2, 100), (1, 3), (3, 64), (1, 17)]
    with simulated(folder, **options) as (llm, builder, layer):
        for queries, bound, replays in [(1, 1, [decodes]), (3, 1, [drafts]), (3, 3, [ragged])]:
            builder.ragged_decode_bound, step = bound, Step(layer, tokens=4 * queries)
            graph = builder.build_for_cudagraph_capture(step.set([(queries, queries)] * 4))
            for seqs in replays + [decodes] * (bound > 1):
                builder.build(0, step.set(seqs))
                step.check(graph)
        step = Step(layer, tokens=4)
        graph = builder.build_for_cudagraph_capture(step.set([(1, 1), (0, 0), (0, 0), (0, 0)]))
        step.set(decodes)
        builder.update_draft_decode_metadata(graph)
        step.check(graph)
        assert jobs.worker(llm).fault_watch.take() is None
        return builder.get_cudagraph_support(builder.vllm_config, builder.kv_cache_spec).name


@pytest.mark.parametrize(
    ("style", "cache"), [("deepseek", "auto"), ("glm-sparse", "auto"), ("glm-sparse", "fp8_ds_mla")]
)
def test_captured_decodes_drafts_and_drafters_follow_later_plans(on_cpu, saved, style, cache):
    assert on_cpu(replay, saved(style)[0], kv_cache_dtype=cache) == "UNIFORM_BATCH"


def plans_of_sparse_steps(folder):
    with simulated(folder) as (_, builder, layer):
        step, seen = Step(layer, tokens=4), []
        metadata = builder.build(0, step.set([(1, 100), (1, 3), (1, 64), (0, 0)]))
        step.check(metadata)
        with mock.patch.object(builder, "plan", wraps=builder.plan) as plan:
            builder.build(0, step.set([(1, 3), (1, 100), (1, 64), (1, 9)]))
            seen.append(plan.call_count)
            for _ in range(2):
                step.check(metadata, layers=3)
                seen.append(plan.call_count)
    return seen


def test_each_forward_pass_plans_its_lists_once_and_a_build_never(on_cpu, saved):
    """So a graph that is captured after a warm-up with the same metadata has its own plan."""
    assert on_cpu(plans_of_sparse_steps, saved("glm-sparse")[0]) == [0, 1, 2]


def other_steps(folder):
    with simulated(folder, max_num_seqs=12) as (_, builder, layer):
        step = Step(layer, requests=12, columns=16)
        step.table[:, :15] = step.table[0, :15].clone()
        metadata = builder.build(0, step.set([(1, 961 + own) for own in range(12)]))
        step.check(metadata)
        shared = str(metadata.plan)

        builder.non_causal_multi_token_decode, step = True, Step(layer)
        step.check(builder.build(0, step.set([(4, 100), (4, 4), (4, 33), (0, 0)], causal=False)))
    return shared


def test_a_prefix_is_shared_and_a_drafters_block_may_see_ahead(on_cpu, saved):
    assert "shared by requests 0-11" in on_cpu(other_steps, saved("deepseek")[0])


def without_a_rotary_part(folder):
    with simulated(folder) as (_, builder, layer):
        layer.impl.qk_rope_head_dim = 0
        builder.specs[True] = layer.impl.spec(PAGE)
        step = Step(layer)
        rows, step.cache = step.cache.flatten(0, 1), torch.zeros_like(step.cache)
        nothing, slots = rows[:, None, :0], torch.arange(len(rows))
        layer.impl.do_kv_cache_update(rows, nothing, step.cache, slots, "auto", layer._k_scale)
        step.check(builder.build(0, step.set([(1, 100), (3, 3), (2, 64), (0, 0)])))
        return torch.equal(step.cache.flatten(0, 1), rows)


def test_rows_without_a_rotary_part_are_written_and_read(on_cpu, saved):
    assert on_cpu(without_a_rotary_part, saved("deepseek")[0])


def past_the_page_limit(folder, budget):
    """The second step of a prompt of 140 tokens meets a page that is not backed."""
    from vllm import SamplingParams

    from vllm_plugin.engine.layers import quire_layers

    with simulated(folder, max_num_batched_tokens=budget) as (llm, builder, _):
        core, build, limit = llm.llm_engine, builder.build, torch.tensor([9], dtype=torch.int32)
        for layer in quire_layers(builder.vllm_config).values():
            layer.impl.page_limit = limit
        builder.reorder_batch_threshold = 32  # So that a chunk of 70 gathers its context.

        def spoil(prefix, step):
            step.block_table_tensor[0, 1] = 9
            return build(prefix, step)

        two = SamplingParams(temperature=0, max_tokens=2, ignore_eos=True)
        core.add_request("a", {"prompt_token_ids": models.prompts(140)[0]}, two)
        core.step()
        with mock.patch.object(builder, "build", spoil):
            core.step()


@pytest.mark.parametrize(
    ("style", "budget", "message"),
    [
        ("deepseek", 140, r"block_table\[0, 1\] is 9"),
        ("deepseek", 70, r"block_table\[0, 1\] is 9"),
        ("glm-sparse", 140, r"is (5[789]|6[0-3])\d\b"),
    ],
    ids=["decode", "context", "list"],
)
def test_a_page_past_the_limit_stops_the_engine(on_cpu, saved, style, budget, message):
    from vllm_plugin import IndexFault

    with pytest.raises(IndexFault, match=message):
        on_cpu(past_the_page_limit, saved(style)[0], budget)


def dry_run(folder, options):
    from vllm_plugin.engine.dry_run.start import start

    found = start([str(folder), *options.split()])
    shapes = {(x.num_heads, x.head_size, x.format.name, x.sparse, x.causal) for x in found.layers}
    return found.served, found.total, shapes, found.refusal


@pytest.mark.parametrize("options", ["--dtype float16", "--kv-cache-dtype fp8_e4m3"])
def test_a_model_that_would_lose_its_sinks_is_refused(on_cpu, tmp_path, options):
    hf.HYV4Config(architectures=["HYV4ForCausalLM"]).save_pretrained(tmp_path)
    assert "this model's sinks" in on_cpu(dry_run, tmp_path, options)[-1]


def test_a_dry_run_has_the_latent_layer_and_its_prompts_and_no_indexer(on_cpu, tmp_path):
    config = hf.DeepseekV32Config(architectures=["DeepseekV32ForCausalLM"], num_hidden_layers=2)
    config.save_pretrained(tmp_path)
    prompts = {(16, 192, "bf16", False, causal) for causal in (True, False)}
    found = on_cpu(dry_run, tmp_path, "-tp 8 --kv-cache-dtype fp8_ds_mla")
    assert found == (2, 2, {(16, 64, "fp8_ds_mla", True, True), *prompts}, "")
    assert "block_size" in on_cpu(dry_run, tmp_path, "--block-size 16")[-1]


def reserved_and_allocated(folder):
    from vllm_plugin import workspace_bytes
    from vllm_plugin.engine.latent.impl import LatentImpl

    reserve, reserved = LatentImpl.reserve_workspace, {}

    def record(impl):
        reserve(impl)
        reserved[impl] = impl.reserved.numel()

    # A GPU worker always measures a forward pass first; the CPU's must be told to.
    with (
        mock.patch.object(LatentImpl, "reserve_workspace", record),
        mock.patch("vllm.v1.worker.cpu_worker.CPUWorker._should_warm_up_model", return_value=True),
        simulated(folder, max_num_batched_tokens=40) as (_, builder, layer),
    ):
        assert all(impl.reserved is None for impl in reserved)
        prompts = [workspace_bytes(spec, 8, builder.device) for spec in layer.prefill_backend.specs]
        return sum(reserved.values()), builder.planner.workspace.numel() + sum(prompts)


def test_workspaces_are_counted_before_the_cache_is_sized(on_cpu, saved):
    reserved, allocated = on_cpu(reserved_and_allocated, saved("deepseek")[0])
    assert reserved == allocated > 0
