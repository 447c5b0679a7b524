"""`quire quality`, on small models with random weights."""

import argparse
import json
from collections import Counter
from functools import partial

import pytest
import torch

from vllm_plugin.tools import main, quality
from vllm_plugin.tools.quality import attention, scores, tasks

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
    assert held == {"fp8_e4m3": 2, "fp8_e5m2": 2, "nvfp4": 3.56, "anchored": 2.84, "skim": 2.84}
    assert 0 < found["fp8_e4m3"]["divergence"] < found["fp8_e5m2"]["divergence"]
    assert 0 < found["anchored"]["divergence"] < found["nvfp4"]["divergence"]


def test_only_a_windows_end_is_scored_and_as_decodes_after_a_chunked_prompt(
    tmp_path, capsys, monkeypatch
):
    model, window, plans = save(tmp_path), torch.tensor([TOKENS]), []

    def plan(spec, cu_seqlens_q, max_seqlen_q, *, seqused_k, skim_counts):
        plans.append((cu_seqlens_q.diff().tolist(), seqused_k.tolist()))
        return real(spec, cu_seqlens_q, max_seqlen_q, seqused_k=seqused_k)

    real = attention.plan_attention
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(attention, "plan_attention", plan)
    monkeypatch.setattr(attention, "CHUNK", 64)
    monkeypatch.setattr(scores, "_ROWS_AT_ONCE", 4)
    found = rows(capsys, tmp_path, "--scored", "9", "--cache", "anchored", "--dtype", "float32")
    assert plans[:3] == [([64], [64]), ([26], [90]), ([1] * 9, list(range(91, 100)))]
    with torch.no_grad():
        loss = model(window, labels=window.where(torch.arange(100) > 90, -100)).loss
    assert found["unquantised"]["perplexity"] == pytest.approx(float(loss.exp()), rel=0.01)
    for row in found.values():
        assert (row["prompt_keys_read"], row["decode_keys_read"], row["tasks"]) == (1, 1, {})


def test_each_multiplier_has_a_row_with_the_share_of_keys_that_it_read(
    tmp_path, capsys, monkeypatch
):
    save(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS * 9)))
    run, calls = attention.run_attention, []

    def record(plan, *args, seed, **options):
        calls.append((seed, plan.spec.max_seqlen_k, plan.batch.seqused_k.tolist()))
        return run(plan, *args, seed=seed, **options)

    monkeypatch.setattr(attention, "run_attention", record)
    monkeypatch.setattr(attention, "_DECODE_KEYS", 2000)
    flags = ["--questions", "0", "--scored", "4", "--cache", "anchored"]
    found = rows(capsys, tmp_path, *flags, "--skim", "0", "--skim", "8", "--skim", "1e2")
    assert list(found) == ["unquantised", "anchored", "skim x0", "skim x8", "skim x100"]
    assert found["skim x0"] == found["anchored"] | {"cache": "skim x0"}
    assert found["skim x8"]["divergence"] != found["anchored"]["divergence"]
    for kind in ("prompt_keys_read", "decode_keys_read"):
        assert 0.3 < found["skim x100"][kind] < found["skim x8"][kind] < found["skim x0"][kind] == 1
    steps = [(895, [895]), (2000, [896, 897]), (2000, [898, 899])]
    assert calls[-6:] == [(seed, *step) for seed in (0, 1) for step in steps]


def test_requests_that_were_not_skimmed_count_as_read():
    batch = attention.Batch([], [attention.Request([], [1], [1])], 16, torch.device("cpu"))
    batch.keys_seen = [100, 100]
    batch.skim_counts += torch.tensor([[90, 30, 14, 7], [0, 0, 50, 5]])
    assert batch.take_key_counts().tolist() == [[104, 37], [100, 55]]
    assert not batch.take_key_counts().any()


