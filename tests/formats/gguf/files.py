"""Tiny GGUF files from the format's own library, and llama.cpp's results for them."""

import json
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
import pytest
import tokenizers
from gguf import GGMLQuantizationType as Type

TYPES = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q5_0", "Q4_K", "Q5_K", "Q6_K"]
ARCHITECTURES = ["llama", "qwen2", "qwen3", "gemma3"]
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>{% endfor %}"
PROMPT = "the cat sat on the mat, and then 123 hats sat on that cat"
TEXTS = [
    PROMPT,
    " The CAT's 1234567 hats,  DON'T\tfit/\n\n      there 12  ",
    "<|im_start|>the cat<|im_end|>\n<|im_start|> mat <tool>a",
    "é 猫 🐈\r\n           aaaaaaa the",
    "the dog",
]
WORDS = 448
IDS = np.random.default_rng(0).integers(0, WORDS, (2, 9))
X = IDS, np.ones_like(IDS)
LLAMA_CPP = os.environ.get("MSTRAIN_LLAMA_CPP")
needs_llama_cpp = pytest.mark.skipif(not LLAMA_CPP, reason="MSTRAIN_LLAMA_CPP does not name llama.cpp's programs")
_SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>", "<tool>"]
_SPECIAL_TYPES = [2, 3, 3, 3, 3, 4]
_HALVES = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208,)}


