"""Ops that pick or place elements by index."""

import numpy as np

from mstrain.formats.decompositions.builder import Values
from mstrain.formats.decompositions.indexing import wrapped
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Node
from mstrain.ops import attributes


@lowers("Gather")
def _gather(builder: LiteBuilder, node: Node) -> Values:
    table, indices = node.inputs
    axis = builder.fixed_attrs(node)["axis"] % builder.rank(table)
    if builder.dtype(table).kind == "b":
        return builder.cast(builder.again(node, builder.cast(table), indices)[0], bool)
    return put(builder, node.replace(inputs=(table, builder.cast(indices, np.int32)), attrs={"axis": axis}))


@lowers("ScatterND")
def _scatter_nd(builder: LiteBuilder, node: Node) -> Values:
    x, indices, updates = node.inputs
    lengths = builder("Slice", builder("Shape", x), starts=(0,), ends=builder.sizes(indices, [-1]))
    indices = wrapped(builder, indices, lengths)
    if builder.rank(indices) == 1:
        indices, updates = (builder("Unsqueeze", name, axes=(0,)) for name in (indices, updates))
    return put(builder, node.replace(inputs=(x, indices, updates)))


@lowers("Accumulate", "TopK")
def _along_last_axis(builder: LiteBuilder, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    axis, last = builder.fixed_attrs(node, "axis")["axis"] % builder.rank(x), builder.rank(x) - 1
    if node.op == "Accumulate":
        return put(builder, node.replace(attrs={**node.attrs, "axis": axis}))
    if not attrs["largest"]:
        values, indices = builder.many("TopK", 2, builder("Neg", x), **{**attrs, "largest": True})
        return builder("Neg", values), indices
    if axis != last:
        swap = tuple({axis: last, last: axis}.get(index, index) for index in range(last + 1))
        return [builder.transpose(name, swap) for name in builder.again(node, builder.transpose(x, swap), axis=last)]
    return put(builder, node.replace(outputs=(node.output(0), node.output(1)), attrs={**node.attrs, "axis": last}))