def test_each_request_of_a_batch_gives_what_it_gives_alone(tmp_path):
    model, parser = save(tmp_path), argparse.ArgumentParser()
    quality.add_arguments(parser)
    flags = ["--text", str(tmp_path / "text"), "--block-size", "16", "--dtype", "float32"]
    subject = quality.Subject(parser.parse_args([str(tmp_path), *flags]))
    context = TOKENS[:32]
    requests = [
        attention.Request(TOKENS[40:60], TOKENS[3:6], [0] * 4),
        attention.Request(TOKENS[70:72], [], [0]),
        attention.Request(TOKENS[80:85], TOKENS[9:25], [0] * 2),
    ]
    batch = subject.batch(tasks.Sample(context, [("any", each) for each in requests]))
    actual = subject.log_probabilities(subject.states(batch, partial(attention.attend, None)))
    with torch.no_grad():
        alone = [
            model(torch.tensor([context + r.prompt + r.decodes])).logits[0, -len(r.targets) :]
            for r in requests
        ]
    expected = torch.cat(alone).log_softmax(-1)
    torch.testing.assert_close(actual.cpu(), expected, atol=0.05, rtol=0)


def test_the_context_holds_the_answer_to_every_question():
    numbers = {}

    def encode(text):
        return [
            numbers.setdefault(word, len(numbers)) for word in text.replace("\n", " ¶ ").split()
        ]

    made = tasks.Tasks([-1], list(range(1000, 3000)), encode, 1500)
    samples = list(made.questions(20, 64))
    assert samples == list(made.questions(20, 64))
    asked = Counter(task for sample in samples for task, _ in sample.requests)
    assert asked == dict.fromkeys([tasks.AT_THE_END, tasks.EARLIER, tasks.COMMONEST], 20)
    words = {number: word for word, number in numbers.items()}
    for sample in samples:
        assert (sample.context[0], len(sample.context)) == (-1, 1216)
        context = [words.get(token) for token in sample.context]
        for task, request in sample.requests:
            question = [words.get(token, "").strip("?") for token in request.prompt]
            (name,) = set(question) & set(tasks._NAMES.split())
            distance = 2 if task == tasks.COMMONEST else 3
            after = Counter(context[at + distance] for at, x in enumerate(context) if x == name)
            (best, count), *rest = after.most_common()
            assert [best] == [words[token] for token in request.targets]
            assert all(count >= 6 * other for _, other in rest)
            assert bool(rest) == (task == tasks.COMMONEST)
            if task == tasks.EARLIER:
                assert len(question) - question.index(name) == 202


def test_every_format_answers_the_same_questions(tmp_path, capsys):
    save(tmp_path)
    (tmp_path / "text").write_text(" ".join(map(str, TOKENS * 6)))
    flags = ["--questions", "3", "--scored", "4", "--cache", "fp8_e4m3", "--cache", "anchored"]
    found = {name: row["tasks"] for name, row in rows(capsys, tmp_path, *flags).items()}
    assert list(found["anchored"]) == [tasks.AT_THE_END, tasks.EARLIER, tasks.COMMONEST]
    for name, task in found["anchored"].items():
        assert task["questions"] == 3 and list(task["loss_against"]) == list(scores.BASELINES)
        for baseline, difference in task["loss_against"].items():
            assert difference["mean"] == pytest.approx(task["loss"] - found[baseline][name]["loss"])
            assert difference["error"] > 0
    assert main(["quality", str(tmp_path), "--text", str(tmp_path / "text"), *flags]) == 0
    assert capsys.readouterr().out.count("3 x 600") == 9


def test_a_standard_error_is_that_of_the_pairs():
    difference = scores.Difference.of([1, 0, 1, 1], [1, 0, 1, 0])
    assert (difference.mean, difference.error) == (0.25, 0.25)


def test_formats_that_do_not_fit_are_left_out_unless_asked_for(tmp_path, capsys):
    save(tmp_path, head_size=32)
    assert list(rows(capsys, tmp_path)) == ["unquantised", "fp8_e4m3", "fp8_e5m2"]
    assert main(["quality", str(tmp_path), "--cache", "anchored"]) == 2
    assert "head size is 32" in capsys.readouterr().err


def test_batch_invariance_leaves_skimming_out_unless_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    save(tmp_path)
    assert list(rows(capsys, tmp_path))[-1] == "anchored"
    assert main(["quality", str(tmp_path), "--cache", "skim"]) == 2
    assert "not batch invariant" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"), [(b"", "has 0 tokens"), ("1 2".encode("utf-16"), "not UTF-8")]
)
def test_an_unusable_text_is_named(tmp_path, capsys, text, cause):
    save(tmp_path)
    (tmp_path / "text").write_bytes(text)
    assert main(["quality", str(tmp_path), "--text", str(tmp_path / "text")]) == 2
    assert cause in capsys.readouterr().err
