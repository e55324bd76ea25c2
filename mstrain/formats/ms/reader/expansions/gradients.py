"""Gradient ops."""

from typing import Any

from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import affine, counterpart, finish, reads
from mstrain.formats.ms.reader.expansions.slices import masked_slice
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Activation, FilterLayout
from mstrain.ops.training.gradient_nodes import gradient_node
from mstrain.ops.training.gradients import GRADIENT_FROM_OUTPUT


def gradient_of(
    r: Reading, op: str, attrs: dict[str, Any], inputs: tuple[str, ...], dy: tuple[str, ...], outputs: tuple[str, ...]
) -> None:
    """Append the gradients of `op` for its first inputs, one for each of `outputs`."""
    r.append(gradient_node(Node(op, inputs, (), attrs), dy, range(len(outputs)), outputs))


def _zeros(r: Reading, shape: tuple[int, ...]) -> str:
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
    x = _zeros(r, r.numbers(shape))
    attrs = masked_slice(r, lite, len(r.shape(x)), starts, ends, strides)[0]
    if any(isinstance(value, Ref) for value in attrs.values()):
        raise ValueError("its bounds must be constants")
    gradient_of(r, "Slice", attrs, (x,), (r.reshaped(dy, r.shape(r.add("Slice", x, **attrs))),), lite.outputs)


@reads("ResizeGrad")
def _resize_grad(r: Reading, lite: Node) -> None:
    """Input 1 is the image that was resized, or its two sizes."""
    dy, like = lite.inputs[:2]
    batch, height, width, channels = r.sizes(dy)
    sizes = r.sizes(like, slice(1, 3)) if len(r.shape(like)) == 4 else r.numbers(like)[-2:]
    mode = "ALIGN_CORNERS" if lite.attrs["align_corners"] else "ASYMMETRIC"
    x = _zeros(r, (batch, *sizes, channels))
    fields = {"method": "NEAREST" if lite.attrs["method"] == "NEAREST" else "LINEAR", "coordinate_transform_mode": mode}
    forward = counterpart(r, Node("Resize", (x, r.ints([height, width])), lite.outputs, fields))
    gradient_of(r, "Resize", dict(forward.attrs), (x,), (dy,), lite.outputs)
