"""The loaders of text."""

import copy
import os
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from mstrain import checks
from mstrain.data.columns import find_column
from mstrain.data.dataset import LABEL_NAMES
from mstrain.data.labels import class_names, listed
from mstrain.data.loader import Loader
from mstrain.data.text import answers, records
from mstrain.data.text.model import IGNORED, TextModel
from mstrain.data.text.records import Record
from mstrain.data.text.table import TextCells, TextTable, read_table
from mstrain.errors import ModelError
from mstrain.files import PathLike

_SHORTEST = 4
_PIECE = 512
"""The tokens in a piece of running text, unless `max_length` is given."""
_ENCODED_AT_ONCE = 1024


_LabelCells = tuple[TextCells, int] | None


class _Tokens(NamedTuple):
    """The examples for one model.

    Attributes:
        following: For a decoder, each example's labels.
        lines: Where each example is from.
        too_long: The lines that have more tokens than the limit.
    """

    x: list[np.ndarray]
    following: list[np.ndarray] | None
    lines: list[int]
    too_long: list[int]


def are_texts(x: Any) -> bool:
    """Whether `x` is a list or a column of strings."""
    is_column = getattr(x, "ndim", None) == 1 and getattr(x.dtype, "kind", "") in ("O", "U", "T")
    return (isinstance(x, list) or is_column) and isinstance(next(iter(x), None), str)


