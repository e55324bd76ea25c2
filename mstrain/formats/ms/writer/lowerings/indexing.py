"""Ops that pick or place elements by index."""

import numpy as np

from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node, Ref
from mstrain.ops import attributes


def _wrapped(w: Writing, indices: str, length: str | int) -> str:
    """`indices` as int32, with the negative ones counted from `length`."""
    indices = w.cast(indices, np.int32)
    return w("Add", indices, w("Mul", w.cast(w("Less", indices, 0), np.int32), length))


@lowers("Gather")
def _gather(w: Writing, node: Node) -> Values:
    table, indices = node.inputs
    axis = w.fixed_attrs(node)["axis"] % w.rank(table)
    if w.dtype(table).kind == "b":
        return w.cast(w.again(node, w.cast(table), indices)[0], bool)
    return put(w, node.replace(inputs=(table, w.cast(indices, np.int32)), attrs={"axis": axis}))


@lowers("OneHot")
def _one_hot(w: Writing, node: Node) -> Values:
    indices, off, on = node.inputs
    depth, rank = w.ints(node.attrs["depth"]), w.rank(indices) + 1
    axis = attributes(node)["axis"] % rank
    classes = w("Range", start=0, limit=Ref(w.reshape(depth, ())), delta=1)
    classes = w("Reshape", classes, shape=(-1, *(1,) * (rank - axis - 1)))
    return w(
        "Where", w("Equal", w("Unsqueeze", _wrapped(w, indices, w.reshape(depth, ())), axes=(axis,)), classes), on, off
    )


def _flat_places(w: Writing, node: Node) -> str:
    """Where in the flattened input 0 each index of a GatherElements or ScatterElements points."""
    x, indices = node.inputs[:2]
    rank, axis, shape = w.rank(x), attributes(node)["axis"] % w.rank(x), w("Shape", x)
    places = w.literal(0, np.int32)
    for index in range(rank):
        size = w("Gather", shape, w.literal(index, np.int32))
        if index == axis:
            own = _wrapped(w, indices, size)
        else:
            count = w("Gather", w("Shape", indices), w.literal(index, np.int32))
            own = w("Reshape", w("Range", start=0, limit=Ref(count), delta=1), shape=(-1, *(1,) * (rank - index - 1)))
        places = w("Add", w("Mul", places, size), own)
    return places


@lowers("GatherElements")
def _gather_elements(w: Writing, node: Node) -> Values:
    return w("Gather", w.reshape(node.inputs[0], (-1,)), _flat_places(w, node))


@lowers("ScatterElements")
def _scatter_elements(w: Writing, node: Node) -> Values:
    x, _, updates = node.inputs
    flat = w.reshape(x, (-1,)), w.reshape(_flat_places(w, node), (-1, 1)), w.reshape(updates, (-1,))
    return w.reshape_like(w("ScatterND", *flat, reduction=attributes(node)["reduction"]), x)


@lowers("GatherND")
def _gather_nd(w: Writing, node: Node) -> Values:
    x, indices = node.inputs
    if attributes(node)["batch_dims"]:
        return traced(w, node)
    (depth,), shape = w.sizes(indices, [-1]), w("Shape", x)
    places = w.literal(0, np.int32)
    for index in range(depth):
        size, own = (w("Gather", name, w.literal(index, np.int32), axis=-1) for name in (shape, indices))
        places = w("Add", w("Mul", places, size), _wrapped(w, own, size))
    rest = [w("Slice", shape, starts=(depth,), ends=(w.rank(x),))] if depth < w.rank(x) else []
    return w("Gather", w("Reshape", x, shape=Ref(w("Concat", w.ints(-1), *rest, axis=0))), places)


@lowers("ScatterND")
def _scatter_nd(w: Writing, node: Node) -> Values:
    x, indices, updates = node.inputs
    lengths = w("Slice", w("Shape", x), starts=(0,), ends=w.sizes(indices, [-1]))
    indices = _wrapped(w, indices, lengths)
    if w.rank(indices) == 1:
        indices, updates = (w("Unsqueeze", name, axes=(0,)) for name in (indices, updates))
    return put(w, node.replace(inputs=(x, indices, updates)))


@lowers("Accumulate", "TopK")
def _along_last_axis(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    axis, last = w.fixed_attrs(node.replace(attrs={"axis": attrs["axis"]}))["axis"] % w.rank(x), w.rank(x) - 1
    if node.op == "Accumulate":
        return put(w, node.replace(attrs={**node.attrs, "axis": axis}))
    if not attrs["largest"]:
        values, indices = w.many("TopK", 2, w("Neg", x), **{**attrs, "largest": True})
        return w("Neg", values), indices
    if axis != last:
        swap = tuple({axis: last, last: axis}.get(index, index) for index in range(last + 1))
        return [w("Transpose", name, perm=swap) for name in w.again(node, w("Transpose", x, perm=swap), axis=last)]
    return put(w, node.replace(outputs=(node.output(0), node.output(1)), attrs={**node.attrs, "axis": last}))
