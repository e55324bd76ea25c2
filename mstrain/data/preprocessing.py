"""A model's recorded preprocessing, for arrays and frames in memory."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

import numpy as np

from mstrain import checks
from mstrain.data.array_files import ArrayLoader
from mstrain.data.dataset import Dataset, is_frame
from mstrain.data.frames import column_names
from mstrain.data.labels import class_numbers, key, listed, place_in_y, recorded_names, sorted_names
from mstrain.data.loader import element_count, example_shape
from mstrain.data.pixels import normalization_of, refuse_unscaled_pixels
from mstrain.data.ragged import differs_in_length
from mstrain.data.rows import RowFormat, recorded_table, scaling_error
from mstrain.passes.quantization.interface import QuantizedSpec, holds_levels


@dataclass(frozen=True, eq=False)
class Rows:
    """An array, a frame or a stream of batches, and whether its columns are to be standardised.

    Example:
        >>> model.fit(Rows(x, standardize=True), y)  # the model keeps the scales
        >>> model.predict(Rows(new_x, standardize=True))

    Args:
        standardize: True applies the model's scales, which its first `fit` takes from the rows that train.
            False takes the values as they are, as when they are scaled already.
    """

    x: Any
    _: KW_ONLY
    standardize: bool

    def __post_init__(self) -> None:
        checks.flag("standardize", self.standardize)
        if isinstance(self.x, Dataset | Rows):
            raise TypeError(f"x: expected an array, a frame or a stream, got {self.x!r}, which has its own options")


class PreprocessedData(NamedTuple):
    """Examples and labels for a model.

    Attributes:
        x: A bound loader without labels if the examples need preprocessing, else the values themselves.
        metadata: The column and class names that a model trained on them carries.
    """

    x: Any
    y: Any
    metadata: dict[str, Any]


def records_preprocessing(metadata: Mapping[str, Any]) -> bool:
    """If not, a `Preprocessor` leaves a plain array as it is, unless the input is quantised."""
    return "table" in metadata or "image" in metadata


class Preprocessor:
    """Prepares the data of one call for a model. Over a stream, the first batch settles whether rows are scaled.

    Attributes:
        data: The `x` of the call, without its `Rows`.
    """

    def __init__(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any], x: Any = None) -> None:
        self.data = x.x if isinstance(x, Rows) else x
        self._standardize: bool | None = x.standardize if isinstance(x, Rows) else None
        self._inputs, self._metadata = inputs, metadata
        self._table = recorded_table(metadata)

    def examples(self, x: Any) -> Any:
        """`x` for the model, or a bound loader of it. Labels among a frame's columns are passed over."""
        return self._prepared(x)[0]

    def whole(self, y: Any) -> PreprocessedData:
        """All of `data`, with the labels `y` or those among a frame's columns."""
        x, found = self._prepared(self.data)
        y, names = self._labels(self.data, y)
        return PreprocessedData(x, y, found if names is None else found | {"classes": list(names)})

    def batch_inputs(self, x: Any) -> Any:
        """The model's input for one batch."""
        examples = self.examples(x)
        return examples.take(np.arange(len(examples)))[0] if isinstance(examples, ArrayLoader) else examples

    def batch(self, x: Any, y: Any) -> tuple[Any, Any]:
        """One batch and its labels. Text labels need recorded classes, since a batch may lack some class."""
        y, names = self._labels(x.x if isinstance(x, Rows) else x, y)
        if names and self._metadata.get("classes") is None:
            raise ValueError("y: a batch's labels are text. Set model.metadata['classes'] to the name of each output.")
        return self.batch_inputs(x), y

    def _prepared(self, x: Any) -> tuple[Any, dict[str, Any]]:
        """The examples, and the metadata that names their columns."""
        x, standardize = (x.x, x.standardize) if isinstance(x, Rows) else (x, self._standardize)
        if len(self._inputs) != 1:
            if standardize:
                raise ValueError(f"standardize: expected a model with one input, but this one has {len(self._inputs)}")
            return x, {}
        x = _sole(x, self._inputs[0].name)
        if not is_frame(x):
            return self._values(x, standardize, from_frame=False), {}
        values, columns = self._features(x)
        # In a table, small integers are neither pixels nor sound.
        if values.dtype.kind != "f" and np.dtype(self._inputs[0].dtype).kind == "f":
            values = values.astype(np.float64)
        found = {"table": self._table | {"columns": columns}} if columns else {}
        return self._values(values, standardize, from_frame=True), found

    def _labels(self, x: Any, y: Any) -> tuple[Any, tuple[str, ...] | None]:
        """The labels as the model gets them, and the names of the classes if the labels are names."""
        is_column = y is None and is_frame(x)
        y = self._label_column(x) if is_column else y
        if (text := _as_text(y)) is not None:
            names = recorded_names(self._metadata) or sorted_names(text)
            return class_numbers(text, names, place_in_y), names
        # Numbers in `y` are class numbers. Those in a table may be the classes' names.
        if is_column and y is not None and (recorded := recorded_names(self._metadata)):
            return class_numbers(checks.numeric("y", y), recorded, place_in_y), None
        return y, None

    def _label_column(self, frame: Any) -> Any:
        """The frame's column of labels, if it has the one that the model was trained on."""
        if self._table.get("label") is None or "columns" not in self._table:
            return None
        name = {key(str(name)): name for name in column_names(frame)}.get(key(str(self._table["label"])))
        return None if name is None else frame[name]

    def _features(self, frame: Any) -> tuple[np.ndarray, list[str] | None]:
        """A frame's numbers in the model's order, and their columns' names if they have any."""
        names = column_names(frame)
        recorded = checks.texts("columns", self._table.get("columns", ()))
        by_key = {key(str(name)): name for name in names}
        is_named = any(isinstance(name, str) for name in names)
        if recorded and (is_named or all(key(name) in by_key for name in recorded)):
            return _stacked(frame, _matched(recorded, names)), list(recorded)
        if is_named and len(by_key) == len(names):
            return _stacked(frame, names), list(map(str, names))
        return checks.numeric("x", frame), None

    def _values(self, x: Any, standardize: bool | None, *, from_frame: bool) -> Any:
        spec = self._inputs[0]
        if isinstance(x, np.ndarray) and holds_levels(spec, x) and not standardize:
            return x
        takes_images = "image" in self._metadata or _is_scaled_for_pixels(spec)
        if not (standardize or self._table or takes_images) or isinstance(x, Mapping | tuple):
            return x
        if differs_in_length(x) and not standardize and "mean" not in self._table:
            return x
        x = checks.numeric(f"input {spec.name!r}", x)
        if not x.ndim or not x.size:
            return x
        if takes_images and "mean" not in self._table and np.dtype(spec.dtype).kind == "f":
            # An array of fewer axes may be one image that lacks its batch axis.
            if x.dtype == np.uint8 and x.ndim == len(spec.shape):
                return ArrayLoader("x", {"x": x}).bind(self._inputs, self._metadata)
            refuse_unscaled_pixels("x", x, self._metadata)
        shape, width = example_shape(spec), math.prod(x.shape[1:])
        if x.ndim not in (2, len(spec.shape)) or (shape != (None,) and element_count(shape) != width):
            return x  # to be refused for its shape
        if standardize is None and "mean" in self._table:
            standardize = self._standardize = self._is_raw(x, from_frame)
        if standardize:
            return ArrayLoader("x", {"x": x}, standardize=True).bind(self._inputs, self._metadata)
        if from_frame and "shape" in self._table:
            return RowFormat.for_model("x", spec, {"shape": self._table["shape"]}, width, None).finish(x)
        return x

    def _is_raw(self, x: np.ndarray, from_frame: bool) -> bool:
        """A frame counts as unscaled and an array as standardised. Values that do not confirm this are refused."""
        is_unscaled = RowFormat.for_model("x", self._inputs[0], self._table, x[0].size, None).is_unscaled(x)
        if is_unscaled != from_frame:
            raise scaling_error("x", is_unscaled, "mstrain.data.Rows(x, standardize={})")
        return from_frame


