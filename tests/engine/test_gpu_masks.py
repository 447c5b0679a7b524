"""The masks of test_masks.py on a GPU, with fallback forbidden."""

from functools import partial

from . import jobs, models
from . import test_masks as masks
from .test_gpu import with_each


def each_layer(folder):
    """Each of these checks its rows against the oracle."""
    return [
        masks.images(folder, "gpu", 20, True, True),
        masks.flags(folder, "gpu", 6),
        masks.prompt_and_window(folder, "gpu"),
        masks.the_rest(folder, "gpu"),
    ]


def test_vllms_layers_apply_each_mask(on_gpu, saved):
    ((images, flags, rswa, rest),) = on_gpu(partial(each_layer, saved("llama")[0]))
    assert images == ([False, True, True], "UNIFORM_BATCH")
    assert (flags, rest) == ("ALWAYS", "UNIFORM_SINGLE_TOKEN_DECODE")
    assert rswa == [[58, 56, 71, 0], [88, 71, 60, 0]]


def test_rswa_keeps_the_prompt_in_graphs_while_vllm_frees_pages(on_gpu, tmp_path):
    folder, prompts = tmp_path / "model", models.prompts(20, 5)
    decoder = models.with_rswa(folder, window=8)
    options = jobs.QUICK | dict(tokens=48, block_size=16)
    (run,) = on_gpu(*with_each(["QUIRE"], jobs.generate, folder, prompts, **options))
    assert run.modes[1].startswith("FULL")
    for prompt, result in zip(prompts, run.rounds[0], strict=True):
        # With a prompt as long as the context, the mask is causal.
        masked, causal = (
            models.logprob_error(decoder(length), [prompt], [result])
            for length in (len(prompt), 1000)
        )
        print(f"mean log-probability error: {masked:.4f}, and {causal:.4f} from a causal mask")
        assert 3 * masked < causal
