"""What a window's `y` is: a label, a forecast or the window itself, in the shape of the model's output."""

from dataclasses import dataclass
from typing import NamedTuple

from mstrain.data.columns import Columns
from mstrain.data.dataset import LABEL_NAMES, ModelOutput
from mstrain.data.labels import key
from mstrain.data.window_cuts import WindowShape, arrangements

_SCALAR = WindowShape((), False)


class WindowTask(NamedTuple):
    """A window's `y`: some `steps` from its start, of these `columns`, or of the label if that is None."""

    columns: tuple[int, ...] | None
    steps: range
    arrangement: WindowShape


@dataclass(frozen=True)
class TaskChooser:
    """Chooses the `y` of windows that reach the model as `arrangement`.

    Attributes:
        targets: The columns to forecast, if a list of them was given.
        recorded: The task that the model was trained for, if any.
    """

    source: str
    columns: Columns
    targets: tuple[int, ...]
    length: int
    horizon: int
    arrangement: WindowShape
    recorded: str | None

    @property
    def _every(self) -> range:
        """The rows that an output may stand for: those of the horizon, or else of the window."""
        return range(self.length if self.horizon else 0, self.length + self.horizon)

    @property
    def _last(self) -> range:
        return self._every[-1:]

    def usual(self) -> WindowTask:
        """The task of a loader that has yet to see a model's output."""
        chosen = self.columns
        label_at = chosen.label_at if chosen.has_labels() and not self.targets else None
        if label_at is not None:
            is_meant = chosen.is_label_named or key(chosen.label or "") in LABEL_NAMES
            if not self.horizon or self.recorded == "labels" or (chosen.has_text_labels and is_meant):
                return WindowTask(None, self._last, _SCALAR)
        if not self.horizon:
            return WindowTask(chosen.features, self._every, self.arrangement)
        columns = self.targets or chosen.features if label_at is None or chosen.has_text_labels else (label_at,)
        sizes, is_first = (self.horizon, len(columns)), self.arrangement.channels_first
        return WindowTask(columns, self._every, WindowShape(sizes[::-1] if is_first else sizes, is_first))

    def for_output(self, output: ModelOutput) -> WindowTask:
        if self.recorded == "forecast" and not self.horizon and not output.has_classes:
            raise ValueError(
                "horizon: the model was trained to forecast, got 0. Give its horizon, or edit model.metadata."
            )
        if output.has_classes and (task := self._classes(output)):
            return task
        # Values from 0 to 1 may be learnt with a binary cross-entropy.
        if not output.is_exclusive and (task := self._quantities(output.shape)):
            return task
        if output.is_free:
            return self.usual()
        if not self.columns.has_labels() and (output.is_exclusive or not self.horizon):
            raise ValueError(
                f"{self.source}: found no labels for the model's output of shape {output.shape}. "
                "Name their column with label, or give a horizon and a loss such as 'mse' to forecast."
            )
        columns, steps, _ = self.usual()
        found = (
            f"the label {self.columns.label!r}" if columns is None else f"{len(steps)} rows of {len(columns)} columns"
        )
        raise ValueError(
            f"{self.source}: {found} will not do for this loss on an output of shape {output.shape}. "
            "Check the loss, label and horizon."
        )

    def _classes(self, output: ModelOutput) -> WindowTask | None:
        sizes = [size for size in output.shape if size != 1]
        if not self.columns.has_labels():
            return None
        if len(self._every) in sizes and len(sizes) == (2 if output.is_exclusive else 1):
            return WindowTask(None, self._every, WindowShape((len(self._every),), False))
        return WindowTask(None, self._last, _SCALAR) if len(sizes) <= 1 else None

    def _quantities(self, shape: tuple[int, ...]) -> WindowTask | None:
        chosen, of_label, of_features = self.columns, None, None
        columns: tuple[int, ...] | None
        if chosen.label_at is not None and chosen.has_labels() and not (chosen.has_text_labels or self.targets):
            columns = (chosen.label_at,) if self.horizon else None
            of_label = self._filling(shape, columns, self._every) or self._filling(shape, columns, self._last)
        if chosen.label_at is None or not chosen.is_label_named:
            columns = self.targets or chosen.features
            of_features = self._filling(shape, columns, self._every)
            if self.horizon:
                of_features = of_features or self._filling(shape, columns, self._last)
        if self.horizon or not (of_label and of_features):
            return of_label or of_features
        if self.recorded is None:
            raise ValueError(
                f"{self.source}: the model's output may stand for the column {chosen.label!r} or for the window itself. "
                f"Give label={chosen.label!r} or label=False."
            )
        return of_label if self.recorded == "labels" else of_features

    def _filling(self, shape: tuple[int, ...], columns: tuple[int, ...] | None, steps: range) -> WindowTask | None:
        """The task, if it fills `shape`. Where that does not tell the layout, it is the input's."""
        found = arrangements(shape, len(steps), len(columns) if columns else 1)
        if not found:
            return None
        if columns is None and len(steps) == 1:
            return WindowTask(None, steps, _SCALAR)
        alike = [each for each in found if each.channels_first == self.arrangement.channels_first]
        return WindowTask(columns, steps, (alike or found)[0])
