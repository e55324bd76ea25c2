"""Resize, as Lite's op where that is the same, and otherwise axis by axis."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from mstrain.formats.ms.rules import Unwritable
from mstrain.formats.ms.table import row_for
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import in_floats, lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node, Ref
from mstrain.graph.symbolic import Dim, exact_quotient
from mstrain.graph.windows import inverse
from mstrain.ops import attributes
from mstrain.ops.images.resize import Aspect, Coordinates, Interpolation, Nearest, resize

_LARGEST_MATRIX = 2**18
_SIMPLE_DENOMINATOR = 1000
"""A scale that is such a fraction but for rounding, as 0.7 is, counts as that fraction."""
_ROUNDINGS = {
    Nearest.FLOOR: ("Floor", 0),
    Nearest.CEIL: ("Ceil", 0),
    Nearest.ROUND_PREFER_FLOOR: ("Ceil", -0.5),
    Nearest.ROUND_PREFER_CEIL: ("Floor", 0.5),
}


@lowers("Resize")
def _resize(w: Writing, node: Node) -> Values:
    x, attrs, rank = node.inputs[0], attributes(node), w.rank(node.inputs[0])
    w.fixed_attrs(node.replace(attrs={**attrs, "sizes": ()}))
    axes = [axis % rank for axis in attrs["axes"] or range(rank)]
    lengths = [(w.types[x].shape[axis], w.types[node.outputs[0]].shape[axis]) for axis in axes]
    scales = attrs["scales"] if not attrs["sizes"] else ()
    changed = [i for i, (old, new) in enumerate(lengths) if old != new or (scales and scales[i] != 1) or attrs["roi"]]
    if not changed:
        return x
    resized = sorted(axes[index] for index in changed)
    exact = all(_is_ratio(scale, *pair) for pair, scale in zip(lengths, scales))
    if values := in_floats(w, node):
        return values
    # With aligned corners, Lite divides by zero for a single row or column.
    exact &= attrs["coordinates"] != Coordinates.ALIGN_CORNERS or 1 not in w.shape(node.outputs[0])[1:]
    plain = _plain_resize(w, attrs, lengths) if len(resized) <= 2 and 0 not in resized and exact else None
    if rank == 3 and plain:
        return w("Squeeze", w.again(node, w("Unsqueeze", x, axes=(3,)), axes=tuple(axes))[0], axes=(3,))
    if rank == 4 and plain:
        space = (1, 2) if set(resized) <= {1, 2} else (2, 3) if set(resized) <= {2, 3} else (1, 3)
        perm = (0, *space, 6 - sum(space))
        if scales:
            factors = [scales[axes.index(axis)] if axis in axes else 1 for axis in space]
            sizes = w.cast(w("Mul", w.cast(w("Gather", w("Shape", x), w.ints(space))), w.literal(factors)), np.int32)
        else:
            places = [rank + axes.index(axis) if axis in axes else axis for axis in space]
            sizes = w("Gather", w("Concat", w("Shape", x), w.ints(attrs["sizes"]), axis=0), w.ints(places))
        if perm == (0, 1, 2, 3):
            return put(w, node.replace(attrs={**plain, "sizes": Ref(sizes), "axes": (1, 2)}), format="NHWC")
        y = w("Resize", w("Transpose", x, perm=perm), **plain, sizes=Ref(sizes), axes=(1, 2))
        return w("Transpose", y, perm=inverse(perm))
    if attrs["coordinates"] == Coordinates.TF_CROP_AND_RESIZE or attrs["aspect"] != Aspect.STRETCH:
        return traced(w, node)
    for index in changed:
        old, new = lengths[index]
        if (
            isinstance(old, int)
            and isinstance(new, int)
            and (old * max(old, new) <= _LARGEST_MATRIX or attrs["antialias"])
        ):
            target = {"sizes": (), "scales": (scales[index],)} if scales else {"sizes": (new,), "scales": ()}
            x = _by_matrix(w, x, axes[index], {**attrs, **target})
        elif attrs["antialias"] and w.types.constraints.lower_bound(new - old) < 0:
            raise Unwritable("Lite can antialias only fixed sizes, and this Resize has dynamic ones")
        else:
            x = _by_taps(w, x, axes[index], attrs, index)
    return x


def _by_matrix(w: Writing, x: str, axis: int, attrs: Mapping[str, Any]) -> str:
    """A resize is linear along each axis, and its matrix is what it makes of the identity."""
    matrix, last = np.asarray(resize(jnp.eye(w.sizes(x, [axis])[0]), **{**attrs, "axes": (1,)})), w.rank(x) - 1
    if attrs["mode"] == Interpolation.NEAREST:
        return w("Gather", x, w.ints(matrix.argmax(0)), axis=axis)
    swap = tuple({axis: last, last: axis}.get(other, other) for other in range(last + 1))
    return w("Transpose", w("MatMul", w("Transpose", x, perm=swap), w.literal(matrix)), perm=swap)


def _by_taps(w: Writing, x: str, axis: int, attrs: Mapping[str, Any], index: int) -> str:
    """Resize one axis, the node's `index`-th, by cells and weights that the file computes from its length."""
    length = w.cast(w("Gather", w("Shape", x), w.ints(axis)))
    places, last = _places(w, length, attrs, index), w("Sub", length, 1)

    def inside(cells: str) -> str:
        return w("Minimum", w("Maximum", cells, 0), last)

    def picked(cells: str) -> str:
        return w("Gather", x, w.cast(inside(cells), np.int32), axis=axis)

    if attrs["mode"] == Interpolation.NEAREST:
        rounding, shift = _ROUNDINGS[attrs["nearest"]]
        return picked(w(rounding, w("Add", places, shift)))
    is_linear = attrs["mode"] == Interpolation.LINEAR
    taps = [w("Add", w("Floor", places), offset) for offset in ((0, 1) if is_linear else (-1, 0, 1, 2))]
    distances = [w("Abs", w("Sub", cells, places)) for cells in taps]
    if is_linear:
        weights = [w("Sub", 1, distance) for distance in distances]
    else:
        # The two pieces of Keys' kernel, as polynomials.
        slope = attrs["cubic_slope"]
        near, far = (slope + 2, -slope - 3, 0, 1), (slope, -5 * slope, 8 * slope, -4 * slope)
        weights = [_polynomial(w, distance, piece) for distance, piece in zip(distances, (far, near, near, far))]
    if attrs["exclude_outside"]:
        weights = [w("Mul", share, w.cast(w("Equal", cells, inside(cells)))) for share, cells in zip(weights, taps)]
        total = w("AddN", *weights)
        weights = [w("Div", share, total) for share in weights]
    column = (-1, *(1,) * (w.rank(x) - axis - 1))
    return w(
        "AddN", *(w("Mul", picked(cells), w("Reshape", share, shape=column)) for cells, share in zip(taps, weights))
    )


