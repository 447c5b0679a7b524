"""`quire quality`, on small models with random weights."""

import json

import pytest
import torch

from vllm_plugin.tools import main

hf = pytest.importorskip("transformers")
WORDS = [str(token) for token in range(50)]
TOKENS = [7 * i * i % 47 + 3 for i in range(100)]


def save(folder, head_size=64):
    from tokenizers import Tokenizer, models, pre_tokenizers

    torch.manual_seed(0)
    sizes = dict(hidden_size=64, intermediate_size=64, vocab_size=len(WORDS), head_dim=head_size)
    heads = dict(num_attention_heads=4, num_key_value_heads=2, num_hidden_layers=2)
    shaped = dict(sliding_window=9, attn_logit_softcapping=3.0, initializer_range=0.2)
    config = hf.Gemma2Config(**sizes, **heads, **shaped)
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({word: int(word) for word in WORDS}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    hf.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    (folder / "text").write_text(" ".join(map(str, TOKENS)) + "\r\n", "utf-8-sig")
    return model


def rows(capsys, folder, *flags):
    assert main(["quality", str(folder), "--text", str(folder / "text"), "--json", *flags]) == 0
    return {row["cache"]: row for row in json.loads(capsys.readouterr().out)}


def test_it_scores_as_transformers_does_and_ranks_the_formats(tmp_path, capsys):
    model, windows = save(tmp_path), torch.tensor(TOKENS[:80]).view(2, 40)
    found = rows(capsys, tmp_path, "--length", "40", "--dtype", "float32")
    with torch.no_grad():
        expected = float(model(windows, labels=windows).loss.exp())
    plain = found.pop("unquantised")
    assert (plain["windows"], plain["divergence"], plain["change"]) == (2, 0, 0)
    assert plain["perplexity"] == pytest.approx(expected, rel=0.005)
    held = {name: round(row["tokens_held"], 2) for name, row in found.items()}
    assert held == {"fp8_e4m3": 2, "fp8_e5m2": 2, "nvfp4": 3.56, "anchored": 2.84}
    assert 0 < found["fp8_e4m3"]["divergence"] < found["fp8_e5m2"]["divergence"]
    assert 0 < found["anchored"]["divergence"] < found["nvfp4"]["divergence"]


def test_formats_that_do_not_fit_are_left_out_unless_asked_for(tmp_path, capsys):
    save(tmp_path, head_size=32)
    assert list(rows(capsys, tmp_path)) == ["unquantised", "fp8_e4m3", "fp8_e5m2"]
    assert main(["quality", str(tmp_path), "--cache", "anchored"]) == 2
    assert "head size is 32" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"), [(b"", "has 0 tokens"), ("1 2".encode("utf-16"), "not UTF-8")]
)
def test_an_unusable_text_is_named(tmp_path, capsys, text, cause):
    save(tmp_path)
    (tmp_path / "text").write_bytes(text)
    assert main(["quality", str(tmp_path), "--text", str(tmp_path / "text")]) == 2
    assert cause in capsys.readouterr().err
