"""Ops that rearrange, cut or repeat tensors."""

import itertools

import numpy as np

from mstrain.formats.decompositions.edges import END, FAR, pad_places
from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.table import PAD_MODES
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.arithmetic import after_ones, padded_shape
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Node, Ref
from mstrain.graph.enums import PadMode, Reduction
from mstrain.ops import OPS, attributes
from mstrain.ops.shapes import as_ints, transpose_perm


def _earlier(w: Writing, name: str) -> Node | None:
    """The node that gave `name`, if its reader may look past it. A training step's predictions must stay on the path."""
    return None if w.training and name in w.source.outputs else w.producers.get(name)


def _perm(w: Writing, node: Node) -> tuple[int, ...]:
    return transpose_perm(w.fixed_attrs(node), w.rank(node.inputs[0]))


@lowers("Transpose")
def _transpose(w: Writing, node: Node) -> Values:
    x, perm = node.inputs[0], _perm(w, node)
    if perm == tuple(sorted(perm)):
        return x
    if (first := _earlier(w, x)) and first.op == "Transpose":
        return w("Transpose", first.inputs[0], perm=tuple(_perm(w, first)[axis] for axis in perm))
    if w.dtype(x).kind == "b":
        return w.cast(w.again(node, w.cast(x))[0], bool)
    return put(w, node.replace(attrs={"perm": perm}))


@lowers("Shape")
def _shape(w: Writing, node: Node) -> Values:
    if (first := w.producers.get(node.inputs[0])) and first.op == "Transpose":
        return w("Gather", w("Shape", first.inputs[0]), w.ints(_perm(w, first)))
    if w.dtype(node.inputs[0]) not in (np.float32, np.int32):
        return w("Shape", w.cast(node.inputs[0]))
    # Lite merges a Shape with the arithmetic after it, and often crashes on the result. It stops at a Maximum.
    shape = w.like(node.outputs[0])
    put(w, node.replace(outputs=(shape,)))
    return w.emit("Maximum", [shape, w.ints(0)], node.outputs)


