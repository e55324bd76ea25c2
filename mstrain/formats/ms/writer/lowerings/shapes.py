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
    if w.dtype(x) not in (np.float32, np.int32):
        # Lite converts to no narrower type. The readers of the slice are lowered with the type that they find.
        return w.again(node, w.cast(x, np.int32))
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
    start, end = (w("Gather", bound, w.literal(index, np.int32)) for bound in (starts, ends))
    x = _backwards(w, x, axes[index], start, end, -steps[index])
    if not (others := [other for other in range(len(axes)) if other != index]):
        return x
    bounds = {key: Ref(w("Gather", bound, w.ints(others))) for key, bound in (("starts", starts), ("ends", ends))}
    return w("Slice", x, **bounds, axes=tuple(axes[i] for i in others), steps=tuple(steps[i] for i in others))


def _length(w: Writing, x: str, axis: int) -> str:
    return w("Gather", w("Shape", x), w.literal(axis, np.int32))


def _backwards(w: Writing, x: str, axis: int, start: str, end: str, stride: int) -> str:
    """`x[start:end:-stride]` along a dynamic axis."""
    length = _length(w, x, axis)
    last = w("Sub", length, 1)

    def position(bound: str) -> str:
        if (value := w.value(bound)) is not None and abs(int(value)) >= FAR:
            return last if value > 0 else w.literal(-1, np.int32)
        from_front = w("Add", bound, w("Mul", w.cast(w("Less", bound, 0), np.int32), length))
        return w("Minimum", w("Maximum", from_front, -1), last)

    first = position(start)
    offsets = w("Range", start=0, limit=Ref(w("Sub", first, position(end))), delta=stride)
    return w("Gather", x, w("Sub", first, offsets), axis=axis)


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
    lowest = w.types.constraints.lower_bound
    counts = w.types.attributes(node)["pads"]
    if any(count is None or lowest(count) < 0 for count in counts):
        x = _cropped(w, x, pairs)
        return _padded(w, node, x, w("Maximum", pairs, 0), value.item())
    return _padded(w, node, x, pairs, value.item())


def _cropped(w: Writing, x: str, pairs: str) -> str:
    """`x` without the cells that the negative counts among its [axes, 2] pads take away, which Lite's Pad cannot."""
    if (widths := w.value(pairs)) is not None:
        ends = np.where(widths[:, 1] < 0, widths[:, 1], END).tolist()
        return w("Slice", x, starts=tuple(np.maximum(-widths[:, 0], 0).tolist()), ends=tuple(ends))
    before, after = (w("Minimum", w("Gather", pairs, w.literal(side, np.int32), axis=1), 0) for side in (0, 1))
    return w("Slice", x, starts=Ref(w("Neg", before)), ends=Ref(w("Add", w("Shape", x), after)))


def _padded(w: Writing, node: Node, x: str, pairs: str, value: float) -> Values:
    mode, widths = attributes(node)["mode"], w.value(pairs)
    if widths is not None and not widths.any():
        return x
    modes = {ours: name for name, ours in PAD_MODES.items()}
    lowest = w.types.constraints.lower_bound
    # Lite mirrors an axis once at most.
    fits = widths is not None and all(
        lowest(size) > pair.max() or not pair.any() for size, pair in zip(w.types[x].shape, widths)
    )
    if mode == PadMode.CONSTANT or (mode in modes and fits):
        return w.emit("PadFusion", [x, pairs], node.outputs, padding_mode=modes[mode], constant_value=value)
    for axis in range(w.rank(x)):
        before, after = (w("Gather", w.reshape(pairs, (-1,)), w.literal(2 * axis + side, np.int32)) for side in (0, 1))
        if w.value(before) != 0 or w.value(after) != 0:
            length = _length(w, x, axis)
            places = w(
                "Sub", w("Range", start=0, limit=Ref(w("Add", w("Add", before, length), after)), delta=1), before
            )
            x = w("Gather", x, _source_cells(w, places, length, mode), axis=axis)
    return x


def _source_cells(w: Writing, places: str, length: str, mode: str) -> str:
    """The cell of an axis that fills each of `places`, which may lie outside it."""
    last = w("Sub", length, 1)
    if mode == PadMode.EDGE:
        return w("Minimum", w("Maximum", places, 0), last)
    if mode == PadMode.WRAP:
        return w("FloorMod", places, length)
    period = w("Mul", length, 2) if mode == PadMode.SYMMETRIC else w("Maximum", w("Mul", last, 2), 1)
    cells = w("FloorMod", places, period)
    return w("Minimum", cells, w("Sub", w("Sub", period, int(mode == PadMode.SYMMETRIC)), cells))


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
