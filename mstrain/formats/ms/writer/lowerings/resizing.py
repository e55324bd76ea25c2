"""Resize, as Lite's op where that is the same, and otherwise as a matrix for each axis."""

import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from mstrain.formats.ms.table import row_for
from mstrain.formats.ms.writer.builder import Values, Writing
from mstrain.formats.ms.writer.lowerings.registry import in_floats, lowers, put
from mstrain.formats.ms.writer.lowerings.traced import traced
from mstrain.graph import Node, Ref
from mstrain.graph.symbolic import Dim, exact_quotient
from mstrain.graph.windows import inverse
from mstrain.ops import attributes
from mstrain.ops.images.resize import Aspect, Coordinates, Interpolation, Nearest, resize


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
    if rank == 4 and len(resized) <= 2 and 0 not in resized and exact and (plain := _plain_resize(w, attrs, lengths)):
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
    # Any other resize is linear along each axis, and its matrix is what it makes of the identity.
    w.fixed_attrs(node)
    for index in changed:
        axis = axes[index]
        one_axis = {key: attrs[key][index : index + 1] for key in ("sizes", "scales")}
        matrix = np.asarray(resize(jnp.eye(w.sizes(x, [axis])[0]), **{**attrs, **one_axis, "axes": (1,)}))
        if attrs["mode"] == Interpolation.NEAREST:
            x = w("Gather", x, w.ints(matrix.argmax(0)), axis=axis)
        else:
            swap = tuple({axis: rank - 1, rank - 1: axis}.get(other, other) for other in range(rank))
            x = w("Transpose", w("MatMul", w("Transpose", x, perm=swap), w.literal(matrix)), perm=swap)
    return x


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
