"""Norms and their guards. In float16 a square overflows from 256 on, and an epsilon such as 1e-9 is zero."""

import functools
import math
from collections.abc import Sequence

from mstrain.formats.coreml.network import HALF_TINY, WRITERS, LayerWriter, Writer, moves_elements
from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.ops import attributes
from mstrain.ops.shapes import as_ints


def writers(net: LayerWriter) -> dict[Node, Writer]:
    found: dict[Node, Writer] = {}
    for node in net.graph.nodes:
        if writer := _as_norm(net, node):
            found[node] = writer
        elif node.op in ("Div", "Reciprocal", "Rsqrt", "Log") and (epsilon := _lost_epsilon(net, node.inputs[-1])):
            found[node] = functools.partial(_guarded, epsilon=epsilon)
    return found


def scaled_root(net: LayerWriter, x: str, kind: str, axes: Sequence[int], epsilon: float) -> tuple[str, str, str]:
    """A scale `s`, `x / s`, and `sqrt(reduce(x * x) + epsilon) / s` with the axes kept. No square in it is above 1."""
    top = net.add("reduceMax", net.unary("ABS", x), axes=axes, keepDims=True)
    scale = net.binary("max", top, max(math.sqrt(epsilon), HALF_TINY))
    scaled = net.binary("divide", x, scale)
    total = net.add(kind, net.binary("multiply", scaled, scaled), axes=axes, keepDims=True)
    if epsilon:
        share = net.binary("divide", math.sqrt(epsilon), scale)
        total = net.binary("add", total, net.binary("multiply", share, share))
    if 0 < math.sqrt(epsilon) < HALF_TINY:
        total = _without_zeros(net, total)
    return scale, scaled, net.unary("SQRT", total)


def _split_number(net: LayerWriter, name: str, *ops: str) -> tuple[str, float]:
    """`(x, number)` for a value that one of `ops` makes of both, and otherwise `(name, 0)`."""
    node = net.graph.producers.get(name)
    if node and node.op in ops and len(node.inputs) > 1:
        for x, other in (node.inputs[:2], node.inputs[1::-1]):
            if number := net.scalar(other):
                return x, number
    return name, 0.0


def _squared(net: LayerWriter, name: str) -> str:
    """The value that `name` is the square of, if any."""
    node = net.graph.producers.get(name)
    if node is None:
        return ""
    is_power = node.op == "Pow" and net.scalar(node.inputs[1]) == 2
    is_square = is_power or node.op == "Square" or (node.op == "Mul" and len(set(node.inputs)) == 1)
    return node.inputs[0] if is_square and net.shape(node.inputs[0]) == net.shape(name) else ""


def _as_norm(net: LayerWriter, node: Node) -> Writer | None:
    """A writer for `sqrt(mean(x * x) + epsilon)`, as in RMSNorm, or for its reciprocal."""
    power = net.scalar(node.inputs[1]) if node.op == "Pow" else {"Sqrt": 0.5, "Rsqrt": -0.5}.get(node.op)
    if power not in (0.5, -0.5):
        return None
    total, epsilon = _split_number(net, node.inputs[0], "Add")
    reduction = net.graph.producers.get(total)
    if reduction is None or reduction.op != "Reduce" or reduction.refs or epsilon < 0:
        return None
    attrs, x = attributes(reduction), _squared(net, reduction.inputs[0])
    if not x or attrs["kind"] not in (Reduction.MEAN, Reduction.SUM) or net.dtype(x).kind != "f":
        return None
    if not net.shape(total) or net.shape(total) != net.shape(node.output(0)):
        return None
    axes = as_ints(attrs["axes"]) or range(len(net.shape(x)))

    def write(net: LayerWriter, *inputs: str) -> str:
        scale, _, root = scaled_root(net, x, f"reduce{attrs['kind'].title()}", axes, epsilon)
        norm = net.binary("multiply", scale, root)
        norm = _without_zeros(net, norm) if 0 < math.sqrt(epsilon) < HALF_TINY else norm
        y = norm if power == 0.5 else net.binary("divide", 1.0, norm)
        return y if attrs["keepdims"] else net.add("squeeze", y, axes=axes)

    return write


def _lost_epsilon(net: LayerWriter, name: str) -> float:
    """The least that a value can be, if that is a guard against zero which float16 may lose. Otherwise 0."""
    node = net.graph.producers.get(name)
    if node is None:
        return 0.0
    if node.op == "Sqrt":
        return 0.0 if _as_norm(net, node) else math.sqrt(_lost_epsilon(net, node.inputs[0]))
    if moves_elements(node):
        return _lost_epsilon(net, node.inputs[0])
    epsilon = _split_number(net, name, "Add", "Maximum", "Clip")[1]
    return epsilon if 0 < epsilon < HALF_TINY else 0.0


def _without_zeros(net: LayerWriter, x: str) -> str:
    return net.binary("add", x, net.binary("multiply", net.add("equal", x, alpha=0.0), HALF_TINY))


def _guarded(net: LayerWriter, *inputs: str, epsilon: float) -> str | Sequence[str]:
    """The node's layers, where a last input of 0 stands for `epsilon`. In float32 it is never 0."""
    *others, guarded = inputs
    y = WRITERS[net.node.op](net, *others, _without_zeros(net, guarded))
    if net.node.op != "Log":
        return y
    return net.add("whereBroadcastable", net.add("equal", guarded, alpha=0.0), net.constant(math.log(epsilon)), str(y))
