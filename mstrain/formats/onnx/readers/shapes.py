"""Constants, shape arithmetic, and ops that rearrange or pick elements."""

from typing import Any

import numpy as np
import onnx

from mstrain import checks
from mstrain.formats.onnx import protos
from mstrain.formats.onnx.hints import BOOL, INT
from mstrain.formats.onnx.readers.arithmetic import cast_to, same_type
from mstrain.formats.onnx.registry import Floats, Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph import Node, Ref
from mstrain.graph.enums import PadMode, Reduction
from mstrain.graph.windows import Ints
from mstrain.passes import marks

END = int(np.iinfo(INT).max)


@reader("Constant")
def constant(
    builder: Site,
    *,
    value: onnx.TensorProto | None = None,
    sparse_value: onnx.SparseTensorProto | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> str:
    arrays = [np.array(given, np.float32) for given in (value_float, value_floats) if given is not None]
    arrays += [np.array(given, np.int64) for given in (value_int, value_ints) if given is not None]
    if value is not None:
        arrays.append(builder.model.decoder.dense(value))
    if sparse_value is not None:
        arrays.append(builder.model.decoder.sparse(sparse_value))
    if len(arrays) != 1:
        raise ValueError(f"expected one value, got {len(arrays)}")
    return builder.store_output(arrays[0], constant=True)


def _unmarked(builder: Site, op: str, *inputs: str, **attrs: Any) -> str:
    node = marks.unmarked(Node(op, inputs, (), attrs, builder.name))
    builder.name = node.name
    return builder.add(node.op, *inputs, **node.attrs)


@reader("Gather")
def gather(builder: Site, table: str, indices: str, *, axis: int = 0) -> str:
    return _unmarked(builder, "Gather", table, indices, axis=axis)


@reader("Identity")
def identity(builder: Site, x: str) -> str:
    if marks.is_marked(builder.name):
        return _unmarked(builder, "Identity", x)
    # PyTorch's newer exporter names its nodes so, and writes an Identity only where a module clones or aliases a value.
    if builder.model.producer == "pytorch" and builder.name.startswith("node_"):
        return x
    # The older one merges parameters that are equal, and gives each its name back through an Identity.
    is_own_tensor = x in builder.model.stored and (builder.scope.prefix is None or builder.dtype(x).kind != "f")
    return builder.store_output(builder.model.stored[x], constant=x in builder.model.constants) if is_own_tensor else x


@reader("Shape")
def shape_of(builder: Site, x: str, *, start: int = 0, end: int = END) -> str:
    sizes = builder.add("Shape", x)
    return sizes if (start, end) == (0, END) else builder.add("Slice", sizes, starts=(start,), ends=(end,))


@reader("Size")
def size(builder: Site, x: str) -> str:
    return builder.add("Reduce", builder.add("Shape", x), kind=Reduction.PROD)


@reader("Reshape")
def reshape(builder: Site, x: str, shape: str, *, allowzero: int = 0) -> str:
    target = builder.attribute(shape)
    may_copy = not allowzero and (isinstance(target, Ref) or 0 in target)
    return builder.add("Reshape", x, shape=target, **{"copy_zeros": True} if may_copy else {})


@reader("Squeeze", "Unsqueeze")
def squeeze(builder: Site, x: str, over: str = "", *, axes: Ints = ()) -> str:
    return builder.add(builder.op_type, x, axes=builder.attribute(over, axes))


@reader("Transpose")
def transpose(builder: Site, x: str, *, perm: Ints = ()) -> str:
    return builder.add("Transpose", x, perm=perm or tuple(reversed(range(builder.rank(x) or 0))))


def move_axis(builder: Site, x: str, source: int, target: int) -> str:
    if source == target:
        return x
    if (rank := builder.rank(x)) is not None:
        perm = list(range(rank))
        perm.insert(range(rank)[target], perm.pop(source))
        return builder.add("Transpose", x, perm=tuple(perm))

    def part(axes: str, start: int, end: int) -> str:
        return builder.add("Slice", axes, starts=(start,), ends=(end,))

    # The permutation is computed from the shape. A slice that would end at -1 + 1 runs to the end.
    axes, after = axes_from(builder, x, 0), (source + 1) or END
    place = target if target >= 0 else (target + 1) or END
    rest = builder.add("Concat", part(axes, 0, source), part(axes, after, END), axis=0)
    order = builder.add("Concat", part(rest, 0, place), part(axes, source, after), part(rest, place, END), axis=0)
    return builder.add("Transpose", x, perm=Ref(order))


def axes_from(builder: Site, x: str, first: int) -> str:
    """The numbers of the axes of a value whose rank is not known yet."""
    return builder.positions(builder.add("Shape", x), 0, start=first)


@reader("Concat")
def concat(builder: Site, first: str, *others: str, axis: int) -> str:
    same_type(builder, first, *others)
    return builder.add("Concat", first, *others, axis=axis)


@reader("Split")
def split(builder: Site, x: str, sizes: str = "", *, axis: int = 0, split: Ints = (), num_outputs: int = 0) -> Texts:
    count, given = len(builder.outputs), builder.attribute(sizes, split)
    if num_outputs not in (0, count) or (isinstance(given, tuple) and len(given) not in (0, count)):
        raise ValueError(f"expected {num_outputs or len(given)} outputs, got {count}")
    return builder.add_many("Split", count, x, axis=axis, **{"sizes": given} if given else {"count": count})


@reader("Slice")
def slice_axes(
    builder: Site, x: str, first: str = "", last: str = "", over: str = "", steps: str = "", *,
    starts: Ints = (), ends: Ints = (), axes: Ints = ()
) -> str:  # fmt: skip
    def bounds(name: str, default: Ints) -> Any:
        found = builder.attribute(name, default)
        return found if isinstance(found, Ref) else tuple(max(-END - 1, min(bound, END)) for bound in found)

    attrs = {"starts": bounds(first, starts), "ends": bounds(last, ends), "axes": builder.attribute(over, axes)}
    return builder.add("Slice", x, **attrs, steps=bounds(steps, ()))


@reader("Pad")
def pad(
    builder: Site, x: str, widths: str = "", fill: str = "", axes: str = "", *,
    mode: str = "constant", pads: Ints = (), value: float = 0.0
) -> str:  # fmt: skip
    fill = builder.constant(value, like=x) if value else fill
    attrs = {"pads": builder.attribute(widths, pads), "axes": builder.attribute(axes)}
    return builder.add("Pad", x, fill, **attrs, mode=checks.member("mode", mode, PadMode))


@reader("Tile")
def tile(builder: Site, x: str, repeats: str) -> str:
    return builder.add("Tile", x, repeats=builder.attribute(repeats))


@reader("Expand")
def expand(builder: Site, x: str, shape: str) -> str:
    return builder.add("Expand", x, shape=builder.attribute(shape))


@reader("ConstantOfShape")
def constant_of_shape(builder: Site, shape: str, *, value: onnx.TensorProto | None = None) -> str:
    fill = 0.0 if value is None else builder.model.decoder.dense(value).reshape(())
    return builder.add("Expand", builder.constant(fill), shape=builder.attribute(shape))


# Here and elsewhere `stash_type` asks for at least float32, in which graphs compute anyway.
@reader("Range")
def value_range(builder: Site, start: str, limit: str, delta: str, *, stash_type: int = 1) -> str:
    first, end, step = (builder.attribute(name, scalar=True) for name in (start, limit, delta))
    return builder.add("Range", start=first, limit=end, delta=step, dtype=builder.dtype(start))


@reader("OneHot")
def one_hot(builder: Site, indices: str, depth: str, values: str, *, axis: int = -1) -> str:
    pair = builder.stored(values)
    off, on = (builder.add("Gather", values, i) if pair is None else builder.constant(pair[i]) for i in (0, 1))
    count = builder.attribute(depth if builder.stored(depth) is not None else cast_to(builder, depth, INT), scalar=True)
    return builder.add("OneHot", indices, off, on, depth=count if isinstance(count, Ref) else int(count), axis=axis)


@reader("Scatter")
def scatter(builder: Site, x: str, indices: str, updates: str, *, axis: int = 0) -> str:
    return builder.add("ScatterElements", x, indices, updates, axis=axis)


@reader("ScatterND")
def scatter_nd(builder: Site, x: str, indices: str, updates: str, *, reduction: str = "none") -> str:
    """Also PyTorch's `x[mask] = number`, whose count of indices depends on the data."""
    mask, fill = _mask_behind(builder, indices), builder.source(updates, "Identity", "Reshape", "Expand")
    is_number = fill in builder.model.stored and builder.model.stored[fill].size == 1
    if not (mask and is_number and reduction == "none"):
        return builder.add("ScatterND", x, indices, updates, reduction=reduction)
    # The mask covers the first axes of `x`.
    missing = builder.add("Sub", *(builder.add("Shape", builder.add("Shape", value)) for value in (x, mask)))
    shape = builder.add("Concat", builder.add("Shape", mask), builder.add("Expand", 1, shape=Ref(missing)), axis=0)
    chosen = builder.add("Reshape", cast_to(builder, mask, BOOL), shape=Ref(shape))
    return builder.add("Where", chosen, builder.add("Reshape", fill, shape=()), x)


def _mask_behind(builder: Site, indices: str) -> str:
    """`mask`, if the indices are `Transpose(NonZero(mask))`."""
    turn = builder.model.producers.get(indices)
    search = builder.model.producers.get(turn.inputs[0]) if turn and turn.attrs.get("perm") == (1, 0) else None
    return search.attrs["values"].name if search and search.op == "NonZero" else ""


def _diagonals(builder: Site, x: str) -> str:
    """Column minus row, for each element of the matrices in `x`."""
    rows, columns = builder.positions(x, -2), builder.positions(x, -1)
    return builder.add("Sub", columns, builder.add("Unsqueeze", rows, axes=(1,)))


@reader("Trilu")
def trilu(builder: Site, x: str, k: str = "", *, upper: int = 1) -> str:
    kept = builder.add("GreaterEqual" if upper else "LessEqual", _diagonals(builder, x), k or builder.constant(0))
    return builder.add("Where", kept, x, builder.constant(0, like=x))


@reader("EyeLike")
def eye_like(builder: Site, x: str, *, dtype: int = 0, k: int = 0) -> str:
    eye = builder.add("Equal", _diagonals(builder, x), k)
    return cast_to(builder, eye, protos.plain_type(dtype) if dtype else builder.dtype(x))


@reader("NonZero")
def non_zero(builder: Site, x: str) -> str:
    return builder.add("NonZero", values=Ref(x), sizes=Ref(builder.add("Shape", x)))


@reader("Compress")
def compress(builder: Site, x: str, condition: str, *, axis: int | None = None) -> str:
    indices = builder.add("Reshape", non_zero(builder, condition), shape=(-1,))
    return builder.add("Gather", builder.add("Reshape", x, shape=(-1,)) if axis is None else x, indices, axis=axis or 0)


@reader("TensorScatter")
def tensor_scatter(
    builder: Site, cache: str, update: str, starts: str = "", *, axis: int = -2, mode: str = "linear"
) -> str:
    rank = builder.rank(cache) or builder.rank(update)
    if rank is None:
        raise ValueError("the rank of its cache is unknown")
    steps = builder.positions(update, axis)
    places = builder.add("Unsqueeze", steps, axes=tuple(other for other in range(rank) if other != axis % rank))
    if starts:
        places = builder.add("Add", places, builder.add("Unsqueeze", starts, axes=tuple(range(1, rank))))
    if checks.choice("mode", mode, ("linear", "circular")) == "circular":
        places = builder.add("FloorMod", places, builder.size(cache, axis))
    places = builder.add("Expand", places, shape=Ref(builder.add("Shape", update)))
    return builder.add("ScatterElements", cache, places, update, axis=axis)
