"""One `vllm serve` for prefill and one for decode, through NIXL over loopback on a CPU."""

from urllib.error import HTTPError

import pytest

from . import connected, models

FLAGS = ["--max-model-len=256", "--max-num-seqs=2", "--skip-tokenizer-init"]
FLAGS += [f"--kv-cache-memory-bytes={16 << 20}"]
LOOPBACK = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
ON_CPU = {"VLLM_ATTENTION_BACKEND": "QUIRE", "CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"}


def started(model, folder, environment, cache, **sides):
    """`sides` gives each server's further flags. The one named prefill produces."""
    settings = {}
    for side, flags in sides.items():
        port = {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(connected.free_port())}
        nixl = connected.flag(
            "NixlConnector", "kv_producer" if side == "prefill" else "kv_consumer"
        )
        # Rounding to a packed format would magnify bfloat16's own error, and so hide others.
        dtype = "bfloat16" if cache == "auto" else "float32"
        flags = [*FLAGS, nixl, f"--dtype={dtype}", f"--kv-cache-dtype={cache}", *flags]
        settings[side] = environment | ON_CPU | LOOPBACK | port, flags
    return connected.servers(model, folder, settings)


def handed_over(prefill, decode, prompt):
    reply = prefill.post(prompt, 1, kv_transfer_params=dict(do_remote_decode=True))
    return decode.complete(prompt, kv_transfer_params=reply["kv_transfer_params"])


def assert_it_decodes_from_moved_pages(servers, model):
    # A last page that is partly filled, one that is full, and one with only its first slot.
    for prompt in models.prompts(150, 128, 65):
        moved = handed_over(servers["prefill"], servers["decode"], prompt)
        assert moved.cached >= len(prompt) - 1
        assert models.logprob_error(model, [prompt], [moved]) < 0.05
    assert servers["decode"].total("vllm:nixl_bytes_transferred_sum") > 0


def test_bfloat16_pages_are_handed_over(saved, environment, tmp_path):
    folder, model = saved("llama")
    with started(folder, tmp_path, environment, "auto", prefill=[], decode=[]) as servers:
        assert_it_decodes_from_moved_pages(servers, model)


def test_anchored_pages_are_handed_over_only_to_their_own_block_size(saved, environment, tmp_path):
    folder, _ = saved("llama")
    sides = dict(prefill=[], decode=[], larger=["--block-size=128"])
    with started(folder, tmp_path, environment, "anchored", **sides) as servers:
        model = models.with_cache(folder, "anchored", (1.0, 1.0), block_size=64)
        assert_it_decodes_from_moved_pages(servers, model)
        with pytest.raises(HTTPError, match="500"):
            handed_over(servers["prefill"], servers["larger"], *models.prompts(150, seed=1))
        assert "has no 'anchored pages of --block-size 128" in servers["larger"].log.read_text()
