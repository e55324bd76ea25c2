"""The layers that give an output its classes, and the steps from them to it."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Graph, Node
from mstrain.graph.enums import Activation, FilterLayout
from mstrain.graph.symbolic import Dim, UndecidedError
from mstrain.graph.windows import filter_perm, permuted
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import value_inputs
from mstrain.passes.analysis.channels import Span, Spans, channels_after, layer_channels, whole
from mstrain.passes.analysis.context import GraphContext
from mstrain.passes.analysis.outputs import OutputMeaning
from mstrain.passes.analysis.outputs.spellings import OutputActivation, output_activation
from mstrain.passes.branches import with_inlined_branches

_FOLLOWERS = ("Softmax", "LogSoftmax", "Reduce", "Norm", "LogSumExp", "BiasAdd", "BatchNorm", "MatMul", "Einsum")
"""With the ops that work on single elements or move them, those that may follow a last layer."""
_OUTPUT_ACTIVATIONS = (Activation.SIGMOID, Activation.HARD_SIGMOID, Activation.SOFTPLUS)


class LastLayer(NamedTuple):
    """A layer whose channels are `[outer, classes, inner]`, flattened.

    Attributes:
        axis: That of its result's channels, from the end. None if its weight is a vector, so that there is none.
        outer: How many times it holds all the classes, as for each anchor or each pixel of a patch.
        inner: How many neighbouring channels belong to one class, as before a pixel shuffle.
    """

    node: Node
    axis: int | None
    classes: int
    outer: int = 1
    inner: int = 1

    @property
    def spans(self) -> frozenset[Span]:
        """Where its result has the classes."""
        if self.axis is None:
            return whole()
        if self.outer * self.inner == 1:
            return whole(self.axis)
        return frozenset([Span(self.axis, self.inner, self.inner * self.classes)])


@dataclass(frozen=True)
class Head:
    """The last layers of an output.

    Attributes:
        steps: The nodes from the layers to the output, in order. An activation counts as its last node alone.
        activations: Those, by the value that each gives.
        spans: Where the results of the layers and steps have the classes.
    """

    context: GraphContext
    output: str
    layers: tuple[LastLayer, ...]
    steps: tuple[Node, ...]
    activations: Mapping[str, OutputActivation]
    spans: Mapping[str, Spans]

    def class_span(self, name: str) -> Span | None:
        return next(iter(self.spans[name] or ()), None)

    def operands(self, node: Node) -> list[str]:
        """The inputs of a step that come from the layers."""
        activation = self.activations.get(node.output(0))
        return [activation.logits] if activation else [name for name in value_inputs(node) if name in self.spans]

    @property
    def classes(self) -> Dim:
        span = self.class_span(self.output)
        return self.context.shape(self.output)[span.axis] if span else 1


def with_decided_branches(graph: Graph) -> Graph:
    """`graph` with the branch in the place of each If that shapes alone decide, such as PyTorch writes for a Squeeze."""
    context, taken = GraphContext(graph), {}
    for node in graph.nodes:
        if node.op == "If" and (condition := context.constant(node.input(0))) is not None:
            taken[node] = "then_branch" if condition.any() else "else_branch"
    return with_decided_branches(with_inlined_branches(graph, taken).pruned()) if taken else graph


def find_head(context: GraphContext, output: str, meaning: OutputMeaning) -> Head:
    """The dense layers or convolutions whose channels are the classes of `output`.

    Raises:
        ModelError: Saying what the output ends in instead.
    """
    try:
        return _Search(context, output).head(meaning)
    except UndecidedError as error:
        raise ModelError(f"its last steps cannot be followed: {error}") from error


class _Search:
    def __init__(self, context: GraphContext, output: str) -> None:
        self.context, self.output = context, output
        self.activations: dict[str, OutputActivation] = {}
        self.layers: list[Node] = []
        self.obstacles: list[Node] = []
        met = context.leading_to([output], self._sources)
        self.steps = [node for node in met if node not in self.layers and node not in self.obstacles]

    def _sources(self, node: Node) -> Iterable[str]:
        if activation := output_activation(self.context, node):
            self.activations[node.output(0)] = activation
            return (activation.logits,)
        if OPS[node.op].product and layer_channels(self.context, node) is not None:
            is_plain = attributes(node).get("groups", 1) == 1
            (self.layers if is_plain else self.obstacles).insert(0, node)
        elif self._may_follow(node):
            return value_inputs(node)
        else:
            self.obstacles.append(node)
        return ()

    def _may_follow(self, node: Node) -> bool:
        if node.op != "Activation":
            op = OPS[node.op]
            return op.elementwise or op.quantizes or op.selects or op.resamples or node.op in _FOLLOWERS
        # A model that ends in a hidden layer's activation gives features. SqueezeNet pools a ReLU of its logits, and
        # some models cap theirs by a multiple of a tanh.
        kind, later = node.attrs["kind"], self.context.graph.descendants(node.outputs)
        after = {other.op for other in self.context.graph.nodes if other.output(0) in later and other is not node}
        if kind == Activation.RELU:
            return not after.isdisjoint(("Reduce", "AvgPool", "MaxPool"))
        return kind in _OUTPUT_ACTIVATIONS or (kind == Activation.TANH and not after.isdisjoint(("Mul", "Div")))

    def _follow(self, layers: Iterable[LastLayer]) -> dict[str, Spans]:
        spans: dict[str, Spans] = {layer.node.output(0): layer.spans for layer in layers}
        for node in self.steps:
            if activation := self.activations.get(node.output(0)):
                if activation.logits in spans:
                    spans[node.output(0)] = spans[activation.logits]
            elif any(name in spans for name in value_inputs(node)):
                spans |= dict.fromkeys(node.outputs, channels_after(self.context, node, spans))
        return spans

    def _channel_groupings(self, node: Node, classes: Dim) -> Iterator[LastLayer]:
        """The ways in which a layer's channels may hold that many classes."""
        axes = [span.axis for span in layer_channels(self.context, node) or ()]
        width = self.context.shape(node.output(0))[axes[0]] if axes else 1
        if len(axes) > 1 or not isinstance(width, int):
            return
        yield LastLayer(node, axes[0] if axes else None, width)
        if isinstance(classes, int) and 1 < classes < width and width % classes == 0:
            yield LastLayer(node, axes[0], classes, outer=width // classes)
            yield LastLayer(node, axes[0], classes, inner=width // classes)

    def head(self, meaning: OutputMeaning) -> Head:
        axis = self._class_axis(meaning)
        classes = 1 if axis is None else self.context.shape(self.output)[axis]
        wanted, layers = whole() if axis is None else whole(axis), []
        for node in self.layers:
            for layer in self._channel_groupings(node, classes):
                if self._follow([layer]).get(self.output) == wanted:
                    layers.append(layer)
                    break
        # A gate of one channel may end up on the class axis too, by broadcasting.
        layers = [layer for layer in layers if layer.classes > 1] or layers
        if not layers:
            raise ModelError(self._why_no_layers())
        spans = self._follow(layers)
        steps = tuple(node for node in self.steps if node.output(0) in spans)
        head = Head(self.context, self.output, tuple(layers), steps, self.activations, spans)
        self._require_replaceable(head)
        return head

    def _class_axis(self, meaning: OutputMeaning) -> int | None:
        shape, axes = self.context.shape(self.output), meaning.class_axes
        if axes is None:
            axes = tuple(range(1, len(shape)))
        axes = tuple(axis for axis in axes if shape[axis] != 1) or axes[-1:]
        if len(axes) > 1 and self.layers and not self.obstacles:
            raise ModelError(
                f"its classes may lie on any of the axes {list(axes)}. "
                "Say which by compiling it first with loss=mstrain.Loss(name, class_axis=...)"
            )
        return axes[-1] % len(shape) - len(shape) if axes else None

    def _why_no_layers(self) -> str:
        if self.obstacles:
            return f"it ends in {self.obstacles[0]}"
        return f"the channels of {self.layers[-1]} are not its classes" if self.layers else "it ends in its input"

    def _require_replaceable(self, head: Head) -> None:
        """Refuse layers that give features: those that feed one another, or meet other data channel by channel."""
        context = self.context
        results = {layer.node.output(0) for layer in head.layers}
        for layer in head.layers:
            if not results.isdisjoint(context.graph.ancestors(layer.node.inputs)):
                raise ModelError(f"it ends in a sum of layers, of which {layer.node} reads another")
        for node in head.steps:
            is_relu = node.op == "Activation" and node.attrs["kind"] == Activation.RELU
            if is_relu and not all(is_pointwise(context, layer.node) for layer in head.layers):
                raise ModelError(f"it ends in {node}")
            if (spans := head.spans[node.output(0)]) is None or len(spans) > 1:
                raise ModelError(f"its classes cannot be followed through {node}")
            if node.output(0) in head.activations:
                continue
            for name in node.inputs:
                if name in context.data and name not in head.spans and varies_by_class(head, node, name):
                    raise ModelError(f"{node} also reads {name!r}, which has a value for each of the old classes")


def varies_by_class(head: Head, node: Node, name: str) -> bool:
    """Whether `name`, which an elementwise step or a Concat reads, has more than one value along the classes."""
    span = head.class_span(node.output(0))
    if not span or not (OPS[node.op].elementwise or node.op == "Concat"):
        return False
    shape = head.context.shape(name)
    return len(shape) >= -span.axis and shape[span.axis] != 1


def is_pointwise(context: GraphContext, node: Node) -> bool:
    """Whether a node is a 1x1 convolution: a dense layer at each pixel."""
    if node.op != "Conv":
        return False
    attrs, shape = attributes(node), context.shape(node.input(1))
    *window, _, _ = permuted(shape, filter_perm(len(shape), attrs["filter_layout"], FilterLayout.SIO))
    pads = () if isinstance(attrs["pads"], str) else attrs["pads"]
    return set(window) | set(attrs["strides"]) == {1} and not np.any(pads)


def is_row_per_example(head: Head, name: str) -> bool:
    """Whether all axes of a value but the first and that of the classes have the length 1."""
    span, shape = head.class_span(name), head.context.shape(name)
    return (
        span is not None and span.high is None and math.prod(shape[1:]) == shape[span.axis] and len(shape) > -span.axis
    )
