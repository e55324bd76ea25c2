"""A folder's tokenizer, chat template and special tokens."""

from collections.abc import Mapping
from typing import Any

import xxhash

from mstrain.errors import ModelError
from mstrain.formats.hugging_face.folder import Folder, json_bytes, library
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.vocabulary import Vocabulary

TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
SPECIAL_TOKENS, GENERATION_CONFIG, WORDS = "special_tokens_map.json", "generation_config.json", "vocab.txt"
ADDED_TOKENS = "added_tokens.json"
TOKENIZER_FILES = (TOKENIZER, TOKENIZER_CONFIG, CHAT_TEMPLATE, SPECIAL_TOKENS, WORDS, ADDED_TOKENS)
_ROLES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_BERT_TOKENS = {f"{role}_token": f"[{role.upper()}]" for role in ("unk", "sep", "pad", "cls", "mask")}
_MOST_BYTES, _MOST_IDS = 2**28, 2**24


def read_vocabulary(folder: Folder, config: Settings, sentences: Settings, context_length: int) -> Vocabulary:
    """`sentences` has what sentence-transformers says of the texts, if it does."""
    settings = folder.settings(TOKENIZER_CONFIG)
    special = _special_tokens(folder.settings(SPECIAL_TOKENS)) | _special_tokens(settings)
    tokenizer = None
    if (text := folder.text(TOKENIZER, _MOST_BYTES)) is not None:
        tokenizer = _parsed(text)
    elif (text := folder.text(WORDS, _MOST_BYTES)) is not None:
        special = _BERT_TOKENS | special
        tokenizer = _word_pieces(text, settings, special)
        _add_tokens(tokenizer, settings, folder.settings(ADDED_TOKENS))
    if tokenizer and sentences.flag("do_lower_case"):
        normalizers = library("tokenizers").normalizers
        tokenizer.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])])
    end_ids: list[int] = []
    for source in (folder.settings(GENERATION_CONFIG), config):
        end_ids = end_ids or list(source.each("eos_token_id", Settings.count, minimum=0))
    if tokenizer and "eos_token" in special and (end := tokenizer.token_to_id(special["eos_token"])) is not None:
        end_ids.append(end)
    template = folder.text(CHAT_TEMPLATE) or _template(settings)
    max_length = min(sentences.count("max_seq_length", context_length), context_length)
    return Vocabulary(tokenizer, template, special, tuple(dict.fromkeys(end_ids)), max_length)


def vocabulary_files(vocabulary: Vocabulary, own_files: Mapping[str, bytes] | None) -> dict[str, bytes]:
    """The files of a tokenizer: its `own_files`, if it is still the one that was read from them."""
    if vocabulary.tokenizer is None:
        return {}
    contents = {TOKENIZER: vocabulary.tokenizer.to_str().encode()}
    if own_files is not None:
        return contents | {name: own_files[name] for name in TOKENIZER_FILES if name in own_files}
    # Any other class would build its own kind of tokenizer from the words in the file.
    settings: dict[str, Any] = {"tokenizer_class": "PreTrainedTokenizerFast"}
    special = vocabulary.special_tokens.items()
    settings |= {role: token for role, token in special if vocabulary.tokenizer.token_to_id(token) is not None}
    settings |= {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    if vocabulary.max_length:
        settings["model_max_length"] = vocabulary.max_length
    if vocabulary.chat_template:
        settings["chat_template"] = vocabulary.chat_template
    return contents | {TOKENIZER_CONFIG: json_bytes(settings)}


def fingerprint(vocabulary: Vocabulary) -> int:
    """What tells whether a tokenizer or its template has been changed."""
    text = vocabulary.tokenizer.to_str() if vocabulary.tokenizer else ""
    return xxhash.xxh3_64_intdigest(f"{text}{vocabulary.chat_template!r}".encode())


def _special_tokens(settings: Settings) -> dict[str, str]:
    """Each is a text, or an object with the text as its `content`."""
    return {
        role: settings.section(role).text("content") if isinstance(settings.values[role], dict) else settings.text(role)
        for role in filter(settings.has, _ROLES)
    }


def _template(settings: Settings) -> str | None:
    """Of a list of named templates, the default."""
    if not isinstance(settings.values.get("chat_template"), list):
        return settings.text("chat_template", "") or None
    named = {each.text("name"): each.text("template") for each in settings.each("chat_template", Settings.section)}
    return named.get("default")


def _parsed(text: str) -> Any:
    tokenizers = library("tokenizers")
    try:
        tokenizer = tokenizers.Tokenizer.from_str(text)
    except (KeyboardInterrupt, SystemExit):
        raise
    except BaseException as error:  # The library raises plain Exceptions, and for some damage Rust's panic.
        raise ModelError(f"{TOKENIZER} is damaged: {error}") from error
    # The library takes time and memory for every id below the highest when it saves or copies a tokenizer.
    if (highest := max(tokenizer.get_vocab().values(), default=0)) >= _MOST_IDS:
        raise ModelError(f"{TOKENIZER} has the id {highest}, past the limit of {_MOST_IDS}")
    # The file holds the settings of its last use, which Transformers does not apply either.
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return tokenizer


def _word_pieces(text: str, settings: Settings, special: dict[str, str]) -> Any:
    """BERT's tokenizer, from its list of words."""
    tokenizers = library("tokenizers")
    settings.require(do_basic_tokenize=True, never_split=None)
    if not (kind := settings.text("tokenizer_class", "BertTokenizer")).startswith(("BertTok", "DistilBertTok")):
        raise settings.error(f"a {kind} cannot be built from {WORDS} alone. Save it as {TOKENIZER} with Transformers.")
    ids = {word.removesuffix("\r"): index for index, word in enumerate(text.removesuffix("\n").split("\n"))}
    if missing := [special[role] for role in ("unk_token", "sep_token", "cls_token") if special[role] not in ids]:
        raise ModelError(f"{WORDS} lacks {', '.join(missing)}")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=special["unk_token"]))
    tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(
        handle_chinese_chars=settings.flag("tokenize_chinese_chars", True),
        strip_accents=settings.flag("strip_accents") if settings.has("strip_accents") else None,
        lowercase=settings.flag("do_lower_case", True),
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    ends = [(special[role], ids[special[role]]) for role in ("sep_token", "cls_token")]
    tokenizer.post_processor = tokenizers.processors.BertProcessing(*ends)
    tokenizer.decoder = tokenizers.decoders.WordPiece()
    tokenizer.add_special_tokens([token for token in special.values() if token in ids])
    return tokenizer


def _add_tokens(tokenizer: Any, settings: Settings, added: Settings) -> None:
    """Add the tokens that a user gave the tokenizer after its list of words."""
    described = settings.section("added_tokens_decoder")
    tokens = {added.count(text, minimum=0): Settings(ADDED_TOKENS, {"content": text}) for text in added.values}
    tokens |= {int(key): described.section(key) for key in described.values if key.isdecimal() and len(key) < 10}
    for index, token in sorted(tokens.items()):
        text, is_special = token.text("content"), token.flag("special")
        options = {key: token.flag(key) for key in ("lstrip", "rstrip", "single_word")}
        options |= {"special": is_special, "normalized": token.flag("normalized", not is_special)}
        tokenizer.add_tokens([library("tokenizers").AddedToken(text, **options)])
        if tokenizer.token_to_id(text) != index:
            raise token.error(f"the added token {text!r:.80} has the id {index}, which does not follow from {WORDS}")
