import pytest

from tests.extended.hugging_face.models import (
    IDS,
    MASK,
    assert_close,
    assert_same_gradients,
    first_output,
    loaded,
    random_module,
)

GEMMA = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
FAMILIES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": {"sliding_window": 4, "head_dim": 6},
    "qwen2": {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1},
    "qwen3": {"head_dim": 16, "num_key_value_heads": 1},
    "gemma3_text": GEMMA | {"query_pre_attn_scalar": 7, "final_logit_softcapping": 2.0},
}
SHORT = {"original_max_position_embeddings": 8}
ROPES = [
    {"rope_type": "linear", "factor": 4.0},
    {"rope_type": "dynamic", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 0.1, "high_freq_factor": 1.0, **SHORT},
    {"rope_type": "yarn", "factor": 4.0, "beta_fast": 1.0, "beta_slow": 0.05, **SHORT},
    {"rope_type": "yarn", "factor": 4.0, "mscale": 2.0, "mscale_all_dim": 0.5, "truncate": False, **SHORT},
    {"rope_type": "longrope", "short_factor": [1, 1.5, 2, 3], "long_factor": [2, 3, 5, 7], "factor": 4.0, **SHORT},
]


@pytest.mark.parametrize("family", FAMILIES)
def test_logits_and_gradients(family, tmp_path):
    module = random_module(family, **FAMILIES[family])
    assert_same_gradients(loaded(module, tmp_path), module)


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: rope["rope_type"])
def test_rope_scaling(rope, tmp_path):
    length = 8 if rope["rope_type"] == "dynamic" else 32
    parameters = rope | {"rope_theta": 50.0}
    module = random_module("llama", num_hidden_layers=1, max_position_embeddings=length, rope_parameters=parameters)
    model = loaded(module, tmp_path)
    for count in (8, 11) if rope["rope_type"] in ("dynamic", "longrope") else (11,):
        ids, mask = IDS[:, :count], MASK[:, :count]
        assert_close(model(ids, mask), first_output(module, ids, mask))