@lowers("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(w: Writing, node: Node) -> Values:
    x, before, after = node.inputs[0], w.shape(node.inputs[0]), w.shape(node.outputs[0])
    if w.types[x].shape == w.types[node.outputs[0]].shape:
        return x
    if node.op == "Reshape":
        target, first = node.attrs["shape"], _earlier(w, x)
        if not after:
            return w("Squeeze", x, axes=tuple(range(len(before))))
        if first and OPS[first.op].reshapes and not isinstance(target, Ref) and 0 not in target:
            return w.again(node, first.inputs[0])
        return put(w, node.replace(attrs={**node.attrs, "copy_zeros": True}))
    if node.op == "Flatten":
        axis = attributes(node)["axis"]
        if axis == 1 and len(before) > 1 and w.dtype(x).kind == "f":
            return put(w, node)
        leading = w("Slice", padded_shape(w, x, len(before) + 1), starts=(0,), ends=(len(before[:axis]) + 1,))
        rows = w("Reduce", leading, kind=Reduction.PROD, keepdims=True)
        return w("Reshape", x, shape=Ref(w("Concat", rows, w.ints(-1), axis=0)))
    given = as_ints(w.fixed_attrs(node)["axes"]) or [axis for axis, size in enumerate(before) if size == 1]
    axes = tuple(sorted(axis % max(len(before), len(after)) for axis in given))
    if node.op == "Unsqueeze" and after.count(None) < 2:
        return w.reshape(x, [-1 if size is None else size for size in after])
    return put(w, node.replace(attrs={"axes": axes}))


@lowers("Split")
def _split(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    axis = attrs["axis"] % w.rank(x)
    sizes = [w.shape(name)[axis] if name else None for name in node.outputs]
    if len(sizes) > 1 and all(sizes) and sum(filter(None, sizes)) == w.shape(x)[axis] and w.dtype(x).kind == "f":
        return put(w, node.replace(attrs={"axis": axis, "sizes": tuple(sizes), "count": len(sizes)}))
    if attrs["sizes"]:
        ends = w("Accumulate", w.ints(attrs["sizes"]), kind=Reduction.SUM, axis=0)
    else:
        length = w("Gather", w("Shape", x), w.ints(axis))
        part = w("Div", w("Add", length, attrs["count"] - 1), attrs["count"])
        ends = w("Mul", part, w.ints(range(1, attrs["count"] + 1)))
    bounds = [w.ints(0), *(w("Gather", ends, w.ints(index)) for index in range(len(node.outputs)))]
    return [w("Slice", x, starts=Ref(start), ends=Ref(end), axes=(axis,)) for start, end in itertools.pairwise(bounds)]


@lowers("Slice")
def _slice(w: Writing, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    starts, ends = w.ints(attrs["starts"]), w.ints(attrs["ends"])
    fixed = w.fixed_attrs(node.replace(attrs={key: attrs[key] for key in ("axes", "steps")}))
    axes = [axis % w.rank(x) for axis in as_ints(fixed["axes"]) or range(w.count(starts))]
    steps = as_ints(fixed["steps"]) or (1,) * len(axes)
    if w.types[x].shape == w.types[node.outputs[0]].shape and set(steps) == {1}:
        return x
    if w.dtype(x).kind == "b":
        return w.cast(w.again(node, w.cast(x))[0], bool)
    first, last, shape = w.value(starts), w.value(ends), w.shape(x)
    if first is not None and last is not None and all(shape[axis] for axis in axes):
        spans = {axis: range(w.sizes(x, [axis])[0])[slice(*bounds)] for axis, *bounds in zip(axes, first, last, steps)}
        spans = {axis: span for axis, span in spans.items() if span != range(shape[axis] or 0)}
        if empty := [axis for axis, span in spans.items() if not span]:
            if None not in w.shape(node.outputs[0]):
                return w.literal(np.zeros(w.sizes(node.outputs[0])), w.dtype(x))
            if len(spans) > 1:
                raise Unwritable("Lite cannot make an empty tensor that has dynamic sizes")
            return w.emit("StridedSlice", [x, *map(w.ints, (0, 0, empty, 1))], node.outputs)
        for axis, span in spans.items():
            x = x if span.step > 0 else w("Gather", x, w.ints(span), axis=axis)
        forward = [(span[0], span[-1] + 1, axis, span.step) for axis, span in spans.items() if span.step > 0]
        return w.emit("StridedSlice", [x, *map(w.ints, zip(*forward))], node.outputs) if forward else x
    if min(steps) > 0:
        return w.emit("StridedSlice", [x, starts, ends, w.ints(axes), w.ints(steps)], node.outputs)
    index = steps.index(min(steps))
    start, end = (w.value(w("Gather", bound, w.ints(index))) for bound in (starts, ends))
    if start != -1 or steps[index] != -1 or end is None or end > -FAR:
        raise Unwritable("Lite can step backwards through a dynamic axis only from end to end")
    x = _reversed(w, x, axes[index])
    if not (others := [other for other in range(len(axes)) if other != index]):
        return x
    bounds = {key: Ref(w("Gather", bound, w.ints(others))) for key, bound in (("starts", starts), ("ends", ends))}
    return w("Slice", x, **bounds, axes=tuple(axes[i] for i in others), steps=tuple(steps[i] for i in others))


def _reversed(w: Writing, x: str, axis: int) -> str:
    length = w("Gather", w("Shape", x), w.literal(axis, np.int32))
    return w("Gather", x, w("Sub", w("Sub", length, 1), w("Range", start=0, limit=Ref(length), delta=1)), axis=axis)


@lowers("Pad")
def _pad(w: Writing, node: Node) -> Values:
    x, attrs, rank = node.inputs[0], attributes(node), w.rank(node.inputs[0])
    value = w.value(node.input(1) or w.literal(0))
    if w.dtype(x).kind != "f":
        return w.cast(w.again(node, w.cast(x), *node.inputs[1:])[0], w.dtype(x))
    if value is None:
        inside = w.again(node, w("Expand", w.literal(1), shape=Ref(w("Shape", x))))[0]
        return w("Where", w.cast(inside, bool), w.again(node, x)[0], node.inputs[1])
    places = pad_places(w.fixed_attrs(node.replace(attrs={"axes": attrs["axes"]}))["axes"], rank)
    pairs = w("Gather", w("Concat", w.ints(attrs["pads"]), w.ints(0), axis=0), w.literal(places, np.int32))
    if (widths := w.value(pairs)) is not None:
        if widths.min() < 0:
            ends = np.where(widths[:, 1] < 0, widths[:, 1], END).tolist()
            x = w("Slice", x, starts=tuple(np.maximum(-widths[:, 0], 0).tolist()), ends=tuple(ends))
            return w.again(node, x, *node.inputs[1:], pads=tuple(max(width, 0) for width in attrs["pads"]))
        if not widths.any():
            return x
        long = any(size is not None and size <= pair.max() for size, pair in zip(w.shape(x), widths))
        if attrs["mode"] not in PAD_MODES.values() or (attrs["mode"] != PadMode.CONSTANT and long):
            for axis in np.flatnonzero(widths.any(1)).tolist():
                cells = np.pad(np.arange(*w.sizes(x, [axis])), widths[axis], attrs["mode"].lower())
                x = w("Gather", x, w.ints(cells), axis=axis)
            return x
    modes = {mode: name for name, mode in PAD_MODES.items()}
    if attrs["mode"] not in modes:
        raise Unwritable(f"Lite has no padding mode {attrs['mode']}")
    return w.emit("PadFusion", [x, pairs], node.outputs, padding_mode=modes[attrs["mode"]], constant_value=value.item())


@lowers("Expand", "Tile")
def _repeat(w: Writing, node: Node) -> Values:
    x, after = node.inputs[0], w.shape(node.outputs[0])
    if w.dtype(x).kind == "b":
        return w.cast(w.again(node, w.cast(x))[0], bool)
    if w.rank(x) < len(after):
        return w.again(node, w("Unsqueeze", x, axes=tuple(range(len(after) - w.rank(x)))))
    given = w.ints(node.attrs["shape" if node.op == "Expand" else "repeats"])
    repeats = after_ones(w, given, len(after))
    if node.op == "Expand":
        sizes = list(zip(w.types[x].shape, w.types[node.outputs[0]].shape))
        if any(old not in (1, new) for old, new in sizes):
            # A dynamic axis is repeated whenever it has the size 1.
            repeats = w("Div", repeats, w("Shape", x))
        repeats = w("Maximum", w("Mul", repeats, w.ints([old != new for old, new in sizes])), 1)
    if (counts := w.value(repeats)) is not None and (counts == 1).all():
        return x
    return put(w, Node("Tile", (x,), node.outputs, {"repeats": Ref(repeats)}))


@lowers("Range")
def _range(w: Writing, node: Node) -> Values:
    dtype = w.dtype(node.outputs[0])
    bounds = (node.attrs[key] for key in ("start", "limit", "delta"))
    inputs = [w.cast(w.ints(bound), dtype) if isinstance(bound, Ref) else w.literal([bound], dtype) for bound in bounds]
    return w.emit("Range", inputs, node.outputs)
