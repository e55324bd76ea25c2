"""The transforms, built by the Cook-Toom construction from their interpolation points."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.polynomial import polynomial

from mstrain.kernels.codegen.code import Vector

Grid = Sequence[Sequence[Vector]]

# Besides zero and infinity, points come in pairs of opposite sign. These are exact in binary and round little.
_PAIRED_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


class _AxisTransforms(NamedTuple):
    """The matrices along one axis. Each has a row for every point."""

    inputs: np.ndarray
    results: np.ndarray
    filters: np.ndarray


@functools.cache
def _along_axis(block: int) -> _AxisTransforms:
    if block == 1:
        return _AxisTransforms(*np.ones((3, 1, 1)))
    finite = [0.0, *(sign * point for point in _PAIRED_POINTS[block] for sign in (1, -1))]
    others = [polynomial.polyfromroots([q for q in finite if q != p]) for p in finite]

    def powers(count: int) -> np.ndarray:
        return np.vstack([np.vander(finite, count, increasing=True), np.eye(count)[-1]])

    return _AxisTransforms(
        inputs=np.vstack([*(np.append(row, 0) for row in others), polynomial.polyfromroots(finite)]),
        results=powers(block),
        filters=powers(3) / np.array([*map(polynomial.polyval, finite, others), 1])[:, None],
    )


class Transforms:
    """The vertical and the horizontal matrices for a `block` of results and 3 taps, or along one axis 1 and 1."""

    def __init__(self, block: tuple[int, int]) -> None:
        self.block = block
        self.inputs, self.results, self.filters = zip(*map(_along_axis, block))
        self.points = math.prod(map(len, self.inputs))


def to_points(matrices: Sequence[np.ndarray], grid: Grid) -> list[Vector]:
    """Return `vertical @ grid @ horizontal.T`, flattened."""
    return [value for line in _both_axes(_expand, matrices, grid) for value in line]


def from_points(matrices: Sequence[np.ndarray], points: Sequence[Vector]) -> Grid:
    """Return `vertical.T @ grid @ horizontal`, for a flattened grid."""
    span = len(matrices[1])
    return _both_axes(_contract, matrices, [points[i : i + span] for i in range(0, len(points), span)])


def _both_axes(transform: Callable[..., list[Vector]], matrices: Sequence[np.ndarray], grid: Grid) -> Grid:
    for matrix in matrices:
        grid = [transform(matrix, line) if len(matrix) > 1 else line for line in zip(*grid)]
    return grid


def _expand(matrix: np.ndarray, values: Sequence[Vector]) -> list[Vector]:
    """The rows of a pair of points differ only in signs, so they are a sum and a difference."""
    results = [_dot(matrix[0], values)]
    for plus, minus in zip(matrix[1:-1:2], matrix[2:-1:2]):
        even, odd = _dot(plus * (plus * minus > 0), values), _dot(plus * (plus * minus < 0), values)
        results += [even + odd, even - odd]
    return [*results, _dot(matrix[-1], values)]


def _contract(matrix: np.ndarray, points: Sequence[Vector]) -> list[Vector]:
    pairs = [(plus + minus, plus - minus) for plus, minus in zip(points[1:-1:2], points[2:-1:2])]
    return [
        _dot([column[0], *column[1:-1:2], column[-1]], [points[0], *(pair[power % 2] for pair in pairs), points[-1]])
        for power, column in enumerate(matrix.T)
    ]


def _dot(weights: Sequence[float] | np.ndarray, values: Sequence[Vector]) -> Vector:
    """A sum with constant weights, in which 0, 1 and -1 cost no multiplication."""
    terms = [(float(weight), value) for weight, value in zip(weights, values) if abs(weight) > 1e-12]
    (weight, total), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = total if weight == 1 else total * weight
    for weight, value in rest:
        if abs(weight) == 1:
            total = total + value if weight == 1 else total - value
        else:
            total = total.code.fma(value, weight, total)
    return total
