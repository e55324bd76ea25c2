"""Tables with a column of texts, and perhaps one of labels."""

import csv
import io
import itertools
from collections import Counter
from collections.abc import Collection, Iterator

from mstrain.data.cells import CsvCells
from mstrain.data.columns import find_column
from mstrain.data.dataset import LABEL_NAMES
from mstrain.data.labels import key, listed
from mstrain.data.numerals import is_number
from mstrain.data.table import Row, Table, extent
from mstrain.data.text.records import TEXT_NAMES

_DELIMITERS = "\t,;|"
_SAMPLE_ROWS, _TITLE_ROWS = 100, 10
_LONGEST_CELL = 2**30


class TextTable(Table):
    """Rows in memory. A `Table` finds its delimiter and header by its numbers, which these rows may lack."""

    def __init__(self, path: str, rows: list[Row], header: Row | None) -> None:
        self.path, self.delimiter, self.has_header, self._rows = path, ",", header is not None, rows
        width = extent(header[1]) if header else Counter(extent(cells) for _, cells in rows).most_common(1)[0][0]
        self.names = self._names(header) if header else {position: str(position + 1) for position in range(width)}
        for number, cells in rows:
            if extent(cells) > width or len(cells) < width:
                raise ValueError(
                    f"{path}, row {number}: expected {width} cells, got {len(cells)}. "
                    "Put a text that holds the delimiter in quotation marks."
                )

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self) -> Iterator[Row]:
        return iter(self._rows)


class TextCells(CsvCells):
    """The cells of a `TextTable`, whose labels follow the rules of any other table."""

    def __init__(self, table: TextTable) -> None:
        self._table, self.source, self.has_header, self.names = table, table.path, table.has_header, table.names
        self._decimal = "."

    def text_column(self, name: str | int | None, label_at: int | None) -> int:
        """The column that is named, else one with a usual name, else the only one that holds sentences."""
        if name is not None:
            return find_column(self, "text", str(name))
        others = [position for position in self.names if position != label_at]
        found = self.called(TEXT_NAMES, others) or others
        if len(found) > 1:
            found = [position for position in found if self._holds_sentences(position)]
        if len(found) != 1:
            raise ValueError(f"text: name the column of texts in {self.source}. It has {listed(self.names.values())}.")
        return found[0]

    def label_column(self, text_at: int) -> int | None:
        """The one with a usual name, else the only other one, unless that names the rows."""
        others = [position for position in self.names if position != text_at]
        found = self.called(LABEL_NAMES, others)[:1] or [at for at in others if self._has_repeats(at)]
        return found[0] if len(found) == 1 and not self.is_blank(found[0]) else None

    def called(self, names: Collection[str], positions: Collection[int]) -> list[int]:
        return [position for name in names for position in positions if key(self.names[position]) == key(name)]

    def _holds_sentences(self, position: int) -> bool:
        cells = self.values(position, _SAMPLE_ROWS)
        return 2 * sum(" " in cell for cell in cells) > len(cells) and 2 * len(set(cells)) > len(cells)

    def _has_repeats(self, position: int) -> bool:
        return len(set(self.values(position))) < len(self)


def read_table(path: str, text: str, hints: Collection[str]) -> TextTable:
    """The table in a file's `text`. A row that has a cell among the `hints` is its header."""
    # A lone "y" may be a label itself.
    hints = {*TEXT_NAMES, *LABEL_NAMES} - {"y"} | set(map(key, hints))
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_CELL))
    samples = {mark: list(itertools.islice(_rows(path, text, mark, False), _SAMPLE_ROWS)) for mark in _DELIMITERS}
    delimiter = max(samples, key=lambda mark: _fit(samples[mark], hints))
    try:
        rows = list(_rows(path, text, delimiter, True))
    except ValueError:
        if delimiter != "\t":
            raise
        # Between tabs, quotation marks are often just part of the text.
        rows = list(_rows(path, text, delimiter, True, quoting=csv.QUOTE_NONE))
    start = _named_row(rows, hints)
    if start is None and rows and _names_columns(rows):
        start = 0
    header = None if start is None else rows[start]
    rows = [row for row in rows if not header or (row[0] > header[0] and row[1] != header[1])]
    if not rows:
        raise ValueError(f"{path}: found no rows of text")
    return TextTable(path, rows, header)


def _rows(path: str, text: str, delimiter: str, strict: bool, **options: int) -> Iterator[Row]:
    lines, number = io.StringIO(text), 1
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict, **options)  # type: ignore[arg-type]
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, [cell.strip() for cell in cells]
            number = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(f"{path}, row {number}: {error}. Is a quotation mark left open?") from error


def _named_row(rows: list[Row], hints: Collection[str]) -> int | None:
    """The position of the widest of the first rows that holds one of these names, unless that is also a value below."""
    named = [at for at, (_, cells) in enumerate(rows[:_TITLE_ROWS]) if any(key(cell) in hints for cell in cells)]
    named = [at for at in named if not _recurs(rows[at][1], rows[at + 1 : _SAMPLE_ROWS])]
    return max(named, key=lambda at: extent(rows[at][1]), default=None)


def _recurs(cells: list[str], below: list[Row]) -> bool:
    return any(cell and cell == other for _, row in below if row != cells for cell, other in zip(cells, row))


def _names_columns(rows: list[Row]) -> bool:
    """Whether the first row is a header of unknown names. An example's label would recur below."""
    cells = rows[0][1]
    has_repeats = any(_recurs(row, rows[at + 1 : _SAMPLE_ROWS]) for at, (_, row) in enumerate(rows[:_TITLE_ROWS]))
    return has_repeats and not any(map(is_number, cells)) and not _recurs(cells, rows[1:])


def _fit(rows: list[Row], hints: Collection[str]) -> tuple[int, int]:
    """How well a delimiter suits: by the width of the header that it gives, then by the rows that it cuts alike."""
    start = _named_row(rows, hints)
    if start is not None:
        return len(rows[start][1]), sum(len(cells) == len(rows[start][1]) for _, cells in rows)
    return 0, max(Counter(len(cells) for _, cells in rows if len(cells) > 1).values(), default=0)
