"""Finding the table in a file of delimited text."""

import codecs
import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterator

from mstrain.data.labels import key
from mstrain.data.numerals import is_number, is_word, parse

Row = tuple[int, list[str]]

_DELIMITERS = "\t;|, "
_SAMPLE_ROWS, _SAMPLE_CELLS, _LONGEST_LINE = 100, 50, 1 << 26
_FEWEST_IDENTIFIERS = 10
_TOTALS = ("total", "totals", "grand total", "sum")
_REMARKS = re.compile(r"(?:remark|comment|note|description)s?")
_UNIT = re.compile(r"[(\[].*[)\]]|\S*[/%°²³]\S*|[kMcmµμun]?(?:[mgslLVAWJN]|Pa|Hz)|K|h|min|deg|in|ft|lbs?|years?")


class Table:
    """The header and rows of a CSV file, whatever its delimiter and whatever stands above the header.

    Attributes:
        names: The name of each column that counts, by its position. Without a header, its number from 1.
        text: The columns that hold no numbers, judged by the first rows.
        remarks: Those of them that hold remarks, identifiers or dates, rather than classes.
    """

    def __init__(self, path: str, encoding: str, hints: Collection[str], has_header: bool | None) -> None:
        """`hints` are normalised column names, such as "label". A row that holds one is the header."""
        try:
            self.path, self._encoding = path, codecs.lookup(encoding).name
        except LookupError as error:
            raise ValueError(f"encoding: expected one such as 'utf-8' or 'cp1252', got {encoding!r}") from error
        samples = {mark: list(itertools.islice(self._read(mark, strict=False), _SAMPLE_ROWS)) for mark in _DELIMITERS}
        self.delimiter = _delimiter(samples)
        sample = [(number, [cell.strip() for cell in cells]) for number, cells in samples[self.delimiter]]
        header = None if has_header is False else _header(path, sample, hints, bool(has_header))
        numeric = [row for row in sample if _has_number(row[1]) and row is not header]
        if not numeric:
            raise ValueError(f"{path}: found no rows of numbers")
        self.has_header = header is not None
        self._start = numeric[0][0] if header is None else header[0] + 1
        body = [cells for number, cells in sample if number >= self._start]
        heading = [header[1]] if header else []
        # The row under the header holds units if it has only words of its own, and dashes.
        if header and body and set(body[0]) <= {"", "-", *_new_words(body[0], body[1:])}:
            heading.append(body[0])
        self._heading = [raw for (_, cells), (_, raw) in zip(sample, samples[self.delimiter]) if cells in heading]
        width = max(extent(cells) for _, cells in numeric)
        self.names = self._names(header) if header else {position: str(position + 1) for position in range(width)}
        self._sort_columns([cells for cells in body if cells not in heading])
        self._count = self._count_rows()

    def __len__(self) -> int:
        return self._count

    def _sort_columns(self, sample: list[list[str]]) -> None:
        columns = {at: [cells[at] if at < len(cells) else "" for cells in sample] for at in self.names}
        self.text = {at for at, name in self.names.items() if holds_text(name, columns[at])}
        self.remarks = {at for at in self.text if holds_remarks(self.names[at], columns[at])}

    def _count_rows(self) -> int:
        """The number of rows, but for a last one of totals. A word that other rows have too is a label."""
        count, (_, last) = max(enumerate(self._rows_and_totals(), 1), default=(0, (0, [])))
        if _names_totals(last) and sum(_names_totals(cells) for _, cells in self._rows_and_totals()) == 1:
            return count - 1
        return count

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

    def _read(self, delimiter: str, *, strict: bool) -> Iterator[Row]:
        """The rows that are not blank, each with the line that it starts on."""
        with open(self.path, newline="", encoding=self._encoding) as file:
            lines, number = iter(lambda: file.readline(_LONGEST_LINE), ""), 1
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            try:
                for cells in reader:
                    if strict and reader.line_num > number and _holds_rows(cells, delimiter):
                        raise csv.Error("a cell runs on over the rows below")
                    if any(map(str.strip, cells)):
                        yield number, cells
                    number = reader.line_num + 1
            except UnicodeError as error:
                name = self._encoding.removesuffix("-sig")
                raise ValueError(
                    f"{self.path}: it is not {name} text. Save it as UTF-8, or give its encoding."
                ) from error
            except csv.Error as error:
                # With a wrong delimiter, a long row is one overlong cell.
                if strict:
                    raise ValueError(f"{self.path}, row {number}: {error}. Is a quotation mark left open?") from error

    def rows(self) -> Iterator[Row]:
        """The rows of data, each with a cell for every column."""
        return itertools.islice(self._rows_and_totals(), self._count)

    def _rows_and_totals(self) -> Iterator[Row]:
        width = max(self.names) + 1
        # A first column without a name is an index of rows.
        unnamed = [position for position in range(1, width) if position not in self.names]
        for number, cells in self._read(self.delimiter, strict=True):
            if number < self._start or cells in self._heading or (cells[0][:1] in ("#", "`") and extent(cells) == 1):
                continue
            # Where there is no remark, its delimiter is often left out too.
            if len(cells) == width - 1 and width - 1 in self.remarks:
                cells.append("")
            if len(cells) != width and (len(cells) < width or extent(cells) > width):
                raise ValueError(f"{self.path}, row {number}: expected {width} cells, got {len(cells)}")
            if stray := unnamed and [position for position in unnamed if cells[position].strip()]:
                raise ValueError(f"{self.path}, row {number}: column {stray[0] + 1} has a value but no name")
            yield number, cells

    def place(self, row: int, position: int) -> str:
        """Where a cell is, for a message."""
        return f"{self.path}, row {row}, column {self.names[position]!r}"