def _polynomial(w: Writing, x: str, coefficients: Sequence[float]) -> str:
    total = w.literal(coefficients[0])
    for coefficient in coefficients[1:]:
        total = w("Add", w("Mul", x, total), coefficient)
    return total


def _places(w: Writing, length: str, attrs: Mapping[str, Any], index: int) -> str:
    """Where each new cell lies among the old ones. One division comes last, so that whole and half cells are exact."""
    if attrs["sizes"]:
        count = w("Gather", w.ints(attrs["sizes"]), w.ints(index))
        new, old = w.cast(count), length
    else:
        count = w.cast(w("Mul", length, attrs["scales"][index]), np.int32)
        ratio = Fraction(attrs["scales"][index])
        simple = ratio.limit_denominator(_SIMPLE_DENOMINATOR)
        new, old = map(
            w.literal, simple.as_integer_ratio() if math.isclose(simple, ratio, rel_tol=1e-7) else (float(ratio), 1)
        )
    cells, coordinates = w.cast(w("Range", start=0, limit=Ref(w.reshape(count, ())), delta=1)), attrs["coordinates"]
    if coordinates == Coordinates.ALIGN_CORNERS:
        return w("Div", w("Mul", cells, w("Sub", length, 1)), w("Maximum", w("Sub", w.cast(count), 1), 1))
    if coordinates == Coordinates.ASYMMETRIC:
        return w("Div", w("Mul", cells, old), new)
    centres = w("Mul", w("Add", cells, 0.5), old)
    if coordinates == Coordinates.TF_HALF_PIXEL_FOR_NN:
        return w("Div", centres, new)
    if coordinates == Coordinates.HALF_PIXEL_SYMMETRIC:
        centres = w("Add", centres, w("Mul", w("Sub", w("Mul", length, new), w("Mul", w.cast(count), old)), 0.5))
    places = w("Div", w("Sub", centres, w("Mul", new, 0.5)), new)
    # PyTorch's coordinates put a lone cell at 0.
    return w("Mul", places, w.cast(w("Greater", count, 1))) if coordinates == Coordinates.PYTORCH_HALF_PIXEL else places


def _is_ratio(scale: float, old: Dim, new: Dim) -> bool:
    """Whether no length is rounded down, which would move Lite's cells, since it goes by the lengths."""
    if isinstance(old, int) and isinstance(new, int):
        return math.isclose(new / max(old, 1), scale)
    numerator, denominator = scale.as_integer_ratio()
    return new * denominator == old * numerator


def _plain_resize(w: Writing, attrs: Mapping[str, Any], lengths: list[tuple[Dim, Dim]]) -> dict[str, Any] | None:
    """The attributes of an equal Resize that Lite has."""
    found = {key: attrs[key] for key in ("mode", "coordinates", "nearest", "cubic_slope")}
    lowest = w.types.constraints.lower_bound
    shrinks = any(lowest(new - old) < 0 for old, new in lengths)
    to_one_cell = any(lowest(new - old) < 0 and lowest(new) < 2 for old, new in lengths)
    if (attrs["antialias"] and shrinks) or attrs["exclude_outside"] or attrs["aspect"] != Aspect.STRETCH:
        return None
    if found["coordinates"] == Coordinates.HALF_PIXEL_SYMMETRIC or (
        found["coordinates"] == Coordinates.PYTORCH_HALF_PIXEL and not to_one_cell
    ):
        found["coordinates"] = Coordinates.HALF_PIXEL
    if found["mode"] == Interpolation.NEAREST and found["coordinates"] == Coordinates.HALF_PIXEL:
        whole = all(isinstance(exact_quotient(new, old), int) for old, new in lengths)
        if whole and found["nearest"] in (Nearest.ROUND_PREFER_FLOOR, Nearest.ROUND_PREFER_CEIL):
            found |= {"coordinates": Coordinates.ASYMMETRIC, "nearest": Nearest.FLOOR}
    return found if row_for(Node("Resize", (), (), {**found, "axes": (1, 2)})) else None
