"""Following a layer's output channels through whatever rearranges them."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from mstrain.graph import Graph, Node
from mstrain.graph.symbolic import Dim, Dims, UndecidedError, exact_quotient
from mstrain.ops import OPS, attributes
from mstrain.ops.linear import einsum_labels
from mstrain.ops.registry import image_channel_axis
from mstrain.ops.shapes import as_ints, transpose_perm
from mstrain.passes.analysis.context import GraphContext, value_inputs

TO_NCHW = (0, 3, 1, 2)

_ALONG_AXES = {"Softmax", "LogSoftmax", "Concat", "Split", "Slice", "Pad", "Resize", "LayerNorm"}
_KEEP_AXES = {
    *_ALONG_AXES,
    *("Tile", "Expand", "CastLike", "Quantize", "Dequantize", "FakeQuantize", "Accumulate", "TopK"),
    *("GatherElements", "ScatterElements", "ScatterND", "ReverseSequence"),
}
_REDUCTIONS = ("Reduce", "Norm", "LogSumExp", "ArgMax", "ArgMin")
_CONVOLUTIONS = ("Conv", "ConvTranspose", "DeformConv")
_RECURRENT = ("RNN", "GRU", "LSTM")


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
    weights = [name not in context.data for name in node.inputs]
    if node.op in _CONVOLUTIONS:
        return whole(-1 if image_channel_axis(node) == -1 else 1 - len(context.shape(node.input(1))))
    if node.op in _RECURRENT:
        return whole(-1, -3)  # the units, and the directions
    if node.op == "Gather" and weights[0] and not weights[1]:
        return whole(-1) if attributes(node)["axis"] == 0 and len(context.shape(node.input(0))) > 1 else None
    if node.op not in ("MatMul", "Einsum") or not any(weights[:2]) or _resamples(context, node):
        return None
    if node.op == "MatMul":
        stored = context.graph.tensors.get(node.input(1))
        is_vector = stored is not None and stored.ndim == 1
        return whole() if is_vector else whole(-1 if weights[1] else -2)
    terms, result = _einsum_labels(context, node)
    taken = {label for term, is_weight in zip(terms, weights) if not is_weight for label in term}
    return whole(*(axis - len(result) for axis, label in enumerate(result) if label not in taken)) or None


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
    if node.op in ("MatMul", "Einsum"):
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
    if node.op in _KEEP_AXES or definition.image_outputs:
        return frozenset(span for span in spans if span.high is None or _keeps_size(context, node, span.axis)) or None
    before, after = context.shape(node.input(0)), context.shape(node.output(0))
    if (kept := _kept_axes(context, node, len(before), len(after))) is not None:
        moved = {old - len(before): new - len(after) for new, old in enumerate(kept) if old is not None}
        return frozenset(span._replace(axis=moved[span.axis]) for span in spans if span.axis in moved)
    return _reshaped(spans, before, after) if definition.reshapes else None


def _union(parts: Iterable[Spans]) -> Spans:
    known = [part for part in parts if part is not None]
    return frozenset().union(*known) if known else None


def _keeps_size(context: GraphContext, node: Node, axis: int) -> bool:
    return context.shape(node.input(0))[axis] == context.shape(node.output(0))[axis]


def _kept_axes(context: GraphContext, node: Node, before: int, after: int) -> list[int | None] | None:
    """The axis of its input that each axis of a node's result is, for ops that keep axes whole. Ranks are given."""
    attrs = context.sizes.attributes(node) if node.refs else attributes(node)
    axes: list[int | None] = list(range(before))
    if node.op == "Transpose":
        return list(transpose_perm(attrs, before))
    if node.op in _REDUCTIONS or (node.op == "Squeeze" and attrs["axes"] != ()):
        gone = {axis % before for axis in as_ints(attrs.get("axes", attrs.get("axis")))} or set(range(before))
        return [None if axis in gone else axis for axis in axes if axis not in gone or attrs.get("keepdims")]
    if node.op == "Unsqueeze":
        for axis in sorted(axis % after for axis in as_ints(attrs["axes"])):
            axes.insert(axis, None)
        return axes
    if node.op == "Gather":
        axis = attrs["axis"] % before
        return axes if before == after else [*axes[:axis], *[None] * (after - before + 1), *axes[axis + 1 :]]
    if node.op == "GatherND":
        trailing = axes[attrs["batch_dims"] + context.shape(node.input(1))[-1] :]
        return [*[None] * (after - len(trailing)), *trailing]
    return None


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
            start = low if _divides(first, low) else first if _divides(low, first) else None
            end = high if _divides(high, last) else last if _divides(last, high) else None
            if start is None or end is None or start == end or not _divides(start, end):
                continue
            result.add(Span(axis) if (start, end) == (first, last) else Span(axis, start // first, end // first))
    return frozenset(result) or None


def _einsum_labels(context: GraphContext, node: Node) -> tuple[list[list], list]:
    ranks = [len(context.shape(name)) for name in node.inputs]
    return einsum_labels(node.attrs["equation"], ranks, len(context.shape(node.output(0))))


def _after_product(context: GraphContext, node: Node, found: Mapping[str, Spans]) -> Spans:
    """Channels outlast a product that sums over another axis, as that of attention with its values does."""
    if not any(found.get(name) for name in node.inputs):
        return None
    if node.op == "Einsum":
        terms, result = _einsum_labels(context, node)
    else:
        attrs, ranks = attributes(node), [len(context.shape(name)) for name in node.inputs[:2]]
        if min(ranks) < 2:
            return None
        equation = f"...{'ki' if attrs['transpose_a'] else 'ik'},...{'jk' if attrs['transpose_b'] else 'kj'}->...ij"
        terms, result = einsum_labels(equation, ranks, max(ranks))
    labelled = [(span, term[span.axis]) for name, term in zip(node.inputs, terms) for span in found.get(name) or ()]
    kept = {span._replace(axis=result.index(label) - len(result)) for span, label in labelled if label in result}
    if not kept and node.op == "MatMul" and node.input(1) not in context.data:
        return whole(-1)
    return frozenset(kept) or None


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
        elif definition.elementwise or node.op in _ALONG_AXES:
            name = node.output(0)
            continue
        else:
            # Lite's converter puts this transpose behind an input that it has made channels-last.
            return -1 if perm == TO_NCHW else None
        return axis if not perm else -1 if perm[axis] == len(perm) - 1 else perm[axis]
    return None
