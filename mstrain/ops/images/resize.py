"""Resizing by interpolation along any axes."""

import functools
import math
from collections.abc import Iterator, Sequence
from enum import StrEnum, auto
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from mstrain import checks
from mstrain.graph.symbolic import Constraints, Dim, SymbolicType
from mstrain.graph.windows import Ints
from mstrain.ops.axes import Attributes, NodeShapes, mixing, renumbered
from mstrain.ops.registry import Array, op, shape_rule

_MOST_TAPS = 2**24
_EXACT_DENOMINATOR = 1024
# Up to this many input cells, multiplying by a dense matrix beats XLA's scatter.
_DENSE_GRADIENT = 1024


class Interpolation(StrEnum):
    NEAREST = auto()
    LINEAR = auto()
    CUBIC = auto()


class Coordinates(StrEnum):
    """Where an output cell lies in the input. The names and formulas are ONNX's."""

    HALF_PIXEL = auto()
    HALF_PIXEL_SYMMETRIC = auto()
    PYTORCH_HALF_PIXEL = auto()
    ALIGN_CORNERS = auto()
    ASYMMETRIC = auto()
    TF_HALF_PIXEL_FOR_NN = auto()
    TF_CROP_AND_RESIZE = auto()


class Nearest(StrEnum):
    ROUND_PREFER_FLOOR = auto()
    ROUND_PREFER_CEIL = auto()
    FLOOR = auto()
    CEIL = auto()


class Aspect(StrEnum):
    STRETCH = auto()
    NOT_LARGER = auto()
    NOT_SMALLER = auto()


def _resampled_axes(node: NodeShapes) -> Sequence[int]:
    """Those that a Resize may change even though they keep their size."""
    if node.attrs["aspect"] != Aspect.STRETCH or node.attrs["coordinates"] == Coordinates.TF_CROP_AND_RESIZE:
        return node.axes("axes")
    if node.attrs["sizes"]:
        return ()
    return [axis for axis, scale in zip(node.axes("axes"), node.attrs["scales"]) if scale != 1]


def _reordered_resize(node: NodeShapes, order: Ints) -> Attributes:
    return {"axes": renumbered(node.axes("axes"), order)}


@op("Resize", resamples=True, axes=mixing(_resampled_axes, reordered=_reordered_resize))
def resize(
    x: Array,
    *,
    sizes: Ints = (),
    scales: tuple[float, ...] = (),
    axes: Ints = (),
    mode: str = Interpolation.NEAREST,
    coordinates: str = Coordinates.HALF_PIXEL,
    nearest: str = Nearest.ROUND_PREFER_FLOOR,
    cubic_slope: float = -0.75,
    exclude_outside: bool = False,
    antialias: bool = False,
    aspect: str = Aspect.STRETCH,
    roi: tuple[float, ...] = (),
    outside: float = 0.0,
) -> Array:
    """ONNX's Resize: bring `axes` (all by default) to `sizes`, or else multiply their lengths by `scales`."""
    y, inside = x, jnp.ones((), bool)
    filtering = mode, nearest, cubic_slope, exclude_outside, antialias
    for axis, places, scale in resized_axes(x.shape, sizes, scales, axes, coordinates, aspect, roi):
        if crops(coordinates):
            others = [other for other in range(x.ndim) if other != axis]
            inside &= np.expand_dims((places >= 0) & (places <= x.shape[axis] - 1), others)
        cells, weights = filter_taps(places, x.shape[axis], scale, *filtering)
        y = _pick(y, cells[0], axis) if len(cells) == 1 else _blend(y.astype(jnp.float32), cells, weights, axis)
    checks.member("mode", mode, Interpolation)
    return (jnp.where(inside, y, outside) if crops(coordinates) else y).astype(x.dtype)


