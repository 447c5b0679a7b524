"""Masks that need ranges: vLLM's real layers and builders, on the fallback and on the kernels."""

from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

from tests import oracle

from . import jobs, models

HEADS, KV_HEADS, SIZE, PAGE, REQUESTS, COLUMNS, TOKENS = 4, 2, 128, 16, 4, 16, 96
TIERS = [None, "hopper", "portable"]
IMAGES = dict(is_mm_prefix_lm=True)


class Rig:
    """One layer and its builder, with a runner's persistent buffers and a full cache."""

    def __init__(self, config, make, pool, place, **options):
        from vllm.utils.torch_utils import set_default_torch_dtype

        with set_default_torch_dtype(torch.bfloat16), place:
            options |= dict(cache_config=config.cache_config, prefix="layers.0.attn")
            self.layer = make(HEADS, SIZE, SIZE**-0.5, num_kv_heads=KV_HEADS, **options)
        page = replace(self.layer.get_kv_cache_config(config).spec, block_size=PAGE)
        builder = self.layer.get_attn_backend().get_builder_cls()
        self.builder = builder(page, [self.layer.layer_name], config, place)
        self.support = builder.get_cudagraph_support(config, page).name
        torch.manual_seed(0)
        self.pool, self.place, pages = pool, place, REQUESTS * COLUMNS
        with place:
            self.offsets = torch.zeros(REQUESTS + 1, dtype=torch.int32)
            self.lengths = torch.zeros(REQUESTS, dtype=torch.int32)
            self.table = torch.randperm(pages, dtype=torch.int32).view(REQUESTS, COLUMNS)
            self.q = torch.randn(TOKENS, HEADS, SIZE).bfloat16()
            self.cache = torch.randn(pages, KV_HEADS, PAGE * pool, 2 * SIZE).bfloat16()

    def build(self, seqs, table=None, **fields):
        from vllm.v1.attention.backend import CommonAttentionMetadata

        self.seqs = seqs
        queries, keys = torch.tensor(seqs).T
        self.offsets[1:], self.lengths[:] = queries.cumsum(0), keys
        step = CommonAttentionMetadata(
            query_start_loc=self.offsets,
            query_start_loc_cpu=self.offsets.cpu(),
            seq_lens=self.lengths,
            seq_lens_cpu_upper_bound=self.lengths.cpu(),
            num_reqs=REQUESTS,
            num_actual_tokens=int(queries.sum()),
            max_query_len=int(queries.max()),
            max_seq_len=int(keys.max()),
            block_table_tensor=self.table if table is None else table,
            slot_mapping=torch.full((int(queries.sum()),), -1, device=self.place),
            **fields,
        )
        return self.builder.build(0, step)

    def run(self, metadata, dtype=torch.bfloat16, **options):
        out = torch.full_like(self.q, torch.nan).to(dtype)
        self.layer.impl.forward(
            self.layer, self.q, None, None, self.cache, metadata, out, **options
        )
        return out

    def check(self, metadata, sees, slopes=None):
        """`sees(request, position, keys)` says which of the keys one query sees."""
        out, token = self.run(metadata).cpu(), 0
        plain = dict(causal=False, window=(-1, -1), softcap=0, sinks=None, sqrt=True)
        for request, (queries, length) in enumerate(self.seqs):
            queries, length = queries * self.pool, length * self.pool
            cached = self.cache[self.table[request]].transpose(1, 2).flatten(0, 1).cpu()
            for position in range(length - queries, length):
                keys = cached[:length][sees(request, position, torch.arange(length))].double()
                row = slice(token, token := token + 1)
                expected, _, spread = oracle.attention(
                    self.q[row].double().cpu(),
                    *keys.chunk(2, -1),
                    scale=SIZE**-0.5,
                    slopes=slopes,
                    **plain,
                )
                oracle.assert_rows_close(out[row], expected.transpose(0, 1), spread.T)
        assert token and not out[token:].any()


@contextmanager
def rig(folder, tier, fields=None, make=None, pool=1, **options):
    """`tier` is simulated, unless it is "gpu". `fields` are added to the model's config, and
    `options` go to the layer."""
    from vllm import EngineArgs
    from vllm.config import set_current_vllm_config
    from vllm.model_executor.layers.attention import Attention
    from vllm.model_executor.models import registry

    from tests import simulator
    from vllm_plugin.runtime.device import device_at

    arguments = dict(dtype="bfloat16", block_size=PAGE, max_num_seqs=REQUESTS, max_model_len=256)
    with mock.patch.object(registry, "_run_in_subprocess", lambda job: job()):
        config = EngineArgs(
            str(folder), attention_backend="QUIRE", **arguments
        ).create_engine_config()
    model = config.model_config
    for name, value in (fields or {}).items():
        setattr(model.model_arch_config if name == "rswa_window" else model, name, value)
    place = torch.device("cuda:0" if tier == "gpu" else "cpu")
    with (
        set_current_vllm_config(config),
        mock.patch.dict("os.environ", QUIRE_NO_FALLBACK="1" if tier else "0"),
        simulator.installed(tier) if tier in TIERS[1:] else nullcontext(),
    ):
        yield Rig(config, make or Attention, pool, place, **options)
        device_at(place).raise_fault()


