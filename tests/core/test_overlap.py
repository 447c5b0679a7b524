"""Whether tensors share memory, against a count of their bytes."""

import random

import torch

from vllm_plugin.core.overlap import footprint, meet, repeats


def test_the_answer_is_exact_for_any_strides():
    rng, numbers, answers = random.Random(0), torch.arange(200, dtype=torch.int16), set()

    def draw():
        shape, strides = ([rng.randrange(top) for _ in range(3)] for top in (5, 14))
        return numbers.as_strided(shape, strides, rng.randrange(20))

    for _ in range(3000):
        a, b = draw(), draw()
        own, other = set(a.flatten().tolist()), set(b.flatten().tolist())
        met = meet(footprint(a), footprint(b), 2 * (b.storage_offset() - a.storage_offset()))
        assert met == bool(own & other)
        assert repeats(footprint(a)) == (len(own) < a.numel())
        answers.add((met, repeats(footprint(a))))
    assert len(answers) == 4
