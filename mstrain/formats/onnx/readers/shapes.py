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
    at: Site,
    *,
    value: onnx.TensorProto | None = None,
    sparse_value: onnx.SparseTensorProto | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> str:
    forms = [
        None if value is None else at.model.decoder.dense(value),
        None if sparse_value is None else at.model.decoder.sparse(sparse_value),
        *(None if given is None else np.array(given, np.float32) for given in (value_float, value_floats)),
        *(None if given is None else np.array(given, np.int64) for given in (value_int, value_ints)),
    ]
    arrays = [array for array in forms if array is not None]
    if len(arrays) != 1:
        raise ValueError(f"expected one value, got {len(arrays)}")
    return at.store_output(arrays[0], constant=True)


def _unmarked(at: Site, op: str, *inputs: str, **attrs: Any) -> str:
    node = marks.unmarked(Node(op, inputs, (), attrs, at.name))
    at.name = node.name
    return at.add(node.op, *inputs, **node.attrs)


@reader("Gather")
def gather(at: Site, table: str, indices: str, *, axis: int = 0) -> str:
    return _unmarked(at, "Gather", table, indices, axis=axis)


@reader("Identity")
def identity(at: Site, x: str) -> str:
    if marks.is_marked(at.name):
        return _unmarked(at, "Identity", x)
    # PyTorch's newer exporter names its nodes so, and writes an Identity only where a module clones or aliases a value.
    if at.model.producer == "pytorch" and at.name.startswith("node_"):
        return x
    # The older one merges parameters that are equal, and gives each its name back through an Identity.
    is_own_tensor = x in at.model.stored and (at.scope.prefix is None or at.hint(x).dtype.kind != "f")
    return at.store_output(at.model.stored[x], constant=x in at.model.constants) if is_own_tensor else x


@reader("Shape")
def shape_of(at: Site, x: str, *, start: int = 0, end: int = END) -> str:
    sizes = at.add("Shape", x)
    return sizes if (start, end) == (0, END) else at.add("Slice", sizes, starts=(start,), ends=(end,))


@reader("Size")
def size(at: Site, x: str) -> str:
    return at.add("Reduce", at.add("Shape", x), kind=Reduction.PROD)


@reader("Reshape")
def reshape(at: Site, x: str, shape: str, *, allowzero: int = 0) -> str:
    target = at.attribute(shape)
    may_copy = not allowzero and (isinstance(target, Ref) or 0 in target)
    return at.add("Reshape", x, shape=target, **{"copy_zeros": True} if may_copy else {})


@reader("Squeeze", "Unsqueeze")
def squeeze(at: Site, x: str, over: str = "", *, axes: Ints = ()) -> str:
    return at.add(at.op_type, x, axes=at.attribute(over, axes))


@reader("Transpose")
def transpose(at: Site, x: str, *, perm: Ints = ()) -> str:
    return at.add("Transpose", x, perm=perm or tuple(reversed(range(at.hint(x).rank or 0))))


def move_axis(at: Site, x: str, source: int, target: int) -> str:
    if source == target:
        return x
    if (rank := at.hint(x).rank) is not None:
        perm = list(range(rank))
        perm.insert(range(rank)[target], perm.pop(source))
        return at.add("Transpose", x, perm=tuple(perm))

    def part(axes: str, start: int, end: int) -> str:
        return at.add("Slice", axes, starts=(start,), ends=(end,))

    axes, after, place = axes_from(at, x, 0), source + 1 or END, target if target >= 0 else target + 1 or END
    rest = at.add("Concat", part(axes, 0, source), part(axes, after, END), axis=0)
    order = at.add("Concat", part(rest, 0, place), part(axes, source, after), part(rest, place, END), axis=0)
    return at.add("Transpose", x, perm=Ref(order))


def axes_from(at: Site, x: str, first: int) -> str:
    """The numbers of the axes of a value whose rank is not known yet."""
    return at.add("Range", start=first, limit=Ref(at.size(at.add("Shape", x), 0)), delta=1, dtype=INT)


@reader("Concat")
def concat(at: Site, first: str, *others: str, axis: int) -> str:
    same_type(at, first, *others)
    return at.add("Concat", first, *others, axis=axis)


@reader("Split")
def split(at: Site, x: str, sizes: str = "", *, axis: int = 0, split: Ints = (), num_outputs: int = 0) -> Texts:
    count, given = len(at.outputs), at.attribute(sizes, split)
    if num_outputs not in (0, count) or (isinstance(given, tuple) and len(given) not in (0, count)):
        raise ValueError(f"expected {num_outputs or len(given)} outputs, got {count}")
    return at.add_many("Split", count, x, axis=axis, **{"sizes": given} if given else {"count": count})


@reader("Slice")
def slice_axes(
    at: Site, x: str, first: str = "", last: str = "", over: str = "", steps: str = "", *,
    starts: Ints = (), ends: Ints = (), axes: Ints = ()
) -> str:  # fmt: skip
    def bounds(name: str, default: Ints) -> Any:
        found = at.attribute(name, default)
        return found if isinstance(found, Ref) else tuple(max(-END - 1, min(bound, END)) for bound in found)

    attrs = {"starts": bounds(first, starts), "ends": bounds(last, ends), "axes": at.attribute(over, axes)}
    return at.add("Slice", x, **attrs, steps=bounds(steps, ()))


@reader("Pad")
def pad(
    at: Site, x: str, widths: str = "", fill: str = "", axes: str = "", *,
    mode: str = "constant", pads: Ints = (), value: float = 0.0
) -> str:  # fmt: skip
    fill = at.constant(value, like=x) if value else fill
    attrs = {
        "pads": at.attribute(widths, pads),
        "axes": at.attribute(axes),
        "mode": checks.member("mode", mode, PadMode),
    }
    return at.add("Pad", x, fill, **attrs)


