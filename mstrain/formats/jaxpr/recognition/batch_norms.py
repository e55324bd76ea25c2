"""BatchNorm, traced with its stored statistics or in training mode, where it averages the batch's moments into them."""

import math
from collections.abc import Set
from typing import NamedTuple

from mstrain.formats.jaxpr.recognition.vectors import along, in_shape
from mstrain.graph import Graph, Node
from mstrain.graph.enums import Layout
from mstrain.graph.symbolic import Dim
from mstrain.passes.patterns import RESHAPES, Apply, Capture, Match, Matcher, Number, reshaped
from mstrain.passes.recognize.norms import NORMALIZED, Norm, moment_runs, runs, with_axes_last
from mstrain.passes.rules import Rule, RuleBuilder, new_node

_OLD, _NEW = reshaped(Capture("old")), Capture("new")
_AVERAGE = (
    reshaped(_OLD * Number("kept")) + _NEW
    | _OLD + (_NEW - _OLD) * Number("share")
    | _OLD - (_OLD - _NEW) * Number("share")
)


class _Average(NamedTuple):
    """A step moves the parameter `stored` by `share` of the way to a moment of the batch."""

    stored: str
    share: float


def batch_norms(graph: Graph, on_data: Set[str]) -> Rule:
    """The rule that makes a BatchNorm of each norm whose statistics are stored, or are averaged into stored ones."""
    averages = _moving_averages(graph, on_data)

    def replace(builder: RuleBuilder, match: Match) -> Node | None:
        norm = Norm.of(builder, match)
        if norm.x not in on_data:
            return None
        if on_data.isdisjoint((norm.mean, norm.variance)):
            return _batch_norm(builder, norm, norm.mean, norm.variance)
        mean, variance = (averages.get(builder.unshaped(name)) for name in (norm.mean, norm.variance))
        if not mean or not variance or not math.isclose(mean.share, variance.share, rel_tol=1e-4):
            return None
        shape, axes = builder.shape(norm.x), norm.axes(builder)
        if -len(shape) not in axes or moment_runs(builder, norm.x, norm.mean, norm.variance) != runs(shape, axes):
            return None
        return _batch_norm(builder, norm, mean.stored, variance.stored, momentum=round(mean.share, 7))

    return Rule(NORMALIZED, replace)


def _batch_norm(builder: RuleBuilder, norm: Norm, mean: str, variance: str, **attrs: float) -> Node | None:
    shape = builder.shape(norm.x)
    last = len(shape) - 1
    if last < 1:
        return None
    for axis in (last, *range(1, last), 0):
        if not all(along(builder, name, norm.x, [axis]) for name in (norm.mean, norm.spread)):
            continue
        if any(builder.type(name).size != shape[axis] for name in (mean, variance)):
            return None
        vectors = [_statistic(builder, name, shape[axis]) for name in (mean, variance)]
        layout = Layout.CHANNELS_FIRST if axis == 1 and last > 1 else Layout.CHANNELS_LAST
        node = new_node("BatchNorm", norm.x, "", "", *vectors, layout=layout, epsilon=norm.epsilon, **attrs)
        return norm.scaled(builder, node if axis in (1, last) else with_axes_last(builder, node, (axis - len(shape),)))
    return None


def _statistic(builder: RuleBuilder, name: str, channels: Dim) -> str:
    """Statistics that the function closes over are constants, so they stay out of the slots that training moves."""
    vector = in_shape(builder, name, (channels,))
    is_constant = builder.source.constant(builder.unshaped(name)) is not None
    return builder.emit(new_node("StopGradient", vector)) if is_constant else vector


def _moving_averages(graph: Graph, on_data: Set[str]) -> dict[str, _Average]:
    """By the value that is averaged."""
    matcher, found = Matcher(graph), dict[str, _Average]()
    # A layer that is used twice starts its second average from its first.
    stored = {name: name for name in graph.variables}
    for node in graph.nodes:
        result = node.output(0)
        for match in _AVERAGE.matches(matcher, result, {}):
            share = match["share"] if "share" in match else 1 - match["kept"]
            is_debiased = any(reader.op == "Div" for reader in graph.readers(result))
            if match["old"] not in stored or not 0 < share <= 1 or is_debiased:
                continue
            moment, weight = _unscaled(matcher, match["new"], on_data)
            # A variance's weight may hold the correction n / (n - 1).
            if math.isnan(weight) or 0.999 < weight / (1 if "share" in match else share) < 2.001:
                stored[result] = stored[match["old"]]
                found.setdefault(moment, _Average(stored[result], share))
    return found


_STEP = Apply((*RESHAPES, "StopGradient"), Capture("x")) | Apply(("Mul", "Div"), Capture("x"), Capture("factor"))


def _unscaled(matcher: Matcher, name: str, on_data: Set[str]) -> tuple[str, float]:
    """The value of which `name` is a multiple, and the factor. That is NaN if it follows from the batch size."""
    weight = 1.0
    while step := next((x for x in _STEP.matches(matcher, name, {}) if x.get("factor") not in on_data), None):
        if "factor" in step:
            factor = matcher.number(step["factor"]) or math.nan
            weight *= factor if matcher.producers[name].op == "Mul" else 1 / factor
        name = step["x"]
    return name, weight
