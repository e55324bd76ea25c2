"""Finding the table in a file of delimited text."""

import codecs
import csv
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Generator, Iterator
from contextlib import closing

from mstrain.data import numerals

Row = tuple[int, list[str]]

_DELIMITERS = "\t;|, "
_SAMPLE_ROWS = 100
_SAMPLE_CELLS = 50
_LONGEST_LINE = 1 << 26
_TOTALS = ("total", "totals", "grand total", "sum")


def key(name: str) -> str:
    """A column's name apart from letter case and spacing."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


class Table:
    """The header and rows of a CSV file, whatever its delimiter and whatever stands above the header.

    Args:
        hints: Keys of names that mark the header, if it has one of them.

    Attributes:
        names: The name of each column that counts, by its position. Without a header, its number from 1.
    """

    def __init__(self, path: str, encoding: str, hints: Collection[str]) -> None:
        try:
            self.path, self._encoding = path, codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(f"encoding: expected one such as 'utf-8' or 'cp1252', got {encoding!r}") from error
        samples = {delimiter: self._sample(delimiter) for delimiter in _DELIMITERS}
        self.delimiter = _delimiter(samples)
        self.sample = samples[self.delimiter]
        header = _header(self.sample, hints)
        numeric = [row for row in self.sample if _has_number(row[1]) and row is not header]
        if not numeric:
            raise ValueError(f"{path}: found no rows of numbers")
        self.has_header = header is not None
        self._header = [] if header is None else header[1]
        self._start = numeric[0][0] if header is None else header[0] + 1
        self.sample = [row for row in self.sample if row[0] >= self._start]
        self.names = (
            self._names(header)
            if header
            else {at: str(at + 1) for at in range(max(_extent(row[1]) for row in numeric))}
        )
        self._width = max(self.names) + 1
        self._count = self._count_rows()

    def __len__(self) -> int:
        return self._count

    def _count_rows(self) -> int:
        """The number of rows, but for a last one of totals."""
        count, totals = 0, []
        for count, (_, cells) in enumerate(self._rows_and_totals(), 1):
            if cells[0].strip().rstrip(":").lower() in _TOTALS:
                totals.append(count)
        return count - (totals == [count])

    def _names(self, header: Row) -> dict[int, str]:
        # np.savetxt writes "# " before the names.
        cells = header[1][1:] if self.delimiter == " " and header[1][0] == "#" else header[1]
        names = {position: cell.strip() for position, cell in enumerate(cells) if cell.strip()}
        names[min(names)] = names[min(names)].removeprefix("#").strip() or "#"
        if names.get(0) == "Unnamed: 0":
            del names[0]
        name, count = Counter(map(key, names.values())).most_common(1)[0]
        if count > 1:
            raise ValueError(f"{self.path}, row {header[0]}: {count} columns are called {name!r}")
        return names

    def _sample(self, delimiter: str) -> list[Row]:
        with closing(self._read(delimiter, strict=False)) as rows:
            return list(itertools.islice(rows, _SAMPLE_ROWS))

    def _read(self, delimiter: str, *, strict: bool) -> Generator[Row, None, None]:
        """The rows that are not blank, numbered from 1."""
        with open(self.path, newline="", encoding=self._encoding) as file:
            reader = csv.reader(
                iter(lambda: file.readline(_LONGEST_LINE), ""), delimiter=delimiter, skipinitialspace=True
            )
            try:
                yield from ((reader.line_num, cells) for cells in reader if any(map(str.strip, cells)))
            except UnicodeError as error:
                raise ValueError(
                    f"{self.path}: it is not {self._encoding.removesuffix('-sig')} text. "
                    "Save it as UTF-8, or give its encoding."
                ) from error
            except csv.Error as error:
                # With a wrong delimiter, a long row is one overlong cell.
                if strict:
                    raise ValueError(f"{self.path}, row {reader.line_num}: {error}") from error

    def rows(self) -> Iterator[Row]:
        """The rows of data, each with a cell for every column."""
        return itertools.islice(self._rows_and_totals(), self._count)

    def _rows_and_totals(self) -> Iterator[Row]:
        # A first column without a name is an index of rows.
        unnamed = [position for position in range(1, self._width) if position not in self.names]
        for number, cells in self._read(self.delimiter, strict=True):
            if number < self._start or cells == self._header or (cells[0].startswith("#") and _extent(cells) == 1):
                continue
            if len(cells) != self._width and (len(cells) < self._width or _extent(cells) > self._width):
                raise ValueError(f"{self.path}, row {number}: expected {self._width} cells, got {len(cells)}")
            if stray := unnamed and [position for position in unnamed if cells[position].strip()]:
                raise ValueError(f"{self.path}, row {number}: column {stray[0] + 1} has a value but no name")
            yield number, cells

    def is_text(self, position: int) -> bool:
        """Whether a column has no number in the first rows."""
        return not any(numerals.is_number(cells[position]) for _, cells in self.sample if position < len(cells))

    def place(self, row: int, position: int) -> str:
        """Where a cell is, for a message."""
        return f"{self.path}, row {row}, column {self.names[position]!r}"


def _extent(cells: list[str]) -> int:
    """The number of cells without the blank ones at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _has_number(cells: list[str]) -> bool:
    return any(map(numerals.is_number, cells[:_SAMPLE_CELLS]))


def _delimiter(samples: dict[str, list[Row]]) -> str:
    """The first delimiter that sets numbers apart in most rows. Decimal commas do so too, so the comma comes last."""
    # Later rows weigh more, since titles stand first.
    fits = {
        delimiter: sum(rank for rank, (_, cells) in enumerate(rows, 1) if len(cells) > 1 and _has_number(cells))
        for delimiter, rows in samples.items()
    }
    # Spaces also stand in titles, so they must part most rows.
    if 2 * fits[" "] <= sum(range(len(samples[" "]) + 1)):
        del fits[" "]
    return next((delimiter for delimiter, fit in fits.items() if 3 * fit > max(fits.values())), ",")


def _is_word(cell: str) -> bool:
    return not numerals.is_missing(cell) and not numerals.is_number(cell)


def _header(rows: list[Row], hints: Collection[str]) -> Row | None:
    """The row of column names. Titles and notes above it have fewer cells, or lack the hinted name."""
    filled = [sum(bool(cell.strip()) for cell in cells) for _, cells in rows]
    width = Counter(count for count, (_, cells) in zip(filled[::-1], rows[::-1]) if _has_number(cells)).most_common(1)
    full = [row for row, count in zip(rows, filled) if width and count + (not row[1][0].strip()) >= width[0][0]]
    wordy, mixed = [], []
    for row, (_, below) in itertools.pairwise(full):
        cells = [cell.strip() for cell in row[1]]
        names = [cell for cell in cells if cell]
        over_number = any(_is_word(cell) and numerals.is_number(other) for cell, other in zip(cells, below))
        hinted = [position for position, cell in enumerate(cells) if key(cell) in hints and _is_word(cell)]
        # pandas names columns 0, 1, 2 and so on unless told otherwise.
        counting = len(names) > 2 and names[:-1] == [str(number) for number in range(len(names) - 1)]
        counting = counting and (names[-1] == str(len(names) - 1) or bool(hinted))
        if hinted and (over_number or counting):
            return row
        if not _has_number(cells):
            wordy += [row] * all(map(_is_word, names))
        elif over_number or counting:
            mixed.append(row)
        else:
            break
    return wordy[-1] if wordy else mixed[0] if mixed else None
