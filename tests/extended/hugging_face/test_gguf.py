"""Transformers' logits for the GGUF files that we write, in llama.cpp and when we read them again."""

import numpy as np
import pytest

import mstrain
from tests.extended.hugging_face.models import assert_close, first_output, loaded, random_module
from tests.formats.gguf.files import LLAMA_CPP, PROMPT, WORDS, decoder_gguf, logits_in_llama_cpp

SHORT = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}
GEMMA = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_scaling": LLAMA3}),
        ("mistral", {"sliding_window": None, "head_dim": 16}),
        ("qwen2", {"rope_scaling": {"rope_type": "yarn", "factor": 2.0, **SHORT}}),
        ("qwen3", {"head_dim": 16, "num_key_value_heads": 1}),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 2.0}),
    ],
)
def test_logits(tmp_path, family, settings):
    module, path = random_module(family, vocab_size=WORDS, **settings), tmp_path / "m.gguf"
    model = loaded(module, tmp_path / "folder")
    model.tokenizer = mstrain.Model.load(decoder_gguf(tmp_path / "words.gguf")).tokenizer
    model.export(path)
    ids = np.array([model.tokenizer.encode(PROMPT).ids])
    expected = first_output(module, ids, np.ones_like(ids))
    assert_close(mstrain.Model.load(path)(ids, np.ones_like(ids)), expected)
    if LLAMA_CPP:
        # llama.cpp takes Gemma's GELU from a table of float16.
        assert_close(logits_in_llama_cpp(path)[1], expected[0, -1], 1e-3 if family == "gemma3_text" else 1e-4)