class Texts(Loader):
    """Texts in memory, for a model that has a tokenizer. `fit`, `evaluate` and `predict` make one of a list of strings.

    Args:
        labels: A class or a number for each text. Without them, a decoder learns the texts themselves.
        max_length: As for `TextFile`.
    """

    _UNIT = "example"
    _label_cells: _LabelCells = None

    def __init__(self, texts: Iterable[str], labels: Any = None, *, max_length: int | None = None) -> None:
        given = enumerate([texts] if isinstance(texts, str) else texts, 1)
        examples = [
            Record(at, str(checks.instance(f"texts, example {at}", text, str, "a string"))) for at, text in given
        ]
        labels = None if labels is None else np.asarray(labels)
        if labels is not None and labels.shape[:1] != (len(examples),):
            raise ValueError(f"y: expected a label for each of {len(examples)} texts, got shape {labels.shape}")
        self._hold("the texts", examples, labels, max_length)

    def _hold(self, source: str, examples: list[Record], labels: np.ndarray | None, max_length: int | None) -> None:
        super().__init__(source, labels, None)
        self._records, self._wants_labels = examples, True
        self._max_length = None if max_length is None else checks.integer("max_length", max_length, minimum=_SHORTEST)
        self._model: TextModel | None = None
        self._tokens: _Tokens | None = None
        # Copies share this, so that a second `fit` neither tokenises nor warns again.
        self._known: list[tuple[tuple[Any, ...], _Tokens]] = []

    def __len__(self) -> int:
        return len(self._records if self._tokens is None else self._tokens.x)

    @property
    def too_long(self) -> list[int]:
        """The numbers of the lines that have more than `max_length` tokens, for the last model that read them."""
        return list(self._known[0][1].too_long) if self._known else []

    @property
    def has_answers(self) -> bool:
        """Whether there are chats or prompts, rather than texts alone."""
        return any(record.start is not None for record in self._records)

    @property
    def text_model(self) -> TextModel | None:
        return self._model

    @property
    def lengths(self) -> np.ndarray | None:
        if self._tokens is None or self._model is None or self._model.fixed_length:
            return None
        return np.fromiter(map(len, self._tokens.x), np.int64, len(self))

    def place(self, index: int) -> str:
        return self._place(self._records[index].line if self._tokens is None else self._tokens.lines[index])

    def _place(self, line: int) -> str:
        return f"{self._source}, {self._UNIT} {line}"

    def unlabelled(self) -> Self:
        bare = super().unlabelled()
        bare._wants_labels = False
        return bare

    def tokenized(self, describe: Callable[[], TextModel]) -> Self:
        model = describe()
        if model.ids is None:
            names = listed([spec.name for spec in model.inputs])
            raise ValueError(f"{self._source}: text needs a model that takes token ids, but this one takes {names}")
        if model.vocabulary.tokenizer is None:
            raise ValueError(f"{self._source}: the model has no tokenizer. Set model.tokenizer, or pass token ids.")
        writes = model.is_decoder and self._wants_labels
        if writes and self._is_for_classes:
            raise ValueError(
                f"{self._source}: it has labels, but the model writes text. For a classifier, give the model a new head."
            )
        case = model.vocabulary, model.fixed_length, writes
        if not self._known or self._known[0][0] != case:
            self._known[:] = [(case, self._continued(model) if writes else self._whole(model))]
        ready = copy.copy(self)
        ready._model, ready._tokens = model, self._known[0][1]
        if writes:
            ready._labels = ready._y = ready._label_cells = None
        return ready

    @property
    def _is_for_classes(self) -> bool:
        return self._labels is not None

    def _raw_labels(self) -> np.ndarray | None:
        # Only now are the classes known, and a label that is one of them is never taken for a typo.
        if self._labels is None and self._wants_labels and self._label_cells:
            cells, position = self._label_cells
            self._labels = cells.labels(position, self._names or ())
        return self._labels

    def _limit(self, model: TextModel) -> int | None:
        most = model.fixed_length or model.vocabulary.max_length
        if most and self._max_length and self._max_length > most:
            raise ValueError(f"max_length: the model takes at most {most} tokens, got {self._max_length}")
        return self._max_length or most

    def _whole(self, model: TextModel) -> _Tokens:
        """Each text as one input. One that is too long loses its end, but for the special tokens there."""
        limit, x, too_long = self._limit(model), [], []
        for start in range(0, len(self._records), _ENCODED_AT_ONCE):
            some = self._records[start : start + _ENCODED_AT_ONCE]
            for record, encoding in zip(some, model.tokenizer.encode_batch([record.text for record in some])):
                ids = encoding.ids
                if record.start is not None:
                    raise ValueError(f"{self._place(record.line)}: only a decoder can learn to answer. Give a 'text'.")
                if not ids:
                    raise ValueError(f"{self._place(record.line)}: the text gives no token")
                if limit and len(ids) > limit:
                    closing = encoding.special_tokens_mask[::-1].index(0)
                    ids = ids[: limit - closing] + ids[len(ids) - closing :]
                    too_long.append(record.line)
                x.append(np.array(ids, np.int32))
        self._report(too_long, limit, "Each loses its end.")
        return _Tokens(x, None, [record.line for record in self._records], too_long)

    def _continued(self, model: TextModel) -> _Tokens:
        tokens = self._windows(model, self._records, limit := self._limit(model))
        outcome = "No token of an answer is lost: a prompt loses its start, and what is still too long is split."
        self._report(tokens.too_long, limit, outcome)
        return tokens

    def _windows(self, model: TextModel, examples: Sequence[Record], limit: int | None) -> _Tokens:
        x, following, lines, too_long = [], [], [], []
        for record in examples:
            try:
                example = answers.answered(model, record)
            except (ValueError, ModelError) as error:
                raise type(error)(f"{self._place(record.line)}: {error}") from error
            if limit and len(example.ids) > limit:
                too_long.append(record.line)
            for ids, labels in answers.windows(example, limit or len(example.ids), model.special_id("bos_token")):
                x.append(ids)
                following.append(labels)
                lines.append(record.line)
        return _Tokens(x, following, lines, too_long)

    def _report(self, too_long: list[int], limit: int | None, outcome: str) -> None:
        if too_long:
            lines = f"{self._UNIT}{'s' * (len(too_long) > 1)} {checks.first_few(map(str, too_long), 5)}"
            warnings.warn(
                f"{self._source}: {len(too_long)} of {len(self._records)} examples are longer than the max_length of "
                f"{limit} tokens: {lines}. {outcome}",
                stacklevel=2,
            )

    def _ready(self) -> tuple[TextModel, _Tokens]:
        if self._model is None or self._tokens is None:
            raise ValueError(f"{self._source}: its tokens depend on the model. Use model.tokenize(loader).")
        return self._model, self._tokens

    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        (model, tokens), (x, y) = self._ready(), super().take(indices, rng)
        if tokens.following is not None:
            y = model.padded([tokens.following[index] for index in indices], IGNORED)
        return x, y

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> dict[str, Any]:
        model, tokens = self._ready()
        return model.batch([tokens.x[index] for index in indices])

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        self._ready()

    def _preprocessing(self) -> dict[str, Any]:
        return {}

    def _contents(self) -> Iterable[np.ndarray]:
        tokens = self._ready()[1]
        return [*tokens.x, *(tokens.following or ())]


