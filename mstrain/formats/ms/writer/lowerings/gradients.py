"""The training forms of layers, and gradients, in the ops of Lite's training runtime."""

import math
from typing import Any

import numpy as np

from mstrain.formats.decompositions.builder import Unwritable, Values
from mstrain.formats.decompositions.layouts import in_layouts
from mstrain.formats.decompositions.windows import LOWEST, path_of
from mstrain.formats.ms.table import row_for
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.losses import is_plain_loss, loss_and_gradient
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Node
from mstrain.graph.enums import Activation, Padding, Reduction
from mstrain.ops import attributes
from mstrain.ops.images.pooling import cell_counts
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients


def _forward_nodes(builder: LiteBuilder, op: str) -> list[Node]:
    return [node for node in builder.producers.values() if node.op == op]


@lowers("DropoutTraining")
def _dropout(builder: LiteBuilder, node: Node) -> Values:
    outputs = node.outputs[0], node.output(1) or builder.like(node.outputs[0])
    return builder.emit("Dropout", node.inputs[:1], outputs, keep_prob=1 - node.attrs["rate"])


@lowers("BatchNormTraining")
def _batch_norm(builder: LiteBuilder, node: Node) -> Values:
    x, scale, offset, *running = node.inputs
    if not attributes(node)["unbiased"] and builder.rank(x) != 2:
        raise Unwritable("Lite moves a running variance only toward the unbiased estimate")
    if builder.rank(x) == 2 and attributes(node)["unbiased"]:
        # At rank 2, Lite moves the running variance toward the biased estimate.
        return in_layouts(builder, node, builder.supported.layouts)
    if builder.rank(x) > 4:
        y, *others = builder.again(node, builder.reshape(x, (-1, 1, 1, *builder.sizes(x, [-1]))), *node.inputs[1:])
        return builder.reshape_like(y, x), *others
    running = [builder.in_place.get(name, name) for name in running]
    builder.in_place.update(zip(node.outputs[3:], running))
    mean, var = (node.output(position) or builder.like(scale) for position in (1, 2))
    outputs = node.outputs[0], builder.like(scale), builder.like(scale), mean, var
    fields = {key: attributes(node)[key] for key in ("epsilon", "momentum")}
    builder.emit("FusedBatchNorm", [x, scale, offset, *running], outputs, **fields, mode=1)
    return outputs[0], *outputs[3:]


@lowers("BatchNormGrad")
def _batch_norm_grad(builder: LiteBuilder, node: Node) -> Values:
    dy, x, scale, mean, var = node.inputs
    if builder.rank(x) > 4:
        rows = (builder.reshape(name, (-1, *builder.sizes(x, [-1]))) for name in (dy, x))
        dx, *others = builder.again(node, *rows, scale, mean, var)
        return builder.reshape_like(dx, x), *others
    # Lite overwrites the variance, so a stored one goes through a copy.
    if var in builder.tensors:
        copy = builder.like(var)
        builder.emit("MulFusion", [var, builder.literal(1)], [copy])
        var = copy
    outputs = tuple(map(node.output, range(3)))
    return put(builder, node.replace(inputs=(dy, x, scale, mean, var), outputs=outputs), "", {5: mean})


@lowers("LayerNormGrad")
def _layer_norm_grad(builder: LiteBuilder, node: Node) -> Values:
    dy, x, scale, mean, var = node.inputs
    # Lite's op has an epsilon of its own, too small to matter beside the layer's.
    var = builder("Add", var, node.attrs["epsilon"]) if node.attrs["epsilon"] > 1.001e-12 else var
    attrs = {"axis": attributes(node)["axis"] % builder.rank(x), "epsilon": 1e-12}
    node = Node(node.op, (dy, x, scale, mean, var), tuple(map(node.output, range(3))), attrs)
    return put(builder, node, begin_params_axis=builder.rank(x) - builder.rank(scale))


def _image_sizes(builder: LiteBuilder, node: Node) -> tuple[int, ...]:
    sizes = builder.sizes(node.outputs[0])
    if len(sizes) != 4:
        raise Unwritable(f"Lite has it for one or two space axes, not for {len(sizes) - 2}")
    return sizes


@lowers("ConvInputGrad", "ConvWeightGrad")
def _conv_grad(builder: LiteBuilder, node: Node) -> Values:
    attrs, result = attributes(node), _image_sizes(builder, node)
    other = builder.sizes(node.inputs[1])
    image, weight = (result, other) if node.op == "ConvInputGrad" else (other, result)
    pads = path_of(image[1:3], weight[1:3], attrs).pads
    if np.min(pads) < 0:
        raise Unwritable("Lite has no gradient for a convolution with negative pads")
    node = node.replace(attrs={**attrs, "pads": pads, "result_shape": result})
    counts = {"in_channel": image[3], "out_channel": weight[0]}
    return put(builder, node, kernel_size=weight[1:3], **counts, mode=1, format="NHWC")


