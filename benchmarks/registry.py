"""Ask `quire config`'s question of every architecture in vLLM's registry, and save the answers.

An architecture is built from transformers' default config for it, with no weights and no GPU.
If a multimodal one cannot be, its language model is built alone.
"""

import argparse
import json
import re
import signal
import sys
from collections.abc import Sequence
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any
from unittest import mock

from vllm_plugin.catalog import config_file
from vllm_plugin.catalog.selection import Kernel
from vllm_plugin.catalog.variants import KINDS
from vllm_plugin.engine.dry_run.gaps import gaps
from vllm_plugin.tools import model
from vllm_plugin.tools.bench import output

Row = dict[str, str]

SECONDS = 45  # Of the processor, for one architecture.
OPTIONS = ("--dtype=bfloat16", "--skip-tokenizer-init")

# By model type, the fields that vLLM wants of a checkpoint and that a default config lacks or
# sets otherwise. The values are plausible ones, not taken from a checkpoint.
FIELDS: dict[str, dict[str, object]] = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cohere_compass": {"tie_word_embeddings": True},
    "cohere_compass_text": {"logit_scale": 1.0},
    "emu3": {"vocabulary_map": {}},
    "gemma4": {"vision_config": {}},
    "gemma4_unified": {"vision_config": {}},
    "glm4_moe": {"head_dim": 128},
    "glm4_moe_lite": {"first_k_dense_replace": 1},
    "glm4v_moe_text": {"head_dim": 128, "use_qk_norm": False},
    "glm5_next_text": {
        "mhc": True,
        "mla_use_nope": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "num_nextn_predict_layers": 0,
        "indexer_rope_interleave": True,
    },
    "granite4_vision": {"downsample_rate": "4/8", "deepstack_layer_map": [[-1, 0]]},
    "hunyuan_v1_dense": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 128},
    "hunyuan_vl_text": {"head_dim": 128},
    "hy_v3": {"first_k_dense_replace": 1, "expert_hidden_dim": 1536, "route_norm": True},
    "hy_v4_vl_text": {"learnable_sink": True},
    "inkling_text": {
        "gate_activation": "sigmoid",
        "local_layer_ids": [0],
        "sconv_kernel_size": 4,
        "final_logit_softcapping": None,
        **dict.fromkeys(("norm_after_topk", "use_embed_norm", "use_global_scale"), True),
        **dict.fromkeys(("q_bias", "o_bias", "use_gate_bias"), False),
    },
    "kimi_linear": {
        "mla_use_nope": True,
        "linear_attn_config": {
            "kda_layers": [n for n in range(1, 28) if n % 4],
            "full_attn_layers": list(range(4, 28, 4)),
            "num_heads": 32,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    },
    "lfm2": {"block_dim": 2560, "conv_dim": 2560},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "mimo_v2_flash": {
        "hybrid_layer_pattern": [0, 1, 1, 1, 1, 1] * 8,
        "moe_layer_freq": [1] * 48,
        "layernorm_epsilon": 1e-5,
        "sliding_window_size": 128,
        "swa_num_attention_heads": 64,
        "swa_num_key_value_heads": 8,
        "swa_head_dim": 192,
        "swa_v_head_dim": 128,
        "add_swa_attention_sink_bias": True,
    },
    "minimax_m2": {"rotary_dim": 64, "scoring_func": "sigmoid"},
    "muse_spark_text": {"num_shared_experts": 0},
    "nemotron": {"num_key_value_heads": 8},
    "nomic_bert": {
        "activation_function": "swiglu",
        "layer_norm_epsilon": 1e-12,
        "n_embd": 768,
        "n_inner": 3072,
        "n_layer": 12,
        "rotary_emb_scale_base": None,
        "rotary_emb_interleaved": False,
        **dict.fromkeys(("mlp_fc1_bias", "mlp_fc2_bias", "qkv_proj_bias"), False),
    },
    "olmo_hybrid": {"linear_allow_neg_eigval": False},  # vLLM's layer for a CPU cannot.
    "qwen3_omni_moe_text": {"head_dim": 128},
    "qwen3_omni_moe_vision_encoder": {"image_size": 768, "apply_vit_abs_pos_embed": True},
    "qwen3_vl_moe_text": {"norm_topk_prob": True},
    "qwen4_exp_text": {
        "output_gate_type": "sigmoid",
        "indexer_n_heads": 4,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 128,
        "indexer_budget": 2048,
        "indexer_compress_ratio": 4,
        "partial_rotary_factor": 0.25,
    },
    "qwen4_exp_vision": {"deepstack_visual_indexes": []},
    "step3p5": {"use_moe_router_bias": True, "need_fp32_gate": True, "norm_expert_weight": True},
    "xlm-roberta": {"position_embedding_type": "absolute"},
}
# By model type, the language models that transformers does not list as causal ones.
LANGUAGE_MODELS = {
    "hy_v4_vl_text": "HYV4ForCausalLM",
    "modernbert": "ModernBertModel",
    "step3p5": "Step3p5ForCausalLM",
}


