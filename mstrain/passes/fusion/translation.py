"""From nodes to formulas on views."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Layout, Reduction
from mstrain.kernels import terms
from mstrain.kernels.operators.strided import Assignment
from mstrain.kernels.terms import Formula, Term, term
from mstrain.kernels.views import View
from mstrain.ops import OPS, attributes
from mstrain.ops.formulas import formula_of, is_elementwise
from mstrain.ops.shapes import as_ints
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients
from mstrain.passes.fusion.plan import all_floats
from mstrain.passes.fusion.views import describe, number, rearranged, stand_in, views_of

_MOST_NODES, _MOST_PARTS = 8, 32  # of one call
_LONGEST = 96  # parts of an operand, written out; softmax repeats its own four times

ALONG_ROWS: dict[str, Callable[..., Formula]] = {
    "Softmax": terms.softmax,
    "LogSoftmax": terms.log_softmax,
    "SoftmaxGrad": terms.softmax_gradient,
}


class _FormulaMatcher:
    """One node, with the nodes that only it reads, as the parts of its result."""

    def __init__(self, graph: Graph, *, strided: bool) -> None:
        self.graph, self.strided, self.budget = graph, strided, _MOST_NODES

    def shape(self, name: str) -> tuple[int, ...]:
        return self.graph.types[name].shape

    def operand(self, name: str, reader: Node, shape: Sequence[int]) -> Formula:
        if (value := number(self.graph, name)) is not None:
            return value
        if (
            self.budget
            and self.graph.sole_reader(name) is reader
            and self.shape(name) == shape
            and name in self.graph.producers
        ):
            self.budget -= 1
            if (inner := self.elementwise(self.graph.producers[name])) is not None and terms.length(inner) <= _LONGEST:
                return inner
        views = [view for view, _ in views_of(self.graph, name)]
        return (
            next(view for view in views if not view.shape or view.strides[-1] in (0, 1)) if self.strided else views[-1]
        )

    def elementwise(self, node: Node) -> Formula | None:
        """The formula of a node whose result has the shape of its operands, broadcast."""
        if not _takes_floats(self.graph, node) or len(node.outputs) != 1:
            return None
        attrs, shape = attributes(node), self.shape(node.outputs[0])

        if node.op in ALONG_ROWS and shape and attrs["axis"] in (-1, len(shape) - 1):
            return ALONG_ROWS[node.op](*self._operands(node, shape))
        if node.op == "Gradient" and self.shape(node.inputs[-1] or node.inputs[0]) != shape:
            return None
        return self._traced(node, node.outputs[0])

    def _operands(self, node: Node, shape: Sequence[int]) -> list[Any]:
        return [self.operand(name, node, shape) if name else None for name in node.inputs]

    def _traced(self, node: Node, output: str) -> Formula | None:
        """One result of an elementwise node. A gradient is not yet summed over the axes that were broadcast."""
        if not is_elementwise(node):
            return None
        operands = self._operands(node, self.shape(node.inputs[-1] if node.op == "Gradient" else output))
        dtypes = tuple(self.graph.types[name].dtype if name else None for name in node.inputs)
        for position, dtype in enumerate(dtypes):
            if dtype == np.bool_:  # the kernel is given it as floats
                operands[position] = Term("Greater", (operands[position], 0.0), dtype="bool")
        return formula_of(node, operands, dtypes, node.outputs.index(output))

    def parts(self, node: Node, output: str) -> list[Assignment] | None:
        shape, attrs = self.shape(output), attributes(node)
        whole = View.whole(None, shape)
        if (formula := self.elementwise(node)) is not None:
            return [Assignment(formula, whole)]
        if node.op == "Gradient" and (formula := self._traced(node, output)) is not None:
            return [Assignment(formula, whole.broadcast(self.shape(node.inputs[-1])))]
        if node.op == "Concat":
            sizes = tuple(self.shape(name)[attrs["axis"]] for name in node.inputs)
            return self._placed(
                node, node.inputs, Node("Split", (), (), {"axis": attrs["axis"], "sizes": sizes}), shape
            )
        if node.op == "Gradient" and attrs["wrt"] == (0,) and attrs["of"] in ("Slice", "Split", "Expand", "Gather"):
            return self._placed(node, incoming_gradients(node), forward_node(node), shape)
        if node.op == "Reduce" and attrs["kind"] in (Reduction.SUM, Reduction.MEAN):
            return self._summed(node, attrs)
        if rearranged(self.graph, node, stand_in(self.shape(node.inputs[0]))) is not None and not OPS[node.op].reshapes:
            ways = [view for view, _ in views_of(self.graph, output)][:-1]
            return [Assignment(ways[0 if self.strided else -1], whole)]
        return None

    def _placed(self, node: Node, pieces: Sequence[str], cut: Node, shape: Sequence[int]) -> list[Assignment] | None:
        """Put each piece where `cut` would take it from, and zeros elsewhere."""
        base = stand_in(shape)
        places = [(name, place) for name, place in zip(pieces, rearranged(self.graph, cut, base) or ()) if name]
        parts = [
            Assignment(self.operand(name, node, place.shape), describe(None, place, base)) for name, place in places
        ]
        is_covered = sum(place.size for _, place in places) >= base.size
        return [*([] if is_covered else [Assignment(0.0, View.whole(None, shape))]), *parts] if parts else None

    def _summed(self, node: Node, attrs: Mapping[str, Any]) -> list[Assignment] | None:
        shape = self.shape(node.inputs[0])
        axes = {axis % len(shape) for axis in as_ints(attrs["axes"]) or range(len(shape))} if shape else set()
        kept = [1 if axis in axes else size for axis, size in enumerate(shape)]
        formula = self.operand(node.inputs[0], node, shape)
        if attrs["kind"] == Reduction.MEAN:
            formula = term("Mul", formula, math.prod(kept) / math.prod(shape))
        return [Assignment(formula, View.whole(None, kept).broadcast(shape))]


def _takes_floats(graph: Graph, node: Node) -> bool:
    """Conditions and the index of a Gather aside."""
    op = forward_node(node).op
    others = {"Where": 0, "Gather": 1}
    names = [name for position, name in enumerate(node.inputs) if position != others.get(op)] + list(node.outputs)
    is_plain = node.attrs.get("layout", Layout.CHANNELS_LAST) == Layout.CHANNELS_LAST and bool(node.input(0))
    if op == "Where" and graph.types[node.inputs[0]].dtype != bool:
        return False
    return is_plain and all_floats(graph, *names)


def parts_of(graph: Graph, node: Node, output: str) -> list[Assignment] | None:
    """The parts that fill one of a node's results, if the kernel takes them all."""
    for strided in (True, False) if _takes_floats(graph, node) else ():
        parts = _FormulaMatcher(graph, strided=strided).parts(node, output)
        if parts is None or (len(parts) <= _MOST_PARTS and all(part.is_supported() for part in parts)):
            return parts
    return None
