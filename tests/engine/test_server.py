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
from urllib.request import ProxyHandler, Request, build_opener

import pytest
import torch
import transformers as hf

QUESTIONS = ["What is the capital of France?", "Name three colours. " * 20]
TOKENS = 12


@contextmanager
def server(model, environment, log, *flags):
    """Yields a function from a question to the server's greedy answer."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, opener = f"http://127.0.0.1:{port}", build_opener(ProxyHandler({}))
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, *flags]
    command += ["--host=127.0.0.1", f"--port={port}", "--max-model-len=512", "--max-num-seqs=8"]
    command += [f"--kv-cache-memory-bytes={256 << 20}", "--max-num-batched-tokens=64"]

    def ask(question):
        body = dict(
            messages=[dict(role="user", content=question)],
            temperature=0,
            max_tokens=TOKENS,
            return_token_ids=True,
        )
        headers = {"Content-Type": "application/json"}
        request = Request(f"{url}/v1/chat/completions", json.dumps(body).encode(), headers)
        with opener.open(request, timeout=300) as response:
            return json.load(response)["choices"][0]

    with log.open("w") as output:
        process = subprocess.Popen(
            command, env=environment, stdout=output, stderr=output, start_new_session=True
        )
    try:
        while True:
            assert process.poll() is None, log.read_text()
            with suppress(OSError), opener.open(f"{url}/health", timeout=5):
                break
            time.sleep(0.5)
        yield ask
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_flag_serves_transformers_greedy_tokens(real_model, environment, tmp_path):
    log = tmp_path / "log"
    flags = ["--attention-backend", "QUIRE", "--dtype=float32"]
    environment |= {"CUDA_VISIBLE_DEVICES": "", "VLLM_WORKER_MULTIPROC_METHOD": "spawn"}
    with server(real_model, environment, log, *flags) as ask, ThreadPoolExecutor() as clients:
        answers = list(clients.map(ask, QUESTIONS))
    assert log.read_text().count("serves 30 layers with") == 1

    tokenizer = hf.AutoTokenizer.from_pretrained(real_model)
    model = hf.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    for question, answer in zip(QUESTIONS, answers, strict=True):
        chat = [dict(role="user", content=question)]
        prompt = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
        expected = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        assert answer["token_ids"] == expected[0, prompt.input_ids.shape[1] :].tolist()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("block_size", [16, 64])
def test_variable_serves_through_kernels_and_graphs(real_model, environment, tmp_path, block_size):
    log = tmp_path / "log"
    environment |= {"VLLM_ATTENTION_BACKEND": "QUIRE", "QUIRE_NO_FALLBACK": "1"}
    flags = [f"--block-size={block_size}", "--gpu-memory-utilization=0.02"]
    with server(real_model, environment, log, *flags) as ask:
        assert "Paris" in ask(QUESTIONS[0])["message"]["content"]
    assert "decode kernel" in log.read_text()
    assert "CUDA graphs (FULL)" in log.read_text()
