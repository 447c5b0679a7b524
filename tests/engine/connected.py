"""Servers with a KV connector, started side by side, and what tests ask of them."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from urllib.request import ProxyHandler, Request, build_opener

from .jobs import Result
from .test_server import server

HITS = "vllm:external_prefix_cache_hits_total"


def flag(connector, role="kv_both", **settings):
    config = dict(kv_connector=connector, kv_role=role, kv_connector_extra_config=settings)
    return f"--kv-transfer-config={json.dumps(config)}"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


class Server:
    def __init__(self, ask, log):
        self.ask, self.log = ask, log

    def post(self, prompt, tokens, **others):
        body = dict(prompt=prompt, max_tokens=tokens, temperature=0, ignore_eos=True, **others)
        body |= dict(logprobs=0, return_token_ids=True, return_tokens_as_token_ids=True)
        headers = {"Content-Type": "application/json"}
        request = Request(f"{self.ask.url}/v1/completions", json.dumps(body).encode(), headers)
        with build_opener(ProxyHandler({})).open(request, timeout=120) as response:
            return json.load(response)

    def complete(self, prompt, tokens=12, **others):
        """The result's `cached` counts the tokens that came through the connector."""
        before = self.total(HITS)
        (choice,) = self.post(prompt, tokens, **others)["choices"]
        moved = self.total(HITS) - before
        return Result(choice["token_ids"], choice["logprobs"]["token_logprobs"], int(moved))

    def total(self, sample):
        return sum(each.value for each in self.ask.scrape() if each.name == sample)


@contextmanager
def servers(model, folder, settings):
    """`settings` maps a name to an environment and flags. Yields a Server for each name."""

    def start(name):
        (environment, flags), log = settings[name], folder / f"{name}.log"
        _, ask = running.enter_context(server(str(model), environment, log, *flags))
        return Server(ask, log)

    with ExitStack() as running:
        with ThreadPoolExecutor(len(settings)) as threads:
            started = dict(zip(settings, threads.map(start, settings), strict=True))
        yield started
