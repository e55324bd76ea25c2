"""How each op runs on operands whose axes are in another order."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from mstrain.graph import Node, TensorType
from mstrain.graph.windows import Ints, filter_perm, image_perm, permuted
from mstrain.ops import OPS, attributes
from mstrain.ops.shapes import as_ints, sliced_axes
from mstrain.ops.training.gradient_nodes import forward_node
from mstrain.passes.layout.views import plain

Types = Mapping[str, TensorType]

_ON_ONE_AXIS = {"Concat", "Split", "Softmax", "LogSoftmax", "SoftmaxGrad", "ArgMax", "ArgMin", "Accumulate", "TopK"}
_REDUCTIONS = {"Reduce", "Norm", "LogSumExp"}
_QUANTIZERS = {"Quantize", "Dequantize", "FakeQuantize"}
_ON_FIRST_INPUT = {*_REDUCTIONS, "Slice", "Pad", "Resize", "Expand", "DropoutTraining", "CastLike"}
_UPDATES = {"SGD", "Adam", "Commit"}


class Placement(NamedTuple):
    """The order of each input and output of a node, and its attributes to match."""

    inputs: list[Ints]
    outputs: list[Ints]
    attrs: Mapping[str, Any]


def pinned(node: Node, types: Types, layout: str, filter_layout: str) -> Placement:
    """The placement of a node that takes no part in moving Transposes. Only its images and filters change."""
    forward, derived = forward_node(node), node.op == "Gradient"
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
        if derived:
            incoming = tuple(arity + position for position in written)
            written = tuple(index for index, position in enumerate(node.attrs["wrt"]) if position in read)
            read = tuple(position for position in read if position < arity) + incoming
        source, attrs[key] = attrs.get(key, definition.defaults[key]), target
        for orders, positions in ((inputs, read), (outputs, written)):
            for position in positions:
                if position < len(orders) and orders[position]:
                    orders[position] = perm(len(orders[position]), source, target)
    return Placement(inputs, outputs, {**node.attrs, "attrs": tuple(attrs.items())} if derived else attrs)


def movable_inputs(node: Node, types: Types) -> tuple[int, ...]:
    """The inputs that must share an order if the node is to run in any. Empty if it needs its own."""
    present = tuple(position for position, name in enumerate(node.inputs) if name)
    if OPS[node.op].images or not present:
        return ()
    if OPS[node.op].elementwise or node.op in _ON_ONE_AXIS:
        return present
    if node.op in _ON_FIRST_INPUT or (node.op in _QUANTIZERS and not node.attrs.get("block")):
        return (0,)
    if node.op == "Tile":
        return (0,) if len(as_ints(node.attrs["repeats"])) == types[node.inputs[0]].ndim else ()
    if node.op in _UPDATES:
        large = tuple(position for position in present if types[node.inputs[position]].size > 1)
        return large if len({types[node.inputs[position]].shape for position in large}) == 1 else ()
    return ()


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
    attrs, result = dict(node.attrs), order
    if order != plain(len(order)):
        attrs |= _moved_attributes(node, types, order)
    if not attributes(node).get("keepdims", True):
        gone = as_ints(attributes(node).get("axis", attributes(node).get("axes", ()))) or plain(len(order))
        kept = sorted(set(order).difference(axis % len(order) for axis in gone if order))
        result = tuple(kept.index(axis) for axis in order if axis in kept)
    outputs = [result if name and types[name].ndim == len(result) else () for name in node.outputs]
    return Placement(inputs, outputs, attrs)


def _moved_attributes(node: Node, types: Types, order: Ints) -> dict[str, Any]:
    attrs = attributes(node)

    def places(axes: int | Ints) -> Ints:
        return tuple(order.index(axis % len(order)) for axis in as_ints(axes))

    if node.op in _ON_ONE_AXIS | _QUANTIZERS:
        return {"axis": places(attrs["axis"])[0]}
    if node.op in _REDUCTIONS:
        return {"axes": tuple(sorted(places(attrs["axes"])))}
    match node.op:
        case "Resize":
            return {"axes": places(attrs["axes"] or plain(len(order)))}
        case "Slice":
            return {"axes": places(sliced_axes(attrs, len(order)))}
        case "Pad" if attrs["axes"]:
            return {"axes": places(attrs["axes"])}
        case "Pad":
            return {"pads": permuted(attrs["pads"], order) + permuted(attrs["pads"][len(order) :], order)}
        case "Tile":
            return {"repeats": permuted(attrs["repeats"], order)}
        case "Expand":
            return {"shape": permuted(types[node.outputs[0]].shape, order)}
    return {}
