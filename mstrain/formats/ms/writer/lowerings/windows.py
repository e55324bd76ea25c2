"""What the lowerings of convolutions and pools share."""

import numpy as np

from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Padding
from mstrain.graph.windows import Ints
from mstrain.ops import attributes


def same_pads_vary(builder: LiteBuilder, x: str, strides: Ints) -> bool:
    return any(size is None and stride > 1 for size, stride in zip(builder.shape(x)[1:-1], strides))


def computed_same_pads(builder: LiteBuilder, node: Node, window: Ints) -> Ref:
    """The SAME or SAME_LOWER pads of a node's window, in the order of a Pad, from the sizes of its input."""
    attrs, rank = attributes(node), len(window)
    strides = builder.ints(attrs["strides"])
    reaches = builder.ints(np.subtract(window, 1) * (attrs["dilations"] or 1))
    sizes = builder.lengths(node.inputs[0], range(1, rank + 1))
    total = builder("Maximum", builder("Sub", reaches, builder("Mod", builder("Sub", sizes, 1), strides)), 0)
    shorter = builder("Div", total, 2)
    longer = builder("Sub", total, shorter)
    return Ref(builder("Concat", *((shorter, longer) if attrs["pads"] == Padding.SAME else (longer, shorter)), axis=0))
