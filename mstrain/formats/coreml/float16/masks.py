"""Masks. A constant such as -1e9 is infinite in float16, and 0 times that is not a number."""

from collections.abc import Iterator, Sequence

import numpy as np

from mstrain.formats.coreml.network import COMPARISONS, HALF_MAX, WRITERS, LayerWriter, Writer, moves_elements
from mstrain.graph import Node, Quantized
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import OPS, attributes
from mstrain.passes.analysis.roles import dependents

_MASK = 30_000.0
"""Two of these still add up to a finite float16."""
_FLOOR = -_MASK / 2
"""A score below this has been masked."""

_KEEP_SCALE = ("Where", "Add", "AddN", "Sub", "Neg", "Maximum", "Minimum", "Clip", "Pad")


def writers(net: LayerWriter) -> dict[Node, Writer]:
    """Shrink each huge constant whose size makes no difference, and give the writers that keep it so."""
    found: dict[Node, Writer] = {}
    for name in _huge_constants(net):
        values = np.asarray(net.tensors[name])
        if (masked := _masked_by(net, name)) is not None:
            net.tensors[name] = np.where(np.abs(values) > HALF_MAX, np.sign(values) * _MASK, values).astype(np.float32)
            found |= dict(_readers_of_mask(net, masked, float(values.min())))
        elif np.isfinite(values).all():
            found |= {node: _product_keeping_zeros for node in net.graph.readers(name) if _scales_indicator(net, node)}
    return found


def hazards(net: LayerWriter) -> Iterator[str]:
    for name in _huge_constants(net):
        for node in net.graph.readers(name):
            multiplies = node.op in ("Mul", "Div") or (OPS[node.op].weights and node.op != "BatchNorm")
            if multiplies and not _scales_indicator(net, node) and np.isfinite(net.tensors[name]).all():
                yield f"{node} reads {name!r}, whose values are past float16's {HALF_MAX:.0f}"


def _huge_constants(net: LayerWriter) -> list[str]:
    floats = {name: net.tensors[name] for name in net.graph.tensors if net.tensors[name].dtype.kind == "f"}
    return [
        name
        for name, values in floats.items()
        if not isinstance(values, Quantized) and values.size and max(values.max(), -values.min()) > HALF_MAX
    ]


def _masked_by(net: LayerWriter, constant: str) -> set[str] | None:
    """The values that hold a huge constant, provided that they all end in nodes which only see that it is huge."""
    masked, pending = {constant}, [constant]
    while pending:
        name = pending.pop()
        if name in net.graph.outputs:
            return None
        for node in net.graph.readers(name):
            if _saturates(net, node, name):
                continue
            if name in node.refs or not _passes_on(net, node, name):
                return None
            pending += [output for output in node.outputs if output and output not in masked]
            masked.update(pending)
    return masked


def _saturates(net: LayerWriter, node: Node, name: str) -> bool:
    if node.op in COMPARISONS:
        if _tests_for_mask(net, node):
            # A constant that is only compared with is no mask.
            return name in net.graph.ancestors(node.inputs[:1])
        others = [net.scalar(other) for other in node.inputs if other != name]
        return all(number is not None and abs(number) < -_FLOOR for number in others)
    if node.op == "Reduce" and node.attrs["kind"] in (Reduction.MAX, Reduction.MIN):
        # Raw inputs may be as large as the mask, where activations are not.
        return name in dependents(net.graph, net.graph.variables)
    if node.op == "Activation":
        return node.attrs["kind"] in (Activation.SIGMOID, Activation.TANH)
    to_bool = node.op == "Cast" and net.dtype(node.output(0)).kind == "b"
    return to_bool or OPS[node.op].shape_only or node.op in ("Softmax", "Exp", "ArgMax", "ArgMin")


def _tests_for_mask(net: LayerWriter, node: Node) -> bool:
    """Whether `node` is such as `scores == -inf`."""
    return node.op in ("Equal", "NotEqual") and _compared_with(net, node) < -HALF_MAX


