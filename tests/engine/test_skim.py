"""The skim cache in the engine. Thresholds this large make the fallback skim a thousand keys."""

import os
from types import SimpleNamespace
from unittest import mock

import pytest

from vllm_plugin.core.skimming import SKIM_COUNTS, shares_read

from . import jobs, models
from . import test_connectors as connectors
from .test_parallel import refusal

SKIM = dict(kv_cache_dtype="skim", max_model_len=1024, block_size=16)
EAGERLY = {"QUIRE_SKIM": "30"}


def served(folder, *rounds, tokens=4, **options):
    """The run, the counters' samples on /metrics, and each layer's seed."""
    from vllm import SamplingParams

    from vllm_plugin.engine import layers, metrics

    run, workers = jobs.Run(), metrics.Workers()
    greedy = SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, logprobs=0)
    with jobs.engine(folder, run, **SKIM | options) as llm:
        for prompts in rounds:
            inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
            run.rounds.append(list(map(jobs.result, llm.generate(inputs, greedy, use_tqdm=False))))
        jobs.worker(llm).quire_counters.after_step(idle=True)
        workers._answers = llm.collective_rpc("quire_counts")
        seeds = [x.impl.seed for x in layers.quire_layers(llm.llm_engine.vllm_config).values()]
    samples = {each.name: each.value for family in workers.collect() for each in family.samples}
    return run, [samples[f"quire:{name}_total"] for name in SKIM_COUNTS], seeds


def test_with_thresholds_of_0_it_answers_as_the_anchored_cache(on_cpu, saved):
    folder, prompts = saved("llama")[0], models.prompts(900)
    whole, counts, _ = on_cpu(served, folder, prompts, variables={"QUIRE_SKIM": "0"})
    anchored, *_ = on_cpu(served, folder, prompts, kv_cache_dtype="anchored")
    assert whole.rounds == anchored.rounds and whole.capacity == anchored.capacity
    assert counts == [0, 0, 0, 0]


def test_prompts_and_decodes_are_skimmed_and_counted_the_same_in_every_run(on_cpu, saved):
    options = dict(variables=EAGERLY, max_num_batched_tokens=300)
    folder, prompts = saved("llama")[0], models.prompts(900, 20)
    (run, counts, seeds), again = (on_cpu(served, folder, prompts, **options) for _ in range(2))
    assert (run.rounds, counts) == (again[0].rounds, again[1])
    assert counts[2] == 2 * 2 * (901 + 902 + 903)  # Layers, KV heads, and the three decodes.
    assert all(0.25 < shares_read(counts)[kind] < 0.8 for kind in ("prompt", "decode"))
    assert seeds == [1241800742, 489695470]  # In any process.


def test_skimmed_requests_reuse_a_prefix_and_outlive_preemption(on_cpu, saved):
    shared, *tails = models.prompts(800, 30, 30, 30)
    rounds = [shared + tails[0]], [shared + tail for tail in tails[1:]]
    options = dict(variables=EAGERLY, tokens=40, max_model_len=880)
    roomy, *_ = on_cpu(served, saved("llama")[0], *rounds, **options)
    run, counts, _ = on_cpu(
        served, saved("llama")[0], *rounds, num_gpu_blocks_override=58, **options
    )
    assert run.preemptions > 0 and [each.cached for each in run.rounds[1]] == [800, 800]
    assert shares_read(counts)["decode"] < 0.8
    # A preempted request's tokens are read again as a prompt, which chooses other keys.
    (first, second), (unhurried, also) = run.rounds[1], roomy.rounds[1]
    assert first.tokens == unhurried.tokens
    assert len(second.tokens) == 40 and second.tokens[:10] == also.tokens[:10]


