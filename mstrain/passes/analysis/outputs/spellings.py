"""Telling a softmax, a sigmoid or the logarithm of one, as an op or as arithmetic."""

from typing import NamedTuple

from mstrain.graph import Node
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import OPS, attributes
from mstrain.ops.shapes import as_ints
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs.stated import SIGMOID, SOFTMAX

_NEGLIGIBLE = 1e-4
_COMPARED_DEPTH = 4


class OutputActivation(NamedTuple):
    """A value that is the softmax or the sigmoid of `factor * logits`, or the logarithm of that.

    Attributes:
        over: For a softmax, the node whose `axis` or `axes` it is taken over.
    """

    kind: str
    logits: str
    factor: float = 1.0
    over: Node | None = None
    logarithm: bool = False


def output_activation(context: GraphContext, node: Node) -> OutputActivation | None:
    """The activation whose last step is `node`."""
    if node.op in ("Softmax", "LogSoftmax"):
        return OutputActivation(SOFTMAX, node.input(0), over=node, logarithm=node.op == "LogSoftmax")
    if _is_activation(node, Activation.SIGMOID):
        return OutputActivation(SIGMOID, node.input(0))
    if node.op == "Neg" and _is_activation(softplus := _producer(context, node.input(0)), Activation.SOFTPLUS):
        return OutputActivation(SIGMOID, softplus.input(0), -1.0, logarithm=True)
    if node.op == "Sub" and (total := _log_sum_exp(context, node.input(1), node.input(0))):
        return OutputActivation(SOFTMAX, _unshifted(context, node.input(0)), over=total, logarithm=True)
    if found := normalisation(context, node):
        shares, total = found
        exponent = _operand(context, shares, "Exp")
        return OutputActivation(SOFTMAX, _unshifted(context, exponent), over=total) if exponent else None
    return _spelt_sigmoid(context, node)


def normalisation(context: GraphContext, node: Node) -> tuple[str, Node] | None:
    """If `node` divides a value by its own sum or L1 norm, that value and the node that sums it."""
    numerator, denominator = _fraction(context, node)
    numerator = _without_zero_test(context, numerator)
    total = _producer(context, _broadcast_source(context, _without_zero_test(context, denominator)))
    is_sum = _is_reduction(total, Reduction.SUM) or (total.op == "Norm" and attributes(total)["order"] == 1)
    return (numerator, total) if is_sum and _same(context, total.input(0), numerator) else None


def summed_axes(context: GraphContext, node: Node) -> tuple[int, ...]:
    """The axes of a softmax op or of a reduction, as its attributes count them. Empty stands for all."""
    attrs = context.sizes.attributes(node) if node.refs else attributes(node)
    return as_ints(attrs["axis"] if "axis" in attrs else attrs["axes"])


def _producer(context: GraphContext, name: str) -> Node:
    """The node that computes `name` from the data, past copies and quantisers; or else a node of no op."""
    while name in context.data and (node := context.graph.producers.get(name)):
        if node.op not in ("Identity", "Cast", "CastLike", "FakeQuantize", "StopGradient"):
            return node
        name = node.input(0)
    return Node("", (), (name,))


def _operand(context: GraphContext, name: str, op: str) -> str:
    node = _producer(context, name)
    return node.input(0) if node.op == op else ""


def _is_activation(node: Node, kind: Activation) -> bool:
    return node.op == "Activation" and node.attrs["kind"] == kind


def _is_reduction(node: Node, kind: Reduction) -> bool:
    return node.op == "Reduce" and node.attrs["kind"] == kind


def _same(context: GraphContext, first: str, second: str, depth: int = _COMPARED_DEPTH) -> bool:
    """Whether two values are one, or come from one by the same few steps."""
    a, b = _producer(context, first), _producer(context, second)
    if a is b or a.outputs == b.outputs:
        return True
    if not depth or not a.op or (a.op, len(a.inputs), a.attrs) != (b.op, len(b.inputs), b.attrs):
        return False
    return all(_same(context, *pair, depth - 1) for pair in zip(a.inputs, b.inputs))


