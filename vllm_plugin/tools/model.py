"""The attention layers that vLLM will make for a Hugging Face model."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import torch

from ..core.formats import FORMATS
from ..core.spec import AttentionSpec, dtype_of

_DTYPES = {name: dtype_of(each) for name, each in FORMATS.items()}
_DTYPES |= {"fp8": torch.float8_e4m3fn, "bfloat16": torch.bfloat16, "float16": torch.float16}

_KV_HEAD_FIELDS = ("n_head_kv", "num_kv_heads", "num_key_value_heads", "multi_query_group_num")
_OTHER_LAYERS = ("linear_attention", "mamba", "conv", "recurrent", "mlp", "moe")
_MODELS_WITH_SINKS = ("gpt_oss", "mimo_v2", "mimo_v2_flash", "granite_swa", "granitemoe_swa")


def load_config(model: str, trust_remote_code: bool) -> Any:
    if find_spec("transformers") is None:
        raise ValueError("reading a model needs transformers, which comes with vLLM")
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(model, trust_remote_code=trust_remote_code)
    except Exception as error:  # The hub client's errors share no narrower base.
        raise ValueError(f"cannot read the config of {model!r}: {error}") from error


def _first(config: Any, *names: str) -> Any:
    return next(filter(None, (getattr(config, name, None) for name in names)), None)


def _size(config: Any, *names: str) -> int:
    """The first of these fields that is set, or 0. Not every config class checks their types."""
    for name in names:
        if value := getattr(config, name, None):
            if not isinstance(value, int) or value < 0:
                raise ValueError(
                    f"the model's config has {name} {value!r}; it must be a whole number above 0"
                )
            return value
    return 0


def _window(config: Any) -> int:
    """0 for none, which some configs spell as a negative number."""
    value = getattr(config, "sliding_window", None)
    return 0 if isinstance(value, int) and value < 0 else _size(config, "sliding_window")


def _is_encoder(config: Any) -> bool:
    from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

    masked = config.model_type in MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return (
        (masked and not _first(config, "is_decoder", "is_encoder_decoder"))
        or getattr(config, "is_causal", True) is False
        or getattr(config, "use_bidirectional_attention", False) is True
    )


def _has_sinks(config: Any) -> bool:
    flags = (value for name, value in vars(config).items() if "sink" in name)
    return config.model_type in _MODELS_WITH_SINKS or any(flag is True for flag in flags)


def _heads_per_rank(config: Any, ranks: int) -> tuple[int, int]:
    heads = _size(config, "num_attention_heads")
    kv_heads = _size(config, *_KV_HEAD_FIELDS) or heads
    if _first(config, "multi_query") and not _first(config, "new_decoder_architecture"):
        kv_heads = 1
    if heads % ranks or (kv_heads % ranks and ranks % kv_heads):
        raise ValueError(
            f"{heads} query heads over {kv_heads} KV heads cannot be split over a "
            f"--tensor-parallel-size of {ranks}"
        )
    return heads // ranks, max(1, kv_heads // ranks)


def _layers(config: Any) -> Iterator[tuple[Any, str]]:
    """Each layer's config, and its type if the model has several."""
    kinds = _first(config, "layer_types")
    varied = _first(config, "is_heterogeneous")
    count = len(kinds) if kinds else len(config.per_layer_config) if varied else 1
    for index in range(count):
        yield config.per_layer_config[index] if varied else config, kinds[index] if kinds else ""


def _query_dtype(config: Any, name: str) -> torch.dtype:
    """As vLLM's --dtype: a float32 checkpoint runs in bfloat16, or in float16 if it pools."""
    if name != "auto":
        return _DTYPES[name]
    text = config.get_text_config()
    saved: torch.dtype | None = config.dtype or text.dtype
    if saved is not None and saved in (torch.bfloat16, torch.float16):
        return saved
    return torch.float16 if _is_encoder(text) else torch.bfloat16


def attention_layers(
    config: Any, *, block_size: int, dtype: str, kv_cache_dtype: str, ranks: int
) -> list[AttentionSpec]:
    """The distinct layers on one tensor-parallel rank."""
    text = config.get_text_config()
    query = _query_dtype(config, dtype)
    specs = []
    resized = False
    for layer, kind in _layers(text):
        if kind in _OTHER_LAYERS or not _first(layer, "num_attention_heads"):
            resized = True
            continue
        if _first(layer, "kv_lora_rank"):
            raise ValueError("the model uses latent attention (MLA), which Quire does not serve")
        heads, kv_heads = _heads_per_rank(layer, ranks)
        size = _size(layer, "head_dim") or _size(layer, "hidden_size") // layer.num_attention_heads
        window = _window(layer) if "sliding" in kind or not kind else 0
        left = window - 1 if window else -1
        encoder = AttentionSpec(
            num_heads=heads,
            num_kv_heads=kv_heads,
            head_size=size,
            head_size_v=_size(layer, "v_head_dim") or size,
            dtype=query,
            kv_dtype=query,
            block_size=None,
            causal=False,
            window=(left, left),
            sinks=_has_sinks(layer),
        )
        if _is_encoder(layer):
            specs.append(encoder)
            continue
        cross = replace(encoder, block_size=block_size, kv_dtype=_DTYPES.get(kv_cache_dtype, query))
        specs.append(replace(cross, causal=True, window=(left, -1)))
        if config.is_encoder_decoder:
            specs += [encoder, cross]
    if not specs:
        raise ValueError(f"the config of this {config.model_type} model shows no attention layer")

    # vLLM gives every layer pages of the same bytes by multiplying block sizes, and a multiple
    # of 16 takes another prefill policy than 16 does.
    resized |= len({spec.num_kv_heads * (spec.head_size + spec.head_size_v) for spec in specs}) > 1
    if resized and block_size == 16:
        specs += [replace(spec, block_size=48) for spec in specs if spec.block_size]
    return list(dict.fromkeys(specs))
