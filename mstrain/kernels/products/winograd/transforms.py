"""The transforms, built by the Cook-Toom construction from their interpolation points."""

import functools
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import polynomial

from mstrain.kernels.codegen.code import Vector

Grid = Sequence[Sequence[Vector]]

# Besides zero and infinity, points come in pairs of opposite sign. These are exact in binary and round little.
_PAIRED_POINTS = {2: (1.0,), 4: (0.625, 1.5)}


class Transforms:
    """The matrices for blocks of `block` x `block` results. Each has a row for every point."""

    def __init__(self, block: int) -> None:
        self.block, self.span = block, block + 2
        self.points = self.span**2
        finite = [0.0, *(sign * point for point in _PAIRED_POINTS[block] for sign in (1, -1))]
        others = [polynomial.polyfromroots([q for q in finite if q != p]) for p in finite]

        def powers(count: int) -> np.ndarray:
            return np.vstack([np.vander(finite, count, increasing=True), np.eye(count)[-1]])

        self.inputs = np.vstack([*(np.append(row, 0) for row in others), polynomial.polyfromroots(finite)])
        self.results = powers(block)
        self.filters = powers(3) / np.array([*map(polynomial.polyval, finite, others), 1])[:, None]


def to_points(matrix: np.ndarray, grid: Grid) -> list[Vector]:
    """Return `matrix @ grid @ matrix.T`, flattened."""
    return [value for line in _both_axes(functools.partial(_expand, matrix), grid) for value in line]


def from_points(matrix: np.ndarray, points: Sequence[Vector]) -> Grid:
    """Return `matrix.T @ grid @ matrix`, for a flattened grid."""
    span = len(matrix)
    return _both_axes(functools.partial(_contract, matrix), [points[i : i + span] for i in range(0, span**2, span)])


def _both_axes(transform: Callable[[Sequence[Vector]], list[Vector]], grid: Grid) -> Grid:
    return [transform(line) for line in zip(*map(transform, zip(*grid)))]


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
