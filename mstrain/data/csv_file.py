"""The loader of CSV files."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self

import numpy as np

from mstrain import checks
from mstrain.data import mapping, numerals
from mstrain.data.loader import Loader, agreed, element_count, example_shape, is_whole, sole_input
from mstrain.data.table import Table, key
from mstrain.files import PathLike

_USUAL_LABELS = ("label", "labels", "class", "target", "y")
_TOTALS = ("total", "totals", "grand total", "sum")
_MOST_NUMBERS_AS_NAMES = 20
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_BLOCK_CELLS = 1 << 18


class CsvFile(Loader):
    """A table of numbers with a column of labels. The numbers are converted once, into a private temporary file.

    The delimiter, the header and the decimal mark are found; a file that leaves them in doubt is refused, as is a
    missing value. Columns are matched to those that the model was trained on by name, in any order and letter case.

    Args:
        label: The name of the column of labels, or its number from 1. By default the one that the model was trained
            on, else the one called "label", "class", "target" or "y", else the only column of text.
        columns: The names of the features, in the model's order. By default all other columns, without those of
            text if that gives the model's count.
        classes: The class names in the order of the model's outputs.
        standardize: Scale each feature to mean 0 and deviation 1. A trained model keeps its training file's scales.
        decimal: "." or ",".
        encoding: That of the file.
    """

    def __init__(
        self,
        path: PathLike,
        label: str | int | None = None,
        *,
        columns: Iterable[str] | None = None,
        classes: Iterable[Any] | None = None,
        standardize: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> None:
        self._label = None if label is None else str(label)
        self._columns = None if columns is None else checks.texts("columns", columns)
        self._standardize = None if standardize is None else checks.flag("standardize", standardize)
        self._table = Table(os.fspath(path), encoding, _USUAL_LABELS if label is None else [key(str(label))])
        self._positions = {key(name): position for position, name in self._table.names.items()}
        self._count = self._count_rows()
        if decimal is None:
            decimal = numerals.decimal_mark(self._marked_cells(), self._table.delimiter)
        self._decimal = checks.choice("decimal", decimal, (".", ","))
        super().__init__(os.fspath(path), None, classes)
        self._wants_labels = True
        self._label_at = self._guess_label() if label is None else self._find("label", str(label))
        self._features = self._choose_features(None)
        self._converted: dict[tuple[int, ...], np.ndarray] = {}
        self._scales: tuple[Any, Any] | None = None
        self._shape: tuple[int | None, ...] = (-1,)
        self._dtype: np.dtype = np.dtype(np.float32)

    def __len__(self) -> int:
        return self._count

    @property
    def label(self) -> str | None:
        """The name of the column of labels."""
        return None if self._label_at is None else self._table.names[self._label_at]

    @property
    def columns(self) -> list[str]:
        """The names of the features."""
        return [self._table.names[position] for position in self._features]

    def unlabelled(self) -> Self:
        bare = super().unlabelled()
        bare._wants_labels = False
        return bare

    def _count_rows(self) -> int:
        """The number of rows, but for a last one of totals."""
        count, totals = 0, []
        for count, (_, cells) in enumerate(self._table.rows(), 1):
            if cells[0].strip().rstrip(":").lower() in _TOTALS:
                totals.append(count)
        return count - (totals == [count])

    def _rows(self) -> Iterator[tuple[int, list[str]]]:
        return itertools.islice(self._table.rows(), self._count)

    def _marked_cells(self) -> Iterator[tuple[str, str]]:
        for number, cells in self._rows():
            if "." in (text := "".join(cells)) or "," in text:
                marked = (at for at in self._table.names if "." in cells[at] or "," in cells[at])
                yield from ((self._table.place(number, at), cells[at]) for at in marked)

    def _find(self, argument: str, name: str) -> int:
        names = self._table.names
        if key(name) in self._positions:
            return self._positions[key(name)]
        if argument == "label" and name.isdecimal() and int(name) - 1 in names:
            return int(name) - 1
        listed = ", ".join(map(repr, itertools.islice(names.values(), 30))) + ", ..." * (len(names) > 30)
        hint = checks.suggestion(name, names.values())
        raise ValueError(f"{argument}: {self._table.path} has no column {name!r}, only {listed}.{hint}")

    def _is_text(self, position: int) -> bool:
        return not any(numerals.is_number(cells[position]) for _, cells in self._table.sample if position < len(cells))

    def _guess_label(self) -> int | None:
        named = [self._positions[name] for name in _USUAL_LABELS if name in self._positions]
        wordy = list(filter(self._is_text, self._table.names))
        # Beside "x", "y" is a coordinate.
        if "x" in self._positions and len(self._positions) > 2:
            named = [position for position in named if position != self._positions.get("y")]
        return named[0] if named else wordy[0] if len(wordy) == 1 else None

    def _choose_features(self, recorded: tuple[str, ...] | None) -> tuple[int, ...]:
        agreed("columns", *(None if names is None else list(map(key, names)) for names in (self._columns, recorded)))
        names = self._columns or (recorded if self._table.has_header else None)
        if names is None:
            return tuple(position for position in self._table.names if position != self._label_at)
        features = tuple(self._find("columns", name) for name in names)
        if self._label_at in features:
            if self._label is not None:
                raise ValueError(f"label: {self.label!r} is one of the features")
            self._label_at = None
        return features

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        recorded = checks.instance("model.metadata['table']", metadata.get("table", {}), dict, "a dict")
        spec = sole_input(inputs, "tables")
        shape = example_shape(spec)
        if self._label is None:
            label_at = self._positions.get(key(str(recorded.get("label"))), self._label_at)
            if label_at != self._label_at:
                self._label_at, self._labels = label_at, None
        self._features = self._choose_features(
            checks.texts("columns", recorded["columns"]) if "columns" in recorded else None
        )
        if self._columns is None and element_count(shape) != len(self._features):
            numeric = tuple(position for position in self._features if not self._is_text(position))
            self._features = numeric if element_count(shape) == len(numeric) else self._features
        if shape != (None,) and element_count(shape) != len(self._features):
            hint = "Name the label column." if self._label_at is None else f"The label is {self.label!r}."
            raise ValueError(
                f"{self._source}: the model takes {shape} features, got {len(self._features)} columns. {hint}"
            )
        self._shape = (len(self._features),) if shape == (None,) else shape
        self._dtype = np.dtype(np.float32 if np.dtype(spec.dtype).kind == "f" else np.int64)
        self._standardize = agreed("standardize", self._standardize, "mean" in recorded if recorded else None)
        self._scales = (np.array(recorded["mean"]), np.array(recorded["std"])) if "mean" in recorded else None
        values = self._values()
        if self._dtype.kind == "i" and (self._standardize or not all(map(is_whole, _blocks(values)))):
            raise ValueError(f"{self._source}: input {spec.name!r} takes whole numbers, got fractions")

    def _preprocessing(self) -> dict[str, Any]:
        table: dict[str, Any] = {"label": self.label, **({"columns": self.columns} if self._table.has_header else {})}
        if self._standardize:
            table["mean"], table["std"] = (values.tolist() for values in self._moments())
        return {"table": table}

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        batch = self._values()[indices]
        if self._standardize:
            mean, std = self._moments()
            batch = (batch - mean) / std
        return batch.astype(self._dtype).reshape(len(batch), *self._shape)

    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        if self._scales is None:
            mean = self._values().mean(axis=0)
            std = np.sqrt(sum(np.square(block - mean).sum(axis=0) for block in _blocks(self._values())) / len(self))
            self._scales = mean, np.where(std > 1e-9 * abs(mean), std, 1.0)
        return self._scales

    def _values(self) -> np.ndarray:
        if self._features not in self._converted:
            rows = (self._convert(number, cells).tobytes() for number, cells in self._rows())
            self._converted[self._features] = mapping.spooled(rows, np.float64, (len(self), len(self._features)))
        return self._converted[self._features]

    def _convert(self, row: int, cells: list[str]) -> np.ndarray:
        texts = [cells[position] for position in self._features]
        joined = "\0".join(texts)
        if "_" not in joined and (self._decimal == "." or "." not in joined):
            try:
                values = np.array(texts if self._decimal == "." else joined.replace(",", ".").split("\0"), np.float64)
                if len(values) == len(texts) and (abs(values) <= _FLOAT32_MAX).all():
                    return values
            except ValueError:
                pass  # The slow way knows more spellings, and names the cell.
        return np.array([self._number(text, row, position) for text, position in zip(texts, self._features)])

    def _number(self, text: str, row: int, position: int) -> float:
        value = numerals.parse(text, self._decimal)
        if value is not None and abs(value) <= _FLOAT32_MAX:
            return value
        if numerals.is_missing(text):
            raise ValueError(
                f"{self._table.place(row, position)}: the value is missing. Fill it in, or remove the row."
            )
        mark = f" with {self._decimal!r} as its decimal mark" if value is None and numerals.is_number(text) else ""
        raise ValueError(f"{self._table.place(row, position)}: expected a finite number{mark}, got {text[:80]!r}")

    def _raw_labels(self) -> np.ndarray | None:
        if self._labels is None and self._wants_labels and self._label_at is not None:
            self._labels = self._read_labels(self._label_at)
        return self._labels

    def _read_labels(self, position: int) -> np.ndarray | None:
        distinct: dict[str, tuple[int, int]] = {}
        codes = np.fromiter(
            (distinct.setdefault(cells[position].strip(), (len(distinct), row))[0] for row, cells in self._rows()),
            np.int32,
        )
        if list(distinct) == [""] and self._label is None:
            return None
        known = self._names or ()
        present = [text for text in distinct if not numerals.is_missing(text)]
        numbers = sum(map(numerals.is_number, present))
        if numbers == len(present) or numbers > max(_MOST_NUMBERS_AS_NAMES, len(present) / 2):
            values = np.array([self._number(text, row, position) for text, (_, row) in distinct.items()])
            return values.astype(np.int64 if is_whole(values) and abs(values).max() < 2**31 else np.float32)[codes]
        spellings: dict[str, str] = {}
        for text, (_, row) in distinct.items():
            place = self._table.place(row, position)
            if numerals.is_missing(text) and text not in known:
                raise ValueError(f"{place}: the label is missing ({text!r})")
            # "a" and "A" are plausible classes; "cat" and "Cat" are more likely a slip.
            other = spellings.setdefault(key(text).rstrip(".\0") if len(text) > 2 else text, text)
            if other != text and not (text in known and other in known):
                raise ValueError(f"{place}: {text!r} is nearly {other!r}. Spell them alike, or name both in classes.")
        return np.array(list(distinct), object)[codes]


def _blocks(values: np.ndarray) -> Iterator[np.ndarray]:
    rows = max(1, _BLOCK_CELLS // max(1, values.shape[1]))
    return (values[start : start + rows] for start in range(0, len(values), rows))
