"""The mean and standard deviation of a table's columns."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mstrain.data.mapping import block_rows

_ROUNDING = 1e-9
"""A column whose deviation is below this share of its mean is constant."""
_TAIL = 8
"""The degrees of freedom of the t distribution that standardised values are taken to follow."""
_CLEAR = math.log(100)
"""The log of the odds at which values show whether they were scaled."""
_MOST_WITNESSES = 16
"""Further rows add no certainty, since a table's rows drift together."""


class Scales(NamedTuple):
    """What standardises each column, as `(value - mean) / std`."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, rows: np.ndarray) -> "Scales":
        """Those of the given rows of `values`. A constant column is only shifted."""

        def blocks() -> Iterator[np.ndarray]:
            size = block_rows(values[0].size)
            for start in range(0, len(rows), size):
                yield values[rows[start : start + size]].reshape(-1, values[0].size).astype(np.float64)

        mean = np.divide(sum(block.sum(axis=0) for block in blocks()), len(rows))
        std = np.sqrt(sum(np.square(block - mean).sum(axis=0) for block in blocks()) / len(rows))
        return cls(mean, np.where(std > _ROUNDING * abs(mean), std, 1.0))

    @classmethod
    def recorded(cls, table: Mapping[str, Any], count: int) -> "Scales":
        """Those that a model's metadata holds for `count` columns."""
        mean, std = (np.array(table.get(name), np.float64) for name in cls._fields)
        if not (mean.shape == std.shape == (count,) and np.isfinite([mean, std]).all() and (std > 0).all()):
            raise ValueError(
                f"model.metadata['table']: expected a mean, and a std above 0, for each of {count} columns"
            )
        return cls(mean, std)

    def apply(self, rows: np.ndarray) -> np.ndarray:
        return (rows - self.mean) / self.std

    def look_raw(self, rows: np.ndarray) -> bool | None:
        """Whether `rows` are far likelier as a table with these scales than as its standardised form, or far less so."""

        def surprise(standardised: np.ndarray) -> np.ndarray:
            return (_TAIL + 1) / 2 * np.log1p(np.square(standardised, dtype=np.float64) / _TAIL)

        log_odds = surprise(rows) - surprise(self.apply(rows)) - np.log(self.std)
        evidence = log_odds[np.isfinite(rows)].sum() * min(1, _MOST_WITNESSES / len(rows))
        return bool(evidence > 0) if abs(evidence) > _CLEAR else None

    def metadata(self) -> dict[str, list[float]]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}
