"""Documents packed into a row give what each gives alone, or the call is refused."""

import pytest
import torch

from tests.api.test_transformers import assert_tokens_close, hf, models, precision
from vllm_plugin import register_transformers

BERT = dict(without=models.FIXED_HEADS, num_attention_heads=2)
CONFIGS = {
    **models.ENCODERS,
    "llama": models.DECODERS["llama"],
    "window": models.like(hf.MistralConfig, sliding_window=5),
    "roberta": models.like(hf.RobertaConfig, **BERT),
    "layoutlm": models.like(hf.LayoutLMConfig, **BERT),  # It makes a 4-D mask itself.
    "gpt2": models.like(hf.GPT2Config, **BERT),
    "m-rope": models.like(
        hf.Qwen2VLTextConfig,
        num_attention_heads=2,
        rope_parameters=dict(rope_type="default", mrope_section=[8, 12, 12]),
    ),
    "chunks": models.like(
        hf.Llama4TextConfig, attention_chunk_size=5, moe_layers=[], intermediate_size_mlp=64
    ),
    "cross": models.like(hf.BertConfig, **BERT, is_decoder=True, add_cross_attention=True),
    "convolution": models.like(hf.Lfm2Config, layer_types=["conv", "full_attention"]),
    "recurrent": models.like(
        hf.RecurrentGemmaConfig,
        num_attention_heads=2,
        num_key_value_heads=1,
        num_hidden_layers=4,
        w_init_variance_scale=1.0,
    ),
}
LENGTHS = (7, 1, 12)
OFFSETS = dict.fromkeys(["cu_seq_lens_q", "cu_seq_lens_k"], torch.tensor([0, 7, 8, 20]))


@pytest.fixture(autouse=True)
def registered():
    register_transformers()
    with torch.no_grad():
        yield


def load(tier, style, implementation="quire"):
    torch.manual_seed(0)
    config = CONFIGS[style]()
    kind = hf.Llama4TextModel if style == "chunks" else hf.MODEL_MAPPING[type(config)]
    return kind._from_config(config, attn_implementation=implementation).eval().to(tier.place)


def pack(tier, style, first=0):
    """A row's arguments, and what its documents give alone."""
    ids = [torch.tensor([prompt], device=tier.place) for prompt in models.prompts(*LENGTHS)]
    at = [torch.arange(first, first + n, device=tier.place)[None] for n in LENGTHS]
    eager = load(tier, style, "eager")
    alone = [eager(input_ids=i, position_ids=p)[0] for i, p in zip(ids, at, strict=True)]
    return dict(input_ids=torch.cat(ids, 1), position_ids=torch.cat(at, 1)), torch.cat(alone, 1)


@pytest.mark.parametrize("style", [*models.ENCODERS, "llama", "roberta", "layoutlm", "m-rope"])
@pytest.mark.parametrize("first", [0, 2])
def test_positions_that_restart_keep_documents_apart(torch_tier, style, first):
    (row, alone), model = pack(torch_tier, style, first), load(torch_tier, style)
    ones = {"attention_mask": torch.ones_like(row["input_ids"])}
    for others in [{}, ones, *([{"use_cache": False}] if style != "layoutlm" else [])]:
        assert_tokens_close(torch_tier, model(**row, **others)[0], alone)


@pytest.mark.parametrize("style", ["modernbert-window", "window"])
def test_padded_rows_are_packed_each_in_its_own_way(tier, style):
    (row, alone), model = pack(tier, style), load(tier, style)
    real = torch.ones(2, 23, dtype=torch.bool, device=tier.place)
    real[0, :3] = real[1, 13:] = False
    batch = {
        name: x.new_zeros(2, 23).masked_scatter(real, torch.cat([x[0], x[0, 7:]]))
        for name, x in row.items()
    }
    with tier.serving(), precision(tier):
        actual = model(**batch, attention_mask=real)[0]
    assert_tokens_close(tier, actual[real], torch.cat([alone[0], alone[0, 7:]]))


