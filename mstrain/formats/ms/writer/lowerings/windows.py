"""What the lowerings of convolutions and pools share."""

import numpy as np

from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.writer.builder import Writing
from mstrain.graph import Node, Ref
from mstrain.graph.enums import Padding
from mstrain.graph.windows import Ints, Pads
from mstrain.ops import attributes


def same_pads_vary(w: Writing, x: str, strides: Ints) -> bool:
    return any(size is None and stride > 1 for size, stride in zip(w.shape(x)[1:-1], strides))


def computed_same_pads(w: Writing, node: Node, window: Ints) -> Ref:
    """The SAME or SAME_LOWER pads of a node's window, in the order of a Pad, from the sizes of its input."""
    attrs, rank = attributes(node), len(window)
    strides = w.ints(attrs["strides"])
    reaches = w.ints(np.subtract(window, 1) * (attrs["dilations"] or 1))
    sizes = w("Gather", w("Shape", node.inputs[0]), w.ints(range(1, rank + 1)))
    total = w("Maximum", w("Sub", reaches, w("Mod", w("Sub", sizes, 1), strides)), 0)
    shorter = w("Div", total, 2)
    longer = w("Sub", total, shorter)
    return Ref(w("Concat", *((shorter, longer) if attrs["pads"] == Padding.SAME else (longer, shorter)), axis=0))


def flat_pads(pads: Pads) -> Ints:
    """A window's pads in the order of a Pad."""
    before, after = zip(*pads)
    return before + after


def decomposed(result: str | None) -> str:
    if result is None:
        raise Unwritable("Lite lacks it, and its window is too long for slices or its pads follow a dynamic size")
    return result
