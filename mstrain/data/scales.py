"""The mean and standard deviation of a table's columns."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mstrain.data.mapping import block_rows
from mstrain.graph.enums import Layout

Sample = tuple[np.ndarray, np.ndarray | None]
"""A table's values, and the rows of them that count, if not all."""

_ROUNDING = 1e-9
"""A column whose deviation is below this share of its mean is constant."""
_DEGREES_OF_FREEDOM = 8
"""Standardised values are taken to follow Student's t distribution."""
_DECISIVE_LOG_ODDS = math.log(100)
_MOST_INDEPENDENT_ROWS = 16
"""A table's rows are correlated, so more rows than this count as no further evidence."""


class Scales(NamedTuple):
    """What standardises each column, as `(value - mean) / std`."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, *tables: Sample) -> "Scales":
        """The scales of the given rows of all `tables`. A constant column is only shifted."""
        chosen = [(values, np.arange(len(values)) if rows is None else np.asarray(rows)) for values, rows in tables]
        count = sum(len(rows) for _, rows in chosen)

        def blocks() -> Iterator[np.ndarray]:
            for values, rows in chosen:
                size = block_rows(values[0].size)
                for start in range(0, len(rows), size):
                    yield values[rows[start : start + size]].reshape(-1, values[0].size).astype(np.float64)

        mean = np.divide(sum(block.sum(axis=0) for block in blocks()), count)
        std = np.sqrt(sum(np.square(block - mean).sum(axis=0) for block in blocks()) / count)
        return cls(mean, np.where(std > _ROUNDING * abs(mean), std, 1.0))

    @classmethod
    def recorded(cls, table: Mapping[str, Any], count: int) -> "Scales":
        """The scales that a model's metadata holds for `count` columns, or for as many values of a whole window."""
        mean, std = (np.array(table.get(name), np.float64) for name in cls._fields)
        if isinstance(window := table.get("window"), dict) and mean.ndim == std.ndim == 1 and len(mean):
            mean, std = cls(mean, std).over(count // len(mean), window.get("layout") == Layout.CHANNELS_FIRST)
        if not (mean.shape == std.shape == (count,) and np.isfinite([mean, std]).all() and (std > 0).all()):
            raise ValueError(
                f"model.metadata['table']: expected a mean, and a std above 0, for each of {count} columns"
            )
        return cls(mean, std)

    def over(self, steps: int, channels_first: bool) -> "Scales":
        """The scales of each value of a window, in the order in which it is stored."""
        spread = np.repeat if channels_first else np.tile
        return Scales(spread(self.mean, steps), spread(self.std, steps))

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) / self.std

    def is_unscaled(self, rows: np.ndarray) -> bool | None:
        """A likelihood-ratio test of whether `rows` are yet to be standardised. None if it is inconclusive."""

        def neg_log_density(standardised: np.ndarray) -> np.ndarray:
            squares = np.square(standardised, dtype=np.float64)
            return (_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(squares / _DEGREES_OF_FREEDOM)

        log_odds = neg_log_density(rows) - neg_log_density(self.apply(rows)) - np.log(self.std)
        evidence = log_odds[np.isfinite(rows)].sum() * min(1, _MOST_INDEPENDENT_ROWS / len(rows))
        return bool(evidence > 0) if abs(evidence) > _DECISIVE_LOG_ODDS else None

    def metadata(self) -> dict[str, list[float]]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}
