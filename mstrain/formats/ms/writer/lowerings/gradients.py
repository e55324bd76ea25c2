"""The training forms of layers, and gradients, in the ops of Lite's training runtime."""

import math
from typing import Any

import numpy as np

from mstrain.formats.decompositions.windows import LOWEST, path_of
from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.table import row_for
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.losses import is_plain_loss, loss_and_gradient
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node
from mstrain.graph.enums import Activation, Padding, Reduction
from mstrain.ops import attributes
from mstrain.ops.images.pooling import cell_counts
from mstrain.ops.training.gradient_nodes import forward_node, incoming_gradients


def _forward_nodes(w: Writing, op: str) -> list[Node]:
    return [node for node in w.producers.values() if node.op == op]


@lowers("DropoutTraining")
def _dropout(w: Writing, node: Node) -> Values:
    outputs = node.outputs[0], node.output(1) or w.like(node.outputs[0])
    return w.emit("Dropout", node.inputs[:1], outputs, keep_prob=1 - node.attrs["rate"])


@lowers("BatchNormTraining")
def _batch_norm(w: Writing, node: Node) -> Values:
    x, scale, offset, *running = node.inputs
    if not attributes(node)["unbiased"] and w.rank(x) != 2:
        raise Unwritable("Lite moves a running variance only toward the unbiased estimate")
    if w.rank(x) > 4:
        y, *others = w.again(node, w.reshape(x, (-1, 1, 1, *w.sizes(x, [-1]))), *node.inputs[1:])
        return w.reshape_like(y, x), *others
    running = [w.in_place.get(name, name) for name in running]
    w.in_place.update(zip(node.outputs[3:], running))
    outputs = (
        node.outputs[0],
        w.like(scale),
        w.like(scale),
        node.output(1) or w.like(scale),
        node.output(2) or w.like(scale),
    )
    fields = {key: attributes(node)[key] for key in ("epsilon", "momentum")}
    w.emit("FusedBatchNorm", [x, scale, offset, *running], outputs, **fields, mode=1)
    return outputs[0], *outputs[3:]


@lowers("BatchNormGrad")
def _batch_norm_grad(w: Writing, node: Node) -> Values:
    dy, x, scale, mean, var = node.inputs
    if w.rank(x) > 4:
        dx, *others = w.again(node, *(w.reshape(name, (-1, *w.sizes(x, [-1]))) for name in (dy, x)), scale, mean, var)
        return w.reshape_like(dx, x), *others
    # Lite overwrites the variance, so a stored one goes through a copy.
    if var in w.tensors:
        copy = w.like(var)
        w.emit("MulFusion", [var, w.literal(1)], [copy])
        var = copy
    outputs = tuple(map(node.output, range(3)))
    return put(w, node.replace(inputs=(dy, x, scale, mean, var), outputs=outputs), "", {5: mean})


@lowers("LayerNormGrad")
def _layer_norm_grad(w: Writing, node: Node) -> Values:
    dy, x, scale, mean, var = node.inputs
    # Lite's op has an epsilon of its own, too small to matter beside the layer's.
    var = w("Add", var, node.attrs["epsilon"]) if node.attrs["epsilon"] > 1.001e-12 else var
    attrs = {"axis": attributes(node)["axis"] % w.rank(x), "epsilon": 1e-12}
    node = Node(node.op, (dy, x, scale, mean, var), tuple(map(node.output, range(3))), attrs)
    return put(w, node, begin_params_axis=w.rank(x) - w.rank(scale))


@lowers("ConvInputGrad", "ConvWeightGrad")
def _conv_grad(w: Writing, node: Node) -> Values:
    attrs, result = attributes(node), w.sizes(node.outputs[0])
    image, weight = (result, w.sizes(node.inputs[1]))[:: 1 if node.op == "ConvInputGrad" else -1]
    pads = path_of(image[1:3], weight[1:3], attrs).pads
    if np.min(pads) < 0:
        raise Unwritable("Lite has no gradient for a convolution with negative pads")
    node = node.replace(attrs={**attrs, "pads": pads, "result_shape": result})
    return put(w, node, kernel_size=weight[1:3], in_channel=image[3], out_channel=weight[0], mode=1, format="NHWC")


