"""Reading shared prefixes once changes the engine's answers no more than another backend does."""

from functools import partial
from itertools import takewhile
from pydoc_data.topics import topics

import numpy as np
import transformers as hf

from . import jobs

PREFIX, REQUESTS, BLOCKS = 2560, 48, 600
OPTIONS = dict(block_size=16, max_model_len=3072, max_num_seqs=64, max_num_batched_tokens=8192)
NGRAM = dict(method="ngram", num_speculative_tokens=3, prompt_lookup_max=3)


def rounds_from(text):
    """Name -> prompts and sampling settings. The cache holds every round but one."""
    prefix, rest = text[:PREFIX], text[PREFIX:]
    greedy = dict(temperature=0, max_tokens=32)

    def tails(start, length):
        return [rest[start + 90 * n :][: length + n % 16] for n in range(REQUESTS)]

    documents = [rest[7000:7256], rest[7300:7556]]
    return {
        # All fit one step, in which the first writes the pages that the others read.
        "written in the same step": ([prefix + tail for tail in tails(0, 20)], greedy),
        "cached, in two nested groups": (
            [prefix + documents[n % 2] + tail for n, tail in enumerate(tails(30, 20))],
            greedy,
        ),
        "preempted": ([prefix + tail for tail in tails(60, 150)], greedy),
        "n > 1": (
            [prefix + tail for tail in tails(45, 30)[:3]],
            dict(n=REQUESTS // 3, seed=1, temperature=0.8, max_tokens=32),
        ),
    }


def distances(results, references):
    """Between the log-probabilities of every token that two runs chose after the same tokens."""
    found = []
    for a, b in zip(results, references, strict=True):
        steps = zip(a.tokens, b.tokens, a.logprobs, b.logprobs, strict=True)
        found += [abs(x - y) for _, _, x, y in takewhile(lambda s: s[0] == s[1], steps)]
    return np.array(found)


def shared(plans):
    return any("shared" in plan for plan in plans)


def test_sharing_moves_log_probabilities_no_more_than_another_backend(on_gpu, real_model):
    """One test, because each engine takes a minute to start and these four start together."""
    text = hf.AutoTokenizer.from_pretrained(real_model)(topics["specialnames"]).input_ids
    rounds = rounds_from(text)

    def job(backend, share, rounds, **more):
        variables = {"TEST_CACHE_BLOCKS": str(BLOCKS), "QUIRE_SHARE_PREFIXES": share}
        options = jobs.ON_GPU | OPTIONS | more | dict(attention_backend=backend)
        return partial(jobs.serve, real_model, *rounds, variables=variables, **options)

    # Rejection sampling draws other tokens from one seed, so speculation gets the greedy rounds.
    every = list(rounds.values())
    off, flash, on, drafting = on_gpu(
        job("QUIRE", "0", every),
        job("FLASH_ATTN", "0", every),
        job("QUIRE", "1", every),
        job("QUIRE", "1", every[:-1], speculative_config=NGRAM),
    )

    yardsticks = [distances(*pair) for pair in zip(flash.rounds, off.rounds, strict=True)]
    worst = max(each.max() for each in yardsticks)
    compared = [
        (f"{name}{suffix}", distances(results, references), yardstick)
        for run, suffix in ((on, ""), (drafting, ", with drafts"))
        for name, results, references, yardstick in zip(
            rounds, run.rounds, off.rounds, yardsticks, strict=False
        )
    ]
    for name, *both in compared:
        ours, theirs = (f"{len(x)} tokens, mean {x.mean():.4f}, max {x.max():.3f}" for x in both)
        print(f"{name}: sharing {ours}; FLASH_ATTN {theirs}")
    for name, ours, theirs in compared:
        assert len(ours) > 0.6 * len(theirs), name
        assert ours.mean() < 1.5 * theirs.mean(), name
        assert ours.max() < 3 * worst, name

    for run in (on, drafting):
        assert sorted(result.cached for result in run.rounds[0])[:2] == [0, PREFIX]
        assert min(result.cached for result in run.rounds[1]) >= PREFIX
        assert run.preemptions > 0
    assert drafting.accepted_drafts > 0

    # Sharing really happened in every round, and only where it was on.
    assert [shared(plans) for plans in on.plans + drafting.plans] == [True] * 7
    assert not any(map(shared, off.plans))
