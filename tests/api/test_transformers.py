"""attn_implementation="quire", against transformers' eager attention in float32."""

import copy
import os
import subprocess
import sys
from functools import cache

import pytest
import torch

from tests import oracle
from vllm_plugin import register_transformers
from vllm_plugin.api import masks

hf = pytest.importorskip("transformers")
from tests.engine import models  # noqa: E402

REAL_MODEL = os.environ.get("QUIRE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")
CONFIGS = {
    **{name: models.DECODERS[name] for name in ("llama", "mistral-window", "granite-sinks")},
    "gemma-softcap": models.like(hf.Gemma2Config, attn_logit_softcapping=2.0, **models.ALTERNATING),
    **models.ENCODERS,
    "bart": models.like(
        hf.BartConfig,
        [*models.FIXED_HEADS, "hidden_size", "num_attention_heads", "num_hidden_layers"],
        **{
            f"{side}_{name}": n
            for side in ("encoder", "decoder")
            for name, n in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 128)]
        },
        d_model=128,
        init_std=0.1,
    ),
}


@pytest.fixture(autouse=True)
def registered():
    register_transformers()
    with torch.no_grad():
        yield


@cache
def seeded(style):
    torch.manual_seed(0)
    auto = hf.AutoModel if style in models.ENCODERS else hf.AutoModelForCausalLM
    auto = hf.AutoModelForSeq2SeqLM if style == "bart" else auto
    model = auto.from_config(CONFIGS[style](), attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(mean=2.0)
    return model


def load(tier, style, implementation="quire"):
    model = copy.deepcopy(seeded(style)).to(tier.place)
    model.set_attn_implementation(implementation)
    return model


def precision(tier):
    """Kernels take 16 bits. Under autocast all else is rounded alike for eager attention."""
    return torch.autocast(tier.place.type, torch.float16, enabled=tier.kernels)


def assert_tokens_close(tier, actual, expected):
    """Each token is judged alone. The limits are for float16 and float32."""
    error = (actual.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert error.max() < (0.02 if tier.kernels else 1e-4)


def padded(tier, side, lengths=(37, 5, 30)):
    rows = [torch.tensor(prompt) for prompt in models.prompts(*lengths)]
    ids = torch.nn.utils.rnn.pad_sequence(rows, True, padding_side=side).to(tier.place)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def test_importing_quire_does_not_import_transformers():
    code = "import sys; from vllm_plugin import *; assert 'transformers' not in sys.modules"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("style", CONFIGS)
def test_padded_batch_gives_eagers_results(tier, style, side):
    batch = padded(tier, side)
    real = batch["attention_mask"].bool()
    if style == "bart":  # As many queries as keys, and none of them padding.
        batch["decoder_input_ids"], real = batch["input_ids"] + 1, torch.ones_like(real)
    with tier.serving(), precision(tier):
        actual = load(tier, style)(**batch)[0]
    assert actual.isfinite().all()
    assert_tokens_close(tier, actual[real], load(tier, style, "eager")(**batch)[0][real])


def generate(model, batch, tokens, **options):
    result = model.generate(
        **batch,
        max_new_tokens=tokens,
        min_new_tokens=tokens,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
        disable_compile=True,
        **options,
    )
    return result.sequences[:, -tokens:], torch.stack(result.logits, dim=1)


def logits_alone(model, batch, tokens):
    """Of each prompt and its continuation, without padding or a cache."""
    rows = zip(batch["input_ids"], batch["attention_mask"].bool(), tokens, strict=True)
    texts = [torch.cat([ids[real], new[:-1]])[None] for ids, real, new in rows]
    return torch.cat([model(text).logits[:, -tokens.shape[1] :] for text in texts]).float()


@pytest.mark.parametrize("kind", ["dynamic", "static"])
@pytest.mark.parametrize("style", ["llama", "granite-sinks"])
def test_generation_gives_each_prompts_own_logits(tier, style, kind):
    batch = padded(tier, "left", (22, 5))  # The window of 24 fills on the way.
    with tier.serving(), precision(tier):
        tokens, logits = generate(load(tier, style), batch, 5, cache_implementation=kind)
    assert_tokens_close(tier, logits, logits_alone(load(tier, style, "eager"), batch, tokens))


@pytest.mark.parametrize(("style", "tokens"), [("llama", 3), ("mistral-window", 1)])
def test_cache_with_right_padding_can_be_continued(tier, style, tokens):
    batch = padded(tier, "right")
    more = padded(tier, "right", [tokens] * 3)
    more["attention_mask"] = torch.cat([batch["attention_mask"], more["attention_mask"]], dim=1)

    def run(model):
        kept = hf.DynamicCache(config=model.config)
        model(**batch, cache=kept)
        return model(**more, cache=kept).logits

    with tier.serving(), precision(tier):
        actual = run(load(tier, style))
    assert_tokens_close(tier, actual, run(load(tier, style, "eager")))


def test_positions_of_0_at_padding_are_no_packing(tier):
    batch = padded(tier, "right", [9])
    batch["attention_mask"][:, 6:] = 0
    batch["position_ids"] = torch.arange(9, device=tier.place) * batch["attention_mask"]
    with tier.serving(), precision(tier):
        actual = load(tier, "llama")(**batch).logits
    assert_tokens_close(tier, actual[:, :6], load(tier, "llama", "eager")(**batch).logits[:, :6])


def packed(tier, lengths=(30, 1, 9)):
    prompts = [torch.tensor([prompt], device=tier.place) for prompt in models.prompts(*lengths)]
    positions = torch.cat([torch.arange(n, device=tier.place) for n in lengths])[None]
    return prompts, {"input_ids": torch.cat(prompts, dim=1), "position_ids": positions}


@pytest.mark.parametrize("how", ["position_ids", "boolean", "additive"])
def test_packed_sequences_do_not_see_each_other(tier, how):
    prompts, batch = packed(tier)
    if how != "position_ids":
        blocks = [torch.ones(p.shape[1], p.shape[1], device=tier.place).tril() for p in prompts]
        mask = torch.block_diag(*blocks)[None, None]
        batch["attention_mask"] = mask.bool() if how == "boolean" else mask.log()
    with tier.serving(), precision(tier):
        actual = load(tier, "llama")(**batch, use_cache=False).logits
    eager = load(tier, "llama", "eager")
    assert_tokens_close(tier, actual, torch.cat([eager(p).logits for p in prompts], dim=1))


def test_layer_without_a_mask_follows_its_arguments(tier):
    torch.manual_seed(0)
    q, k, v = torch.randn(3, 2, 2, 20, 64).to(tier.place, torch.bfloat16)
    for causal, window in [(True, None), (False, 4), (None, None)]:
        with tier.serving():
            out, _ = hf.AttentionInterface()["quire"](
                None, q, k, v, None, is_causal=causal, sliding_window=window
            )
        for row in range(2):
            expected, _, spread = oracle.attention(
                *(x[row].transpose(0, 1).double() for x in (q, k, v)),
                **dict(scale=0.125, softcap=0, slopes=None, sinks=None),
                causal=causal,
                window=(3, 3) if window else (-1, -1),
            )
            oracle.assert_rows_close(out[row], expected.transpose(0, 1), spread.T)


def test_any_mask_is_served_exactly_or_refused(torch_tier, monkeypatch):
    monkeypatch.setattr(masks, "_ENTRIES_AT_ONCE", 8)
    torch.manual_seed(0)
    attention, served = hf.AttentionInterface()["quire"], 0
    for _ in range(400):
        batch, queries, keys = (int(torch.randint(1, n, ())) for n in (3, 5, 6))
        mask = torch.ones(batch, 1, queries, keys).tril(int(torch.randint(-1, 5, ())))
        mask = mask.triu(int(torch.randint(-4, 2, ()))) * (torch.rand(batch, 1, 1, keys) < 0.8)
        mask = mask.bool() ^ (torch.rand(mask.shape) < 0.05)
        q, k, v = (torch.randn(batch, 2, n, 8) for n in (queries, keys, keys))
        try:
            out, _ = attention(None, q, k, v, mask, scaling=1.0)
        except NotImplementedError as error:
            assert "attention_mask" in str(error)
            continue
        served += 1
        weights = (q.double() @ k.double().mT).where(mask, -torch.inf).softmax(-1).nan_to_num()
        torch.testing.assert_close(out, (weights @ v.double()).transpose(1, 2).float())
    assert 200 < served < 400


def test_what_cannot_be_honoured_is_named(torch_tier):
    model, (_, batch) = load(torch_tier, "llama"), packed(torch_tier)
    ids, causal = batch["input_ids"], torch.ones(1, 1, 40, 40).tril().bool()
    for message, arguments in {
        "output_attentions": {"output_attentions": True},
        "position_bias": {"position_bias": torch.zeros(40, 40)},
        "cannot add a bias": {"attention_mask": causal.float()},
        "differs by head": {"attention_mask": torch.cat([causal, ~causal] * 2, dim=1)},
        "honour this attention_mask": {"attention_mask": causal | (torch.arange(40) < 9)},
    }.items():
        with pytest.raises(NotImplementedError, match=message):
            model(ids, **arguments)
    with pytest.raises(NotImplementedError, match="window, which may not span padding"):
        load(torch_tier, "mistral-window")(ids, attention_mask=(torch.arange(40) != 5)[None])
    with pytest.raises(NotImplementedError, match="dropout"):
        load(torch_tier, "bert").train()(ids)
    with torch.enable_grad():
        loss = model(ids, labels=ids).loss
        with pytest.raises(NotImplementedError, match="no backward pass"):
            loss.backward()


def test_model_with_attention_of_its_own_is_refused(torch_tier):
    config = models.DECODERS["bloom-alibi"]()
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="quire").eval()
    with pytest.raises(NotImplementedError, match="cannot serve this model"):
        model(**padded(torch_tier, "left"))


@cache
def real(implementation, dtype, place):
    return hf.AutoModelForCausalLM.from_pretrained(
        REAL_MODEL, attn_implementation=implementation, dtype=dtype
    ).to(place)


@pytest.fixture(scope="module")
def tokenizer():
    yield hf.AutoTokenizer.from_pretrained(REAL_MODEL)
    real.cache_clear()


@pytest.mark.parametrize("side", ["left", "right"])
def test_real_model_reads_padded_batches_and_generates(tier, tokenizer, side):
    texts = ["The capital of France is", "One, two, three, four, five, six,"]
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt").to(tier.place)
    model, eager = (real(name, torch.float32, tier.place) for name in ("quire", "eager"))
    with tier.serving(), precision(tier):
        if side == "left":
            tokens, actual = generate(model, batch, 2)
        else:
            actual = model(**batch).logits[batch.attention_mask.bool()]
    if side == "left":
        assert tokenizer.batch_decode(tokens[:, :1]) == [" Paris", " seven"]
        expected = logits_alone(eager, batch, tokens)
    else:
        expected = eager(**batch).logits[batch.attention_mask.bool()]
    assert_tokens_close(tier, actual, expected)
