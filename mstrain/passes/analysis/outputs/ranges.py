"""The range of each value since a graph's last layers, and whether it comes from an output activation."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.symbolic import UndecidedError
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import value_inputs
from mstrain.passes.analysis.channels import Spans, find_channels, whole, whole_axes
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs.spellings import normalisation, output_activation, summed_axes
from mstrain.passes.analysis.outputs.stated import SIGMOID, SOFTMAX

_TOLERANCE = 0.01
_LEAST_WIDTH = 0.85
"""Smoothed probabilities cover nearly all from 0 to 1. Halved ones are no longer probabilities."""

ROUNDS = ("FakeQuantize", "Round")
_NEVER_NEGATIVE = (Activation.RELU, Activation.SOFTPLUS)


class Range(NamedTuple):
    """Bounds on a value's elements, which are not numbers where nothing is known.

    Attributes:
        activation: What it is, should it turn out to lie from 0 to 1.
        activated: It comes from a softmax or a sigmoid. A tanh has an `activation` too, but is as often used for scores.
        logarithm: The bounds are those of its exponential.
    """

    low: float = -math.inf
    high: float = math.inf
    activation: str | None = None
    activated: bool = False
    logarithm: bool = False

    @property
    def is_unit(self) -> bool:
        """Whether it covers about all from 0 to 1, and no more."""
        return self.low >= -_TOLERANCE and self.high <= 1 + _TOLERANCE and self.high - self.low >= _LEAST_WIDTH

    @property
    def is_bounded(self) -> bool:
        return not math.isinf(self.low) and not math.isinf(self.high)

    def between(self, *ends: float) -> "Range":
        if any(map(math.isnan, ends)):
            return self._replace(low=math.nan, high=math.nan)
        return self._replace(low=min(ends), high=max(ends))


_SCORES = Range()


def softmax_channels(context: GraphContext, node: Node) -> Spans:
    """The axes that a softmax is taken over, or that are normalised to a sum of 1. For `find_channels`."""
    activation, shares = output_activation(context, node), normalisation(context, node)
    total = activation.over if activation else shares and shares[1]
    if not total or not (axes := summed_axes(context, total)):
        return None
    return whole(*(axis if axis < 0 else axis - len(context.shape(total.input(0))) for axis in axes))


class Ranges:
    """Interval arithmetic from the last layers and activations up to the value `name`.

    Attributes:
        nodes: The nodes on the way.
    """

    def __init__(self, context: GraphContext, name: str, given: Mapping[str, Range] | None = None) -> None:
        self.context, self._found = context, dict(given or {})
        self.nodes = context.leading_to([name], self._sources)
        for node in self.nodes:
            if node.subgraphs:
                self._through_subgraphs(node)
                continue
            try:
                result = self._after(node)
            except UndecidedError:
                result = self._unknown(node)
            self._found.update(dict.fromkeys(node.outputs, result))

    def __getitem__(self, name: str) -> Range:
        if name in self._found:
            return self._found[name]
        values = self.context.constant(name)
        if values is None or not values.size:
            is_flag = any(spec.name == name and spec.dtype == bool for spec in self.context.graph.inputs)
            return Range(0, 1) if is_flag else _SCORES
        return Range(float(values.min()), float(values.max()))

    def _sources(self, node: Node) -> Iterable[str]:
        return () if self._is_layer(node) or output_activation(self.context, node) else value_inputs(node)

    def _is_layer(self, node: Node) -> bool:
        if OPS[node.op].product:
            return not self._tables(node)
        return node.op != "Gather" and bool(OPS[node.op].weights)

    def _tables(self, node: Node) -> list[str]:
        """The operands of a product that are neither data nor weights."""
        context = self.context
        return [name for name in node.inputs[:2] if name not in context.data and name not in context.learnt]

    def _through_subgraphs(self, node: Node) -> None:
        results = []
        for inner, operands in self.context.inside(node):
            carried = inner.graph.input_names[: node.attrs.get("carried", 0)]
            given = {
                name: self._found.get(outer, _SCORES)
                for name, outer in operands.items()
                if name in inner.data and name not in carried
            }
            results.append([Ranges(inner, name, given)[name] for name in inner.graph.outputs[: len(node.outputs)]])
        self._found.update(zip(node.outputs, map(_either, zip(*results))))

    def _unknown(self, node: Node) -> Range:
        """The result of a step that is not understood: still scores if it read scores, else in doubt."""
        activated = [found for name in value_inputs(node) if (found := self._found.get(name, _SCORES)).activated]
        return activated[0].between(math.nan) if activated else _SCORES

    def _after(self, node: Node) -> Range:
        context = self.context
        if activation := output_activation(context, node):
            return Range(0, 1, activation.kind, True, activation.logarithm)
        if self._is_layer(node):
            return _SCORES
        if OPS[node.op].is_predicate:
            return Range(0, 1)
        if shares := normalisation(context, node):
            if self[shares[0]].low >= 0 and not self[shares[0]].logarithm:
                return Range(0, 1, SOFTMAX, True)
            return _SCORES if shares[1].op == "Norm" else Range(math.nan, math.nan, SOFTMAX, True)
        if OPS[node.op].selects or OPS[node.op].resamples or node.op in (*ROUNDS, "TopK"):
            return self._selection(node)
        if node.op == "Reduce":
            return self._reduction(node)
        if node.op in ("Clip", "Maximum", "Minimum"):
            return self._clipped(node)
        if node.op in ("Add", "AddN", "Sub", "Mul", "Div"):
            return self._arithmetic(node)
        if OPS[node.op].product:
            return self._mixed(node)
        return self._function(node)

    def _are_scores(self, names: Iterable[str]) -> bool:
        return all(self[name] == _SCORES for name in names if name in self.context.data)

    def _selection(self, node: Node) -> Range:
        names = value_inputs(node)
        if self._are_scores(names):
            return _SCORES
        result = _either([self[name] for name in names], [self[name] for name in names if name in self.context.data])
        averages = OPS[node.op].resamples and not (node.op == "MaxPool" or picks(node))
        return result.between(math.nan) if averages and result.logarithm else result

    def _reduction(self, node: Node) -> Range:
        found, kind = self[node.input(0)], node.attrs["kind"]
        if kind in (Reduction.MAX, Reduction.MIN) or found == _SCORES:
            return found
        if found.logarithm or kind not in (Reduction.MEAN, Reduction.SUM):
            return self._unknown(node)
        if kind == Reduction.MEAN or not found.is_bounded:
            return found
        shape = self.context.shape(node.input(0))
        axes = {axis % len(shape) - len(shape) for axis in summed_axes(self.context, node) or range(len(shape))}
        count = math.prod(shape[axis] for axis in axes)
        if self._sums_to_one(node.input(0), axes):
            return found
        product = self.context.graph.producers.get(node.input(0))
        factors = product.inputs if product and product.op == "Mul" else ()
        for weights, values in itertools.permutations(factors, 2):
            constant = self.context.constant(weights)
            if constant is not None and constant.size == count and constant.min() >= 0:
                return self[values].between(*(end * float(constant.sum()) for end in self[values][:2]))
            if self._sums_to_one(weights, axes):
                return self[values]
        if not isinstance(count, int):
            return found.between(math.nan) if found.activated else _SCORES
        return found.between(found.low * count, found.high * count)

    def _sums_to_one(self, name: str, axes: set[int]) -> bool:
        """Whether `name` holds a softmax over `axes`, or a part of one."""
        context = self.context
        while (node := context.graph.producers.get(name)) and name not in context.data and OPS[node.op].rearranges:
            name = node.input(0)
        if name not in context.data:
            return bool(node and node.op == "Softmax")
        spans = find_channels(context, name, defined=softmax_channels)
        return self[name].activation == SOFTMAX and self[name].is_unit and set(whole_axes(spans) or ()) == axes

    def _clipped(self, node: Node) -> Range:
        varying = [name for name in node.inputs if name in self.context.data]
        if len(varying) != 1:
            return _SCORES if self._are_scores(varying) else _either([self[name] for name in varying])
        found = self[varying[0]]
        if found.logarithm or (found.activated and found.is_unit):
            return found
        low, high = clip_bounds(self.context, node)
        if math.isnan(found.low):
            return found
        return found.between(*(min(max(end, low), high) for end in found[:2]))

    def _arithmetic(self, node: Node) -> Range:
        context = self.context
        if self._are_scores(node.inputs):
            return _SCORES
        terms = [self[name] for name in node.inputs]
        if node.op == "Div" and terms[1].activation == SOFTMAX and not terms[1].activated:
            return Range(math.nan, math.nan, SOFTMAX, True)  # a share of a sum of exponentials
        features = [term for name, term in zip(node.inputs, terms) if name in context.data and name in context.learnt]
        if any(not term.activated and (term.low < 0 or not term.is_bounded) for term in features):
            # A gate on a layer's results leaves them scores.
            terms = [term._replace(activated=False) for term in terms]
        result = _origin(terms)
        if result.logarithm:
            is_log_odds = node.op == "Sub" and all(term.logarithm for term in terms)
            return result.between(math.nan) if result.activated and not is_log_odds else _SCORES
        low, high = terms[0][:2]
        for term in terms[1:]:
            low, high = _combined(node.op, (low, high), term[:2])
        if not result.activated and math.isnan(low):
            return _SCORES
        return result.between(low, high)

    def _mixed(self, node: Node) -> Range:
        """A product with a fixed table, which may merge classes or resample an image."""
        found = self._unknown(node)
        table = self.context.constant(self._tables(node)[0]) if found.activated and not node.input(2) else None
        if table is None or table.min() < 0:
            return _SCORES
        source = next(self[name] for name in node.inputs[:2] if name in self.context.data)
        sums = (table.sum(axis) for axis in range(table.ndim))
        keeps_total = not OPS[node.op].filters and any(np.allclose(total, 1, atol=1e-3) for total in sums)
        return source if keeps_total and not source.logarithm else found

    def _function(self, node: Node) -> Range:
        found = self[node.input(0)] if node.input(0) in self.context.data else _SCORES
        kind = node.attrs.get("kind") if node.op == "Activation" else None
        if node.op == "Exp" and found.logarithm:
            return found._replace(logarithm=False)
        if found.logarithm:
            return self._unknown(node)
        if node.op == "Log":
            return found._replace(logarithm=True, activated=True) if found.activation and found.is_unit else _SCORES
        if node.op == "Neg":
            return found.between(-found.low, -found.high)
        if node.op in ("Quantize", "Dequantize") and found != _SCORES:
            return self._rescaled(node, found)
        if found.activated:
            is_root = node.op == "Sqrt" or (node.op == "Pow" and (self.context.number(node.input(1)) or 0) > 0)
            # Detectors take the root of a product of sigmoids. That of a softmax no longer sums to 1.
            keeps = kind == Activation.RELU or (is_root and found.activation == SIGMOID)
            return found if found.is_unit and keeps else self._unknown(node)
        if kind == Activation.HARD_SIGMOID:
            return Range(0, 1, SIGMOID, True)
        if kind == Activation.TANH:
            return Range(-1, 1, SIGMOID)
        if kind == Activation.RELU6:
            return Range(0, 6)
        if node.op == "Exp":
            return Range(0, math.inf, SOFTMAX)
        return Range(0, math.inf) if kind in _NEVER_NEGATIVE or node.op in ("Abs", "Square") else _SCORES

    def _rescaled(self, node: Node, found: Range) -> Range:
        scale = self.context.number(node.input(1))
        zero_point = self.context.number(node.input(2)) if node.input(2) else 0
        if not scale or zero_point is None:
            return self._unknown(node)
        if node.op == "Quantize":
            return found.between(*(end / scale + zero_point for end in found[:2]))
        return found.between(*((end - zero_point) * scale for end in found[:2]))


def picks(node: Node) -> bool:
    """Whether each element of a node's result is one of its `value_inputs`, chosen by its place alone."""
    if node.op == "Resize":
        return attributes(node)["mode"] == "nearest"
    return OPS[node.op].selects


