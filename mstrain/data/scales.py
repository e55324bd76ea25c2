"""The mean and standard deviation of a table's columns."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from mstrain.data.cells import block_rows

_ROUNDING = 1e-9
"""A column whose deviation is below this share of its mean is constant."""


class Scales(NamedTuple):
    """What standardises each column, as `(value - mean) / std`."""

    mean: np.ndarray
    std: np.ndarray

    @classmethod
    def of(cls, values: np.ndarray, rows: np.ndarray) -> "Scales":
        """Those of the given rows of `values`. A constant column is only shifted."""

        def blocks() -> Iterator[np.ndarray]:
            size = block_rows(values.shape[1])
            return (values[rows[start : start + size]] for start in range(0, len(rows), size))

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

    def metadata(self) -> dict[str, list[float]]:
        return {"mean": self.mean.tolist(), "std": self.std.tolist()}
