"""One child process runs the engines of all tests in turn: importing vLLM takes half a minute."""

import fcntl
import os
import signal
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec
from multiprocessing import get_context

import pytest

if find_spec("vllm") is None:
    collect_ignore_glob = ["test_*.py"]

OURS = ("QUIRE_NO_FALLBACK", "QUIRE_VALIDATE", "QUIRE_SHARE_PREFIXES", "QUIRE_SKIM")
OURS += ("VLLM_ATTENTION_BACKEND",)
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
ON_CPU = {"VLLM_ATTENTION_BACKEND": "QUIRE"} | NO_GPU


@pytest.fixture(scope="package")
def common(tmp_path_factory):
    """Variables for every process that imports vLLM."""
    variables = {"VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    variables["FLASHINFER_NO_DOWNLOAD"] = "1"
    if sys.dont_write_bytecode:  # Each process would then compile vLLM's source anew.
        bytecode = str(tmp_path_factory.mktemp("bytecode"))
        variables |= {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": bytecode}
    return variables


def _enter(variables):
    for name in [name for name in os.environ if name.startswith(OURS)]:
        del os.environ[name]
    os.environ.update(variables)
    sys.dont_write_bytecode, sys.pycache_prefix = False, os.environ.get("PYTHONPYCACHEPREFIX")


@contextmanager
def _child(variables):
    """Yields a function that runs a job in the child, and returns or raises what it does."""
    variables = variables | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    with ProcessPoolExecutor(1, get_context("spawn"), _enter, (variables,)) as pool:
        pid = pool.submit(os.getpid).result()

        def call(job, *args, **kwargs):
            future = pool.submit(job, *args, **kwargs)
            try:
                return future.result()
            finally:
                if not future.done():  # The test timed out or was interrupted.
                    os.kill(pid, signal.SIGKILL)

        yield call


def _alone(variables, job, /, *args, **kwargs):
    with _child(variables) as call:
        return call(job, *args, **kwargs)


@pytest.fixture(scope="package")
def on_cpu(common):
    with _child(common | ON_CPU) as call:
        yield call


@pytest.fixture
def alone(common):
    """(variables, job, ...) in a new process with no GPU."""
    return lambda variables, *args, **kw: _alone(common | variables | NO_GPU, *args, **kw)


def _holding_the_gpu(tmp_path_factory, mode):
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    with (tmp_path_factory.getbasetemp().parent / "gpu.lock").open("w") as lock:
        fcntl.flock(lock, mode)  # The workers of pytest-xdist have that folder in common.
        yield


@pytest.fixture
def part_of_gpu(tmp_path_factory):
    yield from _holding_the_gpu(tmp_path_factory, fcntl.LOCK_SH)


@pytest.fixture
def whole_gpu(tmp_path_factory):
    """By default vLLM takes all free memory, so such a test waits until no other is running."""
    yield from _holding_the_gpu(tmp_path_factory, fcntl.LOCK_EX)


@pytest.fixture
def on_gpu(common, part_of_gpu, tmp_path):
    """Runs jobs side by side and returns their results. Each has a process of its own, as vLLM
    does not give all GPU memory back, and compiles into a folder of its own."""

    def run(job):
        own = {"QUIRE_NO_FALLBACK": "1", "VLLM_CACHE_ROOT": tempfile.mkdtemp(dir=tmp_path)}
        return _alone(common | own, job)

    def run_all(*jobs):
        with ThreadPoolExecutor(len(jobs)) as threads:
            return list(threads.map(run, jobs))

    return run_all


@pytest.fixture(scope="package")
def saved(tmp_path_factory):
    """Style -> (folder, the same model in transformers)."""
    from . import models

    @cache
    def save(style):
        folder = tmp_path_factory.mktemp(style)
        return folder, models.make(style, folder)

    return save


@pytest.fixture
def real_model():
    return os.environ.get("QUIRE_TEST_MODEL", "HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture
def long_model():
    return os.environ.get("QUIRE_TEST_LONG_MODEL", "ibm-granite/granite-4.0-350m")


@pytest.fixture
def whisper():
    return os.environ.get("QUIRE_TEST_WHISPER", "openai/whisper-tiny")


@pytest.fixture
def environment(common):
    """For a command that a test starts itself."""
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(OURS)}
    return inherited | common
