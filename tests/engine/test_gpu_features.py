"""What needs a model of its own in the engine on a GPU: images, and FP8 output."""

from copy import deepcopy
from functools import partial
from unittest import mock

import numpy as np
import pytest

from . import jobs, models
from .test_gpu import with_each


def test_gemma3_sees_images_as_transformers_does(on_gpu, tmp_path):
    inputs, decoders = models.seeing(tmp_path / "model")
    # The vision tower is not Quire's, and PyTorch's attention suits it on any GPU.
    options = jobs.QUICK | dict(max_num_batched_tokens=48, mm_encoder_attn_backend="TORCH_SDPA")
    job = with_each(["QUIRE"], jobs.look, tmp_path / "model", inputs, tokens=24, **options)
    (run,) = on_gpu(*job)
    errors, yardsticks, blind = [], [], []
    for decoder, (prompt, result) in zip(decoders, *run.rounds, strict=True):
        rounded = partial(decoder, model=deepcopy(decoder.keywords["model"]).bfloat16())
        errors.append(models.logprob_error(decoder, [prompt], [result]))
        yardsticks.append(models.rounding_error(decoder, rounded, [prompt], [result]))
        blind.append(models.logprob_error(partial(decoder, causal=True), [prompt], [result]))
    print(*run.log, run.modes, sep="\n")
    print(f"errors: Quire {errors}, bfloat16 {yardsticks}, from a causal mask {blind}")
    assert any("serves 2 of 2 attention layers with" in line for line in run.log)
    assert run.modes[1] == "FULL_AND_PIECEWISE"
    assert np.mean(errors) < 2 * np.mean(yardsticks)
    assert np.mean(blind[1:]) > 3 * np.mean(errors[1:])  # The first request has no image.


def generate_noting_outputs(*args, **options):
    """The run, and the dtypes in which its layers were asked for their outputs."""
    from vllm_plugin.engine.impl import QuireImpl

    forward, dtypes = QuireImpl.forward, set()

    def record(*args, output, **kwargs):
        dtypes.add(str(output.dtype))
        return forward(*args, output=output, **kwargs)

    with mock.patch.object(QuireImpl, "forward", record):
        return jobs.generate(*args, **options), dtypes


@pytest.mark.parametrize("ops", ["-quant_fp8", "+quant_fp8"], ids=["inductor", "custom-op"])
def test_the_fusion_pass_has_attention_write_fp8(on_gpu, tmp_path, ops):
    """The pass has a pattern for each of vLLM's two ways to quantise."""
    folder, prompts = tmp_path / "model", models.prompts(1, 23, 61, 150)
    model = models.with_fp8_projections(folder)
    options = jobs.QUICK | dict(max_num_batched_tokens=96, tokens=32)
    (job,) = with_each(["QUIRE"], generate_noting_outputs, folder, prompts, **options)
    fusing = dict(pass_config=dict(fuse_attn_quant=True), custom_ops=[ops])
    runs, dtypes = zip(
        *on_gpu(partial(job, compilation_config=fusing), partial(job, enforce_eager=True)),
        strict=True,
    )
    fused, unfused = (models.logprob_error(model, prompts, run.rounds[0]) for run in runs)
    print(f"mean log-probability error: fused {fused:.4f}, unfused {unfused:.4f}")
    print(*runs[0].log, runs[0].modes, sep="\n")
    assert dtypes == ({"torch.float8_e4m3fn"}, {"torch.bfloat16"})
    assert fused < 2 * unfused
