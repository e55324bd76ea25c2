"""The loader of CSV files."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import numpy as np

from mstrain import checks
from mstrain.data.cells import CsvCells
from mstrain.data.columns import Columns
from mstrain.data.labels import listed
from mstrain.data.loader import Loader, element_count, example_shape, sole_input
from mstrain.data.rows import RowFormat, recorded_table
from mstrain.data.scales import Sample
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
        self._standardize = None if standardize is None else checks.flag("standardize", standardize)
        self._cells = CsvCells(os.fspath(path), label, header=header, decimal=decimal, encoding=encoding)
        super().__init__(os.fspath(path), None, classes)
        self._wants_labels = True
        self._columns = Columns(self._cells, label, columns)
        self._format = RowFormat(self._source, bool(standardize))

    def __len__(self) -> int:
        return len(self._cells)

    @property
    def label(self) -> str | None:
        """The name of the column of labels."""
        return self._columns.label

    @property
    def columns(self) -> list[str]:
        """The names of the features."""
        return self._columns.names

    @property
    def _values(self) -> np.ndarray:
        return self._cells.numbers(self._columns.features)

    def unlabelled(self) -> Self:
        bare = super().unlabelled()
        bare._wants_labels = False
        return bare

    def scaled_rows(self, indices: np.ndarray | None) -> Sample | None:
        return (self._values, indices) if self._format.standardize else None

    def fitted_to(self, indices: np.ndarray | None = None) -> Self:
        fitted = copy.copy(self)
        fitted._format = self._format.fitted_to(self.scaled_rows(indices))
        return fitted

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        recorded, spec = recorded_table(metadata), sole_input(inputs, "tables")
        shape, label = example_shape(spec), self.label
        self._columns = self._columns.matched(recorded, element_count(shape))
        if self.label != label:
            self._labels = None
        width = len(self._columns.features)
        if shape != (None,) and element_count(shape) != width:
            hint = "Name the label column" if self.label is None else f"The label is {self.label!r}"
            if width - (element_count(shape) or 0) > (1 if self.label is None else 0):
                hint += ". Choose the features with columns"
            raise ValueError(
                f"{self._source}: the model takes {checks.shape_text(shape)} features, "
                f"got {width} columns: {listed(self.columns)}. {hint}."
            )
        self._format = RowFormat.for_model(self._source, spec, recorded, width, self._standardize)
        self._format.check(self._values, metadata)
        above, last = self._values[:-1], self._values[-1]
        is_sum = len(above) >= _FEWEST_SUMMED and np.allclose(last, above.sum(axis=0), 1e-4)
        if is_sum and (last > above.max(axis=0)).any():
            raise ValueError(f"{self.place(len(above))}: it holds the sums of the rows above. Remove it.")

    def _preprocessing(self) -> dict[str, Any]:
        return {"table": self._columns.metadata() | self._format.metadata()}

    def _contents(self) -> Iterable[np.ndarray]:
        return [self._values]

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        return self._format.finish(self._values[indices])

    def place(self, index: int) -> str:
        return self._cells.place(index)

    def _raw_labels(self) -> np.ndarray | None:
        label_at = self._columns.label_at
        if self._labels is None and self._wants_labels and label_at is not None and self._columns.has_labels():
            self._labels = self._cells.labels(label_at, self._names or ())
        return self._labels