@reader("Tile")
def tile(at: Site, x: str, repeats: str) -> str:
    return at.add("Tile", x, repeats=at.attribute(repeats))


@reader("Expand")
def expand(at: Site, x: str, shape: str) -> str:
    return at.add("Expand", x, shape=at.attribute(shape))


@reader("ConstantOfShape")
def constant_of_shape(at: Site, shape: str, *, value: onnx.TensorProto | None = None) -> str:
    fill = 0.0 if value is None else at.model.decoder.dense(value).reshape(())
    return at.add("Expand", at.constant(fill), shape=at.attribute(shape))


# Here and elsewhere `stash_type` asks for at least float32, in which graphs compute anyway.
@reader("Range")
def value_range(at: Site, start: str, limit: str, delta: str, *, stash_type: int = 1) -> str:
    bounds = {
        key: at.attribute(name, scalar=True) for key, name in zip(("start", "limit", "delta"), (start, limit, delta))
    }
    return at.add("Range", **bounds, dtype=at.hint(start).dtype)


@reader("OneHot")
def one_hot(at: Site, indices: str, depth: str, values: str, *, axis: int = -1) -> str:
    pair = at.stored(values)
    off, on = (at.add("Gather", values, at.constant(i)) if pair is None else at.constant(pair[i]) for i in (0, 1))
    count = at.attribute(depth if at.stored(depth) is not None else cast_to(at, depth, INT), scalar=True)
    return at.add("OneHot", indices, off, on, depth=count if isinstance(count, Ref) else int(count), axis=axis)


@reader("Scatter")
def scatter(at: Site, x: str, indices: str, updates: str, *, axis: int = 0) -> str:
    return at.add("ScatterElements", x, indices, updates, axis=axis)


@reader("ScatterND")
def scatter_nd(at: Site, x: str, indices: str, updates: str, *, reduction: str = "none") -> str:
    """Also PyTorch's `x[mask] = number`, whose count of indices depends on the data."""
    mask, fill = _mask_behind(at, indices), at.source(updates, "Identity", "Reshape", "Expand")
    is_number = fill in at.model.stored and at.model.stored[fill].size == 1
    if not (mask and is_number and reduction == "none"):
        return at.add("ScatterND", x, indices, updates, reduction=reduction)
    # The mask covers the first axes of `x`.
    missing = at.add("Sub", *(at.add("Shape", at.add("Shape", value)) for value in (x, mask)))
    shape = at.add("Concat", at.add("Shape", mask), at.add("Expand", at.constant(1), shape=Ref(missing)), axis=0)
    chosen = at.add("Reshape", cast_to(at, mask, BOOL), shape=Ref(shape))
    return at.add("Where", chosen, at.add("Reshape", fill, shape=()), x)


def _mask_behind(at: Site, indices: str) -> str:
    """`mask`, if the indices are `Transpose(NonZero(mask))`."""
    turn = at.model.producers.get(indices)
    search = at.model.producers.get(turn.inputs[0]) if turn and turn.attrs.get("perm") == (1, 0) else None
    return search.attrs["values"].name if search and search.op == "NonZero" else ""


def _diagonals(at: Site, x: str) -> str:
    """Column minus row, for each element of the matrices in `x`."""
    rows, columns = (at.add("Range", start=0, limit=Ref(at.size(x, axis)), delta=1, dtype=INT) for axis in (-2, -1))
    return at.add("Sub", columns, at.add("Unsqueeze", rows, axes=(1,)))


@reader("Trilu")
def trilu(at: Site, x: str, k: str = "", *, upper: int = 1) -> str:
    kept = at.add("GreaterEqual" if upper else "LessEqual", _diagonals(at, x), k or at.constant(0))
    return at.add("Where", kept, x, at.constant(0, like=x))


@reader("EyeLike")
def eye_like(at: Site, x: str, *, dtype: int = 0, k: int = 0) -> str:
    eye = at.add("Equal", _diagonals(at, x), at.constant(k))
    return cast_to(at, eye, protos.plain_type(dtype) if dtype else at.hint(x).dtype)


@reader("NonZero")
def non_zero(at: Site, x: str) -> str:
    return at.add("NonZero", values=Ref(x), sizes=Ref(at.add("Shape", x)))


@reader("Compress")
def compress(at: Site, x: str, condition: str, *, axis: int | None = None) -> str:
    indices = at.add("Reshape", non_zero(at, condition), shape=(-1,))
    return at.add("Gather", at.add("Reshape", x, shape=(-1,)) if axis is None else x, indices, axis=axis or 0)


@reader("TensorScatter")
def tensor_scatter(at: Site, cache: str, update: str, starts: str = "", *, axis: int = -2, mode: str = "linear") -> str:
    rank = at.hint(cache).rank or at.hint(update).rank
    if rank is None:
        raise ValueError("the rank of its cache is unknown")
    steps = at.add("Range", start=0, limit=Ref(at.size(update, axis)), delta=1, dtype=INT)
    places = at.add("Unsqueeze", steps, axes=tuple(other for other in range(rank) if other != axis % rank))
    if starts:
        places = at.add("Add", places, at.add("Unsqueeze", starts, axes=tuple(range(1, rank))))
    if checks.choice("mode", mode, ("linear", "circular")) == "circular":
        places = at.add("FloorMod", places, at.size(cache, axis))
    places = at.add("Expand", places, shape=Ref(at.add("Shape", update)))
    return at.add("ScatterElements", cache, places, update, axis=axis)
