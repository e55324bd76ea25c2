"""Masks. A constant such as -1e9 is infinite in float16, and 0 times that is not a number."""

from collections.abc import Iterator, Sequence

import numpy as np

from mstrain.formats.coreml.network import COMPARISONS, HALF_MAX, CoreMLBuilder, Writer, moves_elements
from mstrain.formats.coreml.table import WRITERS
from mstrain.graph import Node, Quantized
from mstrain.graph.enums import Activation, Reduction
from mstrain.ops import OPS, attributes
from mstrain.passes.analysis.roles import dependents

_MASK = 30_000.0
"""Two of these still add up to a finite float16."""
_FLOOR = -_MASK / 2
"""A score below this has been masked."""

_KEEP_SCALE = ("Where", "Add", "Sub", "Maximum", "Minimum", "Clip", "Pad")


def writers(builder: CoreMLBuilder) -> dict[Node, Writer]:
    """Shrink each huge constant whose size makes no difference, and give the writers that keep it so."""
    found: dict[Node, Writer] = {}
    for name in _huge_constants(builder):
        values = np.asarray(builder.tensors[name])
        if (masked := _masked_by(builder, name)) is not None:
            shrunk = np.where(np.abs(values) > HALF_MAX, np.sign(values) * _MASK, values)
            builder.tensors[name] = shrunk.astype(np.float32)
            found |= dict(_readers_of_mask(builder, masked, float(values.min())))
        elif np.isfinite(values).all():
            products = (node for node in builder.graph.readers(name) if _scales_indicator(builder, node))
            found |= dict.fromkeys(products, _product_keeping_zeros)
    return found


def hazards(builder: CoreMLBuilder) -> Iterator[str]:
    for name in _huge_constants(builder):
        for node in builder.graph.readers(name):
            multiplies = node.op in ("Mul", "Div") or (OPS[node.op].weights and node.op != "BatchNorm")
            if multiplies and not _scales_indicator(builder, node) and np.isfinite(builder.tensors[name]).all():
                yield f"{node} reads {name!r}, whose values are past float16's {HALF_MAX:.0f}"


def _huge_constants(builder: CoreMLBuilder) -> list[str]:
    floats = {name: builder.tensors[name] for name in builder.graph.tensors if builder.tensors[name].dtype.kind == "f"}
    return [
        name
        for name, values in floats.items()
        if not isinstance(values, Quantized) and values.size and max(values.max(), -values.min()) > HALF_MAX
    ]


def _masked_by(builder: CoreMLBuilder, constant: str) -> set[str] | None:
    """The values that hold a huge constant, provided that they all end in nodes which only see that it is huge."""
    masked, pending = {constant}, [constant]
    while pending:
        name = pending.pop()
        if name in builder.graph.outputs:
            return None
        for node in builder.graph.readers(name):
            if _saturates(builder, node, name):
                continue
            if name in node.refs or not _passes_on(builder, node, name):
                return None
            pending += [output for output in node.outputs if output and output not in masked]
            masked.update(pending)
    return masked


def _saturates(builder: CoreMLBuilder, node: Node, name: str) -> bool:
    if node.op in COMPARISONS:
        if _tests_for_mask(builder, node):
            # A constant that is only compared with is no mask.
            return name in builder.graph.ancestors(node.inputs[:1])
        others = [builder.scalar(other) for other in node.inputs if other != name]
        return all(number is not None and abs(number) < -_FLOOR for number in others)
    if node.op == "Reduce" and node.attrs["kind"] in (Reduction.MAX, Reduction.MIN):
        # Raw inputs may be as large as the mask, where activations are not.
        return name in dependents(builder.graph, builder.graph.variables)
    if node.op == "Activation":
        return node.attrs["kind"] in (Activation.SIGMOID, Activation.TANH)
    to_bool = node.op == "Cast" and builder.dtype(node.output(0)).kind == "b"
    return to_bool or OPS[node.op].shape_only or node.op in ("Softmax", "Exp", "ArgMax", "ArgMin")


def _tests_for_mask(builder: CoreMLBuilder, node: Node) -> bool:
    """Whether `node` is such as `scores == -inf`."""
    return node.op in ("Equal", "NotEqual") and _compared_with(builder, node) < -HALF_MAX