def _fraction(context: GraphContext, node: Node) -> tuple[str, str]:
    """The numerator and the denominator of a division. An empty numerator stands for 1."""
    if node.op == "Reciprocal" or (node.op == "Pow" and context.number(node.input(1)) == -1):
        return "", node.input(0)
    if node.op == "Div" and node.input(1) in context.data:
        return "" if context.number(node.input(0)) == 1 else node.input(0), node.input(1)
    if node.op == "Mul" and context.data.issuperset(node.inputs):
        for numerator, factor in (node.inputs, node.inputs[::-1]):
            inverse = _producer(context, _broadcast_source(context, factor))
            if inverse.op != "Mul" and (parts := _fraction(context, inverse))[1] and not parts[0]:
                return numerator, parts[1]
    return "", ""


def _broadcast_source(context: GraphContext, name: str) -> str:
    """What `name` is a broadcast of, past the guards that keep a divisor from 0 and a maximum finite."""
    while (node := _producer(context, name)).op:
        if OPS[node.op].reshapes or node.op in ("Expand", "Tile", "Abs"):
            name = node.input(0)
            continue
        operands = node.inputs[1:] if node.op == "Where" else tuple(filter(None, node.inputs))
        varying = [operand for operand in operands if operand in context.data]
        if node.op not in ("Where", "Add", "Maximum", "Clip") or len(varying) != 1:
            break
        if node.op != "Where":
            guard = context.number(node.input(1) if node.input(0) in varying else node.input(0))
            if guard is None or guard > _NEGLIGIBLE or (node.op == "Add" and guard < 0):
                break
        name = varying[0]
    return name


def _without_zero_test(context: GraphContext, name: str) -> str:
    """`x`, if `name` is `x + k * (total == 0)`, by which converters of scikit-learn models avoid 0 / 0."""
    node = _producer(context, name)
    for term, guard in (node.inputs, node.inputs[::-1]) if node.op == "Add" else ():
        test = _producer(context, guard)
        factors = [factor for factor in test.inputs if factor in context.data]
        if (_producer(context, factors[0]) if test.op == "Mul" and len(factors) == 1 else test).op in ("Not", "Equal"):
            return term
    return name


def _unshifted(context: GraphContext, name: str) -> str:
    """`x`, if `name` is `x - max(x)`, which has the same softmax."""
    node = _producer(context, name)
    if node.op == "Sub":
        top = _producer(context, _broadcast_source(context, node.input(1)))
        if _is_reduction(top, Reduction.MAX) and _same(context, top.input(0), node.input(0)):
            return node.input(0)
    return name


def _log_sum_exp(context: GraphContext, name: str, x: str) -> Node | None:
    """The node that sums, if `name` is `log(sum(exp(x)))`, perhaps with the maximum taken out and added again."""
    node = _producer(context, _broadcast_source(context, name))
    if node.op == "LogSumExp":
        return node if _same(context, node.input(0), x) else None
    for term in node.inputs if node.op == "Add" else (name,):
        logged = _operand(context, _broadcast_source(context, term), "Log")
        total = _producer(context, _broadcast_source(context, logged))
        exponent = _operand(context, total.input(0), "Exp") if _is_reduction(total, Reduction.SUM) else ""
        if exponent and _same(context, _unshifted(context, exponent) if node.op == "Add" else exponent, x):
            return total
    return None


def _spelt_sigmoid(context: GraphContext, node: Node) -> OutputActivation | None:
    """`1 / (1 + exp(-z))` and `exp(z) / (1 + exp(z))`."""
    numerator, denominator = _fraction(context, node)
    total = _producer(context, denominator)
    for power, one in (total.inputs, total.inputs[::-1]) if total.op == "Add" else ():
        if (exponent := _operand(context, power, "Exp")) and context.number(one) == 1:
            if numerator:
                return OutputActivation(SIGMOID, exponent) if _same(context, numerator, power) else None
            if negated := _operand(context, exponent, "Neg"):
                return OutputActivation(SIGMOID, negated)
            return OutputActivation(SIGMOID, exponent, -1.0)
    return None
