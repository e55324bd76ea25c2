"""The base classes of metrics."""

import copy
import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import jax
import numpy as np

from mstrain import checks
from mstrain.passes.analysis.outputs import OutputMeaning, Scale
from mstrain.session.meters import OutputForm

BatchSums = Callable[..., Any]


class Metric(ABC):
    """A measure of predictions, gathered over the batches of an epoch.

    Example:
        >>> class WorstError(Metric):
        ...     def clear(self):
        ...         self.worst = 0.0
        ...     def update(self, y_pred, y):
        ...         self.worst = max(self.worst, float(abs(y_pred - y).max()))
        ...     def eval(self):
        ...         return self.worst
    """

    @cached_property
    def name(self) -> str:
        """The key in logs and results. Unless it is set, the class's name in snake case."""
        return re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", type(self).__name__).lower()

    @abstractmethod
    def clear(self) -> None:
        """Forget all batches."""

    @abstractmethod
    def update(self, y_pred: Any, y: Any) -> None:
        """Take in one batch: what `predict` returns for it, and its labels, as NumPy arrays."""

    @abstractmethod
    def eval(self) -> Any:
        """The value over the batches since `clear`, as a float or an array. It may be asked for at any step."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: by default, the attributes made of numbers, text and arrays, and inner metrics."""
        values = {key: _saved(value) for key, value in vars(self).items()}
        return {key: copy.deepcopy(value) for key, value in values.items() if _is_plain(value)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned."""
        for key, value in copy.deepcopy(dict(state)).items():
            vars(self)[key] = _restored(vars(self).get(key), value)


def _saved(value: Any) -> Any:
    if isinstance(value, Metric):
        return value.state_dict()
    return list(value) if isinstance(value, set | deque) else value


def _restored(current: Any, saved: Any) -> Any:
    """`saved` as the kind of object that `current` is, such as a Counter, which a checkpoint holds as a dict."""
    if saved is None or not isinstance(current, Metric | dict | set | deque):
        return saved
    if isinstance(current, Metric):
        current.load_state_dict(saved)
        return current
    restored = copy.copy(current)
    restored.clear()
    if isinstance(restored, deque):
        restored.extend(saved)
    else:
        restored.update(saved)
    return restored


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, dict):
        return all(_is_plain(key) and _is_plain(item) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        return not value.dtype.hasobject
    return value is None or isinstance(value, int | float | str)


class BuiltinMetric(Metric):
    """A metric that knows the form of the model's output, and is computed from sums over batches where it can be."""

    _form = OutputForm()
    _totals: np.ndarray | None = None

    def __init__(self, *, name: str | None = None) -> None:
        if name is not None:
            self.name = checks.instance("name", name, str, "a string")

    def configure(self, *, probabilities: bool, class_axis: int) -> None:
        """For use outside a model: say whether predictions are probabilities or logits, and where their classes lie."""
        scale = Scale.PROBABILITIES if checks.flag("probabilities", probabilities) else Scale.LOGITS
        self._form = OutputForm(OutputMeaning(scale, None, (checks.integer("class_axis", class_axis),)))

    def follow(self, form: OutputForm) -> None:
        """Read predictions and labels as the model's loss does. `compile` calls this."""
        if not form.aligned:
            raise ValueError(
                f"metrics: {self.name!r} needs a label for each place of the output, which CTC's labels are not. "
                "Subclass Metric to decode the output."
            )
        self._form = form

    @property
    def reads_classes(self) -> bool:
        """Whether each label must name one of the output's classes, which is then checked before training."""
        return False

    @property
    def batch_sums(self) -> BatchSums | None:
        """A batch's float32 sums as a function of NumPy or JAX arrays; None if only `update` will do."""
        return self._batch_sums() if type(self).update is BuiltinMetric.update else None

    def _batch_sums(self) -> BatchSums:
        raise NotImplementedError(f"{type(self).__name__} is not a sum over batches")

    def add(self, totals: np.ndarray) -> None:
        """Take in the result of `batch_sums` for one batch, or its sum over several."""
        totals = np.array(totals, np.float64)
        self._totals = totals if self._totals is None else self._totals + totals

    def clear(self) -> None:
        self._totals = None

    def update(self, y_pred: Any, y: Any) -> None:
        self.add(self._batch_sums()(as_array(y_pred), *(y if isinstance(y, tuple) else [as_array(y)])))


def as_array(value: Any) -> Any:
    """`value` as a NumPy array, unless it holds several outputs, which are left for the metric to refuse."""
    return value if isinstance(value, tuple | dict) else np.asarray(value)


def ratio(part: float, whole: float) -> float:
    """`part / whole`, which is not a number while there are no examples."""
    return float(part / whole) if whole else float("nan")
