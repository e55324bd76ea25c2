"""Greedy generation and chat templates give the tokens that Transformers does."""

import pytest
import torch
import transformers

import mstrain
from mstrain.formats.chat import render_chat
from tests.extended.hugging_face.models import IDS, loaded, random_module

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "factor": 4.0,
    "original_max_position_embeddings": 34,
    "short_factor": [1.0] * 4,
    "long_factor": [2.0, 3.0, 4.0, 5.0],
}
WINDOWS = {"head_dim": 8, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}


def greedy(module, ids, count):
    options = {"max_new_tokens": count, "do_sample": False, "attention_mask": torch.ones(1, len(ids), dtype=torch.long)}
    return module.generate(torch.tensor([ids]), **options)[0, len(ids) :].tolist()


@pytest.mark.parametrize(
    ("family", "settings"),
    [("llama", {"rope_parameters": LONG_ROPE}), ("qwen2", {}), ("qwen3", {"head_dim": 16}), ("gemma3_text", WINDOWS)],
)
def test_families(family, settings, tmp_path):
    module = random_module(family, tie_word_embeddings=False, **settings)
    with torch.no_grad():
        for weight in module.model.layers.parameters():
            weight *= 3
    model = loaded(module, tmp_path)
    for prompt in (IDS[0, :3].tolist(), IDS[0].tolist() * 4):
        assert model.generate(prompt, max_tokens=15) == greedy(module, prompt, 15)


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = mstrain.Model.load(f"hf://{name}"), transformers.AutoTokenizer.from_pretrained(name)
    module = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    text = render_chat(model.to_file().vocabulary, messages, add_generation_prompt=True)
    assert text == tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)["input_ids"]
    expected = tokenizer.decode(greedy(module, ids, 32), skip_special_tokens=True)
    assert model.generate(messages, max_tokens=32) == expected