class TextFile(Texts):
    """Chats or texts in a UTF-8 file, for a model that has a tokenizer.

    A `.jsonl` file has on each line `messages`, a `prompt` and a `completion`, or a `text` and perhaps a `label`.
    A `.csv` or `.tsv` file has a column of texts, and perhaps one of labels. Any other file is plain text: running text
    for a decoder, and a text on each line for other models.

    A decoder learns each answer with its end token, and all of a text that has no prompt. Chats take its chat template.

    Args:
        text: The column or entry that holds the texts; a column's number from 1 will do. By default the one called
            "text" or the like, else the only column of sentences.
        label: The same for the labels. By default the one called "label", "class", "target" or "y", else the only other
            column in which values recur.
        max_length: The most tokens in an example; by default the model's limit. A warning counts the longer ones.
            A decoder still learns all of their answers, and other models get their start.
        classes: The class names in the order of the model's outputs.
    """

    _UNIT = "line"

    def __init__(
        self,
        path: PathLike,
        *,
        text: str | int | None = None,
        label: str | int | None = None,
        max_length: int | None = None,
        classes: Iterable[Any] | None = None,
    ) -> None:
        source, suffix = os.fspath(path), Path(path).suffix.lower()
        contents = records.read_text(source)
        self._running: str | None = None
        self._is_label_named = label is not None
        labels = None
        if suffix in (".csv", ".tsv", ".tab"):
            examples, labels = _from_table(source, contents, text, label)
        elif suffix in (".jsonl", ".ndjson", ".json") or contents.lstrip().startswith('{"'):
            examples, labels = _from_json(source, contents, text, label)
        elif text is not None or label is not None:
            examples, labels = _from_table(source, contents, text, label)
        else:
            examples, self._running = [Record(*line) for line in records.numbered_lines(contents)], contents
        if not examples:
            raise ValueError(f"{source}: it holds no text")
        self._hold(source, examples, None, max_length)
        self._label_cells, self._names = labels, None if classes is None else class_names("classes", classes)

    @property
    def _is_for_classes(self) -> bool:
        return self._is_label_named

    def _continued(self, model: TextModel) -> _Tokens:
        if self._running is None:
            return super()._continued(model)
        limit = self._limit(model) if self._max_length else min(self._limit(model) or _PIECE, _PIECE)
        return self._windows(model, [Record(1, self._running)], limit)._replace(too_long=[])


def _from_table(path: str, contents: str, text: Any, label: Any) -> tuple[list[Record], _LabelCells]:
    table = read_table(
        path, contents, [name for name in (text, label) if isinstance(name, str) and not name.isdecimal()]
    )
    cells = TextCells(table)
    label_at = None if label is None else find_column(cells, "label", str(label))
    text_at = cells.text_column(text, label_at)
    if label_at == text_at:
        raise ValueError(f"label: {table.names[text_at]!r} is the column of texts")
    label_at = cells.label_column(text_at) if label is None else label_at
    for number, row in table.rows():
        if not row[text_at]:
            raise ValueError(f"{table.place(number, text_at)}: the text is missing. Fill it in, or remove the row.")
    examples = [Record(number, row[text_at]) for number, row in table.rows()]
    return examples, None if label_at is None else (cells, label_at)


def _from_json(path: str, contents: str, text: Any, label: Any) -> tuple[list[Record], _LabelCells]:
    examples: list[Record] = []
    labels = []
    for number, values in records.json_objects(path, contents):
        if label is None and not examples:
            label = next((name for name in LABEL_NAMES if isinstance(values.get(name), str | int | float)), None)
        try:
            examples.append(records.record_of(number, values, text))
            if label is not None:
                labels.append((number, [_label(label, values)]))
        except ValueError as error:
            raise ValueError(f"{path}, line {number}: {error}") from error
    return examples, (TextCells(TextTable(path, labels, (0, [str(label)]))), 0) if labels else None


def _label(name: str, values: Mapping[str, Any]) -> str:
    if not isinstance(value := values.get(name), str | int | float):
        raise ValueError(f"expected a name or a number as {name!r}, got {value!r:.60}")
    return str(int(value) if isinstance(value, bool) else value).strip()