def _learnt(texts, pre_tokenizer, alphabet, size):
    """The tokens and merges of a BPE. With whole texts as its words, pre-tokenizers make a difference."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizer
    options = {"vocab_size": size, "initial_alphabet": alphabet, "max_token_length": 5, "show_progress": False}
    tokenizer.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(**options))
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), model["merges"]


def _padded(tokens, types):
    spare = range(len(tokens), WORDS)
    return {"tokens": [*tokens, *(f"[PAD{index}]" for index in spare)], "token_type": types + [5] * len(spare)}


def byte_pairs(pre="smollm"):
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens, merges = _learnt([*TEXTS[:2], TEXTS[3]], level, level.alphabet(), 400)
    keys = _padded([*_SPECIAL, *tokens, "Ġdog"], _SPECIAL_TYPES + [1] * (len(tokens) + 1))
    keys |= {"model": "gpt2", "pre": pre, "merges": list(map(" ".join, merges)), "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentence_pieces(**settings):
    """As in Llama 2, the runs of spaces share the worst score."""
    space = tokenizers.pre_tokenizers.Metaspace()
    pieces = [piece for piece in _learnt([PROMPT, TEXTS[1].strip(), "aaaa"], space, [], 150)[0] if piece.isprintable()]
    runs = ["▁" * count for count in range(2, 6)]
    tokens = [*_SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces, *runs]
    keys = _padded(tokens, _SPECIAL_TYPES + [6] * 256 + [1] * (len(pieces) + len(runs)))
    keys["scores"] = [-1e9 if token in runs else -float(index) for index, token in enumerate(keys["tokens"])]
    return {f"tokenizer.ggml.{key}": value for key, value in (keys | {"model": "llama"} | settings).items()}


def _blocks(rng, shape, name):
    """The library cannot make the K types, but any bytes with small scales are such blocks."""
    if name not in _HALVES:
        return gguf.quantize((rng.normal(size=shape) / np.sqrt(shape[-1])).astype(np.float32), Type[name])
    blocks = rng.integers(0, 256, (shape[0], shape[1] // 256, gguf.GGML_QUANT_SIZES[Type[name]][1]), np.uint8)
    for start in _HALVES[name]:
        scales = rng.uniform(-1e-4, 1e-4, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., start : start + 2] = scales.view(np.uint8)
    return blocks.reshape(shape[0], -1)


def decoder_gguf(path, architecture="llama", kind="F32", *, width=32, layers=1, tied=True, keys=None, tensors=None):
    """A key or a tensor that is None is left out. `kind` may be a list, which the matrices go through."""
    rng, mlp, head = np.random.default_rng(0), 2 * width, width // 4
    own = {"embedding_length": width, "feed_forward_length": mlp, "block_count": layers, "context_length": 512}
    own |= {"attention.head_count": 4, "attention.head_count_kv": 2, "attention.layer_norm_rms_epsilon": 1e-5}
    own |= {"rope.freq_base": 500.0} | ({"attention.sliding_window": 3} if architecture == "gemma3" else {})
    block = {"attn_q": (width, width), "attn_k": (2 * head, width), "attn_v": (2 * head, width)}
    biases = {f"{name}.bias": shape[:1] for name, shape in block.items()} if architecture == "qwen2" else {}
    block |= {"attn_output": (width, width), "ffn_gate": (mlp, width), "ffn_up": (mlp, width), "ffn_down": (width, mlp)}
    block |= {"attn_norm": (width,), "ffn_norm": (width,)}
    block |= dict.fromkeys(("attn_q_norm", "attn_k_norm") if architecture in ("qwen3", "gemma3") else (), (head,))
    block |= dict.fromkeys(("post_attention_norm", "post_ffw_norm") if architecture == "gemma3" else (), (width,))
    block = {f"{name}.weight": shape for name, shape in block.items()} | biases
    shapes = {"token_embd.weight": (WORDS, width), "output_norm.weight": (width,)}
    shapes |= {f"blk.{index}.{name}": shape for index in range(layers) for name, shape in block.items()}
    shapes |= {} if tied else {"output.weight": (WORDS, width)}
    kinds, contents = [kind] if isinstance(kind, str) else kind, {}
    for name, shape in shapes.items():
        chosen = kinds[sum(isinstance(each, tuple) for each in contents.values()) % len(kinds)]
        vector = rng.normal(1, 0.3, shape[0]).astype(np.float32)
        contents[name] = (_blocks(rng, shape, chosen), chosen) if len(shape) > 1 else vector
    values = {f"{architecture}.{key}": value for key, value in own.items()}
    values |= {"general.name": "tiny", "tokenizer.chat_template": TEMPLATE}
    values |= {} if "tokenizer.ggml.model" in (keys or {}) else byte_pairs()
    return write_gguf(path, architecture, values | (keys or {}), contents | (tensors or {}))


def write_gguf(path, architecture, values, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in values.items():
        if key == "general.alignment":
            writer.add_custom_alignment(value)
        elif value is not None:
            adders.get(type(value), writer.add_array)(key, value)
    for name, tensor in tensors.items():
        if isinstance(tensor, tuple):
            writer.add_tensor(name, tensor[0], raw_dtype=Type[tensor[1]])
        elif tensor is not None:
            writer.add_tensor(name, tensor)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def tensors_in(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def values_in(path):
    tensors = tensors_in(path).items()
    return {name: gguf.dequantize(tensor.data, tensor.tensor_type) for name, tensor in tensors}


def llama_cpp(program, *arguments, **options):
    command = [Path(LLAMA_CPP, f"llama-{program}"), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, check=False, timeout=300, **options)
    assert result.returncode == 0, result.stderr.decode(errors="replace")[-3000:]
    return result.stdout.decode(errors="replace")


def ids_in_llama_cpp(path, text):
    return json.loads(llama_cpp("tokenize", "-m", path, "--ids", "--stdin", "--no-escape", input=text.encode()))


def logits_in_llama_cpp(path, *options, prompt=PROMPT):
    """The prompt's ids, and the logits after the last of them."""
    exact = "-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", 1, "-c", 256, "--no-warmup", "-fit", "off"
    with tempfile.TemporaryDirectory() as folder:
        llama_cpp("debug", "-m", path, "-p", prompt, "--save-logits", "--logits-output-dir", folder, *exact, *options)
        stem = Path(folder, f"llamacpp-{Path(path).stem}")
        return np.fromfile(f"{stem}-tokens.bin", np.int32), np.fromfile(f"{stem}.bin", np.float32)


def assert_llama_cpp_agrees(model, path, *options, prompt=PROMPT, tolerance=1e-4):
    ids, expected = logits_in_llama_cpp(path, *options, prompt=prompt)
    assert model.tokenizer.encode(prompt).ids == ids.tolist()
    found = model(ids[None], np.ones_like(ids[None]))[0, -1]
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())