@lowers("MaxPoolGrad", "AvgPoolGrad")
def _pool_grad(builder: LiteBuilder, node: Node) -> Values:
    """Lite's ops know no explicit pads, and its average divides by the whole window, so the pads are cut off after."""
    dy, attrs, shape = node.inputs[0], node.attrs, _image_sizes(builder, node)
    path = path_of(shape[1:3], attrs["window"], attrs)
    if max(path.dilations) > 1:
        return builder.decompose(node)
    plain = {"window": path.window, "strides": path.strides, "pads": Padding.VALID}
    before, after = zip(*path.reach)
    is_same = path.reach == path_of(shape[1:3], path.window, {**plain, "pads": Padding.SAME}).pads
    if node.op == "MaxPoolGrad" and (is_same or not any(before + after)):
        # Input 1, the pool's result, gives only a shape.
        pads = Padding.SAME if any(before + after) else Padding.VALID
        return put(builder, node.replace(attrs={**plain, "pads": pads}), "", {1: dy})
    if not any(before + after):
        inputs = (forward.inputs[0] for forward in _forward_nodes(builder, "AvgPool"))
        x = next((name for name in inputs if builder.shape(name) == shape), "") or builder.like(node.outputs[0])
        if x not in builder.producers and x not in builder.source.input_names:
            builder.emit("TileFusion", [builder.literal(np.zeros((1, 1, 1, 1))), builder.ints(shape)], [x])
        return put(builder, node.replace(attrs=plain), "", {0: x, 1: dy})
    if node.op == "MaxPoolGrad":
        padded = builder(node.op, dy, builder("Pad", node.inputs[1], LOWEST, pads=before + after, axes=(1, 2)), **plain)
    else:
        rows, columns = cell_counts(shape[1:3], path, attrs.get("count_pads", False))
        shares = builder.literal((math.prod(path.window) / np.maximum(np.outer(rows, columns), 1))[None, :, :, None])
        sizes = tuple(size + sum(pads) for size, pads in zip(shape[1:3], path.reach))
        padded = builder(node.op, builder("Mul", dy, shares), sizes=sizes, **plain)
    ends = tuple(start + size for start, size in zip(before, shape[1:3]))
    return builder("Slice", padded, starts=before, ends=ends, axes=(1, 2))


@lowers("ActivationGrad")
def _activation_grad(builder: LiteBuilder, node: Node) -> Values:
    (dy, value), kind = node.inputs, node.attrs["kind"]
    if kind == Activation.RELU6:
        # Lite lets the gradient through at exactly 6, so it needs the input rather than the output.
        forward = builder.producers.get(value)
        if not (forward and forward.op == "Activation" and forward.attrs["kind"] == kind):
            above_zero = builder("ActivationGrad", dy, value, kind=Activation.RELU)
            return builder("Mul", above_zero, builder.cast(builder("Less", value, 6)))
        return put(builder, node.replace(inputs=(dy, forward.inputs[0])))
    if kind == Activation.ELU:
        # Lite's own is not the derivative.
        below = builder("Mul", builder("Exp", builder("Minimum", value, 0)), attributes(node)["alpha"])
        return builder("Mul", dy, builder("Where", builder("Greater", value, 0), 1, below))
    if kind == Activation.SWISH:
        gate = builder("Activation", value, kind=Activation.SIGMOID)
        through_gate = builder("ActivationGrad", builder("Mul", dy, value), gate, kind=Activation.SIGMOID)
        return builder("Add", builder("Mul", dy, gate), through_gate)
    return put(builder, node) if row_for(node) else builder.decompose(node)


@lowers("SoftmaxGrad")
def _softmax_grad(builder: LiteBuilder, node: Node) -> Values:
    dy, y = node.inputs
    axes = (attributes(node)["axis"],)
    total = builder("Reduce", builder("Mul", dy, y), kind=Reduction.SUM, axes=axes, keepdims=True)
    return builder("Mul", y, builder("Sub", dy, total))


@lowers("BiasGrad")
def _bias_grad(builder: LiteBuilder, node: Node) -> Values:
    dy = node.inputs[0]
    if builder.rank(dy) not in (2, 4):
        dy = builder.reshape(dy, (-1, *builder.sizes(dy, [-1])))
    return put(builder, node.replace(inputs=(dy,)))


@lowers("PackedLSTM")
def _packed_lstm(builder: LiteBuilder, node: Node) -> Values:
    steps, batch, width = builder.sizes(node.outputs[0])
    states = (node.output(position) or builder.like(node.inputs[position]) for position in (1, 2))
    outputs = node.outputs[0], *states, builder.spare((6 * steps * batch * width,)), builder.like(node.inputs[1])
    return builder.emit("LSTM", node.inputs, outputs, **_lstm_fields(builder, node))


def _lstm_fields(builder: LiteBuilder, node: Node) -> dict[str, Any]:
    (directions, _, hidden), (features,) = builder.sizes(node.inputs[1]), builder.sizes(node.inputs[0], [2])
    has_bias = builder.count(node.inputs[3]) > directions * 4 * hidden * (features + hidden)
    return {
        "bidirectional": directions == 2,
        "has_bias": has_bias,
        "input_size": features,
        "hidden_size": hidden,
        "num_layers": 1,
    }


@lowers("Gradient")
def _gradient(builder: LiteBuilder, node: Node) -> Values:
    forward, incoming, wrt = forward_node(node), incoming_gradients(node), node.attrs["wrt"]
    inputs = forward.inputs
    if is_plain_loss(forward) and wrt == (0,) and not any(incoming[1:]):
        gradient = loss_and_gradient(builder, forward)[2]
        return gradient if builder.value(incoming[0]) == 1 else builder("Mul", gradient, incoming[0])
    if forward.op == "PackedLSTM":
        lite = next(other for other in builder.nodes if other.op == "LSTM" and other.inputs == inputs)
        y, h, c, saved, _ = lite.outputs
        pairs = zip((*incoming, "", ""), (y, h, c))
        given = [name or builder.literal(np.zeros(builder.sizes(result))) for name, result in pairs]
        wanted = dict(zip(wrt, node.outputs))
        outputs = [wanted.get(position) or builder.like(name) for position, name in enumerate(inputs)]
        builder.emit("LSTMGrad", [*inputs, y, h, c, *given, saved], outputs, **lite.attrs)
        return node.outputs
    return builder.decompose(node)