def _compared_with(builder: CoreMLBuilder, node: Node) -> float:
    """The number on the right of a comparison, as it was before any mask shrank; 0 if it is none."""
    values = builder.graph.tensors.get(node.inputs[1])
    return float(np.ravel(values)[0]) if values is not None and values.size == 1 else 0.0


def _passes_on(builder: CoreMLBuilder, node: Node, name: str) -> bool:
    if node.op == "Div" and name == node.inputs[0]:
        return 0.5 <= abs(builder.scalar(node.inputs[1]) or 0) <= 100
    if node.op == "Mul":
        other = node.inputs[1] if name == node.inputs[0] else node.inputs[0]
        return 0.01 <= abs(builder.scalar(other) or 0) <= 2 or _is_indicator(builder, other)
    return builder.dtype(node.output(0)).kind == "f" and (node.op in _KEEP_SCALE or moves_elements(node))


def _is_indicator(builder: CoreMLBuilder, name: str, depth: int = 12) -> bool:
    """Whether a value is made of truths, or is 1 less an input, as the mask of an attention is."""
    if name in builder.tensors:
        return name not in builder.graph.variables and bool(np.isin(builder.tensors[name], (-1, 0, 1)).all())
    node = builder.graph.producers.get(name)
    if node is None or builder.dtype(name).kind == "b":
        return builder.dtype(name).kind != "f"
    if not depth:
        return False
    if node.op == "Sub" and 1 in map(builder.scalar, node.inputs):
        return all(_is_indicator(builder, x, depth - 1) or _is_input(builder, x) for x in node.inputs)
    if moves_elements(node) or node.op == "Mul":
        parts = node.inputs if node.op in ("Concat", "Mul") else node.inputs[:1]
        return all(_is_indicator(builder, x, depth - 1) for x in parts)
    return False


def _is_input(builder: CoreMLBuilder, name: str) -> bool:
    while (node := builder.graph.producers.get(name)) and moves_elements(node):
        name = node.inputs[0]
    return name in builder.graph.input_names


def _scales_indicator(builder: CoreMLBuilder, node: Node) -> bool:
    computed = (name for name in node.inputs if name not in builder.tensors)
    return node.op == "Mul" and any(_is_indicator(builder, name) for name in computed)


def _readers_of_mask(builder: CoreMLBuilder, masked: set[str], lowest: float) -> Iterator[tuple[Node, Writer]]:
    for node in (node for name in masked for node in builder.graph.readers(name)):
        if node.op == "Softmax":
            yield node, _floored_softmax
            readers = builder.graph.readers(node.output(0))
            tests = (test for test in readers if test.op == "NotEqual" and len(set(test.inputs)) == 1)
            yield from ((test, _is_all_masked) for test in tests if lowest == -np.inf)
        elif _tests_for_mask(builder, node) and _compared_with(builder, node) == lowest:
            yield node, _is_masked


def _floored_softmax(builder: CoreMLBuilder, x: str) -> str | Sequence[str]:
    """A huge mask swallows the scores, so that a row which is all masked gets equal weights. The floor does that too."""
    return WRITERS["Softmax"](builder, builder.binary("max", x, _FLOOR))


def _is_all_masked(builder: CoreMLBuilder, weights: str, same: str) -> str:
    """PyTorch's attention finds the rows that are all -inf by the NaN of their softmax."""
    softmax = builder.graph.producers[weights]
    scores = softmax.inputs[0]
    top = builder.add("reduceMax", scores, axes=[attributes(softmax)["axis"]], keepDims=True)
    return builder.add("lessEqual", builder.binary("max", top, scores), alpha=_FLOOR)


def _is_masked(builder: CoreMLBuilder, x: str, mask: str) -> str:
    return builder.add("lessEqual" if builder.node.op == "Equal" else "greaterThan", x, alpha=_FLOOR)


def _product_keeping_zeros(builder: CoreMLBuilder, a: str, b: str) -> str:
    indicator = b if a in builder.tensors else a
    is_set = builder.add("notEqual", indicator, alpha=0.0)
    return builder.add("whereBroadcastable", is_set, builder.binary("multiply", a, b), builder.constant(0))
