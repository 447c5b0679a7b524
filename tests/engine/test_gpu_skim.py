"""`vllm serve --kv-cache-dtype skim` on a GPU, at 30k tokens, with fallback forbidden and with
vLLM's default compilation and graphs. QUIRE_TEST_LONG_MODEL may name a local folder of
granite-4.0-350m. Run it with -s to see the figures."""

import json
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from statistics import fmean

import transformers as hf

from vllm_plugin.core.skimming import SKIM_COUNTS, shares_read
from vllm_plugin.tools.quality import tasks
from vllm_plugin.tools.quality.scores import Difference

from .test_server import server

LENGTH, QUESTIONS, PAGE = 30_720, 256, 64
LONG_ANSWER, BUSY_ANSWER, SHORT_ANSWER = 1000, 200, 6
SPARE_PAGES = 8  # For each context in the tight cache: half of what a long answer needs.
CACHE_BYTES = {"skim": 6 << 30, "fp8": 8 << 30}
VARIABLES = {"VLLM_ATTENTION_BACKEND": "QUIRE", "QUIRE_NO_FALLBACK": "1"}
DRAFTS = json.dumps(dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=3))


@dataclass
class Served:
    batch: Counter  # What /metrics gained from the long answers,
    asking: Counter  # and from the questions.
    right: list[bool]
    log: str


def contexts_of(model):
    """Each with its questions, as (cue, password). A cue stops before the opening quote, so that
    a decode finds every token of the password. Half have none: they make the batch large enough
    for so small a model to gain by skimming."""
    encode = partial(hf.AutoTokenizer.from_pretrained(model).encode, add_special_tokens=False)
    made = tasks.Tasks([], encode(tasks.read_text(None), verbose=False), encode, LENGTH)
    return [
        (
            sample.context,
            [(r.prompt[:-1], r.targets) for t, r in sample.requests if t == tasks.AT_THE_END],
        )
        for sample in made.questions(QUESTIONS, PAGE)
    ]


def complete(ask, prompt, tokens):
    choice = ask.post("/v1/completions", prompt=prompt, max_tokens=tokens, ignore_eos=True)
    assert len(choice["token_ids"]) == tokens
    return choice["token_ids"]


def metrics(ask):
    time.sleep(1.2)  # Until then, a scrape may get the last one's answer.
    totals = Counter()
    for sample in ask.scrape():
        totals[sample.name.removesuffix("_total")] += sample.value
    return totals


def passwords(ask, contexts):
    """A context is asked one question at a time, or its prefix would be read whole for a group.
    Beside that it is continued, since a step with few decodes is not worth skimming."""

    def found(context, cue, password):
        said = complete(ask, context + cue, SHORT_ANSWER)
        return any(said[at : at + len(password)] == password for at in range(len(said)))

    def question(context, questions):
        return [found(context, *each) for each in questions]

    def keep_busy(context):
        while not all(each.done() for each in asked):
            complete(ask, context, BUSY_ANSWER)

    with ThreadPoolExecutor(2 * len(contexts)) as clients:
        asked = [clients.submit(question, *each) for each in contexts]
        list(clients.map(keep_busy, [context for context, _ in contexts]))
    return [right for each in asked for right in each.result()]


def serve(model, environment, contexts, folder, cache, *flags):
    folder.mkdir()
    flags += (f"--kv-cache-dtype={cache}", f"--kv-cache-memory-bytes={CACHE_BYTES[cache]}")
    flags += ("--gpu-memory-utilization=0.05", "--max-num-seqs=32")
    flags += (f"--max-model-len={LENGTH + 2 * LONG_ANSWER}",)
    environment = environment | VARIABLES | {"VLLM_CACHE_ROOT": str(folder)}
    with server(model, environment, folder / "log", *flags) as (_, ask):
        try:
            with ThreadPoolExecutor(len(contexts)) as clients:
                list(clients.map(lambda each: complete(ask, each[0], LONG_ANSWER), contexts))
            batch, right = metrics(ask), passwords(ask, contexts)
            return Served(batch, metrics(ask) - batch, right, (folder / "log").read_text())
        except OSError as error:
            raise AssertionError((folder / "log").read_text()[-6000:]) from error


def shares(counts):
    return shares_read([counts[f"quire:{name}"] for name in SKIM_COUNTS])


def test_long_requests_are_skimmed_and_find_passwords_as_fp8_does(
    part_of_gpu, long_model, environment, tmp_path
):
    contexts, config = contexts_of(long_model), hf.AutoConfig.from_pretrained(long_model)
    length = len(contexts[0][0])
    tight = f"--num-gpu-blocks-override={len(contexts) * (length // PAGE + SPARE_PAGES)}"
    options = {
        "skim": ["skim"],
        "fp8": ["fp8"],
        "drafts": ["skim", tight, f"--speculative-config={DRAFTS}"],
    }
    start = partial(serve, long_model, environment, contexts)
    with ThreadPoolExecutor(len(options)) as threads:
        started = {name: threads.submit(start, tmp_path / name, *x) for name, x in options.items()}
    runs = {name: each.result() for name, each in started.items() if not each.exception()}

    def decodes_skimmed(counts):
        """Roughly: rejected drafts count too, and answers make contexts longer."""
        keys = length * config.num_hidden_layers * config.num_key_value_heads
        return counts["quire:skim_decode_keys_seen"] / keys / counts["vllm:generation_tokens"]

    for name, run in runs.items():
        print(f"\n{name}: {sum(run.right)} of {len(run.right)} passwords in {length} tokens")
        for stage, counts in (("long answers", run.batch), ("questions", run.asking)):
            read = {kind: f"{share:.1%}" for kind, share in shares(counts).items()}
            print(
                f"  {stage}: keys read {read}, {decodes_skimmed(counts):.0%} of tokens skimmed, "
                f"{counts['vllm:num_preemptions']:.0f} preemptions, "
                f"{counts['vllm:spec_decode_num_accepted_tokens']:.0f} drafts accepted"
            )
    skim, fp8, drafts = (each.result() for each in started.values())
    gain = Difference.of(skim.right, fp8.right)
    print(f"skim against fp8: {100 * gain.mean:+.1f} +- {100 * gain.error:.1f} points")

    for run in (skim, drafts):
        assert shares(run.batch)["prompt"] < 0.5 and shares(run.batch)["decode"] < 0.5
        assert run.batch["quire:index_faults"] == run.asking["quire:index_faults"] == 0
    assert shares(fp8.batch) == {}
    assert decodes_skimmed(skim.batch) > 0.8 and decodes_skimmed(skim.asking) > 0.8
    assert drafts.batch["vllm:num_preemptions"] > 0
    assert drafts.batch["vllm:spec_decode_num_accepted_tokens"] > 0
    assert len(fp8.right) == QUESTIONS and fmean(fp8.right) > 0.05
    assert gain.mean >= -2 * gain.error
    assert fmean(drafts.right) > fmean(fp8.right) / 2
    for default in ("Starting torch.compile", "CUDA graphs (FULL)"):
        assert default in skim.log
    assert skim.batch["quire:fallback_calls"] == skim.asking["quire:fallback_calls"] == 0
