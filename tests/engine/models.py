"""Small seeded models in the styles of real ones, saved as transformers saves them."""

import json
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from tests import oracle

VOCABULARY = 512
COMMON = dict(
    vocab_size=VOCABULARY,
    hidden_size=128,
    intermediate_size=128,
    num_hidden_layers=2,
    num_attention_heads=4,
    num_key_value_heads=2,
    head_dim=64,
    max_position_embeddings=1024,
    initializer_range=0.1,  # At the usual 0.02 attention is nearly uniform, and hides errors.
    bos_token_id=1,
    eos_token_id=2,
    pad_token_id=0,
)
ALTERNATING = dict(layer_types=["sliding_attention", "full_attention"], sliding_window=24)


def like(config, without=(), **changes):
    return lambda: config(**{k: v for k, v in (COMMON | changes).items() if k not in without})


FIXED_HEADS = ("head_dim", "num_key_value_heads")
DECODERS = {
    "llama": like(hf.LlamaConfig),
    "qwen": like(hf.Qwen3Config, num_attention_heads=7, num_key_value_heads=1, head_dim=128),
    "mistral-window": like(hf.MistralConfig, sliding_window=24),
    "gemma-softcap": like(hf.Gemma2Config, head_dim=256, attn_logit_softcapping=2.0, **ALTERNATING),
    "phi3-96": like(hf.Phi3Config, ["head_dim"], hidden_size=384),
    "falcon-71": like(
        hf.FalconConfig,
        FIXED_HEADS,
        hidden_size=71 * 32,
        num_attention_heads=71,
        multi_query=True,
        num_hidden_layers=1,
        initializer_range=0.025,
    ),
    "bloom-alibi": like(hf.BloomConfig, FIXED_HEADS, hidden_size=384, num_attention_heads=6),
    "granite-sinks": like(
        hf.GraniteSWAConfig, hidden_size=256, attention_multiplier=0.125, **ALTERNATING
    ),
    "gemma4-shared-kv": like(
        hf.Gemma4TextConfig,
        num_hidden_layers=4,
        layer_types=2 * ALTERNATING["layer_types"],
        sliding_window=24,
        num_kv_shared_layers=2,
        global_head_dim=128,
        vocab_size_per_layer_input=VOCABULARY,
        hidden_size_per_layer_input=16,
    ),
}
ENCODERS = {
    "bert": like(hf.BertConfig, FIXED_HEADS, num_attention_heads=2),
    "modernbert-window": like(
        hf.ModernBertConfig,
        FIXED_HEADS,
        num_attention_heads=2,
        local_attention=16,
        cls_token_id=1,
        sep_token_id=2,
    ),
}

# With no experts, which need ops that vLLM lacks on a CPU.
MLA = dict(num_key_value_heads=4, q_lora_rank=128, first_k_dense_replace=3)
# vLLM's own GPU kernels for these models, the indexer's among them, are built for real sizes.
WIDE = MLA | dict(
    hidden_size=2048,
    intermediate_size=512,
    num_attention_heads=16,
    num_key_value_heads=16,
    q_lora_rank=2048,
    max_position_embeddings=4096,
    initializer_range=0.03,
)
ONE_SHARED = dict(num_hidden_layers=3, index_topk_pattern="FFS")  # The last has no indexer.
LATENT = {
    "deepseek": like(hf.DeepseekV3Config, ["head_dim"], **MLA),
    "glm-sparse": like(
        hf.GlmMoeDsaConfig,
        ["head_dim"],
        **MLA | ONE_SHARED,
        qk_nope_head_dim=128,
        v_head_dim=128,
        index_topk=48,
        index_n_heads=2,
    ),
    "deepseek-wide": like(hf.DeepseekV3Config, ["head_dim"], **WIDE),
    "glm-sparse-wide": like(hf.GlmMoeDsaConfig, ["head_dim"], **WIDE | ONE_SHARED),
}
# Those that QUIRE_AUTO leaves to vLLM: with no attention, and with a head size that no preset has.
MAMBA = dict(num_heads=4, head_dim=64, n_groups=1, state_size=64, chunk_size=64)
ATTENTION = ("num_attention_heads", "num_key_value_heads", "intermediate_size")
UNSERVED = {
    "mamba": like(hf.Mamba2Config, ATTENTION, **MAMBA),
    "bert-512": like(hf.BertConfig, FIXED_HEADS, hidden_size=512, num_attention_heads=1),
}
# Ranks share out the context only if they would otherwise hold the same KV head.
SHARDED = {"one-kv-head": like(hf.LlamaConfig, num_key_value_heads=1)}
UNGROUPED = {"no-gqa": like(hf.LlamaConfig, num_key_value_heads=4)}


