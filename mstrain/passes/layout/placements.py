"""How each op runs on operands whose axes are in another order."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mstrain.graph import Node, TensorType
from mstrain.graph.windows import Ints, filter_perm, image_perm
from mstrain.ops import OPS
from mstrain.ops.registry import node_shapes
from mstrain.ops.training.gradient_nodes import forward_node
from mstrain.passes.layout.views import plain

Types = Mapping[str, TensorType]


class Placement(NamedTuple):
    """The order of each input and output of a node, and its attributes to match."""

    inputs: list[Ints]
    outputs: list[Ints]
    attrs: Mapping[str, Any]


def pinned(node: Node, types: Types, layout: str, filter_layout: str) -> Placement:
    """The placement of a node that takes no part in moving Transposes. Only its images and filters change."""
    forward, is_gradient = forward_node(node), node.op == "Gradient"
    definition, attrs, arity = OPS[forward.op], dict(forward.attrs), len(forward.inputs)
    inputs, outputs = (
        [plain(types[name].ndim if name else 0) for name in side] for side in (node.inputs, node.outputs)
    )
    for key, target, perm, read, written in (
        ("layout", layout, image_perm, definition.images, definition.image_outputs),
        ("filter_layout", filter_layout, filter_perm, definition.filters, definition.filter_outputs),
    ):
        if not (read or written):
            continue
        if is_gradient:
            incoming = tuple(arity + position for position in written)
            written = tuple(index for index, position in enumerate(node.attrs["wrt"]) if position in read)
            read = tuple(position for position in read if position < arity) + incoming
        source, attrs[key] = attrs.get(key, definition.defaults[key]), target
        for orders, positions in ((inputs, read), (outputs, written)):
            for position in positions:
                if position < len(orders) and orders[position]:
                    orders[position] = perm(len(orders[position]), source, target)
    return Placement(inputs, outputs, {**node.attrs, "attrs": tuple(attrs.items())} if is_gradient else attrs)


def movable_inputs(node: Node, types: Types) -> tuple[int, ...]:
    """The inputs that must share an order if the node is to run in any. Empty if it needs its own."""
    shapes = node_shapes(node, lambda name: types[name].shape)
    return tuple(position for position in OPS[node.op].axes.ordered_inputs(shapes) if node.inputs[position])


def working_rank(node: Node, types: Types, positions: Ints) -> int:
    """The number of axes that a movable node works on."""
    names = [node.inputs[position] for position in positions]
    return max(types[name].ndim for name in (*names, *node.outputs) if name)


def moved(node: Node, types: Types, positions: Ints, order: Ints) -> Placement:
    """The placement of a movable node whose inputs at `positions` come in `order`."""
    inputs = [
        order if position in positions else plain(types[name].ndim if name else 0)
        for position, name in enumerate(node.inputs)
    ]
    axis_map, shapes = OPS[node.op].axes, node_shapes(node, lambda name: types[name].shape)
    if order == plain(len(order)):
        return Placement(inputs, [plain(len(shape)) for shape in shapes.outputs], node.attrs)
    outputs = []
    for index, shape in enumerate(shapes.outputs):
        if len(shape) == len(order):
            outputs.append(order)
        else:
            # The axes that a reduction leaves stay in the order that they came in.
            kept = {mapped.inputs[0]: mapped.outputs[index] for mapped in axis_map.follow(shapes)}
            outputs.append(tuple(after for axis in order if (after := kept.get(axis)) is not None))
    return Placement(inputs, outputs, {**node.attrs, **axis_map.reordered(shapes, order)})
