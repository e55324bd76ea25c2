"""`Vocabulary`: what a model needs to read and write text."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from mstrain import checks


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

    def with_tokenizer(self, tokenizer: Any) -> "Vocabulary":
        """The same with a user's tokenizer, or with none. One of Transformers brings its template and special tokens."""
        if tokenizer is None:
            return replace(self, tokenizer=None)
        # Nothing can be a Tokenizer before its library has been imported.
        kind = getattr(sys.modules.get("tokenizers"), "Tokenizer", ())
        backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        checks.instance("tokenizer", backend, kind, "a tokenizers.Tokenizer, such as Tokenizer.from_file gives")
        if backend is tokenizer:
            return replace(self, tokenizer=tokenizer)
        special = {role: token for role, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
        template = tokenizer.chat_template
        ends = (*self.end_ids, tokenizer.eos_token_id)
        return replace(
            self,
            tokenizer=backend,
            chat_template=(template.get("default") if isinstance(template, dict) else template) or self.chat_template,
            special_tokens=special,
            end_ids=tuple(dict.fromkeys(end for end in ends if end is not None)),
        )
