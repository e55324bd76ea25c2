"""Finding activations and LayerNorm where a source has spelt them out as arithmetic."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping

from mstrain.graph import Builder, Graph, Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import attributes
from mstrain.ops.activations import GELU_TANH_CUBIC, GELU_TANH_SLOPE
from mstrain.ops.registry import image_channel_axis
from mstrain.passes.analysis.weight_axes import has_one_output
from mstrain.passes.rewriter import with_producers

Polynomial = dict[tuple[int, int], float]
"""Coefficients by the powers of an input and of a gate, which is a function of that input."""

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Neg", "Square", "Pow", "Identity")
_REACH = 6
"""The most steps of arithmetic that are followed on either side of a gate."""
_TANH_ARGUMENT = {(1, 0): GELU_TANH_SLOPE, (3, 0): GELU_TANH_CUBIC * GELU_TANH_SLOPE}
_HALF_GATED = {(1, 0): 0.5, (1, 1): 0.5}
# The gate, its argument, the result, and the activation that they make.
_GATED: list[tuple[str, Polynomial, Polynomial, Activation]] = [
    ("Erf", {(1, 0): 0.5**0.5}, _HALF_GATED, Activation.GELU),
    ("Erf", {(1, 0): -(0.5**0.5)}, {(1, 0): 0.5, (1, 1): -0.5}, Activation.GELU),
    (Activation.TANH, _TANH_ARGUMENT, _HALF_GATED, Activation.GELU_TANH),
    (Activation.SIGMOID, {(1, 0): 1}, {(1, 1): 1}, Activation.SWISH),
    (Activation.HARD_SIGMOID, {(1, 0): 1 / 6, (0, 0): 0.5}, {(1, 1): 1}, Activation.HARD_SWISH),
    (Activation.RELU6, {(1, 0): 1, (0, 0): 3}, {(1, 1): 1 / 6}, Activation.HARD_SWISH),
]


def recognize(graph: Graph, ranks: Mapping[str, int | None] | None = None) -> Graph:
    """Replace the arithmetic of GELU, SiLU, HardSwish, softmax and LayerNorm by whole ops, in a graph of either state.

        Mul(Mul(x, Add(Erf(Div(x, 1.41421)), 1)), 0.5)  ->  Activation(x, kind="gelu")

    The two probabilities that a binary classifier makes of one logit become a Softmax, so that losses find the logits.

    Sums and products may come in any order. It declines where a coefficient is a variable or has another value.
    `ranks` tells what is known of a graph that has no types yet.
    """
    matcher = _Matcher(graph, {name: kind.ndim for name, kind in graph.types.items()} or ranks or {})
    pairs = {node: logit for node in graph.nodes if node.op == "Concat" and (logit := matcher.binary_logit(node))}
    wholes = [whole for node in graph.nodes for whole in matcher.wholes(node)]
    return with_producers(_with_softmaxes(graph, pairs) if pairs else graph, wholes)


def _with_softmaxes(graph: Graph, logits: Mapping[Node, str]) -> Graph:
    """Put `softmax([0, z])` in place of each Concat that gives `[1 - sigmoid(z), sigmoid(z)]`."""
    builder = Builder.rewriting(graph)
    types = dict(graph.types)
    for node in graph.nodes:
        if node in logits:
            axis = node.attrs["axis"]
            both = builder.add("Pad", logits[node], name=node.name, pads=(1, 0), axes=(axis,))
            types |= {both: types[node.outputs[0]]} if types else {}
            node = Node("Softmax", (both,), node.outputs, {"axis": axis}, node.name)
        builder.append(node)
    return graph.replace(nodes=tuple(builder.nodes), types=types).pruned()


def _product(a: Polynomial, b: Polynomial) -> Polynomial:
    result: Polynomial = defaultdict(float)
    for ((i, j), left), ((k, m), right) in itertools.product(a.items(), b.items()):
        result[i + k, j + m] += left * right
    return result


def _sum(a: Polynomial, b: Polynomial, sign: float = 1) -> Polynomial:
    return {powers: a.get(powers, 0) + sign * b.get(powers, 0) for powers in {*a, *b}}


def _equal(found: Polynomial | None, wanted: Polynomial) -> bool:
    return found is not None and all(
        math.isclose(found.get(powers, 0), wanted.get(powers, 0), rel_tol=1e-5) for powers in {*found, *wanted}
    )


class _Matcher:
    def __init__(self, graph: Graph, ranks: Mapping[str, int | None]) -> None:
        self.graph, self.ranks = graph, ranks

    def wholes(self, node: Node) -> Iterator[Node]:
        if node.op in ("Erf", "Activation"):
            yield from itertools.islice(self._activations(node), 1)
        elif node.op in ("Div", "Mul") and len(node.inputs) == 2:
            yield from self._layer_norms(node)
        if node.op in ("Div", "Sub") and len(node.inputs) == 2:
            yield from self._softmaxes(node)

    def binary_logit(self, concat: Node) -> str:
        """The one output `z` of a layer, if `concat` joins `1 - sigmoid(z)` and `sigmoid(z)` on its channel axis."""
        gate = self.graph.producers.get(concat.inputs[-1])
        if len(concat.inputs) != 2 or not gate or gate.op != "Activation" or gate.attrs["kind"] != Activation.SIGMOID:
            return ""
        logit, complement = gate.inputs[0], self._expand(concat.inputs[0], gate.outputs[0], "")
        if not _equal(complement, {(0, 0): 1, (1, 0): -1}):
            return ""
        terms = self._inputs(logit, "Add") or (logit,)
        stored = self.graph.tensors
        layers = [self.graph.producers.get(name) for name in terms if name not in stored or stored[name].size > 1]
        axis = -1 if concat.attrs["axis"] == (self.ranks.get(logit) or 0) - 1 else concat.attrs["axis"]
        for layer in layers:
            if not layer or not has_one_output(self.graph, layer):
                return ""
            if axis != (-1 if layer.op == "MatMul" else image_channel_axis(layer)):
                return ""
        return logit if layers else ""

    def _scalar(self, name: str, x: str) -> float | None:
        """The value of a constant that leaves the shape of `x` as it is when they meet."""
        tensor = self.graph.tensors.get(name)
        if tensor is None or tensor.size != 1 or tensor.ndim > (self.ranks.get(x) or 0):
            return None
        return None if (value := self.graph.constant(name)) is None else float(value.item())

    def _inputs(self, name: str, *ops: str) -> tuple[str, ...]:
        """What `name` is made from, if one of `ops` makes it."""
        node = self.graph.producers.get(name)
        return node.inputs if node and node.op in ops else ()

    def _activations(self, gate: Node) -> Iterator[Node]:
        attrs = attributes(gate)
        forms = [form for form in _GATED if form[0] == attrs.get("kind", gate.op)]
        if not forms or len(gate.inputs) != 1:
            return
        for x in self._sources(gate.inputs[0]):
            argument = self._expand(gate.inputs[0], x, "")
            if argument is not None and attrs.get("kind") == Activation.HARD_SIGMOID:
                argument = _sum({(0, 0): attrs["beta"]}, argument, attrs["alpha"])
            for _, wanted, result, kind in forms:
                for last in self._followers(gate) if _equal(argument, wanted) else ():
                    if _equal(self._expand(last.outputs[0], x, gate.outputs[0]), result):
                        yield Node("Activation", (x,), last.outputs, {"kind": kind}, last.name)

    def _sources(self, name: str) -> list[str]:
        """`name`, and the values that lie a few steps of arithmetic before it."""
        found = [name]
        for value in itertools.islice(found, 2 * _REACH):
            found += [
                each
                for each in self._inputs(value, *_ARITHMETIC)
                if each not in found and each not in self.graph.tensors
            ]
        return found

    def _followers(self, node: Node) -> Iterator[Node]:
        for _ in range(_REACH):
            follower = self.graph.sole_reader(node.outputs[0])
            if follower is None or follower.op not in _ARITHMETIC:
                return
            yield (node := follower)

    def _expand(self, name: str, x: str, gate: str, depth: int = _REACH) -> Polynomial | None:
        """`name` as a polynomial in `x` and `gate`, if it is one."""
        if name in (x, gate):
            return {(1, 0) if name == x else (0, 1): 1}
        if (value := self._scalar(name, x)) is not None:
            return {(0, 0): value}
        terms = []
        for each in self._inputs(name, *_ARITHMETIC) if depth else ():
            if (term := self._expand(each, x, gate, depth - 1)) is None or len(term) > _REACH:
                return None
            terms.append(term)
        if not terms:
            return None
        op, a, b = self.graph.producers[name].op, terms[0], terms[-1]
        number = b[0, 0] if set(b) == {(0, 0)} else None
        if op in ("Add", "Sub"):
            return _sum(a, b, 1 if op == "Add" else -1)
        if op in ("Mul", "Square"):
            return _product(a, b)
        if op in ("Neg", "Identity"):
            return _sum({}, a, -1 if op == "Neg" else 1)
        if op == "Div":
            return _sum({}, a, 1 / number) if number else None
        return _product(a, _product(a, a)) if number == 3 else _product(a, a) if number == 2 else None

    def _softmaxes(self, node: Node) -> Iterator[Node]:
        """`exp(s) / sum(exp(s))` and `s - log(sum(exp(s)))`, where `s = x - max(x)`."""
        first, second = node.inputs
        totals = (second,) if node.op == "Div" else self._inputs(second, "Log")
        for powers, axes in (self._reduced(total, Reduction.SUM) for total in totals):
            for shifted in self._inputs(powers, "Exp"):
                terms = self._inputs(shifted, "Sub")
                fits = len(axes) == 1 and first == (powers if node.op == "Div" else shifted)
                if fits and terms and self._reduced(terms[-1], Reduction.MAX) == (terms[0], axes):
                    op = "Softmax" if node.op == "Div" else "LogSoftmax"
                    yield Node(op, terms[:1], node.outputs, {"axis": axes[0]}, node.name)

    def _layer_norms(self, node: Node) -> Iterator[Node]:
        """`(x - mean(x)) / sqrt(mean((x - mean(x)) ** 2) + epsilon)`, with the scale and offset that follow."""
        for centred, factor in (node.inputs,) if node.op == "Div" else (node.inputs, node.inputs[::-1]):
            x, axis = self._centred(centred)
            if node.op == "Div":
                padded = self._inputs(factor, "Sqrt")
            else:
                inverted = self._inputs(factor, "Reciprocal")
                padded = self._inputs(inverted[0], "Sqrt") if inverted else self._inputs(factor, "Rsqrt")
            for var, term in itertools.permutations(self._inputs(padded[0], "Add"), 2) if x and padded else ():
                (squares, var_axis), epsilon = self._mean(var), self._scalar(term, x)
                if epsilon is not None and var_axis == axis and self._centred(self._root(squares, x)) == (x, axis):
                    last, weights = self._affine(node, -axis)
                    yield Node("LayerNorm", (x, *weights), last.outputs, {"axis": axis, "epsilon": epsilon}, last.name)

    def _reduced(self, name: str, kind: Reduction) -> tuple[str, list[int]]:
        """The value that `name` reduces with its axes kept, and those axes, counted from the end if the rank is known."""
        for x in self._inputs(name, "Reduce"):
            attrs, rank = attributes(self.graph.producers[name]), self.ranks.get(x) or 0
            if attrs["kind"] == kind and attrs["keepdims"] and isinstance(attrs["axes"], tuple):
                return x, sorted(axis - rank if axis >= 0 else axis for axis in attrs["axes"])
        return "", []

    def _mean(self, name: str) -> tuple[str, int]:
        """The value of which `name` is the mean over the last axes, and the first of those."""
        x, axes = self._reduced(name, Reduction.MEAN)
        return (x, axes[0]) if axes and axes == list(range(-len(axes), 0)) else ("", 0)

    def _centred(self, name: str) -> tuple[str, int]:
        terms = self._inputs(name, "Sub")
        return found if terms and (found := self._mean(terms[-1]))[0] == terms[0] else ("", 0)

    def _root(self, name: str, x: str) -> str:
        """The value whose square `name` is."""
        factors, power = self._inputs(name, "Square", "Mul"), self._inputs(name, "Pow")
        if power and self._scalar(power[-1], x) == 2:
            return power[0]
        return factors[0] if len(set(factors)) == 1 else ""

    def _affine(self, node: Node, rank: int) -> tuple[Node, list[str]]:
        """The last of the nodes that apply a stored scale and offset after `node`, and those tensors."""
        weights = []
        for op in ("Mul", "Add"):
            follower = self.graph.sole_reader(node.outputs[0])
            stored = [name for name in follower.inputs if name in self.graph.tensors] if follower else []
            tensor = self.graph.tensors[stored[0]] if stored else None
            if follower is None or follower.op != op or tensor is None or tensor.ndim != rank or min(tensor.shape) < 2:
                break
            node = follower
            weights += stored
        return node, weights
