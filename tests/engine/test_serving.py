"""What the scheduler and the cache do to attention, on the CPU."""

from functools import partial
from unittest import mock

import pytest
import torch

from . import jobs, models


@pytest.mark.parametrize("style", ["llama", "gemma-softcap"])
def test_prefix_caching(on_cpu, saved, style):
    folder, model = saved(style)
    shared, *tails = models.prompts(100, 5, 1, 40)
    first, second = [shared + tails[0]], [shared + tail for tail in tails[1:]]
    run = on_cpu(jobs.generate, folder, first, second, block_size=16)
    models.assert_greedy(model, first + second, run.rounds[0] + run.rounds[1])
    assert [result.cached for result in run.rounds[1]] == [96, 96]


def test_preemption(on_cpu, saved):
    folder, model = saved("llama")
    prompts = models.prompts(30, 31, 29, 28)
    small = dict(block_size=16, num_gpu_blocks_override=11, max_model_len=128)
    run = on_cpu(jobs.generate, folder, prompts, tokens=40, **small)
    models.assert_greedy(model, prompts, run.rounds[0])
    assert run.preemptions > 0


@pytest.mark.parametrize(
    ("layout", "block_size"),
    [("LBNHC", 64), ("LHBNC", 32), ("BLHNC", 48), ("BLNHC", 16), ("BHLNC", 272)],
)
def test_layouts_and_block_sizes(on_cpu, saved, layout, block_size):
    folder, model = saved("llama")
    prompts = models.prompts(300, 9)
    variables = {"VLLM_KV_CACHE_LAYOUT": layout}
    run = on_cpu(jobs.generate, folder, prompts, block_size=block_size, variables=variables)
    models.assert_greedy(model, prompts, run.rounds[0])
    assert run.layout == layout


def regroup_last_layer(llm):
    """As a drafter does, whose layers stay in the target's group too."""
    (builder,) = jobs.builders(llm)
    last = builder.layer_names[-1:]
    type(builder)(builder.kv_cache_spec, last, builder.vllm_config, builder.device)


def test_windowed_and_full_layers_in_one_group_and_one_of_them_in_a_second(on_cpu, saved):
    folder, model = saved("gemma-softcap")
    prompts = models.prompts(90, 9)
    options = dict(disable_hybrid_kv_cache_manager=True, prepare=regroup_last_layer)
    run = on_cpu(jobs.generate, folder, prompts, **options)
    models.assert_greedy(model, prompts, run.rounds[0])


def test_layers_share_one_plan_a_step_and_start_up_logs_one_line(on_cpu, saved):
    run = on_cpu(jobs.generate, saved("llama")[0], models.prompts(20), tokens=3)
    assert run.steps == [[20], [1], [1]]
    (line,) = run.log
    assert "serves 2 of 2 attention layers with the PyTorch fallback (the kernels need an" in line


def test_sampling_on_the_cpu(on_cpu, saved):
    """The runner's ops that greedy decoding leaves out."""
    folder, model = saved("llama")
    (prompt,) = models.prompts(10)
    best = int(model(torch.tensor([prompt])).logits[0, -1].argmax())
    free = dict(max_tokens=8, ignore_eos=True)
    seeded, again, other, biased, allowed, held = on_cpu(
        jobs.sample,
        folder,
        prompt,
        free | dict(seed=1),
        free | dict(seed=1),
        free | dict(seed=2),
        free | dict(temperature=0, logit_bias={7: 100}),
        free | dict(allowed_token_ids=[11, 12], seed=1),
        dict(temperature=0, min_tokens=4, max_tokens=4, stop_token_ids=[best]),
    )
    assert seeded == again != other
    assert biased == [7] * 8
    assert set(allowed) <= {11, 12}
    assert len(held) == 4 and best not in held