def clip_bounds(context: GraphContext, node: Node) -> tuple[float, float]:
    """The constant bounds of a Clip, Maximum or Minimum."""
    if node.op == "Clip":
        low, high = context.number(node.input(1)), context.number(node.input(2))
    else:
        bound = context.number(node.input(1) if node.input(0) in context.data else node.input(0))
        low, high = (bound, None) if node.op == "Maximum" else (None, bound)
    return -math.inf if low is None else low, math.inf if high is None else high


def _origin(terms: Iterable[Range]) -> Range:
    """The term that tells most of what a combination of them is."""
    return max(
        terms, key=lambda term: (term.activated, term.logarithm, term.activation == SOFTMAX, bool(term.activation))
    )


def _either(parts: Sequence[Range], varying: Sequence[Range] = ()) -> Range:
    """The range of a value that consists of `parts`. If some are named as `varying`, the others only fill gaps."""
    chief = varying or parts
    result = _origin(chief)
    if any((part.activated, part.logarithm) != (result.activated, result.logarithm) for part in chief):
        is_unit = all(part.is_unit and not part.logarithm for part in chief)
        return result if is_unit else result._replace(logarithm=False).between(math.nan)
    return result.between(*(end for part in (chief if result.logarithm else parts) for end in part[:2]))


def _combined(op: str, first: tuple[float, float], second: tuple[float, float]) -> tuple[float, float]:
    if any(map(math.isnan, (*first, *second))):
        return math.nan, math.nan
    if op == "Sub":
        return first[0] - second[1], first[1] - second[0]
    if op in ("Add", "AddN"):
        return first[0] + second[0], first[1] + second[1]
    if op == "Div":
        if second[0] <= 0 <= second[1]:
            return -math.inf, math.inf
        second = 1 / second[1], 1 / second[0]
    ends = [a * b if a and b else 0.0 for a in first for b in second]
    return min(ends), max(ends)
