"""Greedy generation, beside Transformers and llama.cpp: python -m benchmarks.generating [FILE.gguf ...]

The model is SmolLM2-135M. GGUF files of it are timed too, and also in llama.cpp if MSTRAIN_LLAMA_CPP is its bin folder.
Each figure is the best of three runs over 128 tokens, in a process of its own.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from benchmarks.process import KEEP_HEAP, apart, serve_call
from mstrain.kernels.target import thread_count

MODEL, TOKENS = "HuggingFaceTB/SmolLM2-135M-Instruct", 128
PROMPT = [6403, 1980, 253, 655, 28, 665, 436, 253, 1838, 8180]
"""The start of a story."""


def rate(generate) -> float:
    """Tokens a second, with the time of the prompt."""
    rates = []
    for _ in range(3):
        start = time.perf_counter()
        rates.append(len(generate()) / (time.perf_counter() - start))
    return max(rates)


def ours(source: str, kind: str | None = None) -> list[float]:
    import mstrain

    model = mstrain.Model.load(source)
    model = model.quantize(kind) if kind else model
    start = time.perf_counter()
    model.generate(PROMPT, max_tokens=1)
    first = time.perf_counter() - start
    long_prompt = PROMPT * 50
    reading = rate(lambda: model.generate(long_prompt, max_tokens=1) and long_prompt)
    return [rate(lambda: model.generate(PROMPT, max_tokens=TOKENS)), reading, first]


def in_transformers(dtype: str) -> float:
    import torch
    import transformers

    torch.set_num_threads(thread_count())
    module = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=getattr(torch, dtype))
    ids = torch.tensor([PROMPT])
    return rate(lambda: module.generate(ids, max_new_tokens=TOKENS, do_sample=False)[0, len(PROMPT) :])


def in_llama_cpp(path: str) -> float | None:
    if not (folder := os.environ.get("MSTRAIN_LLAMA_CPP")):
        return None
    options = ["-m", path, "-p", "0", "-n", str(TOKENS), "-r", "3", "-t", str(thread_count()), "-o", "json"]
    output = subprocess.check_output([Path(folder) / "llama-bench", *options], stderr=subprocess.DEVNULL)
    return max(json.loads(output)[0]["samples_ts"])


def report(weights: str, figures: list[float], peer: str = "", theirs: float | None = None) -> None:
    beside = f"{peer}: {theirs:.0f} | {figures[0] / theirs:.2f}" if theirs else " | "
    print(f"| {weights} | {figures[0]:.0f} | {beside} | {figures[1]:.0f} | {figures[2]:.1f} |", flush=True)


if __name__ == "__main__" and not serve_call(globals()):
    print("| Weights | Tokens/s | Peer | Ratio | Prompt, tokens/s | First call, s |\n|---|---:|---:|---:|---:|---:|")
    best = max(apart(in_transformers, dtype, **KEEP_HEAP) for dtype in ("bfloat16", "float32"))
    report("bfloat16", apart(ours, f"hf://{MODEL}"), "Transformers", best)
    report('`quantize("int4")`', apart(ours, f"hf://{MODEL}", "int4"))
    for file in map(os.path.abspath, sys.argv[1:]):
        report(Path(file).name, apart(ours, file), "llama.cpp", in_llama_cpp(file))