def _compared_with(net: LayerWriter, node: Node) -> float:
    """The number on the right of a comparison, as it was before any mask shrank; 0 if it is none."""
    values = net.graph.tensors.get(node.inputs[1])
    return float(np.ravel(values)[0]) if values is not None and values.size == 1 else 0.0


def _passes_on(net: LayerWriter, node: Node, name: str) -> bool:
    if node.op == "Div" and name == node.inputs[0]:
        return 0.5 <= abs(net.scalar(node.inputs[1]) or 0) <= 100
    if node.op == "Mul":
        other = node.inputs[name == node.inputs[0]]
        return 0.01 <= abs(net.scalar(other) or 0) <= 2 or _is_indicator(net, other)
    return net.dtype(node.output(0)).kind == "f" and (node.op in _KEEP_SCALE or moves_elements(node))


def _is_indicator(net: LayerWriter, name: str, depth: int = 12) -> bool:
    """Whether a value is made of truths, or is 1 less an input, as the mask of an attention is."""
    if name in net.tensors:
        return name not in net.graph.variables and bool(np.isin(net.tensors[name], (-1, 0, 1)).all())
    node = net.graph.producers.get(name)
    if node is None or net.dtype(name).kind == "b":
        return net.dtype(name).kind != "f"
    if not depth:
        return False
    if node.op == "Sub" and 1 in map(net.scalar, node.inputs):
        return all(_is_indicator(net, x, depth - 1) or _is_input(net, x) for x in node.inputs)
    if moves_elements(node) or node.op in ("Neg", "Mul"):
        parts = node.inputs if node.op in ("Concat", "Mul") else node.inputs[:1]
        return all(_is_indicator(net, x, depth - 1) for x in parts)
    return False


def _is_input(net: LayerWriter, name: str) -> bool:
    while (node := net.graph.producers.get(name)) and moves_elements(node):
        name = node.inputs[0]
    return name in net.graph.input_names


def _scales_indicator(net: LayerWriter, node: Node) -> bool:
    return node.op == "Mul" and any(name not in net.tensors and _is_indicator(net, name) for name in node.inputs)


def _readers_of_mask(net: LayerWriter, masked: set[str], lowest: float) -> Iterator[tuple[Node, Writer]]:
    for node in (node for name in masked for node in net.graph.readers(name)):
        if node.op == "Softmax":
            yield node, _floored_softmax
            tests = (test for test in net.graph.readers(node.output(0)) if test.op == "IsNaN")
            yield from ((test, _is_all_masked) for test in tests if lowest == -np.inf)
        elif _tests_for_mask(net, node) and _compared_with(net, node) == lowest:
            yield node, _is_masked


def _floored_softmax(net: LayerWriter, x: str) -> str | Sequence[str]:
    """A huge mask swallows the scores, so that a row which is all masked gets equal weights. The floor does that too."""
    return WRITERS["Softmax"](net, net.binary("max", x, _FLOOR))


def _is_all_masked(net: LayerWriter, weights: str) -> str:
    """PyTorch's attention finds the rows that are all -inf by the NaN of their softmax."""
    softmax = net.graph.producers[weights]
    scores = softmax.inputs[0]
    top = net.add("reduceMax", scores, axes=[attributes(softmax)["axis"]], keepDims=True)
    return net.add("lessEqual", net.binary("max", top, scores), alpha=_FLOOR)


def _is_masked(net: LayerWriter, x: str, mask: str) -> str:
    return net.add("lessEqual" if net.node.op == "Equal" else "greaterThan", x, alpha=_FLOOR)


def _product_keeping_zeros(net: LayerWriter, a: str, b: str) -> str:
    indicator = b if a in net.tensors else a
    is_set = net.add("notEqual", indicator, alpha=0.0)
    return net.add("whereBroadcastable", is_set, net.binary("multiply", a, b), net.constant(0))
