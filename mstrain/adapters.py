"""Users' callbacks and metrics, as the hooks and meters that the train loop drives."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np

from mstrain import checks, metrics
from mstrain.callbacks import History, ProgressBar
from mstrain.callbacks.base import Callback, active_hooks
from mstrain.metrics.base import BuiltinMetric, Metric
from mstrain.metrics.labels import as_rows, refuse_invalid
from mstrain.session.hooks import Hook
from mstrain.session.meters import Meter, OutputForm
from mstrain.session.network.inputs import one_or_tuple


def _listed(items: Any, single: type | tuple[type, ...]) -> list[Any]:
    if items is None:
        return []
    return list(items) if isinstance(items, Iterable) and not isinstance(items, single) else [items]


def to_hooks(callbacks: Any, *, verbose: bool, history: History | None = None) -> list[Hook]:
    """Hooks for the user's callbacks, in order; then for a progress bar, unless they have one, and for `history`."""
    given = _listed(callbacks, Callback)
    for callback in given:
        checks.instance("callbacks", callback, Callback, "instances of mstrain.callbacks.Callback")
    if checks.flag("verbose", verbose) and not any(isinstance(callback, ProgressBar) for callback in given):
        given.append(ProgressBar())
    if history is not None:
        given.append(history)
    return [Hook(type(each).__name__, active_hooks(each), each.state_dict, each.load_state_dict) for each in given]


class _MetricMeter(Meter):
    """A built-in metric's sums are taken inside the step if it has any. Other metrics are updated on the host."""

    def __init__(self, metric: Metric, output: str | None) -> None:
        self.metric, self.output, self._form = metric, output, OutputForm()
        self.name = metric.name if output is None else f"{output}_{metric.name}"

    def follow(self, form: OutputForm) -> None:
        self._form = form
        if isinstance(self.metric, BuiltinMetric):
            self.metric.follow(form)
            self.batch_sums = self.metric.batch_sums
            self.checks_labels = self.metric.reads_classes and not (form.exclusive or form.masks_elements)

    def check_labels(self, shapes: Sequence[tuple[int, ...]], y: tuple[Any, ...]) -> None:
        y_pred = one_or_tuple([np.broadcast_to(np.float32(0), shape) for shape in shapes])
        refuse_invalid(self.metric.name, as_rows(y_pred, tuple(map(np.asarray, y)), self._form).invalid)

    def clear(self) -> None:
        # Another model may share the metric.
        self.follow(self._form)
        self.metric.clear()

    def take(self, *batch: Any) -> None:
        if self.batch_sums is None:
            self.metric.update(*batch)
        else:
            cast(BuiltinMetric, self.metric).add(*batch)

    def value(self) -> Any:
        return self.metric.eval()

    def get_state(self) -> Any:
        return self.metric.state_dict()

    def set_state(self, state: Any) -> None:
        self.metric.load_state_dict(state)


def to_meters(given: Any) -> list[Meter]:
    """Meters for the names and `Metric`s in a list, or in a dict of lists by output."""
    meters: list[_MetricMeter] = []
    for output, listed in given.items() if isinstance(given, Mapping) else [(None, given)]:
        for metric in map(metrics.get, _listed(listed, str)):
            # One list may serve several outputs, whose sums must stay apart.
            is_shared = any(meter.metric is metric for meter in meters)
            meter = _MetricMeter(copy.deepcopy(metric) if is_shared else metric, output)
            if metric.name == "loss" or any(other.name == meter.name for other in meters):
                raise ValueError(f"metrics: two logs would be called {meter.name!r}. Give the metric another name.")
            meters.append(meter)
    return list(meters)
