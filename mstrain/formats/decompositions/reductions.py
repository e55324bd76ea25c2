"""Reductions and normalisations."""

from mstrain.formats.decompositions.builder import SymbolicBuilder, Values, decomposes
from mstrain.graph import Node
from mstrain.graph.enums import Reduction
from mstrain.graph.windows import Ints
from mstrain.ops import attributes
from mstrain.ops.registry import image_channel_axis
from mstrain.ops.shapes import as_ints


def reduced_axes(builder: SymbolicBuilder, node: Node) -> Ints:
    rank = builder.rank(node.inputs[0])
    return tuple(sorted({axis % rank for axis in as_ints(builder.fixed_attrs(node)["axes"]) or range(rank)}))


@decomposes("Norm")
def _norm(builder: SymbolicBuilder, node: Node) -> Values:
    x, attrs = node.inputs[0], dict(attributes(node))
    order = attrs.pop("order")
    powers = builder("Square", x) if order == 2 else builder("Pow", builder("Abs", x), order)
    total = builder("Reduce", powers, kind=Reduction.SUM, **attrs)
    return builder("Sqrt", total) if order == 2 else builder("Pow", total, 1 / order)


@decomposes("LogSumExp", "LogSoftmax")
def _log_sum_exp(builder: SymbolicBuilder, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    axes = (attrs["axis"],) if node.op == "LogSoftmax" else reduced_axes(builder, node)
    peak = builder("Reduce", x, kind=Reduction.MAX, axes=axes, keepdims=True)
    shifted = builder("Sub", x, peak)
    rest = builder("Log", builder("Reduce", builder("Exp", shifted), kind=Reduction.SUM, axes=axes, keepdims=True))
    if node.op == "LogSoftmax":
        return builder("Sub", shifted, rest)
    total = builder("Add", rest, peak)
    return total if attrs["keepdims"] or not axes else builder("Squeeze", total, axes=axes)


def _per_channel(builder: SymbolicBuilder, node: Node, name: str) -> str:
    """A vector in the shape that broadcasts along the channels of the node's image."""
    after = builder.rank(node.inputs[0]) - 2 if image_channel_axis(node) == 1 else 0
    if not name or (after <= 0 and builder.rank(name) == 1):
        return name
    return builder.reshape(name, (-1, *(1,) * after))


def _scaled(builder: SymbolicBuilder, x: str, scale: str, offset: str) -> str:
    x = builder("Mul", x, scale) if scale else x
    return builder("Add", x, offset) if offset else x


def _standardized(builder: SymbolicBuilder, x: str, axes: Ints, epsilon: float) -> tuple[str, str, str]:
    mean = builder("Reduce", x, kind=Reduction.MEAN, axes=axes, keepdims=True)
    centred = builder("Sub", x, mean)
    var = builder("Reduce", builder("Square", centred), kind=Reduction.MEAN, axes=axes, keepdims=True)
    return builder("Mul", centred, builder("Rsqrt", builder("Add", var, epsilon))), mean, var


@decomposes("BiasAdd")
def _bias_add(builder: SymbolicBuilder, node: Node) -> Values:
    return builder("Add", node.inputs[0], _per_channel(builder, node, node.inputs[1]))


@decomposes("BatchNorm")
def _batch_norm(builder: SymbolicBuilder, node: Node) -> Values:
    scale, offset, mean, var = (_per_channel(builder, node, name) for name in node.inputs[1:])
    factor = _scaled(builder, builder("Rsqrt", builder("Add", var, node.attrs["epsilon"])), scale, "")
    return _scaled(builder, builder("Sub", node.inputs[0], mean), factor, offset)


@decomposes("LayerNorm")
def _layer_norm(builder: SymbolicBuilder, node: Node) -> Values:
    x, scale, offset = map(node.input, range(3))
    axes = tuple(range(builder.rank(x)))[attributes(node)["axis"] :]
    y, mean, var = _standardized(builder, x, axes, node.attrs["epsilon"])
    return _scaled(builder, y, scale, offset), mean, var


@decomposes("RMSNorm")
def _rms_norm(builder: SymbolicBuilder, node: Node) -> Values:
    x = node.inputs[0]
    mean = builder("Reduce", builder("Square", x), kind=Reduction.MEAN, axes=(builder.rank(x) - 1,), keepdims=True)
    y = builder("Mul", x, builder("Rsqrt", builder("Add", mean, node.attrs["epsilon"])))
    return _scaled(builder, y, node.input(1), "")


@decomposes("GroupNorm")
def _group_norm(builder: SymbolicBuilder, node: Node) -> Values:
    x, axis = node.inputs[0], image_channel_axis(node)
    (channels,) = builder.sizes(x, [axis])
    groups = attributes(node)["groups"] or channels
    shape, axes = ((0, groups, -1), (2,)) if axis == 1 else ((0, -1, groups, channels // groups), (1, 3))
    y = _standardized(builder, builder("Reshape", x, shape=shape, copy_zeros=True), axes, node.attrs["epsilon"])[0]
    scale, offset = (_per_channel(builder, node, node.input(position)) for position in (1, 2))
    return _scaled(builder, builder.reshape_like(y, x), scale, offset)
