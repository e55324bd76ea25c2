"""Lite's gradient and optimizer ops that take more than a row of the table to read."""

from typing import Any

import numpy as np

from mstrain.formats.ms.expansions import affine, finish, reads, sliced_axes
from mstrain.formats.ms.reading import Reading
from mstrain.formats.ms.table import counterpart
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Activation, FilterLayout
from mstrain.graph.windows import inverse
from mstrain.ops.gradients import GRADIENT_FROM_OUTPUT
from mstrain.ops.optimizers import SLOTS

OPTIMIZERS = ("SGD", "ApplyMomentum", "Adam", "AdamWeightDecay")
ASSIGNMENTS = ("Assign", "AssignAdd")


def gradient_of(
    r: Reading, op: str, attrs: dict[str, Any], inputs: tuple[str, ...], dy: tuple[str, ...], outputs: tuple[str, ...]
) -> None:
    """Append the gradients of `op` for its first inputs, one for each of `outputs`."""
    fields = {"of": op, "attrs": tuple(attrs.items()), "arity": len(inputs), "wrt": tuple(range(len(outputs)))}
    r.append(Node("Gradient", (*inputs, *dy), outputs, fields))


def zeros(r: Reading, shape: tuple[int, ...]) -> str:
    """A stand-in for the input of a linear op, whose gradient does not depend on it."""
    return r.add("Expand", r.scalar(0), shape=shape)


