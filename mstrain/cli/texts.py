"""What the commands do otherwise for a model that reads text."""

import os
import sys
from argparse import Namespace
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from mstrain import Model
from mstrain.cli.console import printable
from mstrain.data import Loader, TextFile, Texts

OPTIONS = {"text", "label", "max_length"}
METADATA = "text"
"""The entry of a model's metadata that has the tokenizer for a file which cannot hold one, and the options of its data."""

_SUFFIXES = (".jsonl", ".ndjson", ".json")
_SHARED_SUFFIXES = (".csv", ".tsv", ".tab", ".txt", ".md")
_TOKEN_FEATURES, _TEXT_FEATURES = "last_hidden_state", "sentence_embedding"


def is_text_file(path: str, model: Model) -> bool:
    suffix = Path(path).suffix.lower()
    return suffix in _SUFFIXES or (model.tokenizer is not None and suffix in _SHARED_SUFFIXES)


def is_literal(argument: str, model: Model) -> bool:
    """Whether an argument of `predict` is itself a text, rather than a file or the misspelt name of one."""
    looks_like_file = Path(argument).suffix[1:].isalnum() and " " not in argument
    looks_like_file |= Path(argument).suffix.lower() in (*_SUFFIXES, *_SHARED_SUFFIXES)
    return model.tokenizer is not None and not looks_like_file and not os.path.exists(argument)


def literals(texts: list[str], model: Model, options: Namespace) -> Loader:
    return Texts(texts, max_length=options.max_length or _recorded(model).get("max_length"))


def open_file(path: str, model: Model, given: dict[str, Any], classes: list[str] | None, *, labelled: bool) -> Loader:
    """Without options, the columns are those that were named in training."""
    has_columns = Path(path).suffix.lower() not in (".txt", ".md")
    applies = {"max_length": True, "text": has_columns, "label": has_columns and labelled}
    recorded = {name: value for name, value in _recorded(model).items() if applies.get(name)}
    return TextFile(path, classes=classes, **recorded | given)


def _recorded(model: Model) -> dict[str, Any]:
    recorded = model.metadata.get(METADATA)
    return recorded if isinstance(recorded, dict) else {}


def give_tokenizer(model: Model, path: str | None) -> None:
    """Set the one in the file at `path`, or else one that the metadata holds."""
    text = _recorded(model).get("tokenizer") if path is None else Path(path).read_text(encoding="utf-8")
    if text is None or (path is None and model.tokenizer is not None):
        return
    try:
        from tokenizers import Tokenizer
    except ImportError as error:
        raise ImportError('text needs tokenizers. Install it with: pip install "mstrain[text]"') from error
    try:
        model.tokenizer = Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing more specific.
        raise ValueError(f"{path or 'the tokenizer in the metadata'}: expected a tokenizer.json: {error}") from error


def record(model: Model, data: Loader, options: Namespace, *, with_tokenizer: bool) -> None:
    """Note in the metadata what `predict` needs to read texts as training did."""
    recorded = {name: getattr(options, name) or _recorded(model).get(name) for name in sorted(OPTIONS)}
    if with_tokenizer:
        recorded["max_length"] = recorded["max_length"] or data.text_model.vocabulary.max_length
        recorded["tokenizer"] = model.tokenizer.to_str()
    model.metadata.pop(METADATA, None)
    if any(recorded.values()):
        model.metadata[METADATA] = recorded


def writes_text(data: Loader) -> bool:
    """Whether these examples are for a decoder to continue."""
    return bool(data.text_model and data.text_model.is_decoder)


def lacks_classifier(model: Model) -> bool:
    """Whether a model of text gives features or words, rather than classes."""
    output = model.outputs[0]
    return model.tokenizer is not None and (len(output.shape) == 3 or output.name == _TEXT_FEATURES)


def with_head(model: Model, outputs: int) -> Model:
    """A classifier on a model that has none."""
    has_words = model.outputs[0].name == "logits"
    return Model.transfer(model, outputs, features=_TOKEN_FEATURES if has_words else model.outputs[0].name)


def answer(model: Model, options: Namespace) -> Iterable[str]:
    """The pieces of the model's answer to the prompt, which is a user's message if the model has a chat template."""
    prompt: Any = sys.stdin.read() if options.prompt == "-" else options.prompt
    if model.chat_template and not options.raw:
        system = [] if options.system is None else [{"role": "system", "content": options.system}]
        prompt = [*system, {"role": "user", "content": prompt}]
    elif options.system is not None:
        raise ValueError("system: it needs a model with a chat template, and does not go with --raw")
    names = "max_tokens", "temperature", "top_p", "seed"
    return model.stream(prompt, **{name: getattr(options, name) for name in names})


def show_as_it_comes(pieces: Iterable[str]) -> None:
    for piece in pieces:
        sys.stdout.write(
            "".join(letter if letter.isspace() and letter != "\r" else printable(letter) for letter in piece)
        )
        sys.stdout.flush()