@lowers("MaxPoolGrad", "AvgPoolGrad")
def _pool_grad(w: Writing, node: Node) -> Values:
    """Lite's ops know no explicit pads, and its average divides by the whole window, so the pads are cut off after."""
    dy, attrs, shape = node.inputs[0], node.attrs, w.sizes(node.outputs[0])
    path = path_of(shape[1:3], attrs["window"], attrs)
    if max(path.dilations) > 1:
        return traced(w, node)
    plain = {"window": path.window, "strides": path.strides, "pads": Padding.VALID}
    before, after = zip(*path.reach)
    is_same = path.reach == path_of(shape[1:3], path.window, {**plain, "pads": Padding.SAME}).pads
    if node.op == "MaxPoolGrad" and (is_same or not any(before + after)):
        # Input 1, the pool's result, gives only a shape.
        return put(
            w, node.replace(attrs={**plain, "pads": Padding.SAME} if any(before + after) else plain), "", {1: dy}
        )
    if not any(before + after):
        inputs = (forward.inputs[0] for forward in _forward_nodes(w, "AvgPool"))
        x = next((name for name in inputs if w.shape(name) == shape), "") or w.like(node.outputs[0])
        if x not in w.producers and x not in w.source.input_names:
            w.emit("TileFusion", [w.literal(np.zeros((1, 1, 1, 1))), w.ints(shape)], [x])
        return put(w, node.replace(attrs=plain), "", {0: x, 1: dy})
    if node.op == "MaxPoolGrad":
        padded = w(node.op, dy, w("Pad", node.inputs[1], LOWEST, pads=before + after, axes=(1, 2)), **plain)
    else:
        rows, columns = cell_counts(shape[1:3], path, attrs.get("count_pads", False))
        shares = w.literal((math.prod(path.window) / np.maximum(np.outer(rows, columns), 1))[None, :, :, None])
        sizes = tuple(size + sum(pads) for size, pads in zip(shape[1:3], path.reach))
        padded = w(node.op, w("Mul", dy, shares), sizes=sizes, **plain)
    return w(
        "Slice", padded, starts=before, ends=tuple(start + size for start, size in zip(before, shape[1:3])), axes=(1, 2)
    )


@lowers("ActivationGrad")
def _activation_grad(w: Writing, node: Node) -> Values:
    (dy, value), kind = node.inputs, node.attrs["kind"]
    if kind == Activation.RELU6:
        # Lite lets the gradient through at exactly 6, so it needs the input rather than the output.
        forward = w.producers.get(value)
        if not (forward and forward.op == "Activation" and forward.attrs["kind"] == kind):
            return w("Mul", w("ActivationGrad", dy, value, kind=Activation.RELU), w.cast(w("Less", value, 6)))
        return put(w, node.replace(inputs=(dy, forward.inputs[0])))
    if kind == Activation.ELU:
        # Lite's own is not the derivative.
        below = w("Mul", w("Exp", w("Minimum", value, 0)), attributes(node)["alpha"])
        return w("Mul", dy, w("Where", w("Greater", value, 0), 1, below))
    if kind == Activation.SWISH:
        gate = w("Activation", value, kind=Activation.SIGMOID)
        return w("Add", w("Mul", dy, gate), w("ActivationGrad", w("Mul", dy, value), gate, kind=Activation.SIGMOID))
    return put(w, node) if row_for(node) else traced(w, node)


@lowers("SoftmaxGrad")
def _softmax_grad(w: Writing, node: Node) -> Values:
    dy, y = node.inputs
    total = w("Reduce", w("Mul", dy, y), kind=Reduction.SUM, axes=(attributes(node)["axis"],), keepdims=True)
    return w("Mul", y, w("Sub", dy, total))


@lowers("BiasGrad")
def _bias_grad(w: Writing, node: Node) -> Values:
    dy = node.inputs[0]
    return put(w, node.replace(inputs=(dy if w.rank(dy) in (2, 4) else w.reshape(dy, (-1, *w.sizes(dy, [-1]))),)))


@lowers("PackedLSTM")
def _packed_lstm(w: Writing, node: Node) -> Values:
    steps, batch, width = w.sizes(node.outputs[0])
    states = (node.output(position) or w.like(node.inputs[position]) for position in (1, 2))
    outputs = node.outputs[0], *states, w.spare((6 * steps * batch * width,)), w.like(node.inputs[1])
    return w.emit("LSTM", node.inputs, outputs, **_lstm_fields(w, node))


def _lstm_fields(w: Writing, node: Node) -> dict[str, Any]:
    (directions, _, hidden), (features,) = w.sizes(node.inputs[1]), w.sizes(node.inputs[0], [2])
    has_bias = w.count(node.inputs[3]) > directions * 4 * hidden * (features + hidden)
    return {
        "bidirectional": directions == 2,
        "has_bias": has_bias,
        "input_size": features,
        "hidden_size": hidden,
        "num_layers": 1,
    }


@lowers("Gradient")
def _gradient(w: Writing, node: Node) -> Values:
    forward, incoming, wrt = forward_node(node), incoming_gradients(node), node.attrs["wrt"]
    inputs = forward.inputs
    if is_plain_loss(forward) and wrt == (0,) and not any(incoming[1:]):
        gradient = loss_and_gradient(w, forward)[2]
        return gradient if w.value(incoming[0]) == 1 else w("Mul", gradient, incoming[0])
    if forward.op == "PackedLSTM":
        lite = next(other for other in w.nodes if other.op == "LSTM" and other.inputs == inputs)
        y, h, c, saved, _ = lite.outputs
        given = [name or w.literal(np.zeros(w.sizes(like))) for name, like in zip((*incoming, "", ""), (y, h, c))]
        outputs = [dict(zip(wrt, node.outputs)).get(position) or w.like(name) for position, name in enumerate(inputs)]
        w.emit("LSTMGrad", [*inputs, y, h, c, *given, saved], outputs, **lite.attrs)
        return node.outputs
    return traced(w, node)
