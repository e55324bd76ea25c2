"""Cutting data into the batches of an epoch."""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mstrain.data import digests
from mstrain.data.dataset import LABEL_NAMES, Dataset

# Keep the random streams of one seed apart.
_SPLIT, _ORDER, _AUGMENTATION = range(3)
_ALIGNMENT = 64
_TF_INFINITE_CARDINALITY = -1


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

    def digest(self) -> str:
        return digests.of_arrays([*self.x, *as_tuple(self.y)])

    def gatherer(self, batch_size: int) -> Callable[[np.ndarray], tuple[Any, Any]]:
        """Like `take`, but each batch's inputs replace the last one's: fresh memory costs more than the copy itself."""
        # `np.take` would copy the whole of any other array first.
        if not all(array.flags.c_contiguous and array.flags.aligned for array in self.x):
            return self.take
        buffers = [_aligned((batch_size, *array.shape[1:]), array.dtype) for array in self.x]

        def gather(indices: np.ndarray) -> tuple[Any, Any]:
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

    def _order(self, epoch: int) -> np.ndarray | None:
        """The positions of an epoch's examples, or None for all of them in turn."""
        order = self.subset
        if self.shuffle:
            rng = np.random.default_rng([self.seed, _ORDER, epoch])
            order = rng.permutation(self.count if order is None else order)
        if self.fill and self.count % self.batch_size:
            order = np.resize(np.arange(self.count) if order is None else order, self.steps * self.batch_size)
        return order

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        order, size, steps = self._order(number), self.batch_size, range(start, self.steps)
        if isinstance(self.dataset, Arrays):
            take = self.dataset.take if order is None else self.dataset.gatherer(min(size, len(order)))
            for step in steps:
                span = slice(step * size, (step + 1) * size)
                rows: Any = span if order is None else order[span]
                yield RawBatch(*take(rows), self._weights(rows))
            return
        positions = np.arange(self.count) if order is None else order

        def fetch(step: int) -> RawBatch:
            rows = positions[step * size : (step + 1) * size]
            rng = np.random.default_rng([self.seed, _AUGMENTATION, number, step]) if self.augment else None
            return RawBatch(*self.dataset.take(rows, rng), self._weights(rows))

        yield from _one_ahead(fetch, steps)

    def _weights(self, rows: Any) -> np.ndarray | None:
        return None if self.sample_weight is None else self.sample_weight[rows]


def _one_ahead(fetch: Callable[[int], RawBatch], steps: range) -> Iterator[RawBatch]:
    """Each step's batch, fetched by another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "mstrain-loader") as loader:
        futures = itertools.chain((loader.submit(fetch, step) for step in steps), [None])
        yield from (current.result() for current, _next in itertools.pairwise(futures) if current)


@dataclass(frozen=True)
class Stream(Batches):
    """A user's own batches, in their own order."""

    source: Iterable[Any]
    name: str = "x"

    def __post_init__(self) -> None:
        cardinality = getattr(self.source, "cardinality", None)
        if callable(cardinality) and cardinality() == _TF_INFINITE_CARDINALITY:
            raise ValueError(
                f"{self.name}: the data set repeats for ever, so one pass would never end. "
                "Leave .repeat() out, or end it with .take(steps)."
            )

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
            if position >= start:
                yield self._labelled(batch, position)
        if position < 0:
            raise ValueError(f"{self.name}: the stream gave no batch in epoch {number}")

    def inputs(self, names: Sequence[str]) -> Iterator[Any]:
        """Each batch without any labels, for a model whose inputs have these names."""
        for batch in self.source:
            if isinstance(batch, Mapping):
                pair = None if batch.keys() <= set(names) else _pair_of(batch)
                yield batch if pair is None else pair[0]
            elif isinstance(batch, tuple | list) and (len(names) == 1 or not hasattr(batch[0], "shape")):
                yield batch[0]
            else:
                yield batch

    def _labelled(self, batch: Any, position: int) -> RawBatch:
        parts = _pair_of(batch) if isinstance(batch, Mapping) else batch
        if not isinstance(parts, Sequence) or len(parts) not in (2, 3):
            found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise ValueError(
                f"{self.name}: without y, expected batches that are pairs (x, y) or dicts with a 'label', "
                f"got {found} at position {position}"
            )
        if np.isscalar(parts[1]) or getattr(parts[1], "ndim", None) == 0:
            raise ValueError(
                f"{self.name}: expected batches, got one example at position {position}. "
                "Batch the stream, as with .batch(32) or a DataLoader."
            )
        return RawBatch(*parts)


def _pair_of(batch: Mapping[str, Any]) -> tuple[Any, Any] | None:
    """`(x, y)`, if just one entry is named as labels are. Several other entries stay a dict by input name."""
    labels = [name for name in LABEL_NAMES if name in batch]
    if len(labels) != 1:
        return None
    rest = {name: values for name, values in batch.items() if name not in labels}
    return next(iter(rest.values())) if len(rest) == 1 else rest, batch[labels[0]]
