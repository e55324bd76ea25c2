"""Building the tokenizer that a GGUF file describes, so that it gives llama.cpp's ids."""

from collections import Counter
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NamedTuple

from mstrain.formats.hugging_face.folder import library
from mstrain.formats.hugging_face.settings import Settings
from mstrain.formats.vocabulary import Vocabulary

PREFIX, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
BYTE_PAIRS, SENTENCE_PIECE, NO_TOKENIZER = "gpt2", "llama", "no_vocab"
SPACE = "▁"
ROLES = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
_SENTENCE_PIECE_IDS = {"unknown_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LONGEST_PIECE = 256
# llama.cpp stops at these, whatever the file says of them.
_END_TOKENS = ("<|eot_id|>", "<|eom_id|>", "<|im_end|>", "<|end|>", "<end_of_turn>", "<|endoftext|>", "<|end_of_text|>")


class TokenType(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class PreTokenizer(NamedTuple):
    """What a name in `tokenizer.ggml.pre` stands for.

    Attributes:
        patterns: Each cuts the pieces that the one before it left.
        whole_words: A piece that is a token is taken without merging.
        adds_start: Texts start with the BOS token, unless the file says otherwise.
    """

    patterns: tuple[str, ...]
    whole_words: bool = False
    adds_start: bool = False


DIGIT = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS, _SIGNS = rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{_LEAD}\p{{L}}+", r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LLAMA3 = rf"{_WORDS}|{DIGIT}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}"
_QWEN2 = rf"{_WORDS}|{DIGIT}|{_SIGNS}[\r\n]*|{_SPACES}"
_TEKKEN = rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|{DIGIT}|{_SIGNS}[\r\n/]*|{_SPACES}"
PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "mpt", "olmo"), PreTokenizer((GPT2_WORDS,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer((DIGIT, GPT2_WORDS))),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), PreTokenizer((_LLAMA3,), whole_words=True, adds_start=True)),
    **dict.fromkeys(("smaug-bpe", "dbrx"), PreTokenizer((_LLAMA3,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2,))),
    "tekken": PreTokenizer((_TEKKEN,), whole_words=True, adds_start=True),
}
"""Of the names with one meaning, writers take the first."""


def read_vocabulary(values: Mapping[str, Any], context_length: int) -> Vocabulary:
    own = {key.removeprefix(PREFIX): value for key, value in values.items() if key.startswith(PREFIX)}
    template = Settings("the metadata", values).text(TEMPLATE_KEY, "") or None
    settings = Settings(PREFIX.rstrip("."), own)
    kind = settings.choice("model", (BYTE_PAIRS, SENTENCE_PIECE, NO_TOKENIZER, "none"), NO_TOKENIZER)
    if kind == SENTENCE_PIECE:
        settings = Settings(settings.place, _SENTENCE_PIECE_IDS | own)
    ids = {key: settings.count(key, minimum=0) for key in (*ROLES.values(), *END_KEYS) if _has_id(settings, key)}
    ends = [ids[key] for key in END_KEYS if key in ids]
    if kind not in (BYTE_PAIRS, SENTENCE_PIECE):
        return Vocabulary(None, template, {}, tuple(ends), context_length)
    tokens = [token or f"[EMPTY_{index}]" for index, token in enumerate(_list(settings, "tokens", str))]
    words = {token: index for index, token in enumerate(tokens)}
    if len(words) < len(tokens):
        raise settings.error(f"the token {Counter(tokens).most_common(1)[0][0]!r:.80} appears twice")
    for key, index in ids.items():
        if index >= len(tokens):
            raise settings.error(f"{key}: expected one of the {len(tokens)} tokens, got {index}")
    special = {role: tokens[ids[key]] for role, key in ROLES.items() if key in ids}
    if kind == BYTE_PAIRS:
        tokenizer, adds_start = _byte_pairs(settings, words)
    else:
        tokenizer, adds_start = _sentence_piece(settings, words, special.get("unk_token")), True
    _add_whole_tokens(tokenizer, tokens, _list(settings, "token_type", int, [TokenType.NORMAL.value] * len(tokens)))
    _add_ends(tokenizer, settings, special, adds_start)
    ends += [words[token] for token in _END_TOKENS if token in words]
    return Vocabulary(tokenizer, template, special, tuple(dict.fromkeys(ends)), context_length)


def _has_id(settings: Settings, key: str) -> bool:
    """Some converters write -1 for a token that does not exist."""
    return settings.has(key) and settings.values[key] not in (-1, 2**32 - 1)