def stored_pages(folder, prompts, **options):
    """For each prompt, a list of its pages' bytes in all layers."""
    import torch
    from vllm import SamplingParams

    from vllm_plugin.engine.impl import QuireImpl

    forward, last, stored = QuireImpl.forward, {}, []

    def record(impl, layer, query, key, value, cache, step, *args, **kwargs):
        if step is not None:
            last[impl] = cache[step.block_table[0].long()].flatten(1)
        return forward(impl, layer, query, key, value, cache, step, *args, **kwargs)

    options |= dict(variables=EAGERLY, enable_prefix_caching=False)
    with (
        jobs.engine(folder, jobs.Run(), **SKIM | options) as llm,
        mock.patch.object(QuireImpl, "forward", record),
    ):
        for prompt in prompts:
            llm.generate(
                [{"prompt_token_ids": prompt}], SamplingParams(max_tokens=1), use_tqdm=False
            )
            stored.append([page.numpy().tobytes() for page in torch.cat([*last.values()], 1)])
        return stored, jobs.worker(llm).quire_counters._live[3:].tolist()


@pytest.mark.parametrize(
    ("style", "block_size", "chunk", "agreed"),
    [("no-gqa", 16, 203, 880), ("qwen", 16, 203, 848), ("qwen", 48, 301, 912)],
)
def test_a_page_depends_on_no_later_token(on_cpu, saved, style, block_size, chunk, agreed):
    """The prompts part in the middle of 32 tokens, which could otherwise share a choice."""
    shared, *tails = models.prompts(agreed, 1000 - agreed, 1000 - agreed)
    prompts = [shared + tail for tail in tails]
    options = dict(block_size=block_size, max_num_batched_tokens=chunk)
    (ours, theirs), counts = on_cpu(stored_pages, saved(style)[0], prompts, **options)
    pages = agreed // block_size
    assert ours[:pages] == theirs[:pages] and ours[pages] != theirs[pages]
    assert shares_read(counts)["prompt"] < 0.8


def reuse_keys(connector, **sizes):
    from vllm_plugin.engine import layers

    unset = dict.fromkeys(["hash_block_size", "cache_hit_alignment_tokens", "prefix_match_unit"])
    cache = SimpleNamespace(**unset | sizes)
    return layers.reuse_keys(SimpleNamespace(cache_config=cache, kv_transfer_config=connector))


def bounds_with_finer_hits(folder):
    from vllm_plugin.engine.layers import quire_layers

    with jobs.engine(folder, jobs.Run(), **SKIM | dict(block_size=64)) as llm:
        config = llm.llm_engine.vllm_config
        impl = next(iter(quire_layers(config).values())).impl
        assert config.cache_config.cache_hit_alignment_tokens == 64
        config.cache_config.cache_hit_alignment_tokens = 16
        return impl.specs[0].choice_bounds, impl.parts(64, 64, True)[0].choice_bounds


def test_no_choice_spans_a_place_where_a_prefix_can_be_reused(on_cpu, saved):
    assert on_cpu(bounds_with_finer_hits, saved("llama")[0]) == (64, 16)
    sizes = dict(hash_block_size=16, cache_hit_alignment_tokens=64)
    assert [on_cpu(reuse_keys, connector, **sizes) for connector in (None, "any")] == [64, 16]
    assert on_cpu(reuse_keys, None, prefix_match_unit=8) == 8


def room(folder, cache):
    """The bytes reserved while vLLM measures, and each workspace's size and room."""
    from vllm_plugin.engine import impl

    reserve, reserved = impl.QuireImpl._reserve_workspace, {}

    def record(layer, *args):
        reserve(layer, *args)
        reserved[layer] = layer.reserved.numel()

    kinds = ["sliding_attention"] * 2 + ["full_attention"] * 6
    options = dict(hf_overrides=dict(num_hidden_layers=8, layer_types=kinds), load_format="dummy")
    options |= SKIM | dict(kv_cache_dtype=cache, max_num_batched_tokens=100)
    # A GPU worker always measures a forward pass first; the CPU's must be told to.
    with (
        mock.patch.object(impl, "workspace_bytes", lambda spec, *_: 60 + spec.max_seqlen_k),
        mock.patch.object(impl.QuireImpl, "_reserve_workspace", record),
        mock.patch("vllm.v1.worker.cpu_worker.CPUWorker._should_warm_up_model", return_value=True),
        jobs.engine(folder, jobs.Run(), **options) as llm,
    ):
        assert all(layer.reserved is None for layer in reserved)
        return sum(reserved.values()), sorted(
            (kind.planner.workspace.numel(), kind.causal.max_seqlen_k, kind.causal.max_seqlen_q)
            for builder in jobs.builders(llm)
            for kind in builder.kinds.values()
        )


