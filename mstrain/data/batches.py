"""Cutting data into the batches of an epoch."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mstrain.data.dataset import Dataset

# Keep the random streams of one seed apart.
_SPLIT, _ORDER, _AUGMENTATION = range(3)
_ALIGNMENT = 64


class RawBatch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None


def as_tuple(arrays: Any) -> tuple[Any, ...]:
    """Several arrays as they are, one as a tuple of one, and None as an empty tuple."""
    return arrays if isinstance(arrays, tuple) else () if arrays is None else (arrays,)


def require_same_length(x: Sequence[np.ndarray], y: Sequence[np.ndarray] = ()) -> None:
    for name, arrays in (("x", x), ("y", y)):
        for array in arrays:
            if not array.ndim or len(array) != len(x[0]):
                raise ValueError(
                    f"{name}: expected one row for each example, got shape {array.shape} beside x of shape {x[0].shape}"
                )


class Arrays(Dataset):
    """Arrays in memory or mapped from disk. `y` is one array, a tuple of them, or None."""

    def __init__(self, x: tuple[np.ndarray, ...], y: Any = None) -> None:
        self.x, self.y = x, y
        require_same_length(x, as_tuple(y))

    def __len__(self) -> int:
        return len(self.x[0])

    def take(self, indices: Any, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        return tuple([part[indices] for part in self.x]), self._labels(indices)

    def gatherer(self, batch_size: int) -> Callable[[np.ndarray, Any], tuple[Any, Any]]:
        """Like `take`, but each batch's inputs replace the last one's: fresh memory costs more than the copy itself."""
        # `np.take` would copy the whole of any other array first.
        if not all(array.flags.c_contiguous and array.flags.aligned for array in self.x):
            return self.take
        buffers = [_aligned((batch_size, *array.shape[1:]), array.dtype) for array in self.x]

        def gather(indices: np.ndarray, rng: Any) -> tuple[Any, Any]:
            x = [array.take(indices, 0, buffer[: len(indices)], "clip") for array, buffer in zip(self.x, buffers)]
            return tuple(x), self._labels(indices)

        return gather

    def _labels(self, indices: Any) -> Any:
        if isinstance(self.y, tuple):
            return tuple([part[indices] for part in self.y])
        return None if self.y is None else self.y[indices]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that XLA can read where it lies."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + _ALIGNMENT, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % _ALIGNMENT)


class Batches(ABC):
    """The batches of any epoch."""

    @property
    @abstractmethod
    def steps(self) -> int | None:
        """How many an epoch has, if that is known."""

    @abstractmethod
    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        """The batches of the epoch `number`, from the one at `start`."""


@dataclass(frozen=True)
class Indexed(Batches):
    """Batches of a data set. Order and augmentation follow from the seed, the epoch and the step alone.

    Attributes:
        subset: The examples to use, if not all.
        fill: Whether to complete a short last batch with examples from the start of the epoch's order.
    """

    dataset: Dataset
    batch_size: int
    shuffle: bool = False
    augment: bool = False
    seed: int = 0
    sample_weight: np.ndarray | None = None
    subset: np.ndarray | None = None
    fill: bool = False

    @property
    def count(self) -> int:
        return len(self.dataset if self.subset is None else self.subset)

    @property
    def steps(self) -> int:
        return -(-self.count // self.batch_size)

    def fitted(self) -> "Indexed":
        """These batches, with what the data set has yet to learn, such as scales, learnt from their examples."""
        return replace(self, dataset=self.dataset.fitted_to(self.subset))

    def split(self, share: float) -> tuple["Indexed", "Indexed"]:
        """These batches without a random `share` of the examples, and plain batches of that share."""
        held_out = round(self.count * share)
        if not 0 < held_out < self.count:
            raise ValueError(f"validation_split: {share} of {self.count} examples leaves one side empty")
        order = np.random.default_rng([self.seed, _SPLIT]).permutation(self.count)
        rest = replace(self, subset=np.sort(order[held_out:])).fitted()
        return rest, replace(rest, subset=np.sort(order[:held_out]), shuffle=False, augment=False, fill=False)

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        order, size = self.subset, self.batch_size
        if self.shuffle:
            order = np.random.default_rng([self.seed, _ORDER, number]).permutation(
                self.count if order is None else order
            )
        if self.fill and self.count % size:
            order = np.resize(np.arange(self.count) if order is None else order, self.steps * size)
        in_memory = isinstance(self.dataset, Arrays)
        take = (
            self.dataset.gatherer(min(size, len(order)))
            if isinstance(self.dataset, Arrays) and order is not None
            else self.dataset.take
        )

        def fetch(step: int) -> RawBatch:
            span = slice(step * size, (step + 1) * size)
            indices: Any = (
                order[span] if order is not None else span if in_memory else np.arange(*span.indices(self.count))
            )
            rng = (
                np.random.default_rng([self.seed, _AUGMENTATION, number, step])
                if self.augment and not in_memory
                else None
            )
            return RawBatch(*take(indices, rng), None if self.sample_weight is None else self.sample_weight[indices])

        steps = range(start, self.steps)
        if in_memory:
            yield from map(fetch, steps)
            return
        with ThreadPoolExecutor(1, "mstrain-loader") as loader:
            futures = itertools.chain((loader.submit(fetch, step) for step in steps), [None])
            for current, _next in itertools.pairwise(futures):
                if current:
                    yield current.result()


@dataclass(frozen=True)
class Stream(Batches):
    """A user's own batches, in their own order."""

    source: Iterable[Any]
    name: str = "x"

    @property
    def steps(self) -> int | None:
        try:
            return len(self.source)  # type: ignore[arg-type]
        except TypeError:
            return None

    @property
    def is_one_shot(self) -> bool:
        return isinstance(self.source, Iterator)

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        position = -1
        for position, batch in enumerate(self.source):
            if not isinstance(batch, Sequence) or len(batch) not in (2, 3):
                raise ValueError(
                    f"{self.name}: without y, expected batches that are pairs (x, y), "
                    f"got a {type(batch).__name__} at position {position}"
                )
            if position >= start:
                yield RawBatch(*batch)
        if position < 0:
            raise ValueError(f"{self.name}: the stream gave no batch in epoch {number}")
