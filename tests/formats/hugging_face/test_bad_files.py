import json
import random

import numpy as np
import pytest

from mstrain import Model, ModelError
from mstrain.formats import dispatch
from mstrain.graph import limits
from tests.formats.hugging_face.files import IDS, MASK, bert_folder, change_json, llama_folder, write_json
from tests.formats.onnx.mutations import NUMBERS, REALS

SETTINGS = [
    (llama_folder, {"model_type": "gpt2"}, "'gpt2' is not supported.*Model.from_torch"),
    (llama_folder, {"architectures": ["LlamaForQuestionAnswering"]}, "head of 'LlamaForQuestionAnswering'"),
    (llama_folder, {"auto_map": {"AutoModelForCausalLM": "modeling.Own"}}, "code of its own"),
    (llama_folder, {"quantization_config": {"quant_method": "gptq"}}, "quantization_config=.*gptq"),
    (llama_folder, {"rope_scaling": {"rope_type": "spiral"}}, "rope_type 'spiral'"),
    (llama_folder, {"rope_scaling": {"type": "linear", "factor": 2, "mrope_section": [1]}}, "mrope_section"),
    (llama_folder, {"rope_scaling": {"type": "linear"}}, "rope_scaling: factor: expected"),
    (llama_folder, {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
    (llama_folder, {"sliding_window": 4}, "sliding_window=4"),
    (llama_folder, {"model_type": "gemma3_text", "attn_logit_softcapping": 50}, "attn_logit_softcapping"),
    (llama_folder, {"hidden_act": "mish"}, "hidden_act: expected one of"),
    (llama_folder, {"hidden_size": 16}, r"expected shape \(12, 16\) from the configuration, got \(12, 8\)"),
    (llama_folder, {"num_hidden_layers": 2}, "'model.layers.1.input_layernorm.weight' of shape .* is missing"),
    (llama_folder, {"layers": 2, "num_hidden_layers": 1}, "no place for the weights 'model.layers.1"),
    (llama_folder, {"num_hidden_layers": 2**30}, "past the limit"),
    (bert_folder, {"position_embedding_type": "relative_key"}, "position_embedding_type='relative_key'"),
    (bert_folder, {"is_decoder": True}, "is_decoder=True"),
    (bert_folder, {"architectures": ["BertLMHeadModel"]}, "head of 'BertLMHeadModel'"),
    (bert_folder, {"id2label": {"0": "a", "2": "b"}}, "a name for each number from 0 to 1"),
]


@pytest.mark.parametrize(("make", "settings", "message"), SETTINGS)
def test_settings_are_refused_by_name(make, settings, message, tmp_path):
    with pytest.raises(ModelError, match=message):
        Model.load(make(tmp_path, **settings))


def header_of(data):
    length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + length]), data[8 + length :]


def with_header(header, body):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + body


def with_norm(**fields):
    def damage(data):
        header, body = header_of(data)
        header["model.norm.weight"] |= fields
        return with_header(header, body)

    return damage


DAMAGE = [
    ("model.safetensors", lambda data: b"", "cut short"),
    ("model.safetensors", lambda data: data[:-1], "cut short: the tensor"),
    ("model.safetensors", lambda data: data + b"\0", "its tensors end at byte"),
    ("model.safetensors", lambda data: b"\xff" * 8 + data[8:], "cannot hold a header"),
    ("model.safetensors", lambda data: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ("model.safetensors", with_norm(shape=[2**40, 2**40]), "past the limits"),
    ("model.safetensors", with_norm(data_offsets=[0, 32]), "starts at byte"),
    ("model.safetensors", with_norm(dtype="F8_E4M3"), "the type 'F8_E4M3'"),
    ("model.safetensors", with_norm(dtype="I32"), "expected floats, got int32"),
    ("config.json", lambda data: data[:-3], "config.json is not valid JSON"),
    ("config.json", lambda data: b"[" * 10**5, "config.json is not valid JSON"),
    ("config.json", lambda data: data.decode().encode("utf-16"), "not UTF-8"),
    ("config.json", lambda data: data + b" " * limits.HEADER_BYTES, "past the limit"),
    ("tokenizer.json", lambda data: data[:100], "tokenizer.json is damaged"),
    ("tokenizer.json", lambda data: data.replace(b'"cat": 6', b'"cat": 2000000000'), "id 2000000000, past the limit"),
]


@pytest.mark.parametrize(("name", "damage", "message"), DAMAGE)
def test_damaged_files_are_named(name, damage, message, tmp_path):
    path = llama_folder(tmp_path) / name
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ModelError, match=message):
        Model.load(tmp_path)