def make(style, folder):
    """Save the model in `folder`, and return it as transformers runs it."""
    torch.manual_seed(0)
    auto = hf.AutoModel if style in (*ENCODERS, "bert-512") else hf.AutoModelForCausalLM
    config = (DECODERS | ENCODERS | LATENT | SHARDED | UNSERVED | UNGROUPED)[style]()
    model = auto.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.data.normal_(mean=2.0)
    model.save_pretrained(folder)
    words = WordLevel({str(token): token for token in range(VOCABULARY)}, unk_token="0")
    hf.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words)).save_pretrained(folder)
    return model


def with_cache(folder, cache, scales, block_size=16):
    """The saved Llama, attending to keys and values as a cache of this format returns them."""

    def stored(x, scale, keys):
        scale = torch.tensor(scale).reshape(-1, 1, 1)
        x = x / scale
        if cache == "anchored" and keys:
            firsts = x[:, :, torch.arange(x.shape[2]) // block_size * block_size]
            return oracle.anchored_keys(*oracle.plain_anchored(x, firsts)).float() * scale
        if cache.startswith("fp8"):
            dtype = torch.float8_e5m2 if cache == "fp8_e5m2" else torch.float8_e4m3fn
            return x.to(dtype).float() * scale
        table = oracle.WIDE_SCALES if cache == "anchored" else oracle.SCALES[:127]
        blocks = [oracle.written_nvfp4_block(block, table) for block in x.reshape(-1, 16).tolist()]
        data, block_scales = (torch.tensor(part) for part in zip(*blocks, strict=True))
        values = oracle.nvfp4_values(data.byte(), block_scales[:, None], table)
        return values.float().view(x.shape) * scale

    def attention(module, q, k, v, *args, **kwargs):
        k, v = stored(k, scales[0], True), stored(v, scales[1], False)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, enable_gqa=True
        )
        return out.transpose(1, 2), None

    hf.AttentionInterface.register("rounded", attention)
    return hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="rounded")


def with_latent_cache(folder, scale):
    """The saved DeepSeek, attending to rows as an FP8 cache returns them."""

    def stored(x):
        return (x / scale).to(torch.float8_e4m3fn).float() * scale

    def attention(module, q, k, v, *args, scaling, **kwargs):
        k = torch.cat([k[..., :-64], stored(k[..., -64:])], -1)
        out = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=scaling
        )
        return out.transpose(1, 2), None

    hf.AttentionInterface.register("latent-rounded", attention)
    model = hf.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="latent-rounded")
    for layer in model.model.layers:
        layer.self_attn.kv_a_layernorm.register_forward_hook(lambda _, __, x: stored(x))
    return model


def with_fp8_projections(folder):
    """Saves a Llama whose output projections take FP8 with a static scale, which is what vLLM
    fuses into attention. Returns it in transformers, rounding as they do."""
    model = make("llama", folder)
    weights, plain = load_file(folder / "model.safetensors"), []

    def fp8(x, scale):
        return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn)

    for number, (name, module) in enumerate(model.named_modules()):
        if name.endswith("o_proj"):
            # Each layer has its own, so that using another's shows.
            scale, input_scale = module.weight.data.abs().max() / 448, torch.tensor(number / 400)
            weights[f"{name}.weight"] = stored = fp8(module.weight.data, scale)
            weights |= {f"{name}.weight_scale": scale, f"{name}.input_scale": input_scale}
            module.weight.data = stored.float() * scale
            module.register_forward_pre_hook(lambda _, x, s=input_scale: fp8(*x, s).float() * s)
        elif isinstance(module, torch.nn.Linear):
            plain.append(name)
    save_file(weights, folder / "model.safetensors")
    scheme = dict(quant_method="fp8", activation_scheme="static", ignored_layers=plain)
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | dict(quantization_config=scheme)))
    return model


def hearing(name):
    """Two sounds, Whisper's prompt, and its decoder in transformers as it hears each sound."""
    processor = hf.WhisperProcessor.from_pretrained(name)
    model = hf.WhisperForConditionalGeneration.from_pretrained(name, dtype=torch.float32)
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
    seconds = np.arange(16000, dtype=np.float32) / 16000
    audios = [np.sin(2000 * seconds), np.sin(9000 * seconds**2)]

    def decoder(audio, ids, **options):
        heard = processor(audio, sampling_rate=16000, return_tensors="pt").input_features
        return model(heard, decoder_input_ids=ids, **options)

    prompt = processor.tokenizer.convert_tokens_to_ids(start)
    return audios, prompt, [partial(decoder, audio) for audio in audios]


