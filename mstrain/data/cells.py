"""The columns of a table as arrays of numbers and of labels."""

import itertools
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from contextlib import suppress

import numpy as np

from mstrain import checks
from mstrain.data import mapping, numerals
from mstrain.data.dataset import LABEL_NAMES
from mstrain.data.labels import find_typo, is_whole, key
from mstrain.data.table import Row, Table

FLOAT32_MAX = float(np.finfo(np.float32).max)

_MOST_NUMBERS_AS_NAMES = 20


class Cells(ABC):
    """Converts a table's cells, and names any cell that fails.

    Attributes:
        source: Where the table is from, for messages.
        names: The name of each column that counts, by its position. Without a header, its number from 1.
        text: The columns that hold no numbers.
        remarks: Those of them that hold remarks, identifiers or dates, rather than classes.
        index: The position of a further column that names the rows, if there is one.
    """

    source: str
    has_header: bool
    names: dict[int, str]
    text: set[int]
    remarks: set[int]
    index: int | None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def place(self, index: int) -> str:
        """Where a row is, for a message."""

    @abstractmethod
    def values(self, position: int, count: int | None = None) -> np.ndarray:
        """A column, or its first `count` cells, unconverted."""

    @abstractmethod
    def numbers(self, positions: tuple[int, ...]) -> np.ndarray:
        """These columns as finite numbers. They are converted once."""

    @abstractmethod
    def is_blank(self, position: int) -> bool:
        """Whether a column has nothing in it."""

    @abstractmethod
    def labels(self, position: int, known: Collection[str]) -> np.ndarray:
        """A column as numbers or as text. Text that is one of the `known` classes is never taken for a typo."""


def numeric_labels(values: np.ndarray) -> np.ndarray:
    """Whole numbers as integers, and others as float32."""
    return values.astype(np.int64 if is_whole(values) and abs(values.astype(float)).max() < 2**31 else np.float32)


class CsvCells(Cells):
    """The cells of a CSV file, whose numbers go into a temporary file. The name of the `label` helps to find its header."""

    def __init__(
        self,
        path: str,
        label: str | int | None,
        *,
        header: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> None:
        hints = LABEL_NAMES if label is None else [key(str(label))]
        self._table = table = Table(path, encoding, hints, None if header is None else checks.flag("header", header))
        self.source, self.has_header, self.names = path, table.has_header, table.names
        self.text, self.remarks, self.index = table.text, table.remarks, None if 0 in table.names else 0
        if decimal is None:
            decimal = numerals.decimal_mark(self._marked(), table.delimiter)
        self._decimal = checks.choice("decimal", decimal, (".", ","))
        self._converted: dict[tuple[int, ...], np.ndarray] = {}

    def __len__(self) -> int:
        return len(self._table)

    def place(self, index: int) -> str:
        return f"{self.source}, row {next(itertools.islice(self._table.rows(), index, None))[0]}"

    def values(self, position: int, count: int | None = None) -> np.ndarray:
        return np.array([cells[position].strip() for _, cells in itertools.islice(self._table.rows(), count)], object)

    def _marked(self) -> Iterator[tuple[str, str]]:
        for number, cells in self._table.rows():
            if "." in (text := "".join(cells)) or "," in text:
                marked = (column for column in self._table.names if "." in cells[column] or "," in cells[column])
                yield from ((self._table.place(number, column), cells[column]) for column in marked)

    def numbers(self, positions: tuple[int, ...]) -> np.ndarray:
        if positions not in self._converted:
            rows, size = self._table.rows(), mapping.block_rows(len(self._table.names))
            blocks = iter(lambda: list(itertools.islice(rows, size)), [])
            chunks = (self._convert(block, positions).tobytes() for block in blocks)
            self._converted[positions] = mapping.spooled(chunks, np.float64, (len(self._table), len(positions)))
        return self._converted[positions]

    def _convert(self, rows: list[Row], positions: tuple[int, ...]) -> np.ndarray:
        texts = [cells[position] for _, cells in rows for position in positions]
        joined = "\0".join(texts)
        # NumPy would read "9_80" as 980, and any point as a decimal mark.
        if "_" not in joined and (self._decimal == "." or "." not in joined):
            with suppress(ValueError):  # The slow way knows more spellings, and names the cell.
                values = np.array(texts if self._decimal == "." else joined.replace(",", ".").split("\0"), np.float64)
                if len(values) == len(texts) and (abs(values) <= FLOAT32_MAX).all():
                    return values
        return np.array([self._number(cells[column], number, column) for number, cells in rows for column in positions])

    def _number(self, text: str, row: int, position: int) -> float:
        value = numerals.parse(text, self._decimal)
        if value is not None and abs(value) <= FLOAT32_MAX:
            return value
        place = self._table.place(row, position)
        if numerals.is_missing(text):
            raise ValueError(f"{place}: the value is missing. Fill it in, or remove the row.")
        mark = f" with {self._decimal!r} as its decimal mark" if value is None and numerals.is_number(text) else ""
        raise ValueError(f"{place}: expected a finite number{mark}, got {text[:80]!r}")

    def is_blank(self, position: int) -> bool:
        return not any(cells[position].strip() for _, cells in self._table.rows())

    def labels(self, position: int, known: Collection[str]) -> np.ndarray:
        first_rows: dict[str, int] = {}
        codes: dict[str, int] = {}

        def code(row: int, cells: list[str]) -> int:
            text = unicodedata.normalize("NFC", cells[position].strip())
            first_rows.setdefault(text, row)
            return codes.setdefault(text, len(codes))

        column = np.fromiter(itertools.starmap(code, self._table.rows()), np.int32)
        words = [text for text in codes if not numerals.is_number(text)]
        mostly_numbers = len(codes) - len(words) > max(_MOST_NUMBERS_AS_NAMES, len(words))
        if not words or (mostly_numbers and set(words).isdisjoint(known)):
            values = np.array([self._number(text, row, position) for text, row in first_rows.items()])
            return numeric_labels(values)[column]
        if typo := find_typo(dict(zip(codes, np.bincount(column).tolist())), known):
            raise ValueError(f"{self._table.place(first_rows[typo[0]], position)}: {typo[1]}.")
        return np.array(list(codes), object)[column]
