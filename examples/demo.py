"""Answer two questions with a small real model, through vLLM and Quire.

With a GPU the kernels serve it, and without one the PyTorch fallback.
"""

import argparse
import os
from typing import Any

QUESTIONS = ["What is the capital of France?", "Explain in one sentence why the sky is blue."]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    args = parser.parse_args()

    os.environ["VLLM_ATTENTION_BACKEND"] = "QUIRE"  # With no GPU, vLLM needs it before its import.
    import torch
    from vllm import LLM, SamplingParams

    # Most CPUs multiply float32 faster than bfloat16.
    llm = LLM(
        args.model,
        dtype="auto" if torch.cuda.is_available() else "float32",
        max_model_len=2048,
        max_num_seqs=16,
        kv_cache_memory_bytes=1 << 30,
    )
    try:
        chats: list[Any] = [[{"role": "user", "content": text}] for text in args.questions]
        answers = llm.chat(chats, SamplingParams(temperature=0, max_tokens=48), use_tqdm=False)
    finally:
        llm.llm_engine.engine_core.shutdown()
    for question, answer in zip(args.questions, answers, strict=True):
        print(f"\n> {question}\n{answer.outputs[0].text.strip()}")


if __name__ == "__main__":
    main()
