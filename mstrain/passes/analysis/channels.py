"""Following a layer's output channels through whatever rearranges them."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from mstrain.graph import Graph, Node
from mstrain.graph.symbolic import Dim, Dims, UndecidedError, exact_quotient
from mstrain.ops import OPS, attributes
from mstrain.ops.axes import AxisKind, MappedAxis
from mstrain.ops.registry import image_channel_axis, mapped_axes, value_inputs
from mstrain.passes.analysis.context import GraphContext

TO_NCHW = (0, 3, 1, 2)


class Span(NamedTuple):
    """Where channels lie on an axis, which is counted from the end, so that broadcasting does not move it.

    A channel's index there is `position % high // low`. Without `high`, channels fill the axis.
    """

    axis: int
    low: Dim = 1
    high: Dim | None = None


Spans = frozenset[Span] | None
"""None if nothing tells where a value has its channels. Empty if it has no axis for them, as after a Squeeze."""


def whole(*axes: int) -> frozenset[Span]:
    return frozenset(map(Span, axes))


def channel_axis(context: GraphContext, name: str) -> int | None:
    """The one axis of `name` that holds the channels of the last layers, if there is one. The last is -1."""
    spans = find_channels(context, name) or frozenset()
    axes = whole_axes(spans) or ()
    try:
        if not axes and len(context.shape(name)) > 2:
            axes = tuple({span.axis for span in spans})  # such as channels that have taken in some of space
        if len(axes) > 1:
            axes = tuple(axis for axis in axes if context.shape(name)[axis] != 1)
        if len(axes) != 1:
            return None
        return -1 if axes[0] == -1 else axes[0] + len(context.shape(name))
    except UndecidedError:
        return None


def whole_axes(spans: Spans) -> tuple[int, ...] | None:
    """The axes that channels fill. None if they are not known, or share all their axes with something else."""
    if spans is None:
        return None
    axes = tuple(sorted(span.axis for span in spans if span.high is None))
    return axes if axes or not spans else None


def find_channels(
    context: GraphContext,
    name: str,
    given: Mapping[str, Spans] | None = None,
    defined: Callable[[GraphContext, Node], Spans] = lambda context, node: None,
) -> Spans:
    """Where `name` has the channels of the last layers before it.

    Args:
        given: The same for the graph's inputs.
        defined: The channels of any other node that is to count as a layer.
    """
    found = dict(given or {})

    def sources(node: Node) -> Iterable[str]:
        try:
            own = defined(context, node) or layer_channels(context, node)
        except UndecidedError:
            return ()
        if own:
            found.update(dict.fromkeys(node.outputs, own))
        return () if own else value_inputs(node)

    for node in context.leading_to([name], sources):
        if node.subgraphs:
            for inner, operands in context.inside(node):
                passed = {key: found.get(outer) for key, outer in operands.items()}
                for output, result in zip(node.outputs, inner.graph.outputs):
                    found[output] = _union([found.get(output), find_channels(inner, result, passed, defined)])
        elif node.output(0) not in found:
            found.update(dict.fromkeys(node.outputs, channels_after(context, node, found)))
    return found.get(name)


def layer_channels(context: GraphContext, node: Node) -> Spans:
    """Where a layer puts its output channels. None for any other node."""
    definition, weights = OPS[node.op], [name not in context.data for name in node.inputs]
    if definition.is_convolution:
        return whole(-1 if image_channel_axis(node) == -1 else 1 - len(context.shape(node.input(1))))
    if definition.recurrent:
        return whole(-1, -3)  # the units, and the directions
    if node.op == "Gather" and weights[0] and not weights[1]:
        return whole(-1) if attributes(node)["axis"] == 0 and len(context.shape(node.input(0))) > 1 else None
    if not definition.product or not any(weights[:2]) or _resamples(context, node):
        return None
    if node.op == "MatMul":
        stored = context.graph.tensors.get(node.input(1))
        is_vector = stored is not None and stored.ndim == 1
        return whole() if is_vector else whole(-1 if weights[1] else -2)
    rank, own = len(context.shape(node.output(0))), []
    for axis, mapped in enumerate(_mapped_axes(context, node)):
        if all(is_weight or source is None for source, is_weight in zip(mapped.inputs, weights)):
            own.append(axis - rank)
    return whole(*own) or None


def _resamples(context: GraphContext, node: Node) -> bool:
    """Whether a product is with a fixed table in a model that has weights, as when it resizes an image."""
    tables = [name for name in node.inputs[:2] if name not in context.data]
    return context.learnt.isdisjoint(tables) and not context.learnt.isdisjoint(node.inputs)


def channels_after(context: GraphContext, node: Node, found: Mapping[str, Spans]) -> Spans:
    """Where the result of a node that is no layer has the channels that its inputs have as in `found`."""
    try:
        return _channels_after(context, node, found)
    except UndecidedError:
        return None


def _channels_after(context: GraphContext, node: Node, found: Mapping[str, Spans]) -> Spans:
    definition = OPS[node.op]
    if definition.product and not definition.is_convolution:
        return _after_product(context, node, found)
    spans = _union(found.get(name) for name in value_inputs(node))
    if node.op == "LayerNorm" and attributes(node)["axis"] == -1 and (spans is None or Span(-1) in spans):
        return whole(-1)
    if definition.image_outputs and spans is None:
        return whole(-1 if image_channel_axis(node) == -1 else 1 - len(context.shape(node.output(0))))
    if not spans:
        # Single channels that are joined may be classes, or may be positions.
        return None if node.op == "Concat" else spans
    if definition.elementwise:
        return spans
    if definition.axes.in_place:
        return frozenset(span for span in spans if span.high is None or _keeps_size(context, node, span.axis)) or None
    if definition.reshapes and not attributes(node).get("axes"):
        return _reshaped(spans, context.shape(node.input(0)), context.shape(node.output(0)))
    return _mapped_spans(context, node, found)


def _union(parts: Iterable[Spans]) -> Spans:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if known else None


def _keeps_size(context: GraphContext, node: Node, axis: int) -> bool:
    return context.shape(node.input(0))[axis] == context.shape(node.output(0))[axis]


def _mapped_axes(context: GraphContext, node: Node) -> list[MappedAxis]:
    if node.refs:
        node = node.replace(attrs=context.sizes.attributes(node))
    return mapped_axes(node, context.shape)


def _mapped_spans(context: GraphContext, node: Node, found: Mapping[str, Spans]) -> Spans:
    """The spans that the op's axis map carries to its result: none if it reduces them, and None if it loses them."""
    rank, kept, is_reduced = len(context.shape(node.output(0))), set[Span](), False
    for mapped in _mapped_axes(context, node):
        for name, axis in zip(node.inputs, mapped.inputs):
            if axis is None or name not in value_inputs(node):
                continue
            spans = [span for span in found.get(name) or () if span.axis == axis - len(context.shape(name))]
            if (after := mapped.outputs[0]) is not None:
                kept.update(span._replace(axis=after - rank) for span in spans)
            elif spans and mapped.kind == AxisKind.REDUCED:
                is_reduced = True
    return frozenset(kept) if kept or is_reduced else None


