"""The loader of CSV files."""

import copy
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from mstrain import checks
from mstrain.data.cells import Cells
from mstrain.data.dataset import LABEL_NAMES
from mstrain.data.labels import key, listed
from mstrain.data.loader import Loader, agreed, element_count, example_shape, sole_input
from mstrain.data.rows import RowFormat, recorded_table
from mstrain.data.table import Table
from mstrain.files import PathLike

_FEWEST_SUMMED = 4


class CsvFile(Loader):
    """A table of numbers with a column of labels. The numbers are converted once, into a private temporary file.

    The delimiter, the header and the decimal mark are found; a file that leaves them in doubt is refused, as is a
    missing value. Columns are matched to those that the model was trained on by name, in any order and letter case.

    Args:
        label: The name of the column of labels, or its number from 1. By default the one that the model was trained
            on, else the one called "label", "class", "target" or "y", else the only column of text beside remarks.
        columns: The names of the features, in the model's order. By default all other columns, without those of
            text if that gives the model's count.
        classes: The class names in the order of the model's outputs.
        standardize: Scale each feature to mean 0 and deviation 1 over the rows that `fit` first trains on. The model
            keeps those scales for all other rows.
        header: Whether a row names the columns, for a file that starts with numbers such as years.
        decimal: "." or ",".
        encoding: The file's text encoding.
    """

    def __init__(
        self,
        path: PathLike,
        label: str | int | None = None,
        *,
        columns: Iterable[str] | None = None,
        classes: Iterable[Any] | None = None,
        standardize: bool | None = None,
        header: bool | None = None,
        decimal: str | None = None,
        encoding: str = "utf-8-sig",
    ) -> None:
        self._label = None if label is None else str(label)
        self._columns = None if columns is None else checks.texts("columns", columns)
        self._standardize = None if standardize is None else checks.flag("standardize", standardize)
        hints = LABEL_NAMES if label is None else [key(str(label))]
        self._table = Table(os.fspath(path), encoding, hints, None if header is None else checks.flag("header", header))
        self._cells = Cells(self._table, decimal)
        self._positions = {key(name): position for position, name in self._table.names.items()}
        super().__init__(os.fspath(path), None, classes)
        self._wants_labels = True
        self._label_at = self._guess_label() if label is None else self._find("label", str(label))
        self._features = tuple(at for at in self._choose_features(None) if columns or at not in self._table.remarks)
        self._format = RowFormat(self._source, bool(standardize))

    def __len__(self) -> int:
        return len(self._table)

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

    def fitted_to(self, indices: np.ndarray | None = None) -> Self:
        fitted = copy.copy(self)
        fitted._format = self._format.fitted_to(self._cells.numbers(self._features), indices)
        return fitted

    def _find(self, argument: str, name: str) -> int:
        names = self._table.names
        if key(name) in self._positions:
            return self._positions[key(name)]
        if argument == "label" and name.isdecimal() and int(name) - 1 in names:
            return int(name) - 1
        hint = checks.suggestion(name, names.values())
        raise ValueError(f"{argument}: {self._source} has no column {name!r}, only {listed(names.values())}.{hint}")

    def _guess_label(self) -> int | None:
        named = [self._positions[name] for name in LABEL_NAMES if name in self._positions]
        textual = list(self._table.text - self._table.remarks)
        # Beside "x", "y" is a coordinate.
        if "x" in self._positions and len(self._positions) > 2:
            named = [position for position in named if position != self._positions.get("y")]
        if named:
            return named[0]
        return textual[0] if len(textual) == 1 else None

    def _choose_features(self, recorded: tuple[str, ...] | None) -> tuple[int, ...]:
        agreed("columns", *(None if names is None else list(map(key, names)) for names in (self._columns, recorded)))
        names = self._columns or (recorded if self._table.has_header else None)
        if names is None:
            return tuple(position for position in self._table.names if position != self._label_at)
        features = tuple(self._find("columns" if self._columns else "the model's columns", name) for name in names)
        if self._label_at in features:
            if self._label is not None:
                raise ValueError(f"label: {self.label!r} is one of the features")
            self._label_at = None
        return features

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        recorded, spec = recorded_table(metadata), sole_input(inputs, "tables")
        shape = example_shape(spec)
        self._match_columns(recorded, element_count(shape))
        if shape != (None,) and element_count(shape) != len(self._features):
            hint = "Name the label column" if self._label_at is None else f"The label is {self.label!r}"
            if len(self._features) - (element_count(shape) or 0) > (1 if self._label_at is None else 0):
                hint += ". Choose the features with columns"
            raise ValueError(
                f"{self._source}: the model takes {checks.shape_text(shape)} features, "
                f"got {len(self._features)} columns: {listed(self.columns)}. {hint}."
            )
        self._format = RowFormat.for_model(self._source, spec, recorded, len(self._features), self._standardize)
        values = self._cells.numbers(self._features)
        self._format.check(values, metadata)
        above, last = values[:-1], values[-1]
        is_sum = len(above) >= _FEWEST_SUMMED and np.allclose(last, above.sum(axis=0), 1e-4)
        if is_sum and (last > above.max(axis=0)).any():
            raise ValueError(f"{self.place(len(above))}: it holds the sums of the rows above. Remove it.")

    def _match_columns(self, recorded: Mapping[str, Any], wanted: int | None) -> None:
        """Settle the label and the features for a model that takes `wanted` numbers."""
        # Without a header, a column's number means another column once the labels are left out.
        lacks_labels = not self._table.has_header and len(self._positions) == wanted
        if self._label is None and not lacks_labels:
            label_at = self._positions.get(key(str(recorded.get("label") or "")), self._label_at)
            if label_at != self._label_at:
                self._label_at, self._labels = label_at, None
        columns = checks.texts("columns", recorded["columns"]) if "columns" in recorded else None
        self._features = self._choose_features(columns)
        if self._columns is None and len(self._features) != wanted:
            numeric = tuple(position for position in self._features if position not in self._table.text)
            self._features = numeric if wanted in (None, len(numeric)) else self._features

    def _preprocessing(self) -> dict[str, Any]:
        table: dict[str, Any] = {"label": self.label}
        if self._table.has_header:
            table["columns"] = self.columns
        return {"table": table | self._format.metadata()}

    def _contents(self) -> Iterable[np.ndarray]:
        return [self._cells.numbers(self._features)]

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self._format.finish(self._cells.numbers(self._features)[indices])

    def place(self, index: int) -> str:
        return f"{self._source}, row {next(itertools.islice(self._table.rows(), index, None))[0]}"

    def _raw_labels(self) -> np.ndarray | None:
        is_unread = self._labels is None and self._wants_labels
        if is_unread and self._label_at is not None and (self._label or not self._cells.is_blank(self._label_at)):
            self._labels = self._cells.labels(self._label_at, self._names or ())
        return self._labels