def _is_scaled_for_pixels(spec: Any) -> bool:
    """Whether an input is a quantised image whose range shows its normalisation."""
    if not isinstance(spec, QuantizedSpec) or len(spec.shape) != 4 or spec.grid.dtype == np.uint8:
        return False
    channels = [count for count in (1, 3) if count in (spec.shape[1], spec.shape[3])]
    return len(channels) == 1 and normalization_of(spec.grid, channels[0]) is not None


def _sole(x: Any, name: str) -> Any:
    """The values for a model's only input, also from a tuple or a dict of one."""
    if isinstance(x, tuple) and len(x) == 1:
        return x[0]
    return x[name] if isinstance(x, Mapping) and list(x) == [name] else x


def _matched(recorded: Sequence[str], names: list[Any]) -> list[Any]:
    """The frame's name for each of the model's columns."""
    spellings: dict[str, list[Any]] = {}
    for name in names:
        spellings.setdefault(key(str(name)), []).append(name)
    if missing := [name for name in recorded if key(name) not in spellings]:
        raise ValueError(
            f"x: the model was trained on the columns {listed(missing)}, which the frame lacks. "
            f"It has {listed(list(map(str, names)))}."
        )
    for name in recorded:
        if len(spellings[key(name)]) > 1:
            raise ValueError(f"x: {len(spellings[key(name)])} columns are called {name!r}")
    return [spellings[key(name)][0] for name in recorded]


def _stacked(frame: Any, names: list[Any]) -> np.ndarray:
    return np.stack([checks.numeric(f"x, column {name!r}", frame[name]) for name in names], axis=1)


def _as_text(y: Any) -> np.ndarray | None:
    """The labels as an array, if they are class names."""
    if isinstance(y, list):
        return np.array(y, object) if y and isinstance(y[0], str | bytes) else None
    if not hasattr(y, "__array__"):
        return None
    labels = np.asarray(y)
    is_text = labels.dtype.kind in "OSUT" and labels.size and isinstance(labels.flat[0], str | bytes)
    return labels.astype(object) if is_text else None