def test_truncated_sampling_on_the_cpu_draws_exactly_the_tokens_that_it_should(on_cpu, saved):
    folder, model = saved("llama")
    (prompt,) = models.prompts(10)
    chances, order = model(torch.tensor([prompt])).logits[0, -1].softmax(-1).sort(descending=True)
    chances = chances.tolist()
    two = dict(top_p=chances[0] + chances[1] / 2)
    cuts = [
        dict(top_k=3),
        two,
        dict(top_k=2, top_p=0.99),
        dict(min_p=chances[1] / chances[0] - 1e-4),
    ]
    penalties = dict(repetition_penalty=1.01, frequency_penalty=0.1, presence_penalty=0.1)
    cuts += [dict(top_k=3, **penalties)]
    settings = [cut | dict(max_tokens=1, seed=seed) for cut in cuts for seed in range(24)]
    drawn = torch.tensor(on_cpu(jobs.sample, folder, prompt, *settings)).view(len(cuts), -1)
    assert [set(row) for row in drawn.tolist()] == [
        set(order[:kept].tolist()) for kept in (3, 2, 2, 2, 3)
    ]


@pytest.fixture(scope="module")
def unquantised(on_cpu, saved):
    return on_cpu(jobs.generate, saved("llama")[0], [], dtype="bfloat16", block_size=16)


@pytest.mark.parametrize(
    ("cache", "layout", "gain"),
    [
        ("fp8", "LBHNC", 2),
        ("fp8_e5m2", "LBNHC", 2),
        ("nvfp4", "LBHNC", 32 / 9),
        ("nvfp4", "BLNHC", 32 / 9),
        ("anchored", "BLNHC", 8 / 3),
    ],
)
def test_quantised_cache(on_cpu, saved, unquantised, cache, layout, gain):
    """The engine equals transformers with its keys and values rounded to the same format."""
    folder, _ = saved("llama")
    prompts = models.prompts(40, 7)
    scales = (0.5, 2.0) if cache == "nvfp4" else ([0.5, 0.03], [3.0, 0.25])
    options = dict(kv_cache_dtype=cache, block_size=16, max_num_batched_tokens=32)
    options |= dict(prepare=partial(jobs.load_scales, *scales))
    variables = {"VLLM_KV_CACHE_LAYOUT": layout}
    run = on_cpu(jobs.generate, folder, prompts, tokens=6, variables=variables, **options)
    # A value that falls the other way at a rounding boundary moves the result a little.
    rounded = models.logprob_error(models.with_cache(folder, cache, scales), prompts, run.rounds[0])
    assert rounded < models.logprob_error(saved("llama")[1], prompts, run.rounds[0]) / 10
    assert run.capacity / unquantised.capacity == pytest.approx(gain, rel=0.002)


def test_an_anchored_cache_has_pages_of_64_unless_told_otherwise(on_cpu, saved, unquantised):
    run = on_cpu(jobs.generate, saved("llama")[0], [], kv_cache_dtype="anchored", block_size=None)
    assert run.capacity / unquantised.capacity > 2.8


def test_reused_preempted_and_windowed_anchored_pages_give_the_same_answers(on_cpu, saved):
    """As they do with a page for every token, and nothing shared."""
    folder, _ = saved("gemma-softcap")
    shared, *tails = models.prompts(37, 2, 1, 5)
    rounds = [shared + tails[0]], [shared + tail for tail in tails]
    options = dict(kv_cache_dtype="anchored", block_size=16, tokens=30, max_model_len=80)
    roomy = on_cpu(jobs.generate, folder, *rounds, enable_prefix_caching=False, **options)
    tight = dict(num_gpu_blocks_override=16, max_num_batched_tokens=24)
    run = on_cpu(jobs.generate, folder, *rounds, **tight, **options)
    assert run.preemptions > 0 and run.rounds[1][0].cached == 32
    assert [each.tokens for each in run.rounds[1]] == [each.tokens for each in roomy.rounds[1]]


@pytest.mark.parametrize(
    ("style", "options", "reason"),
    [
        ("llama", dict(block_size=24), "block_size not supported"),
        ("llama", dict(kv_cache_dtype="int8_per_token_head"), "kv_cache_dtype not supported"),
        ("llama", dict(hf_overrides={"head_dim": 20}), "head_size not supported"),
        ("phi3-96", dict(kv_cache_dtype="nvfp4"), "head_size is 96; with nvfp4 keys"),
        ("llama", dict(variables={"QUIRE_NO_FALLBACK": "1"}), "QUIRE_NO_FALLBACK is set"),
        (
            "llama",
            dict(kv_cache_dtype="nvfp4", variables={"VLLM_KV_CACHE_LAYOUT": "LHBNC"}),
            "unset VLLM_KV_CACHE_LAYOUT",
        ),
    ],
)
def test_refused_at_start_up(on_cpu, saved, style, options, reason):
    with pytest.raises((ValueError, RuntimeError), match=reason):
        on_cpu(jobs.generate, saved(style)[0], **options)