@shape_rule("Resize")
def _resize_type(
    constraints: Constraints, x: SymbolicType, *, sizes: tuple, scales: tuple, axes: Ints, aspect: str, **_: Any
) -> SymbolicType:
    def scaled(length: Dim, scale: Any) -> Dim:
        if isinstance(scale, int | float):
            if isinstance(length, int):
                return resize_targets([length], (), (scale,), aspect)[0][0]
            # Any other product may be rounded up to a whole number in float32.
            numerator, denominator = scale.as_integer_ratio()
            if denominator <= _EXACT_DENOMINATOR:
                return length * numerator // denominator
        return constraints.unknown(("Resize", length, scale) if isinstance(scale, float) else None)

    shape, axes = list(x.shape), axes or tuple(range(x.ndim))
    lengths: list[Any] = [shape[axis] for axis in axes]
    if not sizes:
        sizes = tuple(scaled(*pair) for pair in zip(lengths, scales, strict=True))
    elif aspect != Aspect.STRETCH:
        if all(isinstance(size, int) for size in (*lengths, *sizes)):
            sizes = tuple(size for size, _ in resize_targets(lengths, sizes, (), aspect))
        else:
            sizes = tuple(constraints.unknown() for _ in axes)
    for axis, size in zip(axes, sizes, strict=True):
        shape[axis] = constraints.unknown() if size is None else size
    return x.with_shape(shape)


def crops(coordinates: str) -> bool:
    return checks.member("coordinates", coordinates, Coordinates) == Coordinates.TF_CROP_AND_RESIZE


def resized_axes(
    shape: Ints,
    sizes: Ints,
    scales: tuple[float, ...],
    axes: Ints,
    coordinates: str,
    aspect: str,
    roi: tuple[float, ...],
) -> Iterator[tuple[int, np.ndarray, float]]:
    """Each axis that a Resize changes, where its new cells lie among the old ones, and its scale."""
    axes = tuple(range(len(shape))[axis] for axis in axes or range(len(shape)))
    has_regions = crops(coordinates) and roi
    regions = list(zip(roi[: len(axes)], roi[len(axes) :], strict=True)) if has_regions else [(0.0, 1.0)] * len(axes)
    targets = resize_targets([shape[axis] for axis in axes], sizes, scales, aspect)
    for axis, (size, scale), region in zip(axes, targets, regions, strict=True):
        length = shape[axis]
        if size == length and scale == 1 and region == (0, 1):
            continue
        if max(size, length) > _MOST_TAPS // 8 or min(size, length) < 1:
            raise ValueError(f"expected lengths from 1 to {_MOST_TAPS // 8}, got {length} and {size}")
        yield axis, _places(checks.member("coordinates", coordinates, Coordinates), length, size, scale, region), scale


def filter_taps(
    places: np.ndarray,
    length: int,
    scale: float,
    mode: str,
    nearest: str,
    cubic_slope: float,
    exclude_outside: bool,
    antialias: bool,
) -> tuple[np.ndarray, np.ndarray]:
    """The cells that each place draws on and their weights, both as [taps, places]. Only "nearest" has a single tap."""
    mode = checks.member("mode", mode, Interpolation)
    if mode == Interpolation.NEAREST:
        cells = _rounded(places, nearest).clip(0, length - 1).astype(np.int32)[None]
        return cells, np.ones(cells.shape, np.float32)
    squeeze = min(scale, 1) if antialias else 1
    return _taps(places, length, cubic_slope if mode == Interpolation.CUBIC else None, squeeze, exclude_outside)


def resize_targets(lengths: list[int], sizes: Ints, scales: tuple[float, ...], aspect: str) -> list[tuple[int, float]]:
    """The new length and the scale of each resized axis."""
    if len(sizes or scales) != len(lengths):
        raise ValueError(f"expected sizes or scales for {len(lengths)} axes, got {sizes or scales}")
    if not sizes:
        # In float32, as the file holds it, 10 * 0.7 is 7.
        return [(int(np.float32(length) * np.float32(scale)), scale) for length, scale in zip(lengths, scales)]
    ratios = [size / length if length else 1.0 for size, length in zip(sizes, lengths)]
    if checks.member("aspect", aspect, Aspect) == Aspect.STRETCH:
        return list(zip(sizes, ratios))
    scale = min(ratios) if aspect == Aspect.NOT_LARGER else max(ratios)
    return [(int(scale * length + 0.5), scale) for length in lengths]


