"""The engine benchmark, with a stand-in for vLLM that logs what it is asked."""

import json
import os
from pathlib import Path

import driver
import pytest
import scores
from loads import CONTESTS, batch
from probe import summarise

from benchmarks import engine

# The engines' processes import this as vllm. A step ends the oldest request.
VLLM = """
import json, os, sys
from pathlib import Path
from types import SimpleNamespace as SamplingParams, SimpleNamespace as Fields

sys.modules["vllm.sampling_params"] = sys.modules[__name__]
RequestOutputKind = Fields(FINAL_ONLY=2)

class LLM:
    def __init__(self, model, **options):
        self.name = os.environ.get("VLLM_ATTENTION_BACKEND", options.get("attention_backend", "FA"))
        if options["kv_cache_dtype"] == "broken":
            raise RuntimeError("out of memory")
        self.llm_engine = self.engine_core = self
        self.running, self.keys, self.timed = [], 0, False
        self.vllm_config = Fields(
            model_config=Fields(get_vocab_size=lambda: 99, max_model_len=options["max_model_len"]),
            cache_config=Fields(kv_cache_size_tokens=200_000),
            load_config=Fields(load_format="dummy"),
        )
        self.log("start", options | json.loads(Path(model, "config.json").read_text()))

    def log(self, *event):
        with open(os.environ["EVENTS"], "a") as file:
            file.write(json.dumps([self.name, *event]) + "\\n")

    def shutdown(self):
        self.log("stop", None)

    def collective_rpc(self, method, args):
        if method == "only_write_the_cache":
            self.log("fill", *args)
        counts = {"keys_seen": 4 * self.keys + 7, "keys_read": self.keys}
        counts |= {"skim_prompt_keys_seen": 9, "skim_prompt_keys_read": 3}
        counts |= {"skim_decode_keys_seen": 10 * self.keys + 7, "skim_decode_keys_read": self.keys}
        return [{"attention_backends": [self.name], "quire_counts": counts}.get(method, 0)]

    def reset_prefix_cache(self):
        self.timed = True
        self.log("reset", json.loads(Path(os.environ["SAVED"]).read_text()))
        return True

    def add_request(self, name, prompt, settings):
        length = len(prompt["prompt_token_ids"])
        assert length + settings.max_tokens <= self.vllm_config.model_config.max_model_len
        self.running.append((name, settings.max_tokens))
        self.keys += length
        if self.timed:
            self.log("send", [length, len(self.running)])

    def step(self):
        name, count = self.running.pop(0)
        times = Fields(first_token_ts=1, last_token_ts=count, num_generation_tokens=count)
        times.first_token_latency, times.num_preemptions = 2, 0
        answer = Fields(outputs=[Fields(token_ids=[0] * count)], num_cached_tokens=50)
        return [Fields(request_id=name, metrics=times, **vars(answer))]
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "vllm.py").write_text(VLLM)
    turns = [("a", 101, 1), ("b", 201, 3), ("a", 102, 3), ("c", 301, 3), ("a", 295, 3)]
    rows = (dict(session_id=s, input_length=n, output_length=m, hash_ids=[]) for s, n, m in turns)
    (tmp_path / "mine.jsonl").write_text("\n".join(map(json.dumps, rows)))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))

    def run(options, saved="out.json", gpu=("stand-in", 79)):
        monkeypatch.setattr(driver, "find_gpu", lambda: gpu)
        monkeypatch.setenv("SAVED", saved)
        Path(os.environ["EVENTS"]).write_text("")
        status = engine.main([*options.split(), "-o", saved])
        events = [json.loads(line) for line in Path(os.environ["EVENTS"]).read_text().splitlines()]
        return status, scores.read(Path(saved)) if status < 2 else capsys.readouterr().err, events

    return run


def of(kind, events):
    return [detail for _, event, detail in events if event == kind]


def test_each_engine_starts_once_and_alone_and_each_figure_is_saved_at_once(run):
    status, results, events = run("--trace mine.jsonl --load one")
    assert status == 0
    assert [event[:2] for event in events if event[1] != "send"] == [
        [name, event] for name in ("FA", "QUIRE") for event in ("start", *["reset"] * 4, "stop")
    ]
    for options in of("start", events):
        assert (options["num_hidden_layers"], options["max_num_seqs"]) == (32, 128)
        assert options["kv_cache_memory_bytes"] == 44 << 30 and options["enable_prefix_caching"]
    saved = [sum(len(row["engines"]) for row in file["rows"]) for file in of("reset", events)]
    assert saved == [0, 1, 2, 2, 2, 3, 4, 4]
    one = results["rows"][1]["engines"]["quire"]
    assert one["tokens_per_s"] == sorted(one["all_tokens_per_s"])[1]


def test_a_client_sends_a_sessions_turns_in_order_and_then_takes_the_next_session(run):
    _, results, events = run("--trace mine.jsonl --clients 2 --engine Quire:Skim")
    assert of("send", events) == [[101, 1], [201, 2], [102, 2], [301, 2], [295, 2]]
    assert of("start", events)[0]["kv_cache_dtype"] == "skim"
    figures = results["rows"][0]["engines"]["quire:skim"]
    assert (figures["first_token_ms"], figures["per_token_ms"]) == (2000, 1000)
    assert (figures["cache_hits"], figures["keys_read"]) == (0.25, 0.25)
    assert figures["skim_keys_read"] == {"decode": 0.1}
    assert "quire:skim: of their keys, skimmed decodes read 10.0%" in scores.render(results)


def test_full_has_as_many_contexts_as_the_cache_holds_and_only_their_filling_skips_the_model(run):
    _, results, events = run("--load full --engine triton_attn")
    assert [detail for _, event, detail in events if event in ("fill", "send")] == [
        *(True, [65536, 1], [65536, 2], [65536, 3]),
        *(False, [65537, 1], [65537, 2], [65537, 3]),
    ]
    assert results["rows"][0]["engines"]["triton_attn"]["backend"] == "TRITON_ATTN"


def test_on_a_small_gpu_vllm_sizes_the_cache(run):
    _, _, events = run("--load long --repeats 1 --engine quire", gpu=("small", 40))
    (options,) = of("start", events)
    assert options["num_hidden_layers"] == 8 and "kv_cache_memory_bytes" not in options


def test_a_failed_engine_leaves_the_others_figures(run):
    status, results, _ = run("--trace mine.jsonl --engine quire:broken --engine default")
    assert (status, list(results["rows"][0]["engines"])) == (1, ["default"])
    assert "quire:broken on mine failed: RuntimeError: out of memory" in scores.render(results)


def test_figures_are_joined_only_with_those_made_alike(run):
    _, peers, _ = run("--trace mine.jsonl --engine default", "peers.json")
    later = "--trace mine.jsonl --engine quire --join peers.json"
    _, both, events = run(later, "both.json")
    assert {name for name, *_ in events} == {"QUIRE"}
    assert both["rows"][0]["engines"]["default"] == peers["rows"][0]["engines"]["default"]
    _, joined, events = run("--join peers.json --join both.json", "joined.json")
    assert (events, list(joined["rows"][0]["engines"])) == ([], ["default", "quire"])

    for options, gpu, cause in [
        ("", "other", "the machine has gpu 'stand-in' there"),
        ("--cache-gib 3", "stand-in", "mine has cache_gib 44 there"),
        ("--clients 1", "stand-in", "mine has requests"),
        ("--join mine.jsonl", "stand-in", "mine.jsonl holds no results"),
    ]:
        status, message, events = run(f"{later} {options}", gpu=(gpu, 79))
        assert (status, events) == (2, []) and cause in message


def test_prompts_share_their_prefix_and_nothing_else():
    prompts = [list(prompt) for (prompt,) in batch(6 * [(8, 1)], 32, copies=2).prompts(1000)]
    assert {len(prompt) for prompt in prompts} == {40}
    assert len({tuple(prompt[:32]) for prompt in prompts}) == 2
    assert len({tuple(prompt[32:]) for prompt in prompts}) == 6
    assert CONTESTS["agents"].load.longest == 16 * 1024 + 512


def test_a_profile_counts_overlapping_kernels_once():
    profile = summarise([(60, 100, "a"), (0, 30, "a"), (10, 50, "b"), (20, 40, "c")])
    assert profile["idle"] == pytest.approx(0.1)
    assert profile["kernels"] == [("a", 2, 0.7), ("b", 1, 0.2), ("c", 1, 0)]