@reads("ActivationGrad")
def _activation_grad(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    (dy, value), kind = node.inputs, node.attrs["kind"]

    def is_forward(other: Node | None) -> bool:
        return other is not None and other.op == "Activation" and other.attrs["kind"] == kind

    attrs = node.attrs
    if kind in GRADIENT_FROM_OUTPUT:
        # Naming the output lets the forward pass drop the input.
        if kind in (Activation.RELU, Activation.RELU6):
            value = next((reader.outputs[0] for reader in r.readers(value) if is_forward(reader)), value)
    elif kind == Activation.ELU and not any(map(is_forward, r.readers(value))) and is_forward(r.producers.get(value)):
        value, attrs = r.producers[value].inputs[0], r.producers[value].attrs
    r.append(node.replace(inputs=(dy, value), attrs=attrs))


@reads("MaxPoolGrad", "AvgPoolGrad")
def _pool_grad(r: Reading, lite: Node) -> None:
    """Lite's op has no field for pads or rounding, so the forward node's count where there is one."""
    x, node = lite.inputs[0], counterpart(r, lite)
    pools = (
        reader.attrs
        for reader in r.readers(x)
        if f"{reader.op}Grad" == node.op
        and r.shape(reader.outputs[0]) == r.shape(lite.inputs[2])
        and all(reader.attrs[key] == node.attrs[key] for key in ("window", "strides"))
    )
    forward = r.producers.get(lite.inputs[1])
    candidates = list(pools)
    attrs = dict(forward.attrs if forward and forward.attrs in candidates else next(iter(candidates), node.attrs))
    r.append(node.replace(attrs=attrs | ({"sizes": r.shape(x)[1:3]} if node.op == "AvgPoolGrad" else {})))


@reads("Conv2DBackpropInputFusion", "Conv2DBackpropFilterFusion")
def _conv_grad(r: Reading, lite: Node) -> None:
    r.append(counterpart(r, lite, groups=lite.attrs["group"] or r.shape(lite.inputs[0])[-1]))


@reads("DeConv2DGradFilter")
def _transposed_conv_weight_grad(r: Reading, lite: Node) -> None:
    """A transposed convolution is the adjoint of a convolution, so `dy` and `x` trade places."""
    dy, x = lite.inputs[:2]
    top, bottom, left, right = lite.attrs["pad_list"] or (0, 0, 0, 0)
    attrs = {
        "window": lite.attrs["kernel_size"],
        "strides": lite.attrs["stride"][-2:],
        "dilations": lite.attrs["dilation"][:2],
        "pads": "same" if lite.attrs["pad_mode"] == "SAME" else ((top, bottom), (left, right)),
        "groups": lite.attrs["group"] or 1,
    }
    finish(r, lite, "ConvWeightGrad", x, dy, **attrs, filter_layout=FilterLayout.OSI)


@reads("BatchNormGrad")
def _batch_norm_grad(r: Reading, lite: Node) -> None:
    if "FusedBatchNormGradCPU" in lite.name:
        lite = lite.replace(inputs=lite.inputs[:3] + lite.inputs[4:])
    r.append(counterpart(r, lite))


@reads("LayerNormGrad")
def _layer_norm_grad(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    dy, x, scale, *moments = node.inputs
    shape, axis = r.shape(x), node.attrs["axis"]
    kept = shape[:axis] + (1,) * len(shape[axis:])
    scale = r.reshaped(scale, shape[lite.attrs["begin_params_axis"] :])
    r.append(node.replace(inputs=(dy, x, scale, *(r.reshaped(moment, kept) for moment in moments))))


@reads("PowerGrad")
def _power_grad(r: Reading, lite: Node) -> None:
    dy, x = lite.inputs[:2]
    power, scale = lite.attrs["power"], lite.attrs["scale"]
    slope = r.add("Pow", affine(r, x, scale, lite.attrs["shift"]), r.scalar(power - 1))
    finish(r, lite, "Mul", dy, affine(r, slope, power * scale, 0))


@reads("AddGrad", "SubGrad", "MulGrad", "DivGrad")
def _arithmetic_grad(r: Reading, lite: Node) -> None:
    dy, a, b = lite.inputs
    gradient_of(r, lite.op.removesuffix("Grad"), {}, (a, b), (dy,), lite.outputs)


@reads("StridedSliceGrad")
def _strided_slice_grad(r: Reading, lite: Node) -> None:
    dy, shape, starts, ends, strides = lite.inputs
    x = zeros(r, r.numbers(shape))
    attrs = sliced_axes(r, lite, len(r.shape(x)), starts, ends, strides)[0]
    if any(isinstance(value, Ref) for value in attrs.values()):
        raise ValueError("its bounds must be constants")
    gradient_of(r, "Slice", attrs, (x,), (r.reshaped(dy, r.shape(r.add("Slice", x, **attrs))),), lite.outputs)


@reads(*ASSIGNMENTS)
def _assign(r: Reading, lite: Node) -> None:
    variable, value = lite.inputs[:2]
    value = r.add("Add", variable, value) if lite.op == "AssignAdd" else value
    r.update(variable, value)
    finish(r, lite, "Identity", value)


def _join_decay(r: Reading, node: Node) -> bool:
    """Make a second update of a weight the decay of its Adam node, if it is that: a step along `w * decay + g * 0`."""
    weight, pull, rate = node.inputs[:3]
    adam, total = r.producers[r.updates[weight]], r.producers.get(pull)
    if (
        (node.op, adam.op, len(node.inputs), len(adam.inputs)) != ("SGD", "Adam", 5, 10)
        or not total
        or total.op != "Add"
    ):
        return False
    decayed, held = (r.producers.get(name, total) for name in total.inputs)
    if (decayed.op, decayed.inputs[0], held.op, held.inputs[0], rate) != ("Mul", weight, "Mul", *adam.inputs[1:3]):
        return False
    if any(name not in r.tensors or np.any(r.tensors[name]) for name in (held.inputs[1], node.inputs[4])):
        return False
    position = next(index for index in reversed(range(len(r.nodes))) if r.nodes[index] is adam)
    del r.nodes[position]
    r.append(adam.replace(inputs=(*adam.inputs, decayed.inputs[1])))
    return True


@reads(*OPTIMIZERS)
def _optimizer(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    if node.inputs.count("") != (2 if lite.op == "AdamWeightDecay" else 0):
        raise ValueError(f"it has only {len(lite.inputs)} inputs")
    if node.attrs.get("nesterov") and node.attrs.get("dampening"):
        raise ValueError("Nesterov momentum cannot have dampening")
    weight, gradient, *state = node.inputs
    if weight in r.updates and _join_decay(r, node):
        return
    gradient = r.reshaped(gradient, r.shape(weight))
    while (view := r.producers.get(weight)) and view.op in ("Identity", "Reshape", "Transpose"):
        weight = view.inputs[0]
        if view.op == "Transpose":
            gradient = r.add("Transpose", gradient, perm=inverse(view.attrs["perm"]))
        gradient = r.reshaped(gradient, r.shape(weight))
    written = [weight, *(name for position in SLOTS[node.op] if (name := node.input(position)))]
    for name in written:
        if not isinstance(r.tensors.get(name), np.ndarray) or r.types[name].dtype != np.float32:
            raise ValueError(f"it updates {name!r}, which is not a stored float tensor")
        # A filter's slots keep another order of dimensions, but pair with it element by element.
        if name != node.input(5) or r.types[name].size > 1:
            r.store(name, np.asarray(r.tensors[name]).reshape(r.shape(weight)))
    outputs = tuple(r.fresh(f"{name}/next") for name in written)
    r.append(node.replace(inputs=(weight, gradient, *state), outputs=outputs))
    for name, value in zip(written, outputs):
        r.update(name, value)