def _list(settings: Settings, key: str, kind: Any, default: list[Any] | None = None) -> list[Any]:
    """A list, whose entries all have one type in a file. If it has a `default`, it must be as long as that."""
    found = settings.values.get(key, default)
    if not isinstance(found, list) or (found and not isinstance(found[0], kind)):
        raise settings.error(f"{key}: expected a list of {'texts' if kind is str else 'numbers'}, got {found!r:.80}")
    if default is not None and len(found) != len(default):
        raise settings.error(f"{key}: expected one for each of {len(default)} tokens, got {len(found)}")
    return found


def _byte_pairs(settings: Settings, words: dict[str, int]) -> tuple[Any, bool]:
    """The tokenizer, and whether it `adds_start`."""
    if (name := settings.text("pre", "default")) not in PRE_TOKENIZERS:
        raise settings.error(
            f"the pre-tokenizer {name!r:.80} is not one of {', '.join(PRE_TOKENIZERS)}. "
            "Convert the model again with a recent llama.cpp, or start from its Transformers folder."
        )
    tokenizers, pre, merges = library("tokenizers"), PRE_TOKENIZERS[name], []
    for merge in _list(settings, "merges", str):
        left, _, right = merge.partition(" ")
        if not (left in words and right in words and left + right in words):
            raise settings.error(f"the merge {merge!r:.80} does not join two tokens into a third")
        merges.append((left, right))
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(words, merges, ignore_merges=pre.whole_words))
    steps = tokenizers.pre_tokenizers
    splits = [steps.Split(tokenizers.Regex(pattern), "isolated") for pattern in pre.patterns]
    tokenizer.pre_tokenizer = steps.Sequence([*splits, steps.ByteLevel(add_prefix_space=False, use_regex=False)])
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return tokenizer, pre.adds_start


def _sentence_piece(settings: Settings, words: dict[str, int], unknown: str | None) -> Any:
    """SentencePiece joins the two neighbours that make the token with the best score, which is an order of merges."""
    tokenizers, scores = library("tokenizers"), _list(settings, "scores", int | float, [0.0] * len(words))
    lengths = sorted(set(map(len, words)))
    if max(lengths, default=0) > _LONGEST_PIECE:
        raise settings.error(f"a token of {lengths[-1]} characters is past the limit of {_LONGEST_PIECE}")
    # Among equal scores it takes the leftmost pair, which is the one whose left side has already grown.
    ranked = sorted(
        (-score, -cut, token[:cut], token[cut:])
        for token, score in zip(words, scores)
        for cut in lengths[: len(token) - 1]
        if token[:cut] in words and token[cut:] in words
    )
    model = tokenizers.models.BPE(words, [merge[2:] for merge in ranked], unk_token=unknown, byte_fallback=True)
    tokenizer, normalizers, decoders = tokenizers.Tokenizer(model), tokenizers.normalizers, tokenizers.decoders
    encoding = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if settings.flag("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", 1, 0))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _add_whole_tokens(tokenizer: Any, tokens: Sequence[str], types: Sequence[int]) -> None:
    """These are found in a text before it is cut up."""
    added_token, added = library("tokenizers").AddedToken, []
    special_types, user_defined = (TokenType.CONTROL.value, TokenType.UNKNOWN.value), TokenType.USER_DEFINED.value
    for token, kind in zip(tokens, types):
        is_special = kind in special_types or token in _END_TOKENS
        if is_special or kind == user_defined:
            added.append(added_token(token, special=is_special, normalized=False))
    tokenizer.add_tokens(added)


def _add_ends(tokenizer: Any, settings: Settings, special: Mapping[str, str], adds_start: bool) -> None:
    wanted = {"bos_token": settings.flag("add_bos_token", adds_start), "eos_token": settings.flag("add_eos_token")}
    roles = [role for role, is_added in wanted.items() if is_added]
    if missing := [role for role in roles if role not in special]:
        raise settings.error(f"each text is to get a {missing[0]}, but there is no {ROLES[missing[0]]}")
    if not roles:
        return

    def template(text: str) -> list[str]:
        return [piece for piece in ("bos_token", text, "eos_token") if piece == text or piece in roles]

    described = [
        {"id": role, "ids": [tokenizer.token_to_id(special[role])], "tokens": [special[role]]} for role in roles
    ]
    tokenizer.post_processor = library("tokenizers").processors.TemplateProcessing(
        single=template("$A"), pair=template("$A") + template("$B"), special_tokens=described
    )