@pytest.fixture
def folder(saved):
    return saved("llama")[0]


def images(folder, tier, window, clamped, used):
    options = dict(mm_prefix_clamp_sliding_window=clamped, use_mm_prefix=used)
    spans = {0: [(3, 9)], 1: [(5, 12), (40, 73), (74, 77)], 2: []}

    def sees(request, position, keys):
        near = position - keys < (window or 1000)
        visible = (keys <= position) & near
        for first, last in spans.get(request, ()) if used else ():
            if first <= position <= last:
                visible |= (first <= keys) & (keys <= last) & (near | (not clamped))
        return visible

    with rig(folder, tier, IMAGES, per_layer_sliding_window=window, **options) as layer:
        decodes = [(1, 100), (1, 90), (1, 5), (0, 0)]
        graph, causal = layer.build(decodes), []
        with_images, text = [(1, 99), (50, 85), (4, 4), (0, 0)], [(9, 99), (3, 88), (1, 5), (0, 0)]
        for seqs in (with_images, text, decodes):
            metadata = layer.build(seqs, mm_req_doc_ranges=spans)
            layer.check(graph if seqs is decodes else metadata, sees)
            causal += [plan.spec.causal for plan in metadata.plans.values()]
        return causal, layer.support


@pytest.mark.parametrize(
    ("tier", "window", "clamped"),
    [(None, None, False), ("hopper", None, False), ("hopper", 20, True), ("portable", 20, False)],
)
def test_only_steps_with_an_image_leave_the_causal_plan(on_cpu, folder, tier, window, clamped):
    causal, support = on_cpu(images, folder, tier, window, clamped, True)
    assert (causal, support) == ([False, True, True], "UNIFORM_BATCH" if tier else "NEVER")


def test_a_layer_may_ignore_images(on_cpu, folder):
    assert on_cpu(images, folder, "hopper", None, False, False) == ([True] * 3, "ALWAYS")


def flags(folder, tier, window):
    def sees(request, position, keys):
        near = (position - keys).abs() < (window or 1000)
        return near & ((keys <= position) | (not causal[request]))

    with rig(folder, tier, dict(is_diffusion=True), per_layer_sliding_window=window) as layer:
        causal = torch.zeros(REQUESTS, dtype=torch.int32, device=layer.place)
        graph = layer.build([(8, 8)] * 4, causal=causal)
        for chosen in ([1, 0, 1, 0], [0, 1, 0, 0]):
            causal[:] = torch.tensor(chosen)
            layer.build([(8, 100), (8, 30), (8, 8), (0, 0)], causal=causal)
            layer.check(graph, sees)
        layer.check(layer.build([(1, 40), (1, 1), (0, 0), (0, 0)], causal=causal), sees)
        return layer.support


@pytest.mark.parametrize(("tier", "window"), [(None, 6), ("hopper", None), ("portable", 6)])
def test_a_graph_follows_each_requests_causal_flag(on_cpu, folder, tier, window):
    assert on_cpu(flags, folder, tier, window) == ("ALWAYS" if tier else "NEVER")


def prompt_and_window(folder, tier):
    prompts, window = torch.tensor([20, 32, 70, 0], dtype=torch.int32), 24

    def sees(request, position, keys):
        return (keys <= position) & ((keys < prompts[request]) | (position - keys < window))

    with rig(folder, tier, dict(rswa_window=window)) as layer:
        graph, read = layer.build([(1, 1)] * 4), []
        decodes = [(1, 250), (1, 72), (1, 71), (0, 0)]
        for seqs in (decodes, [(30, 200), (1, 71), (40, 60), (0, 0)]):
            table = layer.table.clone()
            table[0, 2:9] = 1 << 30  # Freed pages: reading one would be a fault.
            metadata = layer.build(seqs, table, rswa_prefix_lens=prompts.to(layer.place))
            layer.check(graph if seqs is decodes else metadata, sees)
            read += [plan.batch.seqused_k.tolist() for plan in metadata.plans.values()]
        return read


@pytest.mark.parametrize("tier", TIERS)
def test_rswa_reads_only_the_pages_of_the_prompt_and_the_window(on_cpu, folder, tier):
    assert on_cpu(prompt_and_window, folder, tier) == [[58, 56, 71, 0], [88, 71, 60, 0]]


