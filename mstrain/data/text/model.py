"""What a loader of text needs to know of a model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mstrain.formats.vocabulary import Vocabulary
from mstrain.graph import TensorSpec

IGNORED = -100
"""The label of a token that does not count."""

_COMPANIONS: dict[str, Callable[..., np.ndarray]] = {
    "attention_mask": np.ones,
    "input_mask": np.ones,
    "token_type_ids": np.zeros,
    "segment_ids": np.zeros,
    "position_ids": np.arange,
}


@dataclass(frozen=True, eq=False)
class TextModel:
    """A model that takes token ids.

    Attributes:
        inputs: Those that a loader fills.
        is_decoder: Its output holds, for each position, the scores of the token that follows.
    """

    vocabulary: Vocabulary
    inputs: tuple[TensorSpec, ...]
    is_decoder: bool = False

    @property
    def ids(self) -> TensorSpec | None:
        """The input of token ids, if all other inputs follow from it."""
        others = [spec for spec in self.inputs if spec.name not in _COMPANIONS]
        return others[0] if len(others) == 1 and len(others[0].shape) == 2 and others[0].dtype.kind in "iu" else None

    @property
    def fixed_length(self) -> int | None:
        size = self.ids.shape[1] if self.ids else None
        return size if isinstance(size, int) else None

    @cached_property
    def tokenizer(self) -> Any:
        """The model's tokenizer, without any padding or truncation that was set on it."""
        tokenizer = self.vocabulary.tokenizer
        if tokenizer.padding or tokenizer.truncation:
            tokenizer = type(tokenizer).from_str(tokenizer.to_str())
            tokenizer.no_padding()
            tokenizer.no_truncation()
        return tokenizer

    def special_id(self, role: str) -> int | None:
        token = self.vocabulary.special_tokens.get(role)
        return None if token is None else self.tokenizer.token_to_id(token)

    def batch(self, examples: Sequence[np.ndarray]) -> dict[str, Any]:
        """By input: lists, or padded arrays if the model takes one length."""
        x = {
            spec.name: [
                _COMPANIONS[spec.name](len(ids), dtype=np.int32) if spec.name in _COMPANIONS else ids
                for ids in examples
            ]
            for spec in self.inputs
        }
        if self.fixed_length is None:
            return x
        padding = self.special_id("pad_token") or 0
        return {name: self.padded(rows, 0 if name in _COMPANIONS else padding) for name, rows in x.items()}

    def padded(self, rows: list[np.ndarray], fill: int) -> Any:
        """`rows` as an array of the model's length, if it has one."""
        if (length := self.fixed_length) is None:
            return rows
        return np.stack([np.pad(row, (0, length - len(row)), constant_values=fill) for row in rows])
