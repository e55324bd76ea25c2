"""Users' callbacks and metrics, as the hooks and meters that the train loop drives."""

from collections.abc import Iterable, Mapping
from typing import Any

from mstrain import checks, metrics
from mstrain.callbacks import History, ProgressBar
from mstrain.callbacks.base import Callback, active_hooks
from mstrain.graph import Graph
from mstrain.metrics.base import BuiltinMetric, Metric
from mstrain.passes.analysis.endings import class_axis, find_ending
from mstrain.session.hooks import Hook
from mstrain.session.meters import Meter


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

    def __init__(self, metric: Metric, output_form: Mapping[str, Any]) -> None:
        self.metric, self.name, self._output_form = metric, metric.name, output_form
        self._configure()

    def _configure(self) -> None:
        if isinstance(self.metric, BuiltinMetric):
            self.metric.configure(**self._output_form)

    def clear(self) -> None:
        # Another model may share the metric.
        self._configure()
        self.metric.clear()

    def take(self, *batch: Any) -> None:
        self.metric.update(*batch)

    def value(self) -> Any:
        return self.metric.eval()

    def get_state(self) -> Any:
        return self.metric.state_dict()

    def set_state(self, state: Any) -> None:
        self.metric.load_state_dict(state)


class _TallyMeter(_HostMeter):
    """A built-in metric whose sums are taken inside the compiled step."""

    metric: BuiltinMetric

    def __init__(self, metric: BuiltinMetric, output_form: Mapping[str, Any]) -> None:
        super().__init__(metric, output_form)
        self.tally = metric.tally

    def take(self, *batch: Any) -> None:
        self.metric.add(*batch)


def to_meters(given: Any, graph: Graph) -> list[Meter]:
    """Meters for the names and `Metric`s in `given`, set up for the outputs of `graph`."""
    meters: list[Meter] = []
    output = graph.outputs[0]
    form = {"probabilities": find_ending(graph, output) is not None, "class_axis": class_axis(graph, output)}
    for metric in map(metrics.get, _listed(given, str)):
        if metric.name in ("loss", *(meter.name for meter in meters)):
            raise ValueError(f"metrics: two logs would be called {metric.name!r}. Give the metric another name.")
        meters.append(
            _TallyMeter(metric, form)
            if isinstance(metric, BuiltinMetric) and metric.tally
            else _HostMeter(metric, form)
        )
    return meters