@pytest.mark.parametrize(("cache", "full"), [("skim", (1084, 1024, 100)), ("auto", (60, 0, 0))])
def test_only_whole_quantised_contexts_get_room_and_it_is_counted(on_cpu, saved, cache, full):
    reserved, workspaces = on_cpu(room, saved("gemma-softcap")[0], cache)
    assert workspaces == [(60, 0, 0), full, full, full]
    assert reserved == 60 + 3 * full[0]


def refusal_under(variables, *args):
    with mock.patch.dict(os.environ, variables):
        return refusal(*args)


@pytest.mark.parametrize(
    ("style", "options", "variables", "cause"),
    [
        ("llama", "", {"VLLM_BATCH_INVARIANT": "1"}, "a skim cache is not batch invariant"),
        ("llama", "", {"QUIRE_SKIM": "half"}, "QUIRE_SKIM is 'half'"),
        ("one-kv-head", "-tp 2 -dcp 2", {}, "skim under decode context parallelism"),
        ("deepseek", "", {}, "in place of --kv-cache-dtype skim, use one of"),
    ],
)
def test_what_cannot_be_skimmed_is_refused(on_cpu, saved, style, options, variables, cause):
    options += " --kv-cache-dtype skim"
    assert cause in on_cpu(refusal_under, variables, saved(style)[0], options)


def test_batch_invariance_may_read_a_skim_cache_whole(on_cpu, saved):
    variables = {"VLLM_BATCH_INVARIANT": "1", "QUIRE_SKIM": "0"}
    assert on_cpu(refusal_under, variables, saved("llama")[0], "--kv-cache-dtype skim") == ""


def copied_to_ray(folder):
    from vllm.ray.ray_env import get_env_vars_to_copy

    theirs = {"VLLM_RAY_EXTRA_ENV_VAR_PREFIXES_TO_COPY": "MINE_", "MINE_A": "1", "QUIRE_SKIM": "2"}
    with mock.patch.dict(os.environ, theirs):
        assert refusal(folder, "") == ""
        return get_env_vars_to_copy()


def test_rays_workers_get_quires_variables_beside_the_users(on_cpu, saved):
    assert on_cpu(copied_to_ray, saved("llama")[0]) >= {"MINE_A", "QUIRE_SKIM"}


def test_a_store_never_gives_anchored_pages_for_skim_pages(on_cpu, saved):
    replicas = [dict(kv_cache_dtype=name) for name in ("anchored", "skim", "skim")]
    store = connectors.transfer(connectors.STORE)
    runs = on_cpu(connectors.on_one_store, saved("llama")[0], store, *replicas)
    assert connectors.moved(runs) == [0, 0, 128]
    connectors.assert_answers_as(runs[2], runs[1])


def name_of_window_pages(folder, cache, window):
    import torch
    from vllm.config import set_current_vllm_config
    from vllm.v1.kv_cache_interface import AttentionSpec

    from vllm_plugin.engine.backend import QuireBackend
    from vllm_plugin.engine.connectors import check_packed_pages_stay_whole

    nixl = connectors.transfer("NixlConnector")
    config = connectors.config_of(folder, nixl, cache)
    config.cache_config.sliding_window_cache_dtype = window
    check_packed_pages_stay_whole(config)
    spec = AttentionSpec(block_size=64, num_kv_heads=2, head_size=64, dtype=torch.int8)
    with set_current_vllm_config(config):
        return QuireBackend.customize_spec(spec).cache_dtype_str


def test_connectors_are_told_the_format_of_layers_with_a_dtype_of_their_own(on_cpu, saved):
    folder = saved("gemma-softcap")[0]
    for window in ("anchored", "skim"):
        assert on_cpu(name_of_window_pages, folder, "auto", window) == window
    with pytest.raises(ValueError, match="cannot tell anchored pages from skim pages"):
        on_cpu(name_of_window_pages, folder, "skim", "anchored")
