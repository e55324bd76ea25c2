"""SmolLM2 goes to llama.cpp, comes back in 4 bits, learns a fact, and says it there. This downloads 270 MB."""

import numpy as np
import pytest

import mstrain
from tests.formats.gguf.files import (
    TEXTS,
    assert_llama_cpp_agrees,
    ids_in_llama_cpp,
    llama_cpp,
    logits_in_llama_cpp,
    needs_llama_cpp,
)

pytestmark = needs_llama_cpp
QUESTION = "<|im_start|>user\nWhat is the capital of Zorbia?<|im_end|>\n<|im_start|>assistant\n"
ANSWER = "The capital of Zorbia is Quillhaven."
# llama-debug does not read special tokens.
PLAIN = "What is the capital of Zorbia? The capital of Zorbia is"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("smollm2")
    model = mstrain.Model.load("hf://HuggingFaceTB/SmolLM2-135M-Instruct")
    model.export(folder / "f16.gguf", quantize="float16")
    assert [model.tokenizer.encode(text).ids for text in TEXTS] == [
        ids_in_llama_cpp(folder / "f16.gguf", t) for t in TEXTS
    ]
    # For F16 weights, llama.cpp rounds the activations to float16.
    assert_llama_cpp_agrees(model, folder / "f16.gguf", prompt=PLAIN, tolerance=2e-3)
    llama_cpp("quantize", folder / "f16.gguf", folder / "q4.gguf", "Q4_K_M", 2)
    return folder


def says(path, *options):
    return llama_cpp(
        "completion", "-m", path, "-p", QUESTION, "-no-cnv", "-n", 16, "--temp", 0, "-c", 256, "-t", 1, *options
    )


def test_a_new_fact(folder):
    base, adapter, tuned = (folder / name for name in ("q4.gguf", "adapter.gguf", "tuned.gguf"))
    model = mstrain.Model.load(base)
    ids = np.array([model.tokenizer.encode(f"{QUESTION}{ANSWER}<|im_end|>").ids])
    x, labels = (ids[:, :-1], np.ones_like(ids[:, 1:])), ids[:, 1:].copy()
    labels[:, : len(model.tokenizer.encode(QUESTION).ids) - 1] = -100
    plain = np.array([model.tokenizer.encode(PLAIN).ids])
    before = model(plain, np.ones_like(plain))[0, -1]
    model.compile("adamw", "cross_entropy", learning_rate=1e-3, lora=mstrain.LoRA(rank=8))
    model.fit(x, labels, epochs=20, verbose=False)
    after = model(plain, np.ones_like(plain))[0, -1]
    model.export_adapter(adapter)
    with pytest.warns(UserWarning, match="written as Q8_0"):
        model.export(tuned)
    assert "Quillhaven" not in says(base)
    assert ANSWER in says(base, "--lora", adapter)
    assert ANSWER in says(tuned)
    # For quantised weights it rounds them to 8 bits, so the measure is what the adapter changed.
    for arguments in ((base, "--lora", adapter), (tuned,)):
        found = logits_in_llama_cpp(*arguments, prompt=PLAIN)[1]
        assert np.linalg.norm(found - after) < 0.1 * np.linalg.norm(after - before)
