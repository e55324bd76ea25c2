import random
import struct

import numpy as np
import pytest

from mstrain import Model, ModelError
from mstrain.formats import dispatch
from mstrain.graph import limits
from tests.formats.gguf.files import WORDS, byte_pairs, decoder_gguf, sentence_pieces, tensors_in

VECTOR = np.ones(32, np.float32)
NUMBERS = [0, 1, 2, 3, 5, 8, 9, 12, 30, 33, 255, 2**16, 2**31 - 1, 2**31, 0x7FC00000, 0x7F800000, 2**32 - 1]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"architecture": "phi3"}, "the architecture 'phi3' is not one of llama, .*from_torch"),
        ({"keys": {"llama.expert_count": 8}}, "expert_count=8 is not supported"),
        ({"keys": {"llama.rope.dimension_count": 4}}, "rope.dimension_count=4 is not supported"),
        ({"keys": {"llama.attention.sliding_window": 4}}, "sliding_window=4 is not supported"),
        ({"keys": {"llama.attention.causal": False}}, "causal=False is not supported"),
        ({"keys": {"llama.logit_scale": 0.5}}, "logit_scale=0.5 is not supported"),
        ({"keys": {"llama.rope.scaling.type": "longrope"}}, "rope.scaling.type.*longrope"),
        ({"keys": {"llama.attention.head_count": [4]}}, "attention.head_count"),
        ({"keys": {"llama.block_count": 2**30}}, "cannot be 1073741824 layers"),
        ({"keys": {"llama.embedding_length": None}}, "embedding_length"),
        ({"keys": {"general.type": "adapter"}}, "call its load_adapter"),
        ({"keys": {"split.count": 3}}, "llama-gguf-split --merge"),
        ({"keys": {"tokenizer.ggml.pre": "falcon"}}, "the pre-tokenizer 'falcon' is not one of"),
        ({"keys": {"tokenizer.ggml.pre": None}}, "the pre-tokenizer 'default' is not one of"),
        ({"keys": {"tokenizer.ggml.model": "rwkv"}}, "rwkv"),
        ({"keys": {"tokenizer.ggml.merges": ["<s> </s>"]}}, "the merge '<s> </s>'"),
        ({"keys": {"tokenizer.ggml.tokens": ["a"] * WORDS}}, "the token 'a' appears twice"),
        ({"keys": {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["a", "b", "c" * 300]}}, "limit of 256"),
        ({"keys": {"tokenizer.ggml.token_type": [1]}}, f"one for each of {WORDS} tokens"),
        ({"keys": {"tokenizer.ggml.eos_token_id": WORDS}}, "eos_token_id: expected one of"),
        ({"tensors": {"blk.0.ffn_up.weight": (np.zeros((64, 20), np.uint8), "Q4_1")}}, "has the type Q4_1"),
        (
            {"tensors": {"blk.0.ffn_up.weight": (np.full((64, 18), 255, np.uint8), "Q4_0")}},
            "scales that are not finite",
        ),
        ({"tensors": {"blk.0.ffn_up.weight": None}}, "up_proj.weight.* is missing"),
        ({"tensors": {"blk.0.ffn_up.weight": VECTOR}}, "expected shape"),
        ({"tensors": {"token_embd.weight": np.ones((9, 32), np.float32)}}, f"{WORDS} tokens, and the table"),
        ({"tensors": {"rope_freqs.weight": VECTOR}}, "expected 4 factors"),
        ({"tensors": {"rope_factors_long.weight": VECTOR}}, "no place for the tensors 'rope_factors_long.weight'"),
        ({"tensors": {"blk.0.attn_q_norm.weight": VECTOR}}, "no place for the tensors 'blk.0.attn_q_norm.weight'"),
    ],
)
def test_what_would_be_ignored_or_is_wrong_is_named(tmp_path, options, cause):
    with pytest.raises(ModelError, match=f"m.gguf: .*{cause}"):
        Model.load(decoder_gguf(tmp_path / "m.gguf", **options))


@pytest.mark.parametrize(
    ("start", "replacement", "cause"),
    [
        (0, b"GGML", "expected the identifier GGUF"),
        (4, struct.pack("<I", 1), "got version 1"),
        (4, struct.pack(">I", 3), "big-endian"),
        (8, struct.pack("<Q", 2**60), "past the limit"),
        (24, struct.pack("<Q", 2**60), "cut short or damaged"),
    ],
)
def test_a_damaged_header(tmp_path, start, replacement, cause):
    path = decoder_gguf(tmp_path / "m.gguf")
    data = path.read_bytes()
    path.write_bytes(data[:start] + replacement + data[start + len(replacement) :])
    with pytest.raises(ModelError, match=cause):
        Model.load(path)


def test_a_download_that_stopped(tmp_path):
    data = decoder_gguf(tmp_path / "m.gguf").read_bytes()
    for size in (*range(4, 200), *range(200, len(data), 1999), len(data) - 1):
        with pytest.raises(ModelError, match="cut short"):
            dispatch.read(data[:size])


@pytest.mark.parametrize("limit", ["HEADER_BYTES", "TENSOR_BYTES"])
def test_limits(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(limits, limit, 1000)
    with pytest.raises(ModelError, match="past the limit of 1000"):
        Model.load(decoder_gguf(tmp_path / "m.gguf"))


def mutants(path, seed, count):
    """Most damage goes to the settings and the list of tensors, since the vocabulary takes most of a header."""
    rng, data = random.Random(seed), path.read_bytes()
    end = min(tensor.data_offset for tensor in tensors_in(path).values())
    regions = (
        (0, data.index(b"tokenizer.ggml.")),
        (data.index(b"token_embd") - 200, end),
        (0, end),
        (end, len(data) - 4),
    )
    for _ in range(count):
        mutant = bytearray(data)
        for _ in range(rng.choice([1, 1, 2, 4])):
            place = rng.randrange(*rng.choice(regions))
            damage = rng.choice([struct.pack("<I", rng.choice(NUMBERS)), rng.randbytes(1), bytes([data[place] ^ 1])])
            mutant[place : place + len(damage)] = damage
        yield bytes(mutant)


@pytest.mark.parametrize(("architecture", "vocabulary"), [("llama", byte_pairs), ("gemma3", sentence_pieces)])
def test_mutated_files_load_or_are_refused(tmp_path, architecture, vocabulary):
    keys = {f"{architecture}.rope.scaling.factor": 2.0} | vocabulary()
    path, outcomes = decoder_gguf(tmp_path / "m.gguf", architecture, ["Q4_0", "F16", "Q5_0"], keys=keys), set()
    for data in mutants(path, seed=0, count=200):
        try:
            outcomes.add(type(dispatch.read(data)).__name__)
        except ModelError:
            outcomes.add("refused")
    assert outcomes == {"ModelFile", "refused"}
