"""Batches of examples of similar lengths, padded to a few sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from mstrain.data.batches import Arrays, Indexed, RawBatch
from mstrain.data.dataset import Dataset
from mstrain.data.ragged import Ragged, map_parts, parts

_MOST_SIZES = 6
_SHORT = 32
"""Padding to less than this costs less than another compilation."""
_READ_AT_ONCE = 32

Shapes = list[np.ndarray | None]
"""For each of the `parts` of a data set's `(x, y)` that comes as a list, the (examples, rank) sizes of its arrays."""


def padded_sizes(lengths: np.ndarray) -> np.ndarray:
    """In rising order: the greatest of `lengths`, the greatest that is at most half of that, and so on.

    Each size is the length of an example, so a model that takes the examples takes the sizes.
    """
    sizes = [lengths.max()]
    while len(sizes) < _MOST_SIZES and sizes[-1] >= _SHORT and lengths.min() <= sizes[-1] // 2:
        sizes.append(lengths[lengths <= sizes[-1] // 2].max())
    return np.array(sizes[::-1])


@dataclass(frozen=True)
class Bucketed(Indexed):
    """Batches of a data set that has `lengths`. They are filled from the longest padded size down.

    Only the last batch is short, and every epoch has the same shapes: one for each padded size, and one for that batch.
    Whatever else differs among examples, such as a transcript's length, is padded to its greatest at that size.

    Attributes:
        lengths: What the examples are grouped by.
    """

    lengths: np.ndarray = None  # type: ignore[assignment]
    shapes: Shapes = None  # type: ignore[assignment]

    @classmethod
    def of(cls, dataset: Dataset, batch_size: int, **options: Any) -> "Bucketed":
        lengths = np.asarray(dataset.lengths)
        if lengths.shape != (len(dataset),) or lengths.dtype.kind not in "iu":
            raise ValueError(
                f"lengths: expected an integer for each of {len(dataset)} examples, got {lengths.dtype} {lengths.shape}"
            )
        return cls(dataset, batch_size, lengths=lengths, shapes=_shapes(dataset, lengths), **options)

    @cached_property
    def _positions(self) -> np.ndarray:
        return np.arange(self.count) if self.subset is None else self.subset

    @cached_property
    def _sizes(self) -> np.ndarray:
        return padded_sizes(self.lengths[self._positions])

    @cached_property
    def _padded_shapes(self) -> list[Shapes]:
        """For each size, the shape of one example of each part of a batch."""
        shapes = [*self.shapes, *_own_shapes(self.sample_weight)]
        fitting = [self._positions[self.lengths[self._positions] <= size] for size in self._sizes]
        return [[None if own is None else own[rows].max(0) for own in shapes] for rows in fitting]

    def rows(self, epoch: int = 0) -> list[np.ndarray]:
        order = np.concatenate(super().rows(epoch))
        order = order[np.argsort(-self._sizes.searchsorted(self.lengths[order]), kind="stable")]
        batches = np.split(order, range(self.batch_size, len(order), self.batch_size))
        if not self.shuffle:
            return batches
        full = len(order) // self.batch_size
        return [batches[index] for index in self._batch_order(epoch, full)] + batches[full:]

    def batch(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> RawBatch:
        shapes = iter(self._padded_shapes[self._sizes.searchsorted(self.lengths[rows].max())])

        def padded(part: Any) -> Any:
            shape = next(shapes)
            return part if shape is None else _as_ragged(part).padded_to(shape)

        return RawBatch(*map_parts(padded, tuple(super().batch(rows, rng))))

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        if isinstance(self.dataset, Arrays):
            yield from map(self.batch, self.rows(number)[start:])
        else:
            yield from super().epoch(number, start)


def batches_of(dataset: Dataset, batch_size: int, **options: Any) -> Indexed:
    """The batches of `dataset`, with the `options` of `Indexed`."""
    if dataset.lengths is None:
        return Indexed(dataset, batch_size, **options)
    return Bucketed.of(dataset, batch_size, **options)


def _as_ragged(part: Any) -> Ragged:
    return part if isinstance(part, Ragged) else Ragged.of("the loader", part)


def _own_shapes(nested: Any) -> Shapes:
    return [part.shapes if isinstance(part, Ragged) else None for part in parts(nested)]


def _shapes(dataset: Dataset, lengths: np.ndarray) -> Shapes:
    """A loader is read through, unless `lengths` says all there is to know."""
    if isinstance(dataset, Arrays):
        return _own_shapes((dataset.x, dataset.y))
    ends = np.array([lengths.argmin(), lengths.argmax()])
    dataset = dataset.fitted_to(ends)
    x, y = (parts(side) for side in dataset.take(ends))
    are_lists = [isinstance(part, Ragged) or (isinstance(part, list) and np.ndim(part[0]) > 0) for part in (*x, *y)]
    if len(x) == 1 and are_lists[0] and not any(are_lists[1:]):
        shapes = _as_ragged(x[0]).shapes
        varies = shapes[0] != shapes[1]
        if (shapes[:, varies] == lengths[ends, None]).all() and (varies.any() or np.ptp(lengths) == 0):
            return [np.where(varies, lengths[:, None], shapes[0]), *(None for _ in y)]
    found: list[list[np.ndarray]] = [[] for _ in are_lists]
    for rows in np.split(np.arange(len(dataset)), range(_READ_AT_ONCE, len(dataset), _READ_AT_ONCE)):
        for shapes_so_far, is_list, part in zip(found, are_lists, parts(tuple(dataset.take(rows)))):
            if is_list:
                shapes_so_far.append(_as_ragged(part).shapes)
    return [np.concatenate(pieces) if pieces else None for pieces in found]
