"""The real engine, on the CPU in float32, against transformers."""

import pytest
import torch

from . import jobs, models


@pytest.mark.parametrize("style", models.DECODERS)
def test_decoder_gives_transformers_greedy_tokens(on_cpu, saved, style):
    folder, model = saved(style)
    prompts = models.prompts(1, 23, 150)
    run = on_cpu(jobs.generate, folder, prompts, block_size=16, max_num_batched_tokens=64)
    models.assert_greedy(model, prompts, run.rounds[0])
    assert any(1 in step and max(step) > 16 for step in run.steps), "no step was mixed"


@pytest.mark.parametrize("style", models.ENCODERS)
def test_encoder_gives_transformers_hidden_states(on_cpu, saved, style):
    folder, model = saved(style)
    prompts = models.prompts(3, 70, 41)
    for prompt, states in zip(prompts, on_cpu(jobs.embed, folder, prompts), strict=True):
        expected = model(torch.tensor([prompt])).last_hidden_state[0]
        torch.testing.assert_close(torch.tensor(states), expected, atol=1e-3, rtol=0)


def test_whisper_cross_attention(on_cpu, whisper):
    audios, prompt, decoders = models.hearing(whisper)
    results = on_cpu(jobs.transcribe, whisper, audios, prompt, 6, kv_cache_memory_bytes=128 << 20)
    for decoder, result in zip(decoders, results, strict=True):
        models.assert_greedy(decoder, [prompt], [result])
