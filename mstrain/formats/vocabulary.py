"""`Vocabulary`: what a model needs to read and write text."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Vocabulary:
    """A tokenizer, with what its source says of it. Any part may be missing.

    Attributes:
        tokenizer: A `tokenizers.Tokenizer`.
        chat_template: The Jinja source that turns messages into text. It is a stranger's program.
        special_tokens: The texts that a template knows by name, such as "bos_token", "eos_token" and "pad_token".
        end_ids: The tokens at which generation stops.
        max_length: The most tokens that the model is meant to take.
    """

    tokenizer: Any = None
    chat_template: str | None = None
    special_tokens: Mapping[str, str] = field(default_factory=dict)
    end_ids: tuple[int, ...] = ()
    max_length: int | None = None
