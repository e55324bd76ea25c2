"""Describing a tokenizer by the keys of a GGUF file."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from mstrain.errors import ModelError
from mstrain.formats.gguf import tokenizer as keys
from mstrain.formats.gguf.tokenizer import PRE_TOKENIZERS, SPACE, TokenType
from mstrain.formats.vocabulary import Vocabulary

_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_UNMERGED_SCORE = -1e9
_SAMPLE = "The cat's 12345 Hats,  don't\tfit.\n\n    Él 猫"
_ADVICE = "Set model.tokenizer = None to write the weights alone."


def vocabulary_values(vocabulary: Vocabulary, size: int) -> dict[str, Any]:
    """The keys for a model that has `size` tokens. Its tokenizer may know fewer, or have added ones past them."""
    tokenizer = vocabulary.tokenizer
    own: dict[str, Any] = {"model": keys.NO_TOKENIZER}
    if tokenizer is not None:
        own = _tokenizer_values(json.loads(tokenizer.to_str()), tokenizer.get_vocab(), size)
        ids = {role: tokenizer.token_to_id(token) for role, token in vocabulary.special_tokens.items()}
        own |= {key: ids[role] for role, key in keys.ROLES.items() if ids.get(role) in range(size)}
        own |= _added_ends(tokenizer)
    further = [end for end in vocabulary.end_ids if end != own.get(keys.END_KEYS[0]) and end < size]
    own |= dict(zip((key for key in keys.END_KEYS if key not in own), further))
    values = {keys.PREFIX + key: value for key, value in own.items()}
    return values | ({keys.TEMPLATE_KEY: vocabulary.chat_template} if vocabulary.chat_template else {})


def difference(ours: Vocabulary, theirs: Vocabulary) -> str | None:
    """A sample text for which the two give different ids, if one is found."""
    if ours.tokenizer is None:
        return None
    added = (token.content for token in theirs.tokenizer.get_added_tokens_decoder().values())
    texts = _SAMPLE, " a", *(f"a {token} b{token}c" for token in added)
    return next((text for text in texts if ours.tokenizer.encode(text).ids != theirs.tokenizer.encode(text).ids), None)


def _tokenizer_values(described: dict[str, Any], words: dict[str, int], size: int) -> dict[str, Any]:
    model = described["model"]
    if model["type"] != "BPE" or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        raise ModelError(f"GGUF's decoders have no {model['type']} tokenizer like this one. {_ADVICE}")
    if max(model["vocab"].values(), default=0) >= size:
        raise ModelError(f"the tokenizer has {len(words)} tokens, and the model only {size}. {_ADVICE}")
    by_id = {index: token for token, index in words.items()}
    tokens = [by_id.get(index, f"[PAD{index}]") for index in range(size)]
    types = np.array([TokenType.NORMAL if index in by_id else TokenType.UNUSED for index in range(size)])
    for added in described["added_tokens"]:
        if added["id"] < size:
            types[added["id"]] = TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    steps = [*_flattened(described["normalizer"]), *_flattened(described["pre_tokenizer"])]
    if not model.get("byte_fallback"):
        name, merges = _pre_tokenizer(steps, model.get("ignore_merges", False)), list(map(" ".join, model["merges"]))
        return {"model": keys.BYTE_PAIRS, "pre": name, "tokens": tokens, "token_type": types, "merges": merges}
    types[np.array([bool(_BYTE_TOKEN.fullmatch(token)) for token in tokens])] = TokenType.BYTE
    scores = np.full(size, _UNMERGED_SCORE, np.float32)
    for rank, (left, right) in reversed(list(enumerate(model["merges"]))):
        scores[words[left + right]] = -rank
    values: dict[str, Any] = {"model": keys.SENTENCE_PIECE, "pre": "default"}
    values |= {"tokens": tokens, "scores": scores, "token_type": types}
    if model.get("unk_token") in words:
        types[words[model["unk_token"]]] = TokenType.UNKNOWN
        values[keys.ROLES["unk_token"]] = words[model["unk_token"]]
    return values | {"add_space_prefix": _adds_space(steps)}


def _flattened(step: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if step and step["type"] == "Sequence":
        for inner in step.get("normalizers", step.get("pretokenizers", ())):
            yield from _flattened(inner)
    elif step:
        yield step


def _has(step: dict[str, Any], kind: str, **settings: Any) -> bool:
    return step["type"] == kind and all(step.get(key) == value for key, value in settings.items())


def _unsupported(step: object) -> ModelError:
    return ModelError(f"llama.cpp has no tokenizer with {step!s:.300}. {_ADVICE}")


def _pre_tokenizer(steps: list[dict[str, Any]], whole_words: bool) -> str:
    patterns = []
    for step in steps:
        if _has(step, "Split", behavior="Isolated", invert=False) and "Regex" in step["pattern"]:
            patterns.append(step["pattern"]["Regex"])
        elif _has(step, "Digits", individual_digits=True):
            patterns.append(keys.DIGIT)
        elif _has(step, "ByteLevel", add_prefix_space=False):
            patterns += [keys.GPT2_WORDS] if step["use_regex"] else []
        elif not _has(step, "NFC"):  # It changes only text that is not in the usual form.
            raise _unsupported(step)
    if not any(_has(step, "ByteLevel") for step in steps):
        raise _unsupported("neither ByteLevel nor byte_fallback")
    for name, known in PRE_TOKENIZERS.items():
        if (known.patterns, known.whole_words) == (tuple(patterns), whole_words):
            return name
    raise ModelError(
        f"no pre-tokenizer of {', '.join(PRE_TOKENIZERS)} has ignore_merges={whole_words} "
        f"and the patterns {patterns!s:.300}. {_ADVICE}"
    )


def _adds_space(steps: list[dict[str, Any]]) -> bool:
    adds, space = False, {"String": " "}
    for step in steps:
        if _has(step, "Prepend", prepend=SPACE):
            adds = True
        elif _has(step, "Metaspace", replacement=SPACE):
            adds |= step["prepend_scheme"] != "never"
        elif not (_has(step, "Replace", pattern=space, content=SPACE) or _has(step, "Split", pattern=space)):
            raise _unsupported(step)
    return adds


def _added_ends(tokenizer: Any) -> dict[str, Any]:
    """The tokens that it puts around each text."""
    own: dict[str, Any] = {}
    sample = tokenizer.encode("a")
    for role, place in (("bos_token", 0), ("eos_token", -1)):
        own[f"add_{role}"] = bool(sample.ids and sample.special_tokens_mask[place])
        if own[f"add_{role}"]:
            own[keys.ROLES[role]] = sample.ids[place]
    return own
