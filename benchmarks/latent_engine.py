"""The engine benchmark's loads for dense and sparse latent models."""

import argparse
import sys

import driver
from loads import Contest, batch

from vllm_plugin.tools.bench.lengths import K

# The heads that one of eight GPUs has of DeepSeek V3. With no experts and dummy weights,
# attention is a larger part of a step than in a real model.
SHAPE = {
    "dtype": "bfloat16",
    "hidden_size": 2048,
    "intermediate_size": 4096,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "num_hidden_layers": 8,
    "first_k_dense_replace": 8,
    "vocab_size": 32000,
}
MODELS = {
    "dense": {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]},
    "sparse": {"model_type": "glm_moe_dsa", "architectures": ["GlmMoeDsaForCausalLM"]},
}
LOADS = {"batch": batch(32 * [(8 * K, 512)]), "one": batch([(8 * K, 256)])}


def contests(args: argparse.Namespace) -> dict[str, Contest]:
    return {
        f"{model} {name}": Contest(load, config=SHAPE | MODELS[model], cache_gib=4)
        for model in args.models or MODELS
        for name, load in LOADS.items()
    }


if __name__ == "__main__":
    parser = driver.new_parser(__doc__)
    parser.add_argument(
        "--model", dest="models", action="append", choices=MODELS, help="may be repeated"
    )
    sys.exit(driver.run(parser.parse_args(), contests))
