"""The real engine, on the CPU in float32, against transformers."""

import numpy as np
import pytest
import torch
import transformers as hf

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


@torch.no_grad()
def test_whisper_cross_attention(on_cpu):
    name = "openai/whisper-tiny"
    processor = hf.WhisperProcessor.from_pretrained(name)
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    prompt = processor.tokenizer.convert_tokens_to_ids(start)
    seconds = np.arange(16000, dtype=np.float32) / 16000
    audios = [np.sin(2000 * seconds), np.sin(9000 * seconds**2)]
    results = on_cpu(jobs.transcribe, name, audios, prompt, 6, kv_cache_memory_bytes=128 << 20)
    for audio, result in zip(audios, results, strict=True):
        heard = processor(audio, sampling_rate=16000, return_tensors="pt").input_features

        def decoder(ids, heard=heard, **options):
            return model(heard, decoder_input_ids=ids, **options)

        models.assert_greedy(decoder, [prompt], [result])
