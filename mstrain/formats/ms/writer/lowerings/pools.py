"""Pools."""

from mstrain.formats.decompositions.builder import Unwritable, Values
from mstrain.formats.decompositions.windows import LOWEST, flat_pads, path_of
from mstrain.formats.ms.conventions import MOST_POOL_PADS
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.formats.ms.writer.lowerings.windows import computed_same_pads, same_pads_vary
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Padding, Rounding
from mstrain.ops import attributes


@lowers("MaxPool", "AvgPool")
def _pool(builder: LiteBuilder, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    window, strides, pads = attrs["window"], attrs["strides"] or (1, 1), attrs["pads"]
    if values := builder.in_floats(node):
        return values
    is_plain = builder.rank(x) == 4 and max(attrs["dilations"], default=1) == 1
    rounds_up = attrs["rounding"] == Rounding.CEIL and not isinstance(pads, str)
    if rounds_up and (values := _rounded_down(builder, node, is_plain)):
        return values
    if not is_plain:
        return builder.decompose(node)
    if isinstance(pads, str):
        if pads == Padding.SAME and not attrs.get("count_pads"):
            return put(builder, node.replace(attrs={**attrs, "rounding": Rounding.FLOOR}), format="NHWC")
        if pads != Padding.VALID and same_pads_vary(builder, x, strides):
            return _after_computed_pads(builder, node)
        return builder.again(node, pads=path_of(builder.shape(x)[1:3], window, attrs).pads)
    flat, rounding = flat_pads(pads), attrs["rounding"]
    rounding = Rounding.FLOOR if rounding == Rounding.FLOOR else Rounding.CEIL_ALL
    if any(flat) and (attrs.get("count_pads") or max(flat) > MOST_POOL_PADS):
        if node.op == "AvgPool" and not attrs["count_pads"]:
            raise Unwritable(f"Lite's pools take at most {MOST_POOL_PADS} cells of padding")
        padded = builder("Pad", x, 0 if node.op == "AvgPool" else LOWEST, pads=flat, axes=(1, 2))
        return builder.again(node, padded, pads=Padding.VALID, rounding=rounding)
    return put(builder, node.replace(attrs={**attrs, "rounding": rounding}), format="NHWC")


def _rounded_down(builder: LiteBuilder, node: Node, is_plain: bool) -> Values:
    """Lower a pool that rounds up as one with longer pads, unless Lite's own rounding is the same.

    Lite keeps a last window that starts in the pads.
    """
    x, attrs = node.inputs[0], attributes(node)
    pads, ones = attrs["pads"], (1,) * len(attrs["window"])
    reaches = [(size - 1) * dilation for size, dilation in zip(attrs["window"], attrs["dilations"] or ones)]
    longest = [after + stride - 1 for (_, after), stride in zip(pads, attrs["strides"] or ones)]
    if is_plain and all(cells <= reach for cells, reach in zip(longest, reaches)):
        return None
    if all(after <= reach for (_, after), reach in zip(pads, reaches)):
        extended = tuple((before, min(cells, reach)) for (before, _), cells, reach in zip(pads, longest, reaches))
    else:
        extended = path_of(builder.sizes(x, slice(1, -1)), attrs["window"], attrs).reach
    if node.op == "MaxPool" or not attrs["count_pads"]:
        return builder.again(node, pads=extended, rounding=Rounding.FLOOR)
    overhang = tuple((0, reached - after) for (_, reached), (_, after) in zip(extended, pads))
    padded = builder("Pad", x, pads=flat_pads(pads), axes=tuple(range(1, builder.rank(x) - 1)))
    return builder.again(node, padded, pads=overhang, rounding=Rounding.FLOOR, count_pads=False)


def _after_computed_pads(builder: LiteBuilder, node: Node) -> Values:
    """Lower a pool whose SAME pads follow a dynamic size."""
    x, attrs = node.inputs[0], attributes(node)
    pads = computed_same_pads(builder, node, attrs["window"])

    def pooled(image: str) -> str:
        padded = builder("Pad", image, 0 if node.op == "AvgPool" else LOWEST, pads=pads, axes=(1, 2))
        return builder.again(node, padded, pads=Padding.VALID, rounding=Rounding.FLOOR)[0]

    if node.op == "MaxPool" or attrs["count_pads"]:
        return pooled(x)
    plane = builder.joined(1, builder.lengths(x, (1, 2)), 1)
    return builder("Div", pooled(x), pooled(builder("Expand", builder.literal(1), shape=Ref(plane))))
