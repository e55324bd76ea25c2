"""The columns of a data frame or an array, read as those of a file are."""

from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import numpy as np

from mstrain.data.cells import FLOAT32_MAX, Cells, numeric_labels
from mstrain.data.dataset import is_frame
from mstrain.data.labels import find_typo, key
from mstrain.data.mapping import block_rows
from mstrain.data.table import holds_remarks, holds_text

_SAMPLED_ROWS = 100


def column_names(frame: Any) -> list[Any]:
    # Arrow's `columns` are the values.
    return list(frame.column_names if hasattr(type(frame), "column_names") else frame.columns)


class FrameCells(Cells):
    """A frame, or an array with a row for each step. `labels`, with one for each row, become a last column."""

    def __init__(self, table: Any, labels: Any = None) -> None:
        self._converted: dict[tuple[int, ...], np.ndarray] = {}
        self._checked: set[tuple[int, ...]] = set()
        self.index = None
        if is_frame(table):
            self.source, names = "the frame", column_names(table)
            if repeated := [name for name, count in Counter(key(str(name)) for name in names).items() if count > 1]:
                raise ValueError(f"table: several columns are called {repeated[0]!r}")
            self.has_header = any(isinstance(name, str) for name in names)
            columns = [np.asarray(table[name]) for name in names]
        else:
            array = np.asarray(table)
            if array.ndim not in (1, 2):
                raise ValueError(f"table: expected a CSV file, a frame or an array of rows, got shape {array.shape}")
            array = array[:, None] if array.ndim == 1 else array
            self.source, self.has_header, names, columns = "the array", False, [], list(array.T)
            if array.dtype.kind in "biuf":
                self._converted[tuple(range(len(columns)))] = array
        if not columns or not len(columns[0]):
            raise ValueError(f"table: {self.source} is empty")
        self.names = {at: str(names[at] if self.has_header else at + 1) for at in range(len(columns))}
        if labels is not None:
            if np.shape(labels) not in (columns[0].shape, (len(columns[0]), 1)):
                raise ValueError(f"label: expected one for each of {len(columns[0])} rows, got {np.shape(labels)}")
            self.names[len(columns)] = "the labels"
            columns.append(np.asarray(labels).reshape(-1))
        if is_frame(table) and hasattr(table, "index"):
            self.index = len(columns)
            columns.append(np.asarray(table.index))
        self._columns = list(map(_numbers_if_possible, columns))
        self._unconverted = {at for at in self.names if self._columns[at].dtype.kind not in "biuf"}
        samples = {at: list(map(_text, self._columns[at][:_SAMPLED_ROWS])) for at in self._unconverted}
        self.text = {at for at, sample in samples.items() if holds_text(self.names[at], sample)}
        self.text |= {at for at in self._unconverted if self._columns[at].dtype.kind in "Mm"}
        self.remarks = {at for at in self.text if holds_remarks(self.names[at], samples[at])}

    def __len__(self) -> int:
        return len(self._columns[0])

    def place(self, index: int) -> str:
        return f"{self.source}, row {index + 1}"

    def _cell(self, index: int, position: int) -> str:
        return f"{self.place(index)}, column {self.names[position]!r}"

    def values(self, position: int, count: int | None = None) -> np.ndarray:
        column = self._columns[position][:count]
        return column if column.dtype.kind in "biufMm" else np.array(list(map(_text, column)), object)

    def numbers(self, positions: tuple[int, ...]) -> np.ndarray:
        if words := [position for position in positions if position in self._unconverted]:
            self._refuse_words(words[0])
        if positions not in self._converted:
            self._converted[positions] = np.stack([self._columns[position] for position in positions], axis=1)
        if positions not in self._checked:
            values, size = self._converted[positions], block_rows(len(positions))
            for start in range(0, len(values), size):
                if len(wrong := np.argwhere(~(np.abs(values[start : start + size], dtype=float) <= FLOAT32_MAX))):
                    row, column = start + wrong[0, 0], wrong[0, 1]
                    raise ValueError(
                        f"{self._cell(row, positions[column])}: expected a finite number, got {values[row, column]}. "
                        "Fill it in, or remove the row."
                    )
            self._checked.add(positions)
        return self._converted[positions]

    def _refuse_words(self, position: int) -> None:
        column = self._columns[position]
        row = next((row for row in range(len(column)) if _numbers_if_possible(column[row : row + 1]).dtype != float), 0)
        raise ValueError(f"{self._cell(row, position)}: expected a number, got {column[row]!r}")

    def is_blank(self, position: int) -> bool:
        return not any(map(_text, self._columns[position]))

    def labels(self, position: int, known: Collection[str]) -> np.ndarray:
        if position not in self._unconverted:
            return numeric_labels(self.numbers((position,))[:, 0])
        texts = self.values(position)
        if typo := find_typo(Counter(texts), known):
            raise ValueError(f"{self._cell(int((texts == typo[0]).argmax()), position)}: {typo[1]}.")
        return texts


def _numbers_if_possible(column: np.ndarray) -> np.ndarray:
    """Frames hold numbers as objects beside a missing value or a word."""
    if column.dtype.kind in "OSUT":
        with suppress(TypeError, ValueError):
            return column.astype(np.float64)
    return column


def _text(value: Any) -> str:
    text = value.decode() if isinstance(value, bytes) else str(value)
    return "" if value is None or (text in ("nan", "NaT", "<NA>") and not isinstance(value, str)) else text.strip()