def holds_text(name: str, column: list[str]) -> bool:
    """Whether a column that starts so is one of text, rather than of numbers with some faults."""
    filled = list(filter(None, column))
    numbers, is_named = sum(map(is_number, filled)), bool(_REMARKS.fullmatch(key(name)))
    return not numbers or numbers < sum(map(is_word, filled)) or (is_named and numbers < len(column))


def holds_remarks(name: str, column: list[str]) -> bool:
    """Whether a column of text that starts so holds remarks, identifiers or dates, rather than classes."""
    filled = list(filter(None, column))
    is_sparse, is_unique = 2 * len(filled) < len(column), len(set(filled)) == len(filled) >= _FEWEST_IDENTIFIERS
    return is_sparse or is_unique or bool(_REMARKS.fullmatch(key(name)))


def extent(cells: list[str]) -> int:
    """The number of cells without the blank ones at the end."""
    return next((count for count in range(len(cells), 0, -1) if cells[count - 1].strip()), 0)


def _has_number(cells: list[str]) -> bool:
    return any(map(is_number, cells[:_SAMPLE_CELLS]))


def _names_totals(cells: list[str]) -> bool:
    return any(cell.strip(" :").lower() in _TOTALS for cell in cells)


def _holds_rows(cells: list[str], delimiter: str) -> bool:
    lines = (line.split(delimiter) for cell in cells for line in cell.splitlines()[1:])
    return any(len(line) >= len(cells) and _has_number(line) for line in lines)


def _delimiter(samples: dict[str, list[Row]]) -> str:
    """The first delimiter that separates numbers in most rows. Decimal commas do so too, so the comma is tried late."""
    # Later rows weigh more, since titles stand first.
    fits = {
        delimiter: sum(rank for rank, (_, cells) in enumerate(rows, 1) if len(cells) > 1 and _has_number(cells))
        for delimiter, rows in samples.items()
    }
    # Spaces also stand in titles, so they must separate the cells of most rows.
    if 2 * fits[" "] <= sum(range(len(samples[" "]) + 1)):
        del fits[" "]
    return next((delimiter for delimiter, fit in fits.items() if 3 * fit > max(fits.values())), ",")


def _new_words(cells: list[str], below: list[list[str]]) -> list[str]:
    """The row's words that their columns do not hold again. A repeated header does not count."""
    columns = itertools.zip_longest(cells, *(other for other in below if other != cells), fillvalue="")
    return [first for first, *others in columns if is_word(first) and first not in others]


def _header(path: str, rows: list[Row], hints: Collection[str], is_certain: bool) -> Row | None:
    """The row of column names. Titles and notes above it have fewer cells, or lack the hinted name."""
    filled = [sum(map(bool, cells)) for _, cells in rows]
    width = Counter(count for count, (_, cells) in zip(filled[::-1], rows[::-1]) if _has_number(cells)).most_common(1)
    # A blank first cell counts as filled: it stands above an index.
    full = [row for row, count in zip(rows, filled) if width and (count if row[1][0] else count + 1) >= width[0][0]]
    found = None
    for position, row in enumerate(full[:-1]):
        cells, below = row[1], [other for _, other in full[position + 1 :]]
        over_numbers = [cell for cell, other in zip(cells, below[0]) if is_word(cell) and is_number(other)]
        # A lone "y" may be a label itself, and names of groups repeat.
        if len(set(cells)) == len(cells) and any(key(word) in hints for word in _new_words(cells, below) if word[1:]):
            return row
        if not _has_number(cells):
            is_units = found and over_numbers and all(map(_UNIT.fullmatch, over_numbers))
            found = row if all(map(is_word, filter(None, cells))) and not is_units else found
        elif found or over_numbers or is_certain or _has_numbers_for_names(f"{path}, row {row[0]}", cells, below):
            return found or row
        elif _has_number(below[0]) or not is_word(cells[0]):  # Unlike a note such as "Rate,100" above the header.
            break
    return found


def _has_numbers_for_names(place: str, cells: list[str], below: list[list[str]]) -> bool:
    """pandas names columns 0, 1, 2 and so on. Other series, such as years, and a word above labels leave it in doubt."""
    names = list(filter(None, cells))
    if len(names) > 2 and names == list(map(str, range(len(names)))):
        return True
    first, second = ([value for cell in row if (value := parse(cell, ".")) is not None] for row in (cells, below[0]))
    steps, next_steps = ({round(b - a, 6) for a, b in itertools.pairwise(row)} for row in (first, second))
    is_series = len(steps) == 1 and steps not in ({0}, next_steps) and (len(first) > 4 or min(first) >= 1900)
    # Labels recur, and identifiers do not.
    columns = [column for column in zip(cells, *below) if is_word(column[0])]
    are_names = all(column[0] not in column[1:] for column in columns)
    if are_names and (is_series or any(len(set(column)) < len(column) - 1 for column in columns)):
        raise ValueError(f"{place}: cannot tell whether it names the columns or is data. Give header=True or False.")
    return False