def start_after(change, folder, **options):
    """Starts an engine whose layers `change` has altered, as another checkpoint would have."""
    from vllm_plugin.engine.cpu.worker import QuireCpuWorker

    load = QuireCpuWorker.load_model

    def load_model(worker):
        load(worker)
        change(list(worker.compilation_config.static_forward_context.values()))

    with mock.patch.object(QuireCpuWorker, "load_model", load_model):
        return jobs.generate(folder, **options)


def give_away(count, layers):
    from vllm_plugin.engine.backend import QuireBackend
    from vllm_plugin.engine.metadata import QuireMetadataBuilder

    class Other(QuireBackend):
        get_name = staticmethod(lambda: "OTHER")
        get_builder_cls = staticmethod(lambda: QuireMetadataBuilder)

    for layer in layers[:count]:
        layer.attn_backend, layer.impl = Other, mock.Mock()


def test_start_up_names_the_backend_of_other_layers_and_fails_if_they_are_all(on_cpu, saved):
    (line,) = on_cpu(start_after, partial(give_away, 1), saved("llama")[0]).log
    assert "serves 1 of 2 attention layers (OTHER serves 1) with" in line
    with pytest.raises(ValueError, match=r"0 of 2 attention layers.*own backend .OTHER serves 2"):
        on_cpu(start_after, partial(give_away, 2), saved("llama")[0])


def set_scale(name, values, layers):
    setattr(layers[-1], f"_{name}", torch.tensor(values))


@pytest.mark.parametrize(
    ("name", "values"), [("k_scale", 0.0), ("k_scale", torch.nan), ("v_scale", [1.0, torch.inf])]
)
def test_a_bad_cache_scale_is_refused_at_start_up(on_cpu, saved, name, values):
    with pytest.raises(ValueError, match=f"{name} of model.layers.1.self_attn.attn is"):
        on_cpu(
            start_after, partial(set_scale, name, values), saved("llama")[0], kv_cache_dtype="fp8"
        )


def nvfp4_refusals(folder):
    from vllm.config import KVTransferConfig
    from vllm.platforms import current_platform

    from vllm_plugin.engine.refusals import check_nvfp4_is_private

    def refusal(config, capability):
        family = mock.patch.object(
            type(current_platform), "is_device_capability_family", staticmethod(capability.__eq__)
        )
        try:
            with family:
                return check_nvfp4_is_private(config)
        except ValueError as error:
            return str(error)

    with jobs.engine(folder, jobs.Run(), kv_cache_dtype="nvfp4") as llm:
        config = llm.llm_engine.vllm_config
        connector = KVTransferConfig(kv_connector="OffloadingConnector", kv_role="kv_both")
        found = [refusal(config, 100)]
        with mock.patch.object(config, "kv_transfer_config", connector):
            found += [refusal(config, 90), refusal(config, 100)]
        first, second = config.compilation_config.static_forward_context.values()
        first.kv_sharing_target_layer_name = second.layer_name
        give_away(1, [first])
        return [*found, refusal(config, 100)]


def test_nvfp4_pages_are_not_shared_where_other_backends_swizzle_them(on_cpu, saved):
    private, on_hopper, offloaded, shared = on_cpu(nvfp4_refusals, saved("llama")[0])
    assert private is None and on_hopper is None
    assert "the KV connector OffloadingConnector" in offloaded
    assert "the layer model.layers.0" in shared


def test_batch_invariance_is_refused_over_the_fallback(alone, saved):
    """In a process of its own, because the variable makes vLLM replace torch's operators."""
    variables = {"VLLM_ATTENTION_BACKEND": "QUIRE", "VLLM_BATCH_INVARIANT": "1"}
    with pytest.raises(RuntimeError, match="VLLM_BATCH_INVARIANT needs Quire's kernels"):
        alone(variables, jobs.generate, saved("llama")[0])
