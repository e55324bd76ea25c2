"""Resize, axis by axis: by a matrix where the sizes are fixed, and otherwise by weights that the file computes."""

import math
from collections.abc import Mapping, Sequence
from fractions import Fraction
from typing import Any

import jax.numpy as jnp
import numpy as np

from mstrain.formats.decompositions.builder import SymbolicBuilder, Unwritable, Values, decomposes
from mstrain.graph import Node
from mstrain.graph.symbolic import Dim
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


def resized_axes(builder: SymbolicBuilder, node: Node) -> dict[int, tuple[int, Dim, Dim]]:
    """For each axis that a Resize may change: its place in the attributes, and its old and new length."""
    attrs = builder.fixed_attrs(node, "axes", "scales", "roi")
    before, after = builder.types[node.inputs[0]].shape, builder.types[node.outputs[0]].shape
    found = {}
    for index, axis in enumerate(attrs["axes"] or range(len(before))):
        is_scaled = not attrs["sizes"] and attrs["scales"][index] != 1
        if before[axis] != after[axis] or is_scaled or attrs["roi"]:
            found[axis % len(before)] = index, before[axis], after[axis]
    return found


@decomposes("Resize")
def _resize(builder: SymbolicBuilder, node: Node) -> Values:
    x, attrs = node.inputs[0], attributes(node)
    if values := builder.in_floats(node):
        return values
    if attrs["coordinates"] == Coordinates.TF_CROP_AND_RESIZE or attrs["aspect"] != Aspect.STRETCH:
        return None
    for axis, (index, old, new) in resized_axes(builder, node).items():
        most = math.inf if attrs["antialias"] else _LARGEST_MATRIX
        if isinstance(old, int) and isinstance(new, int) and old * max(old, new) <= most:
            target = {"sizes": (new,), "scales": ()} if attrs["sizes"] else {"scales": (attrs["scales"][index],)}
            x = _by_matrix(builder, x, axis, {**attrs, **target})
        elif attrs["antialias"] and builder.types.constraints.lower_bound(new - old) < 0:
            raise Unwritable("it can be antialiased only for fixed sizes, and it has dynamic ones")
        else:
            x = _by_taps(builder, x, axis, attrs, index)
    return x


def _by_matrix(builder: SymbolicBuilder, x: str, axis: int, attrs: Mapping[str, Any]) -> str:
    """A resize is linear along each axis, and its matrix is what it makes of the identity."""
    (length,), last = builder.sizes(x, [axis]), builder.rank(x) - 1
    matrix = np.asarray(resize(jnp.eye(length), **{**attrs, "axes": (1,)}))
    if attrs["mode"] == Interpolation.NEAREST:
        return builder("Gather", x, builder.ints(matrix.argmax(0)), axis=axis)
    swap = tuple({axis: last, last: axis}.get(other, other) for other in range(last + 1))
    return builder.transpose(builder("MatMul", builder.transpose(x, swap), builder.literal(matrix)), swap)


def _by_taps(builder: SymbolicBuilder, x: str, axis: int, attrs: Mapping[str, Any], index: int) -> str:
    """Resize one axis, the node's `index`-th, by cells and weights that the file computes from its length."""
    length = builder.cast(builder.lengths(x, [axis]))
    places, last = _places(builder, length, attrs, index), builder("Sub", length, 1)

    def inside(cells: str) -> str:
        return builder("Minimum", builder("Maximum", cells, 0), last)

    def picked(cells: str) -> str:
        return builder("Gather", x, builder.cast(inside(cells), np.int32), axis=axis)

    if attrs["mode"] == Interpolation.NEAREST:
        rounding, shift = _ROUNDINGS[attrs["nearest"]]
        return picked(builder(rounding, builder("Add", places, shift)))
    is_linear = attrs["mode"] == Interpolation.LINEAR
    taps = [builder("Add", builder("Floor", places), offset) for offset in ((0, 1) if is_linear else (-1, 0, 1, 2))]
    distances = [builder("Abs", builder("Sub", cells, places)) for cells in taps]
    if is_linear:
        weights = [builder("Sub", 1, distance) for distance in distances]
    else:
        # The two pieces of Keys' kernel, as polynomials.
        slope = attrs["cubic_slope"]
        near, far = (slope + 2, -slope - 3, 0, 1), (slope, -5 * slope, 8 * slope, -4 * slope)
        weights = [_polynomial(builder, distance, piece) for distance, piece in zip(distances, (far, near, near, far))]
    if attrs["exclude_outside"]:
        masks = [builder.cast(builder("Equal", cells, inside(cells))) for cells in taps]
        weights = [builder("Mul", share, mask) for share, mask in zip(weights, masks)]
        total = builder("AddN", *weights)
        weights = [builder("Div", share, total) for share in weights]
    column = (-1, *(1,) * (builder.rank(x) - axis - 1))
    terms = (builder("Mul", picked(cells), builder.reshape(share, column)) for cells, share in zip(taps, weights))
    return builder("AddN", *terms)


def _polynomial(builder: SymbolicBuilder, x: str, coefficients: Sequence[float]) -> str:
    total = builder.literal(coefficients[0])
    for coefficient in coefficients[1:]:
        total = builder("Add", builder("Mul", x, total), coefficient)
    return total


def _places(builder: SymbolicBuilder, length: str, attrs: Mapping[str, Any], index: int) -> str:
    """Where each new cell lies among the old ones. One division comes last, so that whole and half cells are exact."""
    if attrs["sizes"]:
        count = builder("Gather", builder.ints(attrs["sizes"]), builder.ints(index))
        new, old = builder.cast(count), length
    else:
        count = builder.cast(builder("Mul", length, attrs["scales"][index]), np.int32)
        ratio = Fraction(attrs["scales"][index])
        simple = ratio.limit_denominator(_SIMPLE_DENOMINATOR)
        is_simple = math.isclose(simple, ratio, rel_tol=1e-7)
        new, old = map(builder.literal, simple.as_integer_ratio() if is_simple else (float(ratio), 1))
    cells, coordinates = builder.cast(builder.arange(count)), attrs["coordinates"]
    if coordinates == Coordinates.ALIGN_CORNERS:
        gaps = builder("Maximum", builder("Sub", builder.cast(count), 1), 1)
        return builder("Div", builder("Mul", cells, builder("Sub", length, 1)), gaps)
    if coordinates == Coordinates.ASYMMETRIC:
        return builder("Div", builder("Mul", cells, old), new)
    centres = builder("Mul", builder("Add", cells, 0.5), old)
    if coordinates == Coordinates.TF_HALF_PIXEL_FOR_NN:
        return builder("Div", centres, new)
    if coordinates == Coordinates.HALF_PIXEL_SYMMETRIC:
        lost = builder("Sub", builder("Mul", length, new), builder("Mul", builder.cast(count), old))
        centres = builder("Add", centres, builder("Mul", lost, 0.5))
    places = builder("Div", builder("Sub", centres, builder("Mul", new, 0.5)), new)
    if coordinates == Coordinates.PYTORCH_HALF_PIXEL:
        # These put a lone cell at 0.
        return builder("Mul", places, builder.cast(builder("Greater", count, 1)))
    return places
