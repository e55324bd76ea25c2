"""Users' callbacks and metrics, as the hooks and meters that the train loop drives."""

from collections.abc import Iterable
from typing import Any

from mstrain import checks, metrics
from mstrain.callbacks import History, ProgressBar
from mstrain.callbacks.base import Callback, active_hooks
from mstrain.metrics.base import BuiltinMetric, Metric
from mstrain.session.hooks import Hook
from mstrain.session.meters import Meter, OutputForm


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


class _HostMeter(Meter):
    """A metric that is updated on the host, with NumPy arrays."""

    def __init__(self, metric: Metric) -> None:
        self.metric, self.name, self._form = metric, metric.name, OutputForm()

    def follow(self, form: OutputForm) -> None:
        self._form = form
        if isinstance(self.metric, BuiltinMetric):
            self.metric.follow(form)

    def clear(self) -> None:
        # Another model may share the metric.
        self.follow(self._form)
        self.metric.clear()

    def take(self, *batch: Any) -> None:
        self.metric.update(*batch)

    def value(self) -> Any:
        return self.metric.eval()

    def get_state(self) -> Any:
        return self.metric.state_dict()

    def set_state(self, state: Any) -> None:
        self.metric.load_state_dict(state)


class _StepMeter(_HostMeter):
    """A built-in metric whose sums are taken inside the compiled step."""

    metric: BuiltinMetric

    def follow(self, form: OutputForm) -> None:
        super().follow(form)
        self.batch_sums = self.metric.batch_sums

    def take(self, *batch: Any) -> None:
        self.metric.add(*batch)


def to_meters(given: Any) -> list[Meter]:
    """Meters for the names and `Metric`s in `given`."""
    meters: list[Meter] = []
    for metric in map(metrics.get, _listed(given, str)):
        if metric.name in ("loss", *(meter.name for meter in meters)):
            raise ValueError(f"metrics: two logs would be called {metric.name!r}. Give the metric another name.")
        is_summed = isinstance(metric, BuiltinMetric) and metric.batch_sums is not None
        meters.append(_StepMeter(metric) if is_summed else _HostMeter(metric))
    return meters
