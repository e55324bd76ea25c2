"""Predicting part by part, so that memory does not grow with the number of examples."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from mstrain import Model
from mstrain.data import Dataset, Loader

_FIRST_EXAMPLES = 32
_MOST_EXAMPLES = 4096
_MOST_BYTES = 2_000_000


@dataclass(frozen=True)
class PredictedPart:
    """Each of the model's outputs for some examples of a loader, with a row for each."""

    indices: range
    outputs: tuple[np.ndarray, ...]


class _Excerpt(Dataset):
    """Consecutive examples of a loader that is bound to the model."""

    def __init__(self, data: Loader, indices: range) -> None:
        self._data, self._indices = data, indices

    def __len__(self) -> int:
        return len(self._indices)

    @property
    def lengths(self) -> np.ndarray | None:
        lengths = self._data.lengths
        return None if lengths is None else lengths[self._indices.start : self._indices.stop]

    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        return self._data.take(indices + self._indices.start, rng)


def predicted(model: Model, data: Loader, batch_size: int | None) -> Iterator[PredictedPart]:
    """The outputs for all of `data`, in its order. The first part shows how many examples the later ones can take."""
    unit = _unit(model, batch_size)
    start, size = 0, unit
    while start < len(data):
        indices = range(start, min(start + size, len(data)))
        outputs = model.predict(_Excerpt(data, indices), batch_size=batch_size)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        for spec, array in zip(model.outputs, outputs):
            if not isinstance(array, list) and array.shape[:1] != (len(indices),):
                raise ValueError(
                    f"output {spec.name!r}: expected a row for each of {len(indices)} examples, got shape {array.shape}"
                )
        parts = _even_parts(indices, outputs)
        yield from parts
        fitting = len(indices) * _MOST_BYTES // max(sum(array.nbytes for part in parts for array in part.outputs), 1)
        start, size = indices.stop, max(min(fitting, _MOST_EXAMPLES) // unit, 1) * unit


def _even_parts(indices: range, outputs: tuple[Any, ...]) -> list[PredictedPart]:
    """Examples whose outputs have lengths of their own make a part each."""
    if not any(isinstance(output, list) for output in outputs):
        return [PredictedPart(indices, outputs)]
    return [
        PredictedPart(range(index, index + 1), tuple(np.asarray(each)[None] for each in row))
        for index, row in zip(indices, zip(*outputs))
    ]


def _unit(model: Model, batch_size: int | None) -> int:
    """A count of examples that makes whole batches, also for a model that declares its own batch size."""
    if batch_size is not None and batch_size > 0:
        return batch_size
    declared = [size for size in model.inputs[0].shape[:1] if isinstance(size, int) and size > 0]
    return int(np.lcm.reduce([_FIRST_EXAMPLES, *declared]))