def test_folders_that_hold_no_model_to_read(tmp_path):
    with pytest.raises(ModelError, match=r"a folder with a config\.json"):
        Model.load(tmp_path)
    write_json(tmp_path / "adapter_config.json", {})
    with pytest.raises(ModelError, match="load_adapter"):
        Model.load(tmp_path)
    (llama_folder(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ModelError, match="can run code"):
        Model.load(tmp_path)


VALUES = [*NUMBERS, *REALS, 10**400, None, True, "", "gelu", "yarn", [], [1, 2], [[]], {}, {"a": {}}]


def mutated_json(values, rng):
    """One value, at any depth, is replaced or removed."""
    key = rng.choice(list(values) if isinstance(values, dict) else range(len(values)))
    if isinstance(values[key], dict | list) and values[key] and rng.random() < 0.8:
        mutated_json(values[key], rng)
    elif rng.random() < 0.2:
        del values[key]
    else:
        values[key] = rng.choice(VALUES)
    return values


def mutated(name, data, rng):
    if rng.random() < 0.25:
        position = rng.randrange(min(len(data), 1000))
        return data[:position] + rng.randbytes(rng.randrange(3)) + data[position + 1 :]
    if name.endswith(".json"):
        return json.dumps(mutated_json(json.loads(data), rng)).encode()
    header, body = header_of(data)
    return with_header(mutated_json(header, rng), body)


def originals(root):
    yarn = {"rope_type": "yarn", "factor": 2, "beta_fast": 8, "original_max_position_embeddings": 8, "rope_theta": 100}
    llama3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    window = {"model_type": "mistral", "sliding_window": 3, "layer_types": ["sliding_attention"], "pad_token_id": 0}
    sentences = bert_folder(root / "sentences")
    modules = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    listed = [{"type": f"sentence_transformers.models.{kind}", "path": path} for kind, path in modules.items()]
    write_json(sentences / "modules.json", listed)
    write_json(sentences / "1_Pooling/config.json", {"pooling_mode_max_tokens": True})
    change_json(sentences / "config.json", layer_norm_eps=1e-5, hidden_dropout_prob=0.2, pad_token_id=0)
    return [
        llama_folder(root / "yarn", rope_parameters=yarn, head_dim=4, rms_norm_eps=1e-5),
        llama_folder(root / "llama3", rope_scaling=llama3, max_position_embeddings=16, **window),
        bert_folder(root / "bert"),
        sentences,
    ]


def load_mutated(folders, seed, predict):
    """Whether a folder with one damaged file loads. The only other outcome may be a `ModelError`."""
    rng = random.Random(seed)
    folder = rng.choice(folders)
    path = rng.choice(
        [folder / "config.json"] * 3 + sorted(folder.rglob("*.json")) + [folder / "model.safetensors"] * 2
    )
    original = path.read_bytes()
    path.write_bytes(mutated(path.name, original, rng))
    try:
        file = dispatch.read(folder)
        if predict:
            Model(file)(IDS, MASK)
        return True
    except ModelError:
        return False
    finally:
        path.write_bytes(original)


def test_mutated_folders_load_or_are_refused(tmp_path):
    folders = originals(tmp_path)
    loaded = [load_mutated(folders, seed, predict=seed % 200 == 0) for seed in range(1000)]
    assert 0.05 < np.mean(loaded) < 0.6
