"""Pools, one part of their window after the other. A tie still goes to the first cell."""

import math

from mstrain.graph import Node
from mstrain.ops import attributes
from mstrain.passes.rewriter import Rewriter

_MOST_CELLS = 16  # that a window is read with at once, if it overlaps its neighbours


def unfold_pool(builder: Rewriter, node: Node) -> bool:
    """Pool a volume plane by plane, or an image with large windows line by line, and then across those."""
    attrs, (batch, depth, *image) = attributes(node), builder.types[node.inputs[0]].shape
    if len(image) < 2 or (len(image) == 2 and not _has_large_windows(builder, node)):
        return False

    def along(axes: slice) -> dict:
        return {key: value[axes] if isinstance(value, tuple) else value for key, value in attrs.items()}

    planes = builder.add(node.op, builder.reshape(node.inputs[0], (batch * depth, *image)), **along(slice(1, None)))
    columns = builder.reshape(planes, (batch, depth, builder.types[planes].size // (batch * depth)))
    pooled = builder.add(node.op, columns, **along(slice(1)))
    builder.add("Reshape", pooled, output=node.outputs[0], shape=builder.types[node.outputs[0]].shape)
    return True


def _has_large_windows(builder: Rewriter, node: Node) -> bool:
    window, (x, y) = attributes(node)["window"], (builder.types[name] for name in (node.inputs[0], node.outputs[0]))
    return math.prod(window) > _MOST_CELLS and min(window) > 1 and y.size * math.prod(window) > 4 * x.size
