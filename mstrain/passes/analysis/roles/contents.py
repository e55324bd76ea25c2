"""Recognising tensors that follow a formula. Learnt values never do, though a few weights start as one."""

import math
from collections.abc import Iterator
from functools import cached_property

import numpy as np

from mstrain.graph import Stored

_MASKED_OUT = -1e4
"""An additive attention mask holds this or less."""
_SAMPLE = 512
_RUNS, _RUN_LENGTH, _SHORTEST_RUN = 16, 12, 7
_TOLERANCE = 4e-3
"""Of a run's range. It lets a table through that was stored as float16."""


class Contents:
    """Tests on a stored tensor. Each tries a sample first, so that a learnt weight is hardly read."""

    def __init__(self, tensor: Stored) -> None:
        self._tensor = tensor
        self.size, self.ndim = tensor.size, tensor.ndim

    @cached_property
    def values(self) -> np.ndarray:
        return np.asarray(self._tensor)

    @cached_property
    def sample(self) -> np.ndarray:
        if self.size <= _SAMPLE:
            return self.values.reshape(-1)
        # Steps of the golden ratio fall in step with no axis.
        positions = (np.arange(_SAMPLE) * 0.6180339887 % 1 * self.size).astype(np.int64)
        return self._tensor[np.unravel_index(positions, self._tensor.shape)]

    @cached_property
    def fill(self) -> float | None:
        """The value of every element, if they are all equal."""
        first = self.sample[0]
        return float(first) if (self.sample == first).all() and (self.values == first).all() else None

    @property
    def long_axes(self) -> int:
        """How many axes have more than one element."""
        return sum(size > 1 for size in self._tensor.shape)

    def is_finite(self) -> bool:
        return bool(np.isfinite(self.values).all())

    def masks_out(self) -> bool:
        return not self.values.min() > _MASKED_OUT or not self.is_finite()

    def is_nonnegative(self) -> bool:
        return bool(self.sample.min() >= 0 and self.values.min() >= 0)

    def is_round(self) -> bool:
        """Whole numbers and halves, as in masks, grids and selections."""
        return all((2 * part == np.round(2 * part)).all() for part in self._sample_then_all())

    def _sample_then_all(self) -> Iterator[np.ndarray]:
        yield self.sample
        yield self.values

    def is_sparse(self) -> bool:
        """Mostly zeros and never negative, as a filter bank, an adjacency or an interpolation matrix is."""
        return self.size >= 16 and np.mean(self.sample == 0) >= 0.5 and self.is_nonnegative()

    def is_triangular_mask(self) -> bool:
        if self.ndim < 2 or min(self._tensor.shape[-2:]) < 3 or not self.is_round():
            return False
        marked = self.values != 0
        everywhere = np.ones_like(marked)
        halves = (np.tril(everywhere), np.triu(everywhere))
        return any((marked == half).all() or (marked != half).all() for half in halves)

    def is_identity(self) -> bool:
        """Whether each row has a single 1, in order, as in a layer that starts by passing its input on."""
        if self.ndim < 2 or not self.is_round():
            return False
        ones = np.argwhere(self.values)
        return bool((self.values[self.values != 0] == 1).all() and (ones[:, 0] == ones[:, 1]).all())

    def is_ramp(self) -> bool:
        """A vector of three or more equal steps."""
        if self.long_axes != 1 or self.size < 4:
            return False
        steps = np.diff(self.values.reshape(-1))
        return bool(steps[0] and np.ptp(steps) <= _TOLERANCE * abs(steps[0]))

    def is_monotonic(self) -> bool:
        """A vector that strictly rises or falls."""
        if self.long_axes != 1:
            return False
        steps = np.diff(self.values.reshape(-1))
        return bool((steps > 0).all() or (steps < 0).all())

    def _is_smooth_curve(self) -> bool:
        """A monotonic vector that hardly ever changes the way in which it bends, as a noise schedule does."""
        if self.size < 10 or not self.is_monotonic():
            return False
        # In a long curve, neighbours bend by less than they are rounded.
        bends = np.diff(self.values.reshape(-1)[:: max(1, self.size // 24)], 2)
        return bool(np.count_nonzero(np.diff(np.sign(bends))) <= 1)

    def is_symmetric(self) -> bool:
        """Whether it mirrors itself along an axis, up to signs, as windows and smoothing or edge filters do."""
        sizes = np.abs(self.sample)
        if self.size <= _SAMPLE and len(np.unique(sizes)) > 0.7 * self.size and self.size > 5:
            return False
        for axis, length in enumerate(self._tensor.shape):
            if length >= 3 and self._mirrors(axis, self._runs(axis, np.array([0, 1, length - 2, length - 1]))):
                return True
        return False

    def _mirrors(self, axis: int, ends: np.ndarray) -> bool:
        if not np.array_equal(np.abs(ends), np.abs(ends[:, ::-1])):
            return False
        sizes = np.abs(self.values)
        return bool(np.ptp(sizes, axis=axis).any()) and np.array_equal(sizes, np.flip(sizes, axis))

    def has_each_column_twice(self) -> bool:
        """As the sines and cosines of a rotary embedding have, in pairs or in two halves, perhaps with the other sign."""
        width = self._tensor.shape[-1]
        if self.long_axes < 2 or width < 4 or width % 2 or np.abs(self.sample).max() > 2:
            return False
        first = np.abs(self._runs(self.ndim - 1, np.arange(width)))
        pairs = (first[:, ::2], first[:, 1::2]), (first[:, : width // 2], first[:, width // 2 :])
        return bool(np.ptp(first, axis=1).any()) and any(np.array_equal(*pair) for pair in pairs)

    def repeats_for_each_of(self, batch: int) -> bool:
        """Whether the first axis holds `batch` copies of something that is not uniform."""
        if batch < 2 or self.ndim < 2 or self._tensor.shape[0] % batch or self.fill is not None:
            return False
        firsts = self._runs(0, np.array([0, self._tensor.shape[0] // batch]))
        if not np.array_equal(firsts[:, 0], firsts[:, 1]):
            return False
        copies = self.values.reshape(batch, -1)
        return np.array_equal(copies[1:], copies[:-1])

    def is_sinusoid_table(self) -> bool:
        """Positions as sines and cosines, or a Fourier or cosine basis."""
        if self.long_axes < 2 or self.fill is not None:
            return False
        return self._has_rows_of_sines_and_cosines() or any((factors < 1.999).any() for factors in self._recurrences)

    def _has_rows_of_sines_and_cosines(self) -> bool:
        if np.abs(self.sample).max() > 1 or not 0.3 < np.mean(self.sample**2) < 0.7 or self.is_round():
            return False
        axes = (axis for axis, length in enumerate(self._tensor.shape) if length >= 4)
        # A row for padding or for a class token is zero.
        return any(np.mean(np.abs(np.mean(self.values**2, axis) - 0.5) < 5e-4) >= 0.75 for axis in axes)

    def is_progression(self) -> bool:
        """Whether it runs along an axis as a line, a geometric series, a sinusoid or another smooth curve does."""
        return bool(self._recurrences) or self.is_ramp() or self._is_smooth_curve() or self._measures_distances()

    def _measures_distances(self) -> bool:
        """Whether each matrix is constant along its diagonals and falls away in equal steps, as ALiBi's biases do."""
        if self.ndim < 2 or min(self._tensor.shape[-2:]) < 4:
            return False
        rows = np.indices((*self._tensor.shape[:-2], 4), sparse=True)
        steps = np.diff(self._tensor[*rows, np.zeros(4, int)], axis=-1)
        if not steps.all() or not np.allclose(steps, steps[..., :1], rtol=_TOLERANCE, atol=0):
            return False
        return np.array_equal(self.values[..., 1:, 1:], self.values[..., :-1, :-1])

    @cached_property
    def _recurrences(self) -> list[np.ndarray]:
        """For each way of walking an axis on which most runs follow a recurrence, the factors of those runs."""
        found = []
        for axis, length in enumerate(self._tensor.shape):
            if length < _SHORTEST_RUN:
                continue
            start = min(2, length - _SHORTEST_RUN)
            # Long even steps see slow waves and one side of interleaved ones, and stay within a half of the axis.
            for step in {1, max(1, length // (4 * _RUN_LENGTH + 8) * 2), 2 if length > 2 * _RUN_LENGTH else 1}:
                factors = _recurrence_factors(self._runs(axis, np.arange(start, length, step)[:_RUN_LENGTH]))
                if factors.size:
                    found.append(factors)
        return found

    def _runs(self, axis: int, positions: np.ndarray) -> np.ndarray:
        """The elements at `positions` of `axis`, as a row for each of a few places on the other axes."""
        others = (*self._tensor.shape[:axis], 1, *self._tensor.shape[axis + 1 :])
        count = math.prod(others)
        places = np.arange(count) if count <= _RUNS else (np.arange(_RUNS) * 0.6180339887 % 1 * count).astype(np.int64)
        index = [part[:, None] for part in np.unravel_index(places, others)]
        index[axis] = positions[None]
        return self._tensor[tuple(index)]


def _recurrence_factors(runs: np.ndarray) -> np.ndarray:
    """The `c` of each run whose steps `u` satisfy `u[i - 1] + u[i + 1] = c * u[i]`, or none unless most runs do.

    `c` is 2 for a line, more for a geometric series, and less for a sinusoid.
    """
    ranges = np.ptp(runs, axis=1)
    # A run that hardly moves is mostly rounding.
    moving = ranges > 0.1 * ranges.max()
    steps = np.diff(runs[moving].astype(np.float64), axis=1) / ranges[moving, None]
    inner, outer = steps[:, 1:-1], steps[:, :-2] + steps[:, 2:]
    factors = (inner * outer).sum(1) / ((inner * inner).sum(1) + 1e-30)
    fits = np.abs(outer - factors[:, None] * inner).max(1) <= _TOLERANCE
    # A run of quantised or pruned values may fit by staying put.
    fits &= np.count_nonzero(steps, axis=1) > steps.shape[1] // 2
    return factors[fits] if fits.sum() >= 0.7 * len(fits) else factors[:0]
