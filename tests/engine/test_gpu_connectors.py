"""`vllm serve` on a GPU answers from pages that a connector moved. All servers start at once."""

import torch
import transformers as hf

from . import connected, models

FLAGS = ["--attention-backend=QUIRE", "--dtype=bfloat16", "--enforce-eager"]
FLAGS += ["--max-model-len=384", "--max-num-seqs=2", "--max-num-batched-tokens=512"]
FLAGS += [f"--kv-cache-memory-bytes={64 << 20}", "--gpu-memory-utilization=0.02"]
FLAGS += ['--kernel-config={"enable_jit_warmup": false}']
BLOCK_SIZE = 64
CACHES = {"bfloat16": 30 * 3 * 256, "anchored": 30 * 3 * 90}  # A token's bytes, in all layers.
ON_DEVICE, ON_HOST = 640, 1536  # In tokens: two prompts, and five.
LOADED = "vllm:kv_offload_load_bytes_total"
PASSWORDS = ["marmalade", "telescope", "waterfall", "butterfly"]
FILLER = "The quick brown fox jumps over the lazy dog, and the dog sleeps on. " * 17


def flags_of(cache, folder):
    offload = [connected.flag("OffloadingConnector", cpu_bytes_to_use=ON_HOST * CACHES[cache])]
    offload += [f"--num-gpu-blocks-override={ON_DEVICE // BLOCK_SIZE}"]
    # It hands pages over through files, and needs no further package.
    files = [connected.flag("ExampleConnector", shared_storage_path=str(folder / cache))]
    for side, flags in dict(offload=offload, prefill=files, decode=files).items():
        yield (
            f"{cache}-{side}",
            [*FLAGS, f"--kv-cache-dtype={cache}", f"--block-size={BLOCK_SIZE}", *flags],
        )


def offloaded(server, prompt, others):
    computed = server.complete(prompt)
    for other in others:  # They push the first out of the device's cache.
        server.complete(other, tokens=2)
    return computed, server.complete(prompt)


def assert_answers_come_from_moved_pages(real_model, environment, folder):
    settings = {n: (environment, flags) for cache in CACHES for n, flags in flags_of(cache, folder)}
    tokenizer = hf.AutoTokenizer.from_pretrained(real_model)
    model = hf.AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    # The password lies in the first page, which the second answer's server did not compute.
    texts = (f"{n}. The password is {w}. {FILLER}The password is" for n, w in enumerate(PASSWORDS))
    prompt, *others = (tokenizer(text).input_ids for text in texts)
    answers = {}
    with connected.servers(real_model, folder, settings) as servers:
        for cache in CACHES:
            answers[cache, "offload"] = offloaded(servers[f"{cache}-offload"], prompt, others)
            sides = servers[f"{cache}-prefill"], servers[f"{cache}-decode"]
            answers[cache, "hand-over"] = [side.complete(prompt) for side in sides]
        loaded = {cache: servers[f"{cache}-offload"].total(LOADED) for cache in CACHES}

    errors = {
        case: [models.logprob_error(model, [prompt], [each]) for each in pair]
        for case, pair in answers.items()
    }
    for case, (_, moved) in answers.items():
        print(*case, f"moved {moved.cached} of {len(prompt)} tokens:", end=" ")
        print(repr(tokenizer.decode(moved.tokens)), "errors, computed and moved:", *errors[case])
    for case, (computed, moved) in answers.items():
        assert computed.cached == 0 and moved.cached >= 256, case
        assert PASSWORDS[0] in tokenizer.decode(moved.tokens), case
        assert errors[case][1] < max(2 * errors[case][0], 0.05), case
    assert all(loaded[cache] >= 256 * size for cache, size in CACHES.items()), loaded


def test_answers_come_from_pages_that_were_offloaded_or_handed_over(
    part_of_gpu, real_model, environment, tmp_path
):
    environment |= {"QUIRE_NO_FALLBACK": "1", "VLLM_CACHE_ROOT": str(tmp_path)}
    assert_answers_come_from_moved_pages(real_model, environment, tmp_path)