def test_positions_are_found_however_the_model_is_called(torch_tier):
    (row, alone), model = (
        pack(torch_tier, "modernbert-window"),
        load(torch_tier, "modernbert-window"),
    )
    compiled = torch.compile(model, backend="eager")
    for out in (
        model.forward(**row),
        model(row["input_ids"], None, row["position_ids"]),
        compiled(**row),
    ):
        assert_tokens_close(torch_tier, out[0], alone)


@pytest.mark.parametrize("marks", [OFFSETS, {"seq_idx": torch.tensor([[0] * 7 + [1] + [2] * 12])}])
def test_other_marks_need_positions_only_if_those_are_absolute(torch_tier, marks):
    row, alone = pack(torch_tier, "llama")
    assert_tokens_close(torch_tier, load(torch_tier, "llama")(row["input_ids"], **marks)[0], alone)
    (row, alone), model = pack(torch_tier, "gpt2"), load(torch_tier, "gpt2")
    assert_tokens_close(torch_tier, model(**row, **marks)[0], alone)
    with pytest.raises(NotImplementedError, match="position_ids do not restart"):
        model(row["input_ids"], **marks)


@pytest.mark.parametrize(
    ("style", "others", "cause"),
    [
        ("convolution", {"use_cache": False}, "convolutions or recurrences"),
        ("recurrent", {"use_cache": False}, "convolutions or recurrences"),
        ("chunks", {}, "chunks"),
        ("cross", {"encoder_hidden_states": torch.ones(1, 20, 128)}, "cross attention"),
        ("llama", OFFSETS | {"cu_seq_lens_k": torch.tensor([0, 9, 20])}, "must be equal"),
        ("llama", {"cu_seq_lens_q": torch.tensor([0, 7, 30])}, "from 0 to 20"),
    ],
)
def test_what_would_join_documents_is_refused(torch_tier, style, others, cause):
    with pytest.raises(NotImplementedError, match=cause):
        load(torch_tier, style)(**pack(torch_tier, style)[0], **others)


def test_the_rows_of_an_image_are_no_documents(torch_tier):
    patches = torch.arange(3, 23)  # From the middle of a row of 5, as a later chunk has them.
    image = torch.stack([0 * patches, patches // 5, patches % 5])[:, None] + 4
    row = pack(torch_tier, "m-rope")[0] | {"position_ids": image}
    actual, expected = (load(torch_tier, "m-rope", name)(**row)[0] for name in ("quire", "eager"))
    assert_tokens_close(torch_tier, actual, expected)


def test_a_cache_never_joins_documents(torch_tier):
    (row, _), model = pack(torch_tier, "llama", 2), load(torch_tier, "llama")
    with pytest.raises(NotImplementedError, match="cannot be continued"):
        model(row["input_ids"][:, :1], cache=model(**row).cache)
    first, rest = (
        {name: x[:, part] for name, x in row.items()} for part in (slice(7), slice(8, 20))
    )
    with pytest.raises(NotImplementedError, match="go back into the cache"):
        model(**rest, cache=model(**first).cache)


def test_a_row_may_finish_a_cached_document_and_begin_others(torch_tier):
    (row, alone), model = pack(torch_tier, "window"), load(torch_tier, "window")
    first, rest = (
        {name: x[:, part] for name, x in row.items()} for part in (slice(6), slice(6, 20))
    )
    assert_tokens_close(torch_tier, model(**rest, cache=model(**first).cache)[0], alone[:, 6:])


def test_a_recurrent_model_padded_on_the_left_gives_eagers_results(torch_tier):
    ids = pack(torch_tier, "recurrent")[0]["input_ids"].view(2, 10)
    real = torch.arange(10) >= torch.tensor([[4], [0]])
    actual, expected = (
        load(torch_tier, "recurrent", name)(ids * real, attention_mask=real)[0][real]
        for name in ("quire", "eager")
    )
    assert_tokens_close(torch_tier, actual, expected)
