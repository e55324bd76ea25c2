"""A convolution or max pool takes over the padding of its input, which then needs no copy."""

import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.enums import Activation, Layout, Padding, PadMode, Rounding
from mstrain.ops import attributes
from mstrain.passes.rewriter import with_producers

_LOWEST = np.finfo(np.float32).min


def absorb_pads(graph: Graph) -> Graph:
    """Conv(Pad(x, 0))  ->  Conv(x, pads)"""
    return with_producers(graph, filter(None, (with_own_pads(graph, node) for node in graph.nodes)))


def with_own_pads(graph: Graph, node: Node) -> Node | None:
    """The node without the Pad before it, if its own padding gives the same results."""
    pad = graph.producers.get(node.inputs[0]) if node.op in ("Conv", "MaxPool") else None
    if (
        not pad
        or pad.op != "Pad"
        or pad.refs
        or node.refs
        or any(node.outputs[1:])
        or not _is_neutral(graph, pad, node)
    ):
        return None
    own, given = attributes(node), attributes(pad)
    window = own["window"] if node.op == "MaxPool" else ()
    rank, counts = len(window) + 2 if window else graph.types[node.inputs[0]].ndim, given["pads"]
    by_axis = dict(zip((axis % rank for axis in given["axes"] or range(rank)), zip(counts, counts[len(counts) // 2 :])))
    first = 2 if own["layout"] == Layout.CHANNELS_FIRST else 1
    pads = tuple(by_axis.pop(axis, (0, 0)) for axis in range(first, first + rank - 2))
    if min(counts, default=0) < 0 or any(map(any, by_axis.values())):
        return None
    is_unpadded = own["pads"] == Padding.VALID or own["pads"] == ((0, 0),) * (rank - 2)
    # A pool's window must meet the input.
    if not is_unpadded or any(max(pair) >= size for pair, size in zip(pads, window)):
        return None
    if own.get("rounding", Rounding.FLOOR) != Rounding.FLOOR:
        return None
    return node.replace(inputs=(pad.inputs[0], *node.inputs[1:]), attrs={**node.attrs, "pads": pads})


def _is_neutral(graph: Graph, pad: Node, node: Node) -> bool:
    """Whether the cells that `pad` adds change no result of `node`."""
    filling = graph.constant(pad.inputs[1]) if pad.input(1) else np.zeros(())
    if filling is None or attributes(pad)["mode"] != PadMode.CONSTANT:
        return False
    if node.op == "Conv":
        return not filling.any()
    source = graph.producers.get(pad.inputs[0])
    is_rectified = source is not None and source.op == "Activation" and source.attrs["kind"] == Activation.RELU
    return bool(filling.size and filling.max() <= _LOWEST) or (is_rectified and not filling.any())
