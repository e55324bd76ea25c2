"""Tiny folders as Transformers saves them, made without it."""

import json

import numpy as np
import safetensors.numpy
import tokenizers

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "sat", "##s", "on", "mat", "."]
TEMPLATE = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}"
IDS = np.random.default_rng(0).integers(1, len(WORDS), (3, 7))
MASK = np.array([[1] * 7, [1] * 5 + [0] * 2, [0] * 2 + [1] * 5])


def _drawn(shapes, dtype=np.float32):
    rng = np.random.default_rng(0)
    return {name: (rng.normal(size=shape) / np.sqrt(shape[-1])).astype(dtype) for name, shape in shapes.items()}


def write_json(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(values))


def change_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def llama_folder(folder, *, words=12, width=8, layers=1, dtype=np.float32, **settings):
    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "vocab_size": words,
        "hidden_size": width,
        "intermediate_size": 12,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "tie_word_embeddings": True,
        "eos_token_id": 4,
        "torch_dtype": np.dtype(dtype).name,
    }
    block = {
        **dict.fromkeys(("input_layernorm", "post_attention_layernorm"), (width,)),
        **dict.fromkeys(("self_attn.q_proj", "self_attn.o_proj"), (width, width)),
        **dict.fromkeys(("self_attn.k_proj", "self_attn.v_proj"), (width // 2, width)),
        **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), (12, width)),
        "mlp.down_proj": (width, 12),
    }
    shapes = {f"model.layers.{index}.{name}.weight": shape for index in range(layers) for name, shape in block.items()}
    shapes |= {"model.embed_tokens.weight": (words, width), "model.norm.weight": (width,)}
    if not settings.get("tie_word_embeddings", True):
        shapes["lm_head.weight"] = words, width
    write_json(folder / "config.json", config | settings)
    safetensors.numpy.save_file(_drawn(shapes, dtype), folder / "model.safetensors")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip(WORDS, range(words))), "[UNK]"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(WORDS[:5])
    tokenizer.save(str(folder / "tokenizer.json"))
    write_json(folder / "tokenizer_config.json", {"eos_token": {"content": "[SEP]"}, "chat_template": TEMPLATE})
    return folder


def bert_folder(folder, **settings):
    """A classifier, with the oldest names of the norms and a list of words in place of a tokenizer."""
    config = {
        "model_type": "bert",
        "architectures": ["BertForSequenceClassification"],
        "vocab_size": len(WORDS),
        "hidden_size": 8,
        "intermediate_size": 12,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "max_position_embeddings": 10,
        "id2label": {"1": "yes", "0": "no"},
    }
    block = "bert.encoder.layer.0"
    squares = [f"{block}.attention.{name}" for name in ("self.query", "self.key", "self.value", "output.dense")]
    dense = dict.fromkeys([*squares, "bert.pooler.dense"], (8, 8))
    dense |= {f"{block}.intermediate.dense": (12, 8), f"{block}.output.dense": (8, 12), "classifier": (2, 8)}
    tables = {"word": len(WORDS), "position": 10, "token_type": 2}
    shapes = {f"bert.embeddings.{name}_embeddings.weight": (rows, 8) for name, rows in tables.items()}
    for name, shape in dense.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    for name in ("bert.embeddings", f"{block}.attention.output", f"{block}.output"):
        shapes |= {f"{name}.LayerNorm.gamma": (8,), f"{name}.LayerNorm.beta": (8,)}
    write_json(folder / "config.json", config | settings)
    tensors = _drawn(shapes) | {"bert.embeddings.position_ids": np.arange(10)[None]}
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    (folder / "vocab.txt").write_text("\n".join(WORDS) + "\n")
    return folder