def default_kernels() -> list[Kernel]:
    presets = (config_file.load(each, config_file.PRESETS / each.preset) for each in KINDS.values())
    variants = [variant for preset in presets for variant in preset.variants]
    return [Kernel(index, "portable", variant, "bf16") for index, variant in enumerate(variants)]


def _give_up(number: int, frame: FrameType | None) -> None:
    raise TimeoutError(f"it took more than {SECONDS} s")


def fill(config: dict[str, Any]) -> list[str]:
    """Add `FIELDS` to a config and to its parts, and name them."""
    parts = [part for part in config.values() if isinstance(part, dict)]
    fields = FIELDS.get(config.get("model_type", ""), {})
    config |= fields
    return [*fields, *(name for part in parts for name in fill(part))]


def language_model(architecture: str, config: Any) -> tuple[str, Any]:
    """What to build, as with `--language-model-only` vLLM still needs the processor and towers."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    from vllm.model_executor.models.registry import _VLLM_MODELS
    from vllm.model_executor.models.transformers.multimodal import MultiModalProcessingInfo

    if _VLLM_MODELS[architecture][0] == "transformers":
        # This implementation asks the processor which media there are, and nothing else.
        info = MultiModalProcessingInfo
        mock.patch.object(info, "get_supported_mm_limits", return_value={}).start()
        return architecture, config
    text = config.get_text_config()
    name = {**MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, **LANGUAGE_MODELS}.get(text.model_type, "")
    if name not in _VLLM_MODELS:  # vLLM would run transformers' code, and not its own.
        raise ValueError(f"vLLM has no architecture for {text.model_type}")
    return name, text


def judge(architecture: str, language_only: bool = False) -> Row:
    """For a process of its own, as building a model patches vLLM."""
    import transformers

    caveats: Row = {}

    def row(outcome: str, detail: object = "") -> Row:
        return {"architecture": architecture, "outcome": outcome, "detail": str(detail), **caveats}

    signal.signal(signal.SIGPROF, _give_up)
    signal.setitimer(signal.ITIMER_PROF, SECONDS)
    with TemporaryDirectory() as folder:
        try:
            built, config = architecture, getattr(transformers, architecture).config_class()
            if language_only:
                built, config = language_model(architecture, config)
                caveats["language_model_only"] = built
            fields = json.loads(config.to_json_string()) | {"architectures": [built]}
            if filled := fill(fields):
                caveats["filled"] = ", ".join(filled)
            Path(folder, "config.json").write_text(json.dumps(fields))
            report = model.start_dry([folder, *OPTIONS])
        except Exception as error:  # A model's code may raise anything.
            return row("unbuilt", str(error).replace(folder, "the model"))
    if report.refusal:
        # vLLM also refuses default configs that make no sense, whatever the backend.
        about_attention = re.search(r"\b(quire|backend|attention)\b", report.refusal, re.IGNORECASE)
        return row("refused" if about_attention else "unbuilt", report.refusal)
    if missing := gaps(default_kernels(), report.layers):
        return row("needs a line", "; ".join(missing))
    if report.served < report.total:
        return row("served in part", f"{report.served} of {report.total} attention layers")
    return row("served")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the new JSON file")
    parser.add_argument("--only", nargs="+", metavar="ARCHITECTURE")
    parser.add_argument("--jobs", type=int, default=2, help="processes (default: %(default)s)")
    args = parser.parse_args(argv)
    output.check_new(args.output)

    model.enter()
    import transformers
    from vllm.model_executor.models.registry import ModelRegistry

    import vllm_plugin.engine.dry_run.start  # noqa: F401  Once, and not in each process.

    registered = sorted(ModelRegistry.get_supported_archs())
    names = args.only or sorted(set(registered) & set(dir(transformers)))
    results: dict[str, Any] = {name: version(name) for name in ("vllm", "transformers")}
    results |= {"registered": len(registered), "rows": []}
    pool = get_context("fork").Pool(args.jobs, maxtasksperchild=1)
    with output.saving(args.output, results), pool:
        for row in pool.imap(judge, names):
            results["rows"].append(row)
            progress = f"[{len(results['rows'])}/{len(names)}]"
            print(progress, row["architecture"], row["outcome"], file=sys.stderr)
        unbuilt = [row for row in results["rows"] if row["outcome"] == "unbuilt"]
        alone = pool.imap(partial(judge, language_only=True), [r["architecture"] for r in unbuilt])
        for whole, row in zip(unbuilt, alone, strict=True):
            if row["outcome"] != "unbuilt":
                whole.update(row)
                print("[language model]", row["architecture"], row["outcome"], file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main())