def seeing(folder):
    """Saves a Gemma 3. Returns requests with images, and the model as it sees those of each."""
    marks = dict(boi_token="<start_of_image>", eoi_token="<end_of_image>")
    marks["image_token"] = "<image_soft_token>"
    special = [*marks.values(), *("\n" * count for count in range(1, 5))]
    words = [*map(str, range(VOCABULARY - len(special))), *special]
    start, end, soft = map(words.index, marks.values())
    tokenizer = Tokenizer(WordLevel({word: at for at, word in enumerate(words)}, unk_token="0"))
    tokenizer.add_tokens(special)
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, extra_special_tokens=marks)
    pictures = hf.Gemma3ImageProcessorPil(size=dict(height=32, width=32))
    hf.Gemma3Processor(pictures, tokenizer, image_seq_length=16).save_pretrained(folder)

    torch.manual_seed(0)
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=1)
    config = hf.Gemma3Config(
        text_config=COMMON | ALTERNATING,
        vision_config=vision | dict(image_size=32, patch_size=8),
        mm_tokens_per_image=16,
        boi_token_index=start,
        eoi_token_index=end,
        image_token_index=soft,
    )
    model = hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
    # Under the names of the published checkpoints, which are those that vLLM reads.
    weights = {
        name.replace("vision_tower.", "vision_tower.vision_model."): weight
        for name, weight in model.state_dict().items()
        if not name.startswith("lm_head")
    }
    model.save_pretrained(folder, state_dict=weights, save_original_format=False)

    def decoder(images, ids, model, causal=False, **options):
        if images:
            pixels = pictures(images, return_tensors="pt").pixel_values
            options["pixel_values"] = pixels.to(model.dtype)
        return model(ids, token_type_ids=(ids == soft).long() * (not causal), **options)

    noise = np.random.default_rng(0).integers(256, size=(3, 32, 32, 3), dtype=np.uint8)
    a, b, c = map(Image.fromarray, noise)
    text = [*range(10, 60)]
    inputs = [
        (text[:9], []),
        ([*text[:30], start, *text[30:33], start, *text[33:]], [a, b]),
        ([start, 7], [c]),
    ]
    return inputs, [partial(decoder, images, model=model) for _, images in inputs]


def with_rswa(folder, window):
    """Saves a Llama as the decoder of Unlimited-OCR, which has the same weights. Returns a function
    from a prompt's length to the model in transformers, under that prompt's mask."""
    torch.manual_seed(0)
    config = like(hf.LlamaConfig, head_dim=32)()  # That decoder has no setting for the head size.
    model = hf.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.save_pretrained(folder)
    path = folder / "config.json"
    changes = dict(architectures=["DeepseekForCausalLM"], rswa_window=window)
    changes |= dict(n_routed_experts=0, first_k_dense_replace=2)
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    def decoder(prompt, ids, **options):
        keys = torch.arange(ids.shape[1])
        behind = keys[:, None] - keys
        visible = (behind >= 0) & ((keys < prompt) | (behind < window))
        return model(ids, attention_mask=visible.float().log()[None, None], **options)

    return lambda prompt: partial(decoder, prompt)


def prompts(*lengths, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(3, VOCABULARY, (n,), generator=generator).tolist() for n in lengths]


@torch.no_grad()
def logprobs(model, prompt, continuation):
    """Transformers' log-probabilities at each position of the continuation, with no cache."""
    logits = model(torch.tensor([prompt + continuation]), use_cache=False).logits
    return logits[0, len(prompt) - 1 : -1].float().log_softmax(-1)


def assert_greedy(model, all_prompts, results):
    """Every token is transformers' first choice, and has the probability it has there."""
    for prompt, result in zip(all_prompts, results, strict=True):
        best = logprobs(model, prompt, result.tokens).max(-1)
        assert result.tokens == best.indices.tolist()
        torch.testing.assert_close(torch.tensor(result.logprobs), best.values, atol=1e-3, rtol=0)


def rounding_error(model, rounded, all_prompts, results):
    """`logprob_error` of the same model in 16 bits: a yardstick that needs no second engine."""
    echoes = [
        replace(each, logprobs=chosen_logprobs(rounded, prompt, each.tokens).tolist())
        for prompt, each in zip(all_prompts, results, strict=True)
    ]
    return logprob_error(model, all_prompts, echoes)


def chosen_logprobs(model, prompt, tokens):
    return logprobs(model, prompt, tokens)[range(len(tokens)), tokens]


def logprob_error(model, all_prompts, results):
    """The mean distance from transformers' log-probabilities of the tokens that were chosen."""
    errors = [
        chosen_logprobs(model, prompt, result.tokens) - torch.tensor(result.logprobs)
        for prompt, result in zip(all_prompts, results, strict=True)
    ]
    return float(torch.cat(errors).abs().mean())
