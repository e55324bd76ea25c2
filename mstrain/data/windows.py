"""The loader of windows over a series in time."""

import copy
import math
import os
from collections.abc import Callable, Iterable, Mapping
from itertools import pairwise
from typing import Any, Literal, Self

import numpy as np

from mstrain import checks
from mstrain.data import digests
from mstrain.data.cells import Cells, CsvCells
from mstrain.data.columns import Columns, find_column
from mstrain.data.dataset import ModelOutput
from mstrain.data.frames import FrameCells
from mstrain.data.labels import class_numbers, listed
from mstrain.data.loader import Loader, element_count, example_shape, sole_input
from mstrain.data.rows import RowFormat, recorded_table
from mstrain.data.scales import Sample, Scales
from mstrain.data.timeline import clocks, named_clock, timeline
from mstrain.data.window_cuts import Cuts, WindowShape, arrangements
from mstrain.data.window_tasks import TaskChooser
from mstrain.graph import TensorSpec
from mstrain.graph.enums import Layout

_MOST_STRATA = 32
"""Whole-numbered labels with more values than this are quantities, for the purpose of a split."""


class Windows(Loader):
    """Runs of `length` rows of a table in time order. The rows are held once, and each batch is cut from them.

    With a `horizon`, `y` is the rows that follow a window. Without one, it is the label of the window's last row, or
    else the window itself. `validation_split` holds out the latest windows, and trains on none that shares a row.

    Example:
        >>> model.fit(Windows("wrist.csv", 128, stride=32, label="activity"), validation_split=0.2)
        >>> forecaster.fit(Windows("meter.csv", 48, horizon=6, standardize=True))

    Args:
        table: A CSV file, a data frame, or an array with a row for each step.
        stride: The number of rows from one window's start to the next one's.
        horizon: The number of rows to forecast.
        label: A column as for `CsvFile`, an array with a label for each row, or False for none. With a `horizon`, the
            column or the list of columns to forecast; by default all the features.
        columns: The names of the features, in the model's order. By default the other columns of numbers.
        time: The column that orders the rows, by default found by its name or its values. False checks no order.
        group: A column that tells recordings apart, such as a person or a machine. No window spans two.
        gaps: "split" lets no window span a gap in time, as the default does with a warning. "ignore" lets them.
        layout: "channels_first" or "channels_last", for a model whose input's shape does not tell.
        classes: The class names in the order of the model's outputs.
        standardize: As for `CsvFile`. A feature that is forecast or reconstructed is scaled in `y` too.
        **options: `header`, `decimal` and `encoding`, as for `CsvFile`.
    """

    is_prefetched = False

    def __init__(
        self,
        table: Any,
        length: int,
        *,
        stride: int = 1,
        horizon: int = 0,
        label: Any = None,
        columns: Iterable[str] | None = None,
        time: str | int | Literal[False] | None = None,
        group: str | int | None = None,
        gaps: str | None = None,
        layout: str | None = None,
        classes: Iterable[Any] | None = None,
        standardize: bool | None = None,
        **options: Any,
    ) -> None:
        self.length = checks.integer("length", length, minimum=1)
        self.stride = checks.integer("stride", stride, minimum=1)
        self.horizon = checks.integer("horizon", horizon, minimum=0)
        self._layout = None if layout is None else checks.member("layout", layout, Layout)
        self._standardize = None if standardize is None else checks.flag("standardize", standardize)
        gaps = None if gaps is None else checks.choice("gaps", gaps, ("split", "ignore"))
        is_series = self.horizon > 0 and not np.ndim(label)
        cells, label, self._targets = _opened(table, label, self.horizon, options)
        super().__init__(cells.source, None, classes)
        self._cells, self._wants_labels, self._recorded = cells, True, dict[str, Any]()

        columns = None if columns is None else checks.texts("columns", columns)
        groups = [] if group is None else [find_column(cells, "group", str(group))]
        named = [find_column(cells, "columns", name) for name in columns or ()]
        named += [] if label is None or label is False else [find_column(cells, "label", str(label))]
        found = clocks(cells, {*named, *self._targets, *groups})
        ordering = found if time is None else {}
        if time is not None and time is not False:
            ordering = named_clock(cells, find_column(cells, "time", str(time)))
        self._timeline = timeline(cells, ordering, groups[0] if groups else None, gaps)
        self._starts = self._find_starts()

        self._unused = {*found, *ordering, *groups}
        self._chosen = Columns(cells, label, columns, unused=self._unused, label_may_be_feature=is_series)
        # A lone series is the feature, whatever its name.
        if not self._chosen.matched({}, None).features and not self._chosen.has_text_labels:
            self._chosen = Columns(cells, False, columns, unused=self._unused)
        self._use(self._chosen.matched({}, None))
        self._format = RowFormat(self._source, bool(standardize))
        sizes, is_first = (self.length, len(self._columns.features)), self._layout == Layout.CHANNELS_FIRST
        self._arrangement = WindowShape(sizes[::-1] if is_first else sizes, is_first)
        self._task = self._tasks.usual()

    def __len__(self) -> int:
        return len(self._starts)

    @property
    def label(self) -> str | None:
        """The name of the column of labels, or of the one that is forecast."""
        return self._columns.label if self._task.columns in (None, (self._columns.label_at,)) else None

    @property
    def columns(self) -> list[str]:
        """The names of the features."""
        return self._columns.names

    @property
    def task(self) -> str:
        """What `y` is: "labels", "forecast" or "reconstruction"."""
        if self._task.columns is None:
            return "labels"
        return "forecast" if self.horizon else "reconstruction"

    @property
    def rows(self) -> np.ndarray:
        """The position in the table, from 0, of each window's latest row."""
        return self._timeline.rows(self._starts + self.length - 1)

    def place(self, index: int) -> str:
        return self._cells.place(int(self._timeline.rows(self._starts[index] + self._task.steps[-1])))

    def _find_starts(self) -> np.ndarray:
        edges, span = self._timeline.edges, self.length + self.horizon
        if (longest := np.diff(edges).max()) < span:
            found = (
                f"it has {longest}"
                if len(edges) == 2
                else f"its longest run without a gap or a new group has {longest}"
            )
            raise ValueError(f"{self._source}: a window and its horizon need {span} rows, and {found}")
        return np.concatenate([np.arange(start, end - span + 1, self.stride) for start, end in pairwise(edges)])

    def _use(self, columns: Columns) -> None:
        if not columns.features:
            raise ValueError(f"{self._source}: found no column of numbers beside the time and the label")
        self._columns, self._labels = columns, None

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        recorded, spec = recorded_table(metadata), sole_input(inputs, "windows")
        self._recorded = _recorded_window(metadata)
        declared = example_shape(spec)
        # Windows without a horizon give a forecaster the latest rows, so that it looks beyond the table's end.
        chosen = self._chosen.for_forecast() if self._recorded.get("horizon") else self._chosen
        self._use(chosen.matched(recorded, _channels(declared, self.length)))
        width = len(self._columns.features)
        self._arrangement = self._input_arrangement(declared, width)
        scales = {name: value for name, value in recorded.items() if name not in ("window", "shape")}
        row = TensorSpec(spec.name, (None, width), spec.dtype)
        self._format = RowFormat.for_model(self._source, row, scales, width, self._standardize)
        self._format.check(self._cells.numbers(self._columns.features), {})
        if self.horizon and not self._chosen.is_label_named:
            names = checks.texts("targets", self._recorded.get("targets", ()))
            self._targets = tuple(find_column(self._cells, "the model's columns", name) for name in names)
        self._task = self._tasks.usual()

    def _input_arrangement(self, declared: tuple[int | None, ...], width: int) -> WindowShape:
        found = arrangements(declared, self.length, width)
        if not found:
            unused = [name for position, name in self._cells.names.items() if position in self._unused]
            raise ValueError(
                f"{self._source}: the model takes {checks.shape_text(declared)}, which {self.length} rows of the {width} "
                f"columns {listed(self.columns)} do not fill. Change length, or choose the features with columns."
                + (f" The time and the group are none: {listed(unused)}." if unused else "")
            )
        is_flat = all(element_count(declared) in each.shape for each in found)
        # A flat input takes one row after another, as reshaping a window would give.
        layout = self._layout or self._recorded.get("layout") or (Layout.CHANNELS_LAST if is_flat else None)
        fitting = [each for each in found if layout and each.channels_first == (layout == Layout.CHANNELS_FIRST)]
        if len(found) == 1 and (fitting or not self._layout or 1 in (width, self.length)):
            return found[0]
        if len(fitting) == 1:
            return fitting[0]
        if len(found) == 1:
            raise ValueError(f"layout: an input of shape {checks.shape_text(declared)} is not {self._layout}")
        raise ValueError(
            f"{self._source}: cannot tell which axis of {checks.shape_text(declared)} is time. "
            "Give layout='channels_last' if it comes first, or layout='channels_first'."
        )

    @property
    def _tasks(self) -> TaskChooser:
        sizes, recorded = (self.length, self.horizon), self._recorded.get("task")
        return TaskChooser(self._source, self._columns, self._targets, *sizes, self._arrangement, recorded)

    def aimed_at(self, output: Callable[[tuple[int, ...]], ModelOutput]) -> Self:
        aimed = copy.copy(self)
        aimed._task, aimed._y = self._tasks.for_output(output(self._arrangement.shape)), None
        return aimed

    def _raw_labels(self) -> np.ndarray | None:
        """The label of each row, rather than of each window."""
        if self._task.columns is not None or self._columns.label_at is None or not self._wants_labels:
            return None
        if self._labels is None:
            self._labels = self._cells.labels(self._columns.label_at, self._names or ())
        return self._labels

    @property
    def labels(self) -> Any:
        """The `y` of each window. Where that has several values, they are cut when they are read."""
        if self._y is None and self._wants_labels:
            columns, steps, arrangement = self._task
            values, form = self._raw_labels(), None
            if values is None:
                values, form = self._cells.numbers(columns or ()), self._y_format()
            elif names := self._class_names():
                values = class_numbers(values, names, self._cells.place)
            cuts = Cuts(values, self._timeline, self._starts, np.array(steps), arrangement, form)
            self._y = cuts if arrangement.shape else cuts[:]  # type: ignore[assignment]
        return self._y

    def _class_names(self) -> tuple[str, ...] | None:
        # A file that a classifier is to answer has no labels.
        is_for_classes = self.task == "labels" or (self._recorded.get("task") == "labels" and not self._wants_labels)
        return super()._class_names() if is_for_classes else None

    def _y_format(self) -> RowFormat:
        """A column of `y` is scaled if it is also a feature, so that the model sees it on one scale."""
        features, scales = self._columns.features, self._format.scales
        if scales:
            places = [features.index(at) if at in features else len(features) for at in self._task.columns or ()]
            scales = Scales(np.append(scales.mean, [0])[places], np.append(scales.std, [1])[places])
        return RowFormat(self._source, scales=scales)

    @staticmethod
    def in_table_units(predictions: Any, model: Any) -> np.ndarray:
        """What `model` forecast or reconstructed, with the scaling of `standardize` undone."""
        predictions = checks.numeric("predictions", predictions)
        if not (output := _recorded_window(model.metadata).get("output")):
            return predictions
        steps, rest = divmod(math.prod(predictions.shape[1:]), len(output["mean"]))
        if rest or not predictions.ndim:
            raise ValueError(f"predictions: expected a batch of the model's outputs, got shape {predictions.shape}")
        scales = Scales.recorded(output, len(output["mean"])).over(steps, output["layout"] == Layout.CHANNELS_FIRST)
        mean, std = (part.reshape(predictions.shape[1:]) for part in scales)
        return (predictions * std + mean).astype(np.float32)

    def unlabelled(self) -> Self:
        bare = super().unlabelled()
        bare._wants_labels = False
        return bare

    def holding_out(self, share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        strata = self._strata()
        latest = (np.flatnonzero(strata == stratum) for stratum in np.unique(strata))
        held_out = np.sort(np.concatenate([each[len(each) - round(len(each) * share) :] for each in latest]))
        span = self.length + self.horizon
        nearby = self._starts[held_out].searchsorted([self._starts - span + 1, self._starts + span])
        return np.flatnonzero(nearby[0] == nearby[1]), held_out

    def carrying_order(self, batch_size: int) -> np.ndarray:
        """The series is cut into one stretch for each row of a batch."""
        if self.stride != self.length:
            raise ValueError(
                f"stride: with carry, each window must start where the last one ended. Give stride={self.length}."
            )
        if len(self._timeline.edges) > 2:
            raise ValueError(
                f"{self._source}: a carried state would cross a gap or reach another group. "
                "Fit on each recording in turn, or give gaps='ignore'."
            )
        stretches = np.array_split(np.arange(len(self)), batch_size)
        return np.argsort(np.concatenate([np.arange(len(stretch)) for stretch in stretches]), kind="stable")

    def _strata(self) -> np.ndarray:
        """What each gives its own latest windows to a split. Classes are often recorded one after another."""
        if self.task == "labels" and self.classes is not None:
            last = np.asarray(self._raw_labels())[self._timeline.rows(self._starts + self._task.steps[-1])]
            classes, numbers = np.unique(last, return_inverse=True)
            if self._class_names() or len(classes) <= _MOST_STRATA:
                return numbers
        return np.zeros(len(self)) if self._timeline.groups is None else self._timeline.groups[self._starts]

    def scaled_rows(self, indices: np.ndarray | None) -> Sample | None:
        if not self._format.standardize:
            return None
        starts, count = self._starts if indices is None else self._starts[indices], len(self._cells) + 1
        depth = np.bincount(starts, minlength=count) - np.bincount(starts + self.length + self.horizon, minlength=count)
        return self._cells.numbers(self._columns.features), self._timeline.rows(np.flatnonzero(depth.cumsum()))

    def fitted_to(self, indices: np.ndarray | None = None) -> Self:
        fitted = copy.copy(self)
        fitted._format, fitted._y = self._format.fitted_to(self.scaled_rows(indices)), None
        return fitted

    def _preprocessing(self) -> dict[str, Any]:
        window: dict[str, Any] = {"length": self.length, "stride": self.stride, "horizon": self.horizon}
        window |= {"layout": self._arrangement.layout, "task": self.task}
        if self._task.columns is not None and (scales := self._y_format().scales):
            window["output"] = scales.metadata() | {"layout": self._task.arrangement.layout}
        if self._targets:
            window["targets"] = [self._cells.names[position] for position in self._targets]
        return {"table": self._columns.metadata() | {"label": self.label, "window": window} | self._format.metadata()}

    def _contents(self) -> Iterable[np.ndarray]:
        answers = self._raw_labels() if self._task.columns is None else self._cells.numbers(self._task.columns)
        if answers is not None and answers.dtype.hasobject:
            answers = class_numbers(answers, self._class_names() or (), self._cells.place)
        rows = self._timeline.rows(np.arange(len(self._cells)))
        return [
            self._cells.numbers(self._columns.features),
            rows,
            self._starts,
            *([] if answers is None else [answers]),
        ]

    def digest(self) -> str:
        return digests.of_arrays(self._contents())

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        values, steps = self._cells.numbers(self._columns.features), np.arange(self.length)
        return Cuts(values, self._timeline, self._starts, steps, self._arrangement, self._format).rows(indices)


def _opened(table: Any, label: Any, horizon: int, options: Mapping[str, Any]) -> tuple[Cells, Any, tuple[int, ...]]:
    """The table's cells, the `label` as one of its columns, and the columns to forecast if it names several."""
    is_file = isinstance(table, str | os.PathLike)
    is_names = isinstance(label, list | tuple) and horizon > 0 and (is_file or len(label) != len(table))
    is_values = not is_names and np.ndim(label) > 0
    cells: Cells
    if is_file:
        if is_values:
            raise ValueError(f"label: expected the name of a column of {os.fspath(table)}, got {len(label)} values")
        cells = CsvCells(os.fspath(table), label[0] if is_names else label or None, **options)
    elif options:
        raise TypeError(f"{next(iter(options))}: it is no option of windows over a frame or an array")
    else:
        cells = FrameCells(table, label if is_values else None)
    if is_names:
        return cells, False, tuple(find_column(cells, "label", str(name)) for name in label)
    return cells, len(cells.names) if is_values else label, ()


def _recorded_window(metadata: Mapping[str, Any]) -> dict[str, Any]:
    window = recorded_table(metadata).get("window", {})
    return checks.instance("model.metadata['table']['window']", window, dict, "a dict")


def _channels(declared: tuple[int | None, ...], length: int) -> int | None:
    """The number of features that an input takes in windows of `length`, where its shape says."""
    fixed = math.prod(size or 1 for size in declared)
    if None not in declared:
        return fixed // length
    return fixed if declared.count(None) == 1 and fixed != length else None
