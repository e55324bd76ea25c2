"""llama.cpp's logits, for the files that we read and those that we write."""

import numpy as np
import pytest

from mstrain import Model
from tests.formats.gguf.files import (
    ARCHITECTURES,
    assert_llama_cpp_agrees,
    decoder_gguf,
    needs_llama_cpp,
    sentence_pieces,
)
from tests.formats.gguf.test_models import tuned

pytestmark = needs_llama_cpp
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 128}
BIASES = {"attn_q": 32, "attn_k": 16, "attn_v": 16, "attn_output": 32, "ffn_gate": 64, "ffn_up": 64, "ffn_down": 32}
# llama.cpp takes Gemma's GELU from a table of float16.
TOLERANCES = {"gemma3": 2e-3}


@pytest.mark.parametrize(
    ("architecture", "keys", "sizes"),
    [
        ("llama", {"rope.scaling.factor": 3.0}, {}),
        ("llama", {"rope.scaling.type": "none", "rope.scaling.factor": 3.0}, {}),
        ("llama", {"rope.scaling.attn_factor": 1.2}, {"rope_freqs.weight": 4}),
        ("llama", {}, {f"blk.0.{name}.bias": size for name, size in BIASES.items()}),
        ("qwen2", YARN, {}),
        ("qwen3", YARN | {"rope.scaling.attn_factor": 1.2}, {}),
        ("gemma3", {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0, "final_logit_softcapping": 2.0}, {}),
        ("gemma3", {"rope.freq_base_swa": 50.0, "attention.sliding_window_pattern": 2}, {}),
        ("gemma3", {"attention.sliding_window": None}, {}),
    ],
)
def test_settings_are_read_and_written_as_llama_cpp_takes_them(tmp_path, architecture, keys, sizes):
    rng, tolerance = np.random.default_rng(0), TOLERANCES.get(architecture, 1e-4)
    keys = {f"{architecture}.{key}": value for key, value in keys.items()} | sentence_pieces()
    tensors = {name: rng.uniform(0.5, 2, size).astype(np.float32) for name, size in sizes.items()}
    path = decoder_gguf(
        tmp_path / "m.gguf", architecture, layers=6 if "gemma" in architecture else 1, keys=keys, tensors=tensors
    )
    model = Model.load(path)
    assert_llama_cpp_agrees(model, path, tolerance=tolerance)
    model.export(tmp_path / "folder")
    Model.load(tmp_path / "folder").export(tmp_path / "again.gguf")
    assert_llama_cpp_agrees(model, tmp_path / "again.gguf", tolerance=tolerance)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_an_adapter_and_the_merged_model(tmp_path, architecture):
    # llama.cpp needs a layer without a window.
    keys, tolerance = {"gemma3.attention.sliding_window_pattern": 2}, TOLERANCES.get(architecture, 1e-4)
    path = decoder_gguf(tmp_path / "m.gguf", architecture, layers=2, tied=False, keys=keys)
    model = tuned(Model.load(path), targets=["*", "lm_head*"])
    model.export_adapter(tmp_path / "a.gguf")
    assert_llama_cpp_agrees(model, path, "--lora", tmp_path / "a.gguf", tolerance=tolerance)
    model.export(tmp_path / "tuned.gguf")
    assert_llama_cpp_agrees(model, tmp_path / "tuned.gguf", tolerance=tolerance)