def _places(coordinates: Coordinates, length: int, size: int, scale: float, region: tuple[float, float]) -> np.ndarray:
    cells = np.arange(size, dtype=np.float64)
    if coordinates in (Coordinates.ALIGN_CORNERS, Coordinates.TF_CROP_AND_RESIZE):
        lone = 0.5 if coordinates == Coordinates.TF_CROP_AND_RESIZE else 0.0
        shares = cells / (size - 1) if size > 1 else cells + lone
        places = (region[0] + shares * (region[1] - region[0])) * (length - 1)
    elif coordinates == Coordinates.ASYMMETRIC:
        places = cells / scale
    elif coordinates == Coordinates.TF_HALF_PIXEL_FOR_NN:
        places = (cells + 0.5) / scale
    elif coordinates == Coordinates.PYTORCH_HALF_PIXEL and size == 1:
        places = cells
    else:
        shift = (length - size / scale) / 2 if coordinates == Coordinates.HALF_PIXEL_SYMMETRIC else 0
        places = (cells + 0.5) / scale - 0.5 + shift
    # A place that is a whole or half cell but for rounding must not tip to one side.
    halves = np.round(places * 2) / 2
    return np.where(np.abs(places - halves) < 1e-7 * (1 + np.abs(places)), halves, places)


def _rounded(places: np.ndarray, nearest: str) -> np.ndarray:
    rule = checks.member("nearest", nearest, Nearest)
    if rule in (Nearest.FLOOR, Nearest.CEIL):
        return np.floor(places) if rule == Nearest.FLOOR else np.ceil(places)
    return np.ceil(places - 0.5) if rule == Nearest.ROUND_PREFER_FLOOR else np.floor(places + 0.5)


def _pick(x: Array, indices: np.ndarray, axis: int) -> Array:
    repeats = len(indices) // x.shape[axis]
    if np.array_equal(indices, np.arange(x.shape[axis]).repeat(repeats)):
        # The gradient of a repeat is a sum, where that of a gather is a slow scatter.
        return jnp.repeat(x, repeats, axis)
    return jnp.take(x, indices, axis, mode="clip")


def cubic_weight(distance: Array | np.ndarray, slope: float) -> Array | np.ndarray:
    """Keys' cubic convolution kernel, at distances that are not negative."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    far = slope * (((distance - 5) * distance + 8) * distance - 4)
    return near * (distance <= 1) + far * ((distance > 1) & (distance < 2))


def _taps(
    places: np.ndarray, length: int, cubic_slope: float | None, squeeze: float, exclude_outside: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The cells that each place draws on and their weights, both as [taps, places]."""
    radius = math.ceil((1 if cubic_slope is None else 2) / squeeze)
    if 2 * radius * len(places) > _MOST_TAPS:
        raise ValueError(f"its filter is past the limit of {_MOST_TAPS} taps")
    cells = np.floor(places) + np.arange(1 - radius, radius + 1)[:, None]
    distances = np.abs(cells - places) * squeeze
    weights = np.maximum(1 - distances, 0) if cubic_slope is None else np.asarray(cubic_weight(distances, cubic_slope))
    if exclude_outside:
        weights = weights * ((cells >= 0) & (cells < length))
    totals = weights.sum(0)
    return cells.clip(0, length - 1).astype(np.int32), (weights / np.where(totals, totals, 1)).astype(np.float32)


def _blend(x: Array, cells: np.ndarray, weights: np.ndarray, axis: int) -> Array:
    length, trailing = x.shape[axis], (1,) * (x.ndim - axis - 1)

    def blend(x: Array) -> Array:
        if len(cells) > 8:
            return (jnp.take(x, cells, axis, mode="clip") * weights.reshape(*weights.shape, *trailing)).sum(axis)
        terms = (
            jnp.take(x, row, axis, mode="clip") * shares.reshape(-1, *trailing) for row, shares in zip(cells, weights)
        )
        return functools.reduce(jnp.add, terms)

    def pull_back(_: None, dy: Array) -> tuple[Array]:
        matrix = np.zeros((cells.shape[1], length), np.float32)
        np.add.at(matrix, (np.arange(cells.shape[1]), cells), weights)
        return (jnp.moveaxis(jnp.tensordot(dy, matrix, (axis, 0), precision="highest"), -1, axis),)

    if length > _DENSE_GRADIENT or length * cells.shape[1] > _MOST_TAPS:
        return blend(x)
    with_dense_gradient = jax.custom_vjp(blend)
    with_dense_gradient.defvjp(lambda x: (blend(x), None), pull_back)
    return with_dense_gradient(x)
