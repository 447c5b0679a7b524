"""A model's perplexity through vLLM and Quire, with each format of KV cache.

The default text is the part of the Python Language Reference that ships with Python for help().
"""

import argparse
import math
import os
from pathlib import Path
from pydoc_data.topics import topics

PROSE = ("objects", "execmodel", "calls", "assignment", "comparisons", "import", "try", "types")


def perplexity(model: str, cache: str, windows: list[list[int]]) -> float:
    """Of every token but each window's first. Prefill attends to what the cache has stored."""
    from vllm import LLM, SamplingParams, TokensPrompt

    llm = LLM(
        model,
        dtype="bfloat16",
        kv_cache_dtype=cache,
        max_model_len=len(windows[0]) + 1,
        max_num_seqs=1,
        kv_cache_memory_bytes=1 << 30,
        enforce_eager=True,
    )
    try:
        outputs = llm.generate(
            [TokensPrompt(prompt_token_ids=window) for window in windows],
            SamplingParams(temperature=0, max_tokens=1, prompt_logprobs=0),
        )
    finally:
        llm.llm_engine.engine_core.shutdown()
    losses = []
    for window, output in zip(windows, outputs, strict=True):
        assert output.prompt_logprobs is not None
        steps = zip(window, output.prompt_logprobs, strict=True)
        losses += [-step[token].logprob for token, step in steps if step]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="a UTF-8 file to score")
    parser.add_argument("--windows", type=int, default=4, help="how many windows of text")
    parser.add_argument("--length", type=int, default=1024, help="tokens in a window")
    parser.add_argument("--caches", nargs="+", default=["bfloat16", "fp8", "fp8_e5m2", "nvfp4"])
    args = parser.parse_args()
    if args.windows < 1 or args.length < 2:
        parser.error("--windows must be 1 or more, and --length 2 or more")
    default = "\n".join(topics[topic] for topic in PROSE)
    try:
        text = args.text.read_text("utf-8-sig") if args.text else default
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read --text: {error}")

    os.environ["VLLM_ATTENTION_BACKEND"] = "QUIRE"  # With no GPU, vLLM needs it before its import.
    from transformers import AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(args.model)(text).input_ids
    needed = args.windows * args.length
    if len(tokens) < needed:
        parser.error(f"the text has {len(tokens)} tokens, and the windows need {needed}")
    windows = [tokens[start : start + args.length] for start in range(0, needed, args.length)]

    results = {cache: perplexity(args.model, cache, windows) for cache in args.caches}
    for cache, result in results.items():
        print(f"{cache:10} {result:8.3f} {result / results[args.caches[0]] - 1:+8.1%}")


if __name__ == "__main__":
    main()
