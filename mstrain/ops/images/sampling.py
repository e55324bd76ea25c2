"""Reading images at computed places, and moving between images and their windows."""

import functools
import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph.enums import Padding
from mstrain.graph.symbolic import Constraints, SymbolicType
from mstrain.graph.windows import Geometry, Ints, Pads, geometry
from mstrain.ops.axes import ALL_MIXED, PER_EXAMPLE, per_image
from mstrain.ops.images.convolution import convolution_axes
from mstrain.ops.images.resize import Interpolation, cubic_weight
from mstrain.ops.registry import Array, op, shape_rule

BORDERS = ("zeros", "border", "reflection")


def _taps(place: Array, mode: str) -> list[tuple[Array, Any]]:
    """The cells around `place` on one axis, with their weights."""
    if mode == Interpolation.NEAREST:
        return [(jnp.round(place), 1.0)]
    first = jnp.floor(place)
    if mode == Interpolation.LINEAR:
        return [(first, 1 - (place - first)), (first + 1, place - first)]
    return [(first + step, cubic_weight(jnp.abs(place - first - step), -0.75)) for step in (-1, 0, 1, 2)]


def _sample(image: Array, taps: list[list[tuple[Array, Any]]]) -> Array:
    """Blend the cells of `image` [*space, C] that `taps` name for each space axis. Cells outside are zero."""
    if len(taps) > 3:
        raise ValueError(f"expected at most 3 space axes, got {len(taps)}")

    def term(corner: tuple[tuple[Array, Any], ...]) -> Array:
        cells = tuple(cell.astype(jnp.int32) for cell, _ in corner)
        values = image.at[cells].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        return values * jnp.expand_dims(math.prod(weight for _, weight in corner), -1)

    return functools.reduce(jnp.add, map(term, itertools.product(*taps)))


@op("GridSample", images=(0,), image_outputs=(0,), resamples=True, axes=per_image(0, 1))
def grid_sample(
    x: Array, grid: Array, *, mode: str = Interpolation.LINEAR, border: str = "zeros", align_corners: bool = False
) -> Array:
    """Read `x` at the places in `grid` [N, *space, axes], which run from -1 to 1 and name the last space axis first."""
    mode, border = checks.member("mode", mode, Interpolation), checks.choice("border", border, BORDERS)

    def inside(place: Array, size: int) -> Array:
        if border == "reflection":
            low, span = (0, max(size - 1, 1)) if align_corners else (-0.5, size)
            place = low + span - jnp.abs(jnp.mod(place - low, 2 * span) - span)
        return place if border == "zeros" else jnp.clip(place, 0, size - 1)

    def taps(share: Array, size: int) -> list[tuple[Array, Any]]:
        place = (share + 1) / 2 * (size - 1) if align_corners else ((share + 1) * size - 1) / 2
        if mode == Interpolation.CUBIC:
            return [(inside(cell, size), weight) for cell, weight in _taps(place, mode)]
        return _taps(inside(place, size), mode)

    def one(image: Array, places: Array) -> Array:
        shares = jnp.moveaxis(places, -1, 0)[::-1]
        return _sample(image, [taps(share, size) for size, share in zip(image.shape[:-1], shares, strict=True)])

    return jax.vmap(one)(x, grid).astype(x.dtype)


@shape_rule("GridSample")
def _grid_sample_type(constraints: Constraints, x: SymbolicType, grid: SymbolicType, **_: Any) -> SymbolicType:
    examples = constraints.require_equal(x.shape[0], grid.shape[0], "counts of examples")
    return x.with_shape((examples, *grid.shape[1:-1], x.shape[-1]))


def window_cells(path: Geometry) -> list[Array]:
    """For each space axis, the input cell under each tap of each window, as [*windows, *taps]."""
    rank, shape = len(path.window), (*path.out_sizes, *path.window)
    return [
        jax.lax.broadcasted_iota(jnp.int32, shape, axis) * path.strides[axis]
        + jax.lax.broadcasted_iota(jnp.int32, shape, rank + axis) * path.dilations[axis]
        - path.pads[axis][0]
        for axis in range(rank)
    ]


