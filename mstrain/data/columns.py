"""Which of a table's columns holds the labels, and which are the features."""

import copy
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Literal, Self

from mstrain import checks
from mstrain.data.cells import Cells
from mstrain.data.dataset import LABEL_NAMES
from mstrain.data.labels import key, listed
from mstrain.data.loader import agreed


def find_column(cells: Cells, argument: str, name: str) -> int:
    """The position of the column that an option names. Outside lists of features, its number from 1 will do."""
    positions = {key(own): position for position, own in cells.names.items()}
    if key(name) in positions:
        return positions[key(name)]
    if not argument.endswith("columns") and name.isdecimal() and int(name) - 1 in cells.names:
        return int(name) - 1
    hint = checks.suggestion(name, cells.names.values())
    raise ValueError(f"{argument}: {cells.source} has no column {name!r}, only {listed(cells.names.values())}.{hint}")


class Columns:
    """A choice of label and features, by the user's options, else by a model's record, else by their names.

    Args:
        label: False says that there is none.
        unused: Columns that are neither, unless they are named.
        label_may_be_feature: As it is in a forecast, which learns from the label's past.

    Attributes:
        label_at: The position of the label.
        features: The positions of the features, in the model's order.
        is_label_named: Whether the user gave the label, or said that there is none.
    """

    def __init__(
        self,
        cells: Cells,
        label: str | int | Literal[False] | None,
        columns: Iterable[str] | None,
        *,
        unused: Collection[int] = (),
        label_may_be_feature: bool = False,
    ) -> None:
        self._cells, self._label_may_be_feature = cells, label_may_be_feature
        self._asked = None if columns is None else checks.texts("columns", columns)
        self._positions = {key(name): position for position, name in cells.names.items() if position not in unused}
        self.is_label_named = label is not None
        self.label_at = self._guess_label() if label is None else None
        if label is not None and label is not False:
            self.label_at = find_column(cells, "label", str(label))
        self.features = tuple(at for at in self._choose_features(None) if self._asked or at not in cells.remarks)

    @property
    def label(self) -> str | None:
        return None if self.label_at is None else self._cells.names[self.label_at]

    @property
    def has_text_labels(self) -> bool:
        return self.label_at in self._cells.text

    @property
    def names(self) -> list[str]:
        """The names of the features."""
        return [self._cells.names[position] for position in self.features]

    def metadata(self) -> dict[str, Any]:
        return {"label": self.label} | ({"columns": self.names} if self._cells.has_header else {})

    def has_labels(self) -> bool:
        """A column of labels that nobody named may be blank, as in a file that is to be answered."""
        return self.label_at is not None and (self.is_label_named or not self._cells.is_blank(self.label_at))

    def matched(self, recorded: Mapping[str, Any], wanted: int | None) -> Self:
        """The choice for a model that takes `wanted` features and has the `recorded` table."""
        chosen = copy.copy(self)
        # Without a header, a column's number means another column once the labels are left out.
        lacks_labels = not self._cells.has_header and len(self._positions) == wanted
        if not self.is_label_named and (self._label_may_be_feature or not lacks_labels):
            chosen.label_at = self._positions.get(key(str(recorded.get("label") or "")), self.label_at)
        names = checks.texts("columns", recorded["columns"]) if "columns" in recorded else None
        chosen.features = chosen._choose_features(names)
        if self._asked is None and len(chosen.features) != wanted:
            numeric = tuple(position for position in chosen.features if position not in self._cells.text)
            others = tuple(position for position in numeric if position != chosen.label_at)
            fitting = (each for each in (numeric, others) if wanted in (None, len(each)))
            chosen.features = next(fitting, chosen.features)
        return chosen

    def for_forecast(self) -> Self:
        """This choice, for a label that may be a feature."""
        chosen = copy.copy(self)
        chosen._label_may_be_feature = True
        return chosen

    def _guess_label(self) -> int | None:
        named = [self._positions[name] for name in LABEL_NAMES if name in self._positions]
        textual = list((self._cells.text - self._cells.remarks) & set(self._positions.values()))
        # Beside "x", "y" is a coordinate.
        if "x" in self._positions and len(self._positions) > 2:
            named = [position for position in named if position != self._positions.get("y")]
        if named:
            return named[0]
        return textual[0] if len(textual) == 1 else None

    def _choose_features(self, recorded: tuple[str, ...] | None) -> tuple[int, ...]:
        agreed("columns", *(None if names is None else list(map(key, names)) for names in (self._asked, recorded)))
        names = self._asked or (recorded if self._cells.has_header else None)
        if names is None:
            left_out = None if self._label_may_be_feature else self.label_at
            return tuple(position for position in self._positions.values() if position != left_out)
        argument = "columns" if self._asked else "the model's columns"
        features = tuple(find_column(self._cells, argument, name) for name in names)
        if self.label_at in features and not self._label_may_be_feature:
            if self.is_label_named:
                raise ValueError(f"label: {self.label!r} is one of the features")
            self.label_at = None
        return features