def _strides(shape: Dims) -> dict[int, Dim]:
    return {axis: math.prod(shape[len(shape) + axis + 1 :]) for axis in range(-len(shape), 0)}


def _divides(small: Dim, large: Dim) -> bool:
    return exact_quotient(large, small) is not None


def _reshaped(spans: frozenset[Span], before: Dims, after: Dims) -> Spans:
    """A reshape keeps each element's place in the flat order, and so the strides between which channels count."""
    old, new = _strides(before), _strides(after)
    runs: list[tuple[Dim, Dim]] = []
    for span in sorted(spans, key=lambda span: -span.axis):
        low, high = span.low * old[span.axis], (span.high or before[span.axis]) * old[span.axis]
        if low != high and runs and runs[-1][1] == low:
            low = runs.pop()[0]
        runs.append((low, high))
    if all(low == high for low, high in runs):
        ones = [axis for axis in new if after[axis] == 1 and new[axis] == runs[0][0] and axis != -len(after)]
        same = [axis for axis in ones if Span(axis) in spans or Span(axis + len(after) - len(before)) in spans]
        return whole(*(same or ones)[-1:])
    result = set()
    for low, high in runs:
        for axis, first in new.items():
            last = first * after[axis]
            if not (_divides(first, low) or _divides(low, first)) or not (_divides(high, last) or _divides(last, high)):
                continue
            start = low if _divides(first, low) else first
            end = high if _divides(high, last) else last
            if start == end or not _divides(start, end):
                continue
            result.add(Span(axis) if (start, end) == (first, last) else Span(axis, start // first, end // first))
    return frozenset(result) or None


def _after_product(context: GraphContext, node: Node, found: Mapping[str, Spans]) -> Spans:
    """Channels outlast a product that sums over another axis, as that of attention with its values does."""
    if not any(found.get(name) for name in node.inputs):
        return None
    if node.op == "MatMul" and any(len(context.shape(name)) < 2 for name in node.inputs[:2]):
        return None
    kept = _mapped_spans(context, node, found)
    return whole(-1) if not kept and node.op == "MatMul" and node.input(1) not in context.data else kept


def input_channel_axis(graph: Graph, name: str) -> int | None:
    """The axis of the input `name` that the first layer to read it takes for channels, if anything tells."""
    perm: tuple[int, ...] = ()
    while readers := [node for node in graph.readers(name) if not OPS[node.op].shape_only]:
        node, definition = readers[0], OPS[readers[0].op]
        axes = node.attrs.get("axes")
        if definition.images:
            axis = image_channel_axis(node)
        elif node.op == "Reduce" and isinstance(axes, tuple) and set(axes) in ({1, 2}, {2, 3}, {-2, -1}):
            axis = -1 if 1 in axes else 1
        elif node.op == "Transpose" and not perm and isinstance(node.attrs.get("perm"), tuple):
            perm, name = node.attrs["perm"], node.output(0)
            continue
        elif definition.axes.in_place:
            name = node.output(0)
            continue
        else:
            # Lite's converter puts this transpose behind an input that it has made channels-last.
            return -1 if perm == TO_NCHW else None
        if not perm:
            return axis
        return -1 if perm[axis] == len(perm) - 1 else perm[axis]
    return None