@op("DeformConv", weights=(1, 3), images=(0, 2, 4), filters=(1,), image_outputs=(0,), axes=convolution_axes(0, 2, 4))
def deform_conv(
    x: Array,
    w: Array,
    offsets: Array,
    bias: Array | None = None,
    mask: Array | None = None,
    *,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
    groups: int = 1,
    offset_groups: int = 1,
) -> Array:
    """A convolution whose taps are moved by `offsets` [N, *space, offset_groups * taps * axes] and scaled by `mask`."""
    path = geometry(x.shape[1:-1], w.shape[:-2], strides, pads, dilations)
    count, taps = math.prod(path.out_sizes), math.prod(path.window)
    cells = [cell.reshape(count, taps) for cell in window_cells(path)]

    def one(image: Array, moves: Array) -> Array:
        return _sample(image, [_taps(cell + moves[..., axis], Interpolation.LINEAR) for axis, cell in enumerate(cells)])

    images = x.reshape(*x.shape[:-1], offset_groups, -1)
    moves = offsets.reshape(len(x), count, offset_groups, taps, len(cells))
    columns = jax.vmap(jax.vmap(one, (-2, 1), 2))(images, moves)
    if mask is not None:
        columns = columns * mask.reshape(len(x), count, offset_groups, taps).mT[..., None]
    columns = columns.reshape(len(x), count, taps, groups, w.shape[-2])
    y = jnp.einsum("nptgi,tigo->npgo", columns, w.reshape(taps, w.shape[-2], groups, -1), precision="highest")
    y = y.reshape(len(x), *path.out_sizes, w.shape[-1])
    return y if bias is None else y + bias


@shape_rule("DeformConv")
def _deform_conv_type(
    _: Constraints, x: SymbolicType, w: SymbolicType, offsets: SymbolicType, *others: Any, **attrs: Any
) -> SymbolicType:
    return x.with_shape((x.shape[0], *offsets.shape[1:-1], w.shape[-1]))


@op("Col2Im", axes=PER_EXAMPLE.replace(rank=lambda node: node.count("window") + 2))
def col_to_image(
    columns: Array,
    *,
    sizes: Ints,
    window: Ints,
    strides: Ints = (),
    pads: Pads | str = Padding.VALID,
    dilations: Ints = (),
) -> Array:
    """Add the windows in `columns` [N, C * taps, windows] into images [N, C, *sizes]."""
    path = geometry(sizes, window, strides, pads, dilations)
    count, taps = math.prod(path.out_sizes), math.prod(window)
    cells = (cell.reshape(count, taps).T for cell in window_cells(path))
    parts = columns.reshape(len(columns), columns.shape[1] // taps, taps, count)
    image = jnp.zeros((*parts.shape[:2], *sizes), columns.dtype)
    return image.at[:, :, *cells].add(parts, mode="drop", wrap_negative_indices=False)


@op("RoiAlign", images=(0,), image_outputs=(0,), axes=ALL_MIXED)
def roi_align(
    x: Array,
    boxes: Array,
    examples: Array,
    *,
    sizes: Ints,
    samples: int = 0,
    scale: float = 1.0,
    half_pixel: bool = True,
    maximum: bool = False,
) -> Array:
    """Pool each of `boxes` (x1, y1, x2, y2) of its image in `examples` to `sizes`, from `samples` squared places a cell.

    With 0 `samples` a cell takes about one for each input cell that it covers; a box over twice the image's size gets NaN.
    """

    def axis_taps(start: Array, end: Array, size: int, length: int) -> tuple[list[tuple[Array, Array]], Array, Array]:
        step = (end - start if half_pixel else jnp.maximum(end - start, 1)) / size
        most = samples or math.ceil(2 * length / size)
        count = jnp.asarray(samples or jnp.ceil(step), jnp.float32)
        place = start + (jnp.arange(size)[:, None] + (jnp.arange(most) + 0.5) / jnp.maximum(count, 1)) * step
        used = jnp.arange(most) < count
        shown = used * (place >= -1) * (place <= length) * jnp.where(count > most, jnp.nan, 1)
        taps = _taps(jnp.clip(place, 0, length - 1), Interpolation.LINEAR)
        return [(jnp.minimum(cell, length - 1).astype(jnp.int32), weight * shown) for cell, weight in taps], used, count

    def one(box: Array, example: Array) -> Array:
        left, top, right, bottom = box * scale - 0.5 * half_pixel
        rows, used_rows, row_count = axis_taps(top, bottom, sizes[0], x.shape[1])
        columns, used_columns, column_count = axis_taps(left, right, sizes[1], x.shape[2])
        corners = jnp.stack(
            [
                x[example, row[..., None, None], column] * (row_weight[..., None, None] * column_weight)[..., None]
                for (row, row_weight), (column, column_weight) in itertools.product(rows, columns)
            ]
        )
        if not maximum:
            return corners.sum((0, 2, 4)) / jnp.maximum(row_count * column_count, 1)
        used = used_rows[:, None, None, None] & used_columns[:, None]
        return jnp.where(used.any(), corners.max((0, 2, 4), where=used, initial=-np.inf), 0)

    return jax.lax.map(lambda pair: one(*pair), (boxes, examples))


@shape_rule("RoiAlign")
def _roi_align_type(
    _: Constraints, x: SymbolicType, boxes: SymbolicType, examples: SymbolicType, *, sizes: Ints, **attrs: Any
) -> SymbolicType:
    return x.with_shape((boxes.shape[0], *sizes, x.shape[-1]))
