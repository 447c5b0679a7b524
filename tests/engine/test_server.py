"""`vllm serve` with the real model, over HTTP."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers as hf
from prometheus_client.parser import text_string_to_metric_families

from vllm_plugin.core.skimming import SKIM_COUNTS

QUESTIONS = ["What is the capital of France?", "Name three colours. " * 20]
TOKENS = 12
SMALL = ["--max-model-len=512", "--max-num-seqs=8", "--max-num-batched-tokens=64"]
ODD_NAME = 'a"b\\c} 1\n# d'
SABOTEUR = "--worker-extension-cls=tests.engine.workers.Saboteur"


@contextmanager
def server(model, environment, log, *flags):
    """Yields the process, and a function from a question to its greedy answer. The function's
    `scrape` returns the samples of /metrics, and its `post` the first choice of any request."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}"]

    def post(path, **body):
        body |= dict(temperature=0, return_token_ids=True)
        headers = {"Content-Type": "application/json"}
        request = Request(url + path, json.dumps(body).encode(), headers)
        with opener.open(request, timeout=300) as response:
            return json.load(response)["choices"][0]

    def ask(question, tokens=TOKENS):
        messages = [dict(role="user", content=question)]
        return post("/v1/chat/completions", messages=messages, max_tokens=tokens)

    def scrape():
        with opener.open(f"{url}/metrics", timeout=60) as response:
            families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]

    ask.scrape, ask.post, ask.url = scrape, post, url
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=Path(__file__).parents[2],
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    try:
        while True:
            assert process.poll() is None, log.read_text()
            with suppress(OSError), opener.open(f"{url}/health", timeout=5):
                break
            time.sleep(0.5)
        yield process, ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def assert_a_bad_id_stops_it(process, ask, order, bad_id, log):
    """The id is in the request's last step, so no later call could report it in time."""
    order.write_text(str(bad_id))
    with pytest.raises(HTTPError, match="500"):
        ask(QUESTIONS[0], tokens=2)
    assert process.wait(timeout=120) == 1, log.read_text()
    assert f"block_table[0, 0] is {bad_id}" in log.read_text()


def quire_metrics(ask, model_name):
    """By name, or for layers by tier."""
    samples = ask.scrape()
    assert any(sample.name == "vllm:num_requests_running" for sample in samples)
    ours = [sample for sample in samples if sample.name.startswith("quire:")]
    for sample in ours:
        assert sample.labels.items() >= dict(model_name=model_name, engine="0", rank="0").items()
    return {each.labels.get("tier", each.name.removeprefix("quire:")): each.value for each in ours}


def test_flag_serves_transformers_tokens_until_a_bad_id(real_model, environment, tmp_path):
    log, order = tmp_path / "log", tmp_path / "order"
    flags = ["--attention-backend", "QUIRE", "--dtype=float32", *SMALL, SABOTEUR]
    flags += [f"--kv-cache-memory-bytes={256 << 20}", f"--served-model-name={ODD_NAME}"]
    environment |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    environment |= {"TEST_BAD_ID": str(order)}
    with server(real_model, environment, log, *flags) as (process, ask):
        before = quire_metrics(ask, ODD_NAME) or quire_metrics(ask, ODD_NAME)  # It may be late.
        with ThreadPoolExecutor() as clients:
            answers = list(clients.map(ask, QUESTIONS))
        time.sleep(1)  # Until then, a scrape may get the last one's answer.
        after = quire_metrics(ask, ODD_NAME)
        assert_a_bad_id_stops_it(process, ask, order, 1 << 30, log)
    assert log.read_text().count("serves 30 of 30 attention layers with") == 1
    counters = ("fallback_calls", "index_faults", "keys_seen", "keys_read", "saturated_values")
    counters += SKIM_COUNTS
    zeros = dict.fromkeys(["hopper", "portable", "other", *(f"{n}_total" for n in counters)], 0)
    assert before == zeros | {"torch": 30}
    calls = after["fallback_calls_total"]  # In a step, each layer writes and attends.
    assert calls >= 60 * TOKENS and calls % 60 == 0
    assert after == before | {"fallback_calls_total": calls}

    tokenizer = hf.AutoTokenizer.from_pretrained(real_model)
    model = hf.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        chat = [dict(role="user", content=question)]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        expected = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        assert answer["token_ids"] == expected[0, prompt.input_ids.shape[1] :].tolist()


def test_variable_alone_serves_through_kernels(whole_gpu, real_model, environment, tmp_path):
    log = tmp_path / "log"
    environment |= {"VLLM_ATTENTION_BACKEND": "QUIRE", "VLLM_CACHE_ROOT": str(tmp_path)}
    with server(real_model, environment, log) as (_, ask), ThreadPoolExecutor() as clients:
        answers = list(clients.map(ask, 4 * QUESTIONS))
    assert all("Paris" in answer["message"]["content"] for answer in answers[::2])
    text = log.read_text()
    (line,) = [line for line in text.splitlines() if "serves 30 of 30 attention layers" in line]
    assert "decode kernel" in line and "fallback" not in line
    assert "Quire falls back" not in text
    for default in ("Starting torch.compile", "CUDA graphs (FULL)", "Extended KV cache"):
        assert default in text


def test_a_graph_that_meets_an_uncommitted_page_stops_the_server(
    part_of_gpu, real_model, environment, tmp_path
):
    log, order, blocks = tmp_path / "log", tmp_path / "order", 200
    environment |= {"VLLM_ATTENTION_BACKEND": "QUIRE", "QUIRE_NO_FALLBACK": "1"}
    environment |= {"TEST_BAD_ID": str(order), "TEST_CACHE_BLOCKS": str(blocks)}
    environment |= {"VLLM_CACHE_ROOT": str(tmp_path)}
    flags = [*SMALL, SABOTEUR, "--block-size=64", "--worker-cls=tests.engine.workers.Neighbour"]
    with server(real_model, environment, log, *flags) as (process, ask):
        assert "Paris" in ask(QUESTIONS[0])["message"]["content"]
        assert_a_bad_id_stops_it(process, ask, order, blocks, log)
    assert "Quire stops the engine" in log.read_text()
