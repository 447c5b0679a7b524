"""Two CPU processes that share a model by pipeline stage, or by head and by context."""

import pytest

from . import indexer, jobs, models

SHARDED = dict(tensor_parallel_size=2, decode_context_parallel_size=2, dcp_comm_backend="ag_rs")
# The engine's process has run torch's threads, which a fork would not survive.
SPAWNED = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}


def generate_sharded(*args, **options):
    from . import sharding

    with sharding.allowed():
        worker = "tests.engine.sharding.Worker"
        return jobs.generate(*args, worker_cls=worker, variables=SPAWNED, **SHARDED | options)


@pytest.mark.parametrize(
    ("style", "interleave"), [("one-kv-head", 4), ("deepseek", 1), ("glm-sparse", 4)]
)
def test_each_rank_caches_half_the_context(on_cpu, saved, style, interleave):
    folder, model = saved(style)
    first = models.prompts(1, 23, 150)
    second = [first[2][:140] + tail for tail in models.prompts(3, 40, seed=1)]
    options = dict(max_num_batched_tokens=64, cp_kv_cache_interleave_size=interleave, tokens=6)
    run = on_cpu(generate_sharded, folder, first, second, **options)
    model = indexer.in_transformers(model) if "sparse" in style else model
    models.assert_greedy(model, first + second, run.rounds[0] + run.rounds[1])
    assert [result.cached for result in run.rounds[1]] == [128, 128]


def test_each_pipeline_stage_serves_its_layers(on_cpu, saved):
    folder, model = saved("deepseek")
    prompts = models.prompts(70, 9)
    run = on_cpu(jobs.generate, folder, prompts, pipeline_parallel_size=2, variables=SPAWNED)
    models.assert_greedy(model, prompts, run.rounds[0])


def test_a_sparse_model_drafts_over_interleaved_shares_as_nixl_has_them(on_cpu, saved):
    drafts = "--speculative-config.method=ngram --speculative-config.num_speculative_tokens=2"
    options = f"-tp 2 -dcp 2 --block-size 64 --cp-kv-cache-interleave-size 64 {drafts}"
    assert on_cpu(refusal, saved("glm-sparse")[0], options) == ""
    # As with vLLM's own backends for such layers.
    assert "cp_kv_cache_interleave_size" in on_cpu(refusal, saved("one-kv-head")[0], options)


def refusal(folder, options):
    from vllm_plugin.engine.dry_run.start import start

    return start([str(folder), *options.split()]).refusal


@pytest.mark.parametrize(
    ("style", "options", "cause"),
    [
        ("mistral-window", "-tp 4", "a sliding window"),
        (
            "deepseek",
            "-tp 2 --speculative-config.method=ngram --speculative-config.num_speculative_tokens=2",
            "drafts for a dense latent model",
        ),
    ],
)
def test_what_a_share_of_the_context_cannot_serve_is_refused(on_cpu, saved, style, options, cause):
    found = on_cpu(refusal, saved(style)[0], f"{options} --decode-context-parallel-size 2")
    assert f"{cause} under decode context parallelism" in found
