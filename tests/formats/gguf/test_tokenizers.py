import pytest
import tokenizers

from mstrain import Model, ModelError
from mstrain.formats.gguf.tokenizer import PRE_TOKENIZERS
from tests.formats.gguf.files import (
    TEMPLATE,
    TEXTS,
    byte_pairs,
    decoder_gguf,
    ids_in_llama_cpp,
    needs_llama_cpp,
    sentence_pieces,
)

VOCABULARIES = {
    **{name: lambda name=name: byte_pairs(name) for name in PRE_TOKENIZERS},
    "llama 2": sentence_pieces,
    "gemma": lambda: sentence_pieces(add_space_prefix=False),
    "with an end": lambda: sentence_pieces(add_eos_token=True),
}
DISTINCT = ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "llama 2", "gemma", "with an end"]


def loaded(tmp_path, name):
    return Model.load(decoder_gguf(tmp_path / "m.gguf", keys=VOCABULARIES[name]()))


def ids_of(model):
    return [model.tokenizer.encode(text).ids for text in TEXTS]


def test_what_the_file_says_of_texts(tmp_path):
    vocabulary = loaded(tmp_path, "llama 2").to_file().vocabulary
    assert vocabulary.special_tokens == {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    assert (vocabulary.chat_template, vocabulary.end_ids, vocabulary.max_length) == (TEMPLATE, (2, 4), 512)
    tokens = vocabulary.tokenizer.encode("the<|im_end|>cat é").tokens
    assert tokens == ["<s>", "▁the", "<|im_end|>", "▁cat", "▁", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize("name", DISTINCT)
def test_texts_come_back(tmp_path, name):
    tokenizer = loaded(tmp_path, name).tokenizer
    for text in (text for text in TEXTS if "<" not in text):
        assert tokenizer.decode(tokenizer.encode(text).ids) == text


@pytest.mark.parametrize("name", DISTINCT)
def test_a_new_tokenizer_is_written_in_place_of_the_files(tmp_path, name):
    model, other = loaded(tmp_path, "smollm" if name == "gpt-2" else "gpt-2"), loaded(tmp_path, name)
    model.tokenizer = other.tokenizer
    model.export(tmp_path / "out.gguf")
    assert ids_of(Model.load(tmp_path / "out.gguf")) == ids_of(other)


def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path):
    model, steps = loaded(tmp_path, "gpt-2"), tokenizers.pre_tokenizers
    model.tokenizer.pre_tokenizer = steps.Sequence(
        [steps.Split(tokenizers.Regex("a+"), "isolated"), steps.ByteLevel(False)]
    )
    with pytest.raises(ModelError, match=r"no pre-tokenizer of .*'a\+'"):
        model.export(tmp_path / "out.gguf")
    model.tokenizer.normalizer = tokenizers.normalizers.Lowercase()
    with pytest.raises(ModelError, match=r"no tokenizer with .*Lowercase"):
        model.export(tmp_path / "out.gguf")


def test_a_space_that_llama_cpp_adds_after_special_tokens_is_reported(tmp_path):
    model = loaded(tmp_path, "gemma")
    model.tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    with pytest.warns(UserWarning, match="other token ids"):
        model.export(tmp_path / "out.gguf")


@needs_llama_cpp
@pytest.mark.parametrize("name", VOCABULARIES)
def test_ids_are_llama_cpps(tmp_path, name):
    found = ids_of(loaded(tmp_path, name))
    assert found == [ids_in_llama_cpp(tmp_path / "m.gguf", text) for text in TEXTS]