def the_rest(folder, tier):
    """Each of these checks itself against the oracle."""
    from vllm.model_executor.models import rnj1, whisper_causal

    from vllm_plugin.engine.patches.models import before_building

    def causal(request, position, keys):
        return keys <= position

    def chunks(request, position, keys):
        return (keys <= position) & (position // 12 - keys // 12 <= 1)

    seqs = [(1, 100), (20, 50), (2, 2), (0, 0)]
    slopes = torch.tensor([0.5, 0.25, 1.0, 2.0])
    with rig(folder, tier, alibi_slopes=slopes.tolist(), use_alibi_sqrt=True) as layer:
        layer.check(layer.build(seqs), causal, slopes.double())
        before_building(layer.builder.vllm_config)
    with rig(
        folder, tier, make=rnj1.Attention, per_layer_sliding_window=24, chunk_lookback=1
    ) as layer:
        layer.check(layer.build(seqs), chunks)
    pooled = whisper_causal.WhisperCausalAttentionWithBlockPooling
    with rig(folder, tier, make=pooled, pool=4, block_pool_size=4) as layer:
        layer.check(layer.build(seqs), causal)
        return layer.support


@pytest.mark.parametrize("tier", TIERS[:2])
def test_square_root_alibi_chunks_and_pooled_pages(on_cpu, folder, tier):
    assert on_cpu(the_rest, folder, tier) == ("UNIFORM_SINGLE_TOKEN_DECODE" if tier else "NEVER")


def refusal(folder, fields, invariant=False, ranks=1, **options):
    from vllm_plugin.engine.masks import mask_of

    with (
        mock.patch.dict("os.environ", VLLM_BATCH_INVARIANT=str(int(invariant))),
        pytest.raises(ValueError) as caught,
        rig(folder, None, fields, **options) as layer,
    ):
        layer.layer.impl.sharded = ranks > 1
        mask_of(layer.layer, layer.layer.impl.parts(SIZE, PAGE, True)[0])
    return str(caught.value)


@pytest.mark.parametrize(
    ("fields", "options", "cause"),
    [
        (IMAGES, dict(ranks=2), "multimodal prefixes under decode context parallelism"),
        (dict(is_diffusion=True), dict(ranks=2), "by request under decode context parallelism"),
        (dict(rswa_window=8), dict(ranks=2), "R-SWA under decode context parallelism"),
        (dict(rswa_window=8), dict(alibi_slopes=[1.0] * HEADS), "R-SWA with a sliding window or"),
        (dict(rswa_window=8) | IMAGES, {}, "prefixes together with R-SWA"),
        (IMAGES, dict(invariant=True), "not batch invariant with bidirectional"),
    ],
)
def test_what_a_mask_would_get_wrong_is_refused(on_cpu, folder, fields, options, cause):
    assert cause in on_cpu(refusal, folder, fields, **options)


def fused(folder, tier):
    from vllm.model_executor.layers.quantization.utils import quant_utils as keys

    with rig(folder, tier) as layer:
        metadata, scale = layer.build([(1, 100), (20, 50), (2, 2), (0, 0)]), torch.tensor(0.004)
        fp8 = layer.run(metadata, torch.float8_e4m3fn, output_scale=scale).float()
        expected = (layer.run(metadata).float() / scale).clamp(-448, 448)
        assert expected.abs().max() == 448
        # Half a step of E4M3, and the rounding of the other result to bfloat16.
        torch.testing.assert_close(fp8, expected, rtol=2**-4 + 2**-7, atol=2**-9)
        supported = layer.layer.impl.fused_output_quant_supported
        answers = [supported(keys.kFp8StaticTensorSym), supported(keys.kNvfp4Dynamic)]
        layer.layer.impl.dcp_world_size = 2
        return [*answers, supported(keys.kFp8StaticTensorSym)]


@pytest.mark.parametrize("tier", TIERS[:2])
def test_the_output_is_quantised_as_the_fusion_pass_asks(on_cpu, folder, tier):
    assert on_cpu(fused, folder, tier) == [True, False, False]


def test_gemma3_sees_images_as_transformers_does(on_cpu, tmp_path):
    inputs, decoders = models.seeing(tmp_path)
    run = on_cpu(jobs.look, tmp_path, inputs, block_size=16, max_num_batched_tokens=48)
    (answers,) = run.rounds
    for decoder, (prompt, result) in zip(decoders, answers, strict=True):
        models.assert_greedy(decoder, [prompt], [result])
    prompt, result = answers[1]
    assert models.logprob_error(partial(decoders[1], causal=True), [prompt], [result]) > 0.01


def test_rswa_keeps_the_prompt_while_vllm_frees_pages(on_cpu, tmp_path):
    prompts, decoder = models.prompts(20, 5), models.with_rswa(tmp_path, window=8)
    run = on_cpu(jobs.generate, tmp_path, prompts, tokens=48, block_size=16)
    for prompt, result in zip(prompts, run.rounds[0], strict=True):
        models.assert_greedy(decoder(len(prompt)), [prompt], [result])
