"""The engine benchmark, with a stand-in for vLLM that logs what it is asked."""

import json
import os
from pathlib import Path

import pytest
from loads import CONTESTS, Load

from benchmarks import engine

# The engines' processes import this as vllm.
VLLM = """
import json, os
from pathlib import Path
from types import SimpleNamespace as SamplingParams, SimpleNamespace as Fields

class LLM:
    def __init__(self, model, **options):
        self.name = os.environ.get("VLLM_ATTENTION_BACKEND", "FLASH_ATTN")
        if self.name == os.environ.get("BROKEN"):
            raise RuntimeError("out of memory")
        self.model_config = Fields(get_vocab_size=lambda: 1000)
        self.llm_engine = Fields(engine_core=Fields(shutdown=lambda: self.log("stop")))
        self.log(options | json.loads(Path(model, "config.json").read_text()))

    def log(self, event):
        with open(os.environ["EVENTS"], "a") as file:
            file.write(json.dumps([self.name, event]) + "\\n")

    def collective_rpc(self, method):
        return [[self.name]]

    def reset_prefix_cache(self):
        self.log("reset")
        return True

    def generate(self, prompts, settings, use_tqdm):
        self.log(sum(each.max_tokens for each in settings))
        times = Fields(first_token_ts=1, last_token_ts=2, first_token_latency=1, num_preemptions=0)
        answers = (Fields(token_ids=[0] * each.max_tokens) for each in settings)
        return [Fields(outputs=[answer], metrics=times) for answer in answers]
"""


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    (tmp_path / "vllm.py").write_text(VLLM)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("EVENTS", str(tmp_path / "events"))

    def run(options, free_gib=79):
        monkeypatch.setattr(engine, "find_gpu", lambda: ("stand-in", free_gib))
        status = engine.main([*options.split(), "--json"])
        events = [json.loads(line) for line in Path(os.environ["EVENTS"]).read_text().splitlines()]
        return status, json.loads(capsys.readouterr().out), events

    return run


def test_engines_start_together_then_take_turns_at_an_empty_prefix_cache(run):
    status, results, events = run("--load one --load system --repeats 2")
    assert status == 0
    for options in (event for _, event in events if isinstance(event, dict)):
        assert (options["num_hidden_layers"], options["max_num_seqs"]) == (32, 128)
        assert options["kv_cache_memory_bytes"] == 18 << 30 and options["enable_prefix_caching"]
    assert events[-18:-2] == [
        [name, event]
        for tokens in (256, 256, 128 * 256, 128 * 256)
        for name in ("FLASH_ATTN", "QUIRE")
        for event in ("reset", tokens)
    ]
    assert [event for _, event in events[-2:]] == ["stop", "stop"]
    for row in results["rows"]:
        ours, theirs = (row[side]["all_tokens_per_s"] for side in ("quire", "default"))
        assert len(ours) == 2 and row["ratio"] == min(ours) / min(theirs)


def test_on_a_small_gpu_one_engine_runs_at_a_time_and_vllm_sizes_its_cache(run):
    _, _, events = run("--load long --repeats 1", free_gib=40)
    assert [name for name, _ in events] == sorted(name for name, _ in events)
    assert events[0][1]["num_hidden_layers"] == 8 and "kv_cache_memory_bytes" not in events[0][1]


def test_a_failed_engine_leaves_the_others_figures(run, monkeypatch):
    monkeypatch.setenv("BROKEN", "QUIRE")
    status, results, _ = run("--load one --repeats 1")
    (row,) = results["rows"]
    assert (status, row["quire"], row["default"]["backend"]) == (1, None, "FLASH_ATTN")
    assert "Quire, auto cache failed: RuntimeError: out of memory" in engine.render(results)


def test_prompts_share_their_prefix_and_nothing_else():
    prompts = Load(6 * ((8, 1),), prefix=32, copies=2).prompts(1000)
    assert {len(prompt) for prompt in prompts} == {40}
    assert len({tuple(prompt[:32]) for prompt in prompts}) == 2
    assert len({tuple(prompt[32:]) for prompt in prompts}) == 6
    assert CONTESTS["agents"].load.longest == 16 * 1024 + 512
