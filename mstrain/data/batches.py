"""Cutting data into the batches of an epoch."""

import math
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from mstrain.data import digests
from mstrain.data.dataset import LABEL_NAMES, Dataset, is_frame
from mstrain.data.ragged import Ragged, differs_in_length, outline, parts
from mstrain.data.text.model import IGNORED

# Keep the random streams of one seed apart.
_SPLIT, _ORDER, _AUGMENTATION, _BATCH_ORDER = range(4)
_ALIGNMENT = 64
_WEIGHTS = "sample_weight"
_TF_INFINITE_CARDINALITY = -1


class RawBatch(NamedTuple):
    x: Any
    y: Any = None
    sample_weight: Any = None


def as_tuple(arrays: Any) -> tuple[Any, ...]:
    """Several arrays as they are, one as a tuple of one, and None as an empty tuple."""
    if arrays is None:
        return ()
    return arrays if isinstance(arrays, tuple) else (arrays,)


def _rows(array: np.ndarray, axis: int | None, indices: Any) -> np.ndarray:
    return array if axis is None else array[(*[slice(None)] * axis, indices)]


def label_rows(y: Any, indices: Any) -> Any:
    """Some rows of labels or weights: of an array, of each in a tuple or a dict, or of None."""
    if isinstance(y, tuple):
        return tuple([part[indices] for part in y])
    if isinstance(y, dict):
        return {name: part[indices] for name, part in y.items()}
    return None if y is None else y[indices]


def _require_labels_for(count: int, y: Any) -> None:
    for array in as_tuple(y):
        if array.shape[:1] != (count,):
            raise ValueError(f"y: expected one row for each example, got shape {array.shape} for the {count} of x")


class Arrays(Dataset):
    """Arrays in memory or mapped from disk. `y` is one array, a tuple of them, or None.

    Args:
        axes: The axis on which each of `x` has its examples, or None for one that they share. By default axis 0.
    """

    def __init__(
        self,
        x: tuple[np.ndarray, ...],
        y: Any = None,
        axes: Sequence[int | None] | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        self.x, self.y = x, y
        self.axes = [0] * len(x) if axes is None else list(axes)
        self._metadata = dict(metadata or {})
        batched = [(array.shape, axis) for array, axis in zip(x, self.axes) if axis is not None]
        counts = [shape[axis] if axis < len(shape) else None for shape, axis in batched]
        for (shape, axis), count in zip(batched, counts):
            if count is None or count != counts[0]:
                wanted = "one row for each example" if axis == 0 else f"the examples on axis {axis}"
                raise ValueError(f"x: expected {wanted}, got shape {shape} beside x of shape {batched[0][0]}")
        self._count = counts[0] or 0
        _require_labels_for(self._count, y)

    def __len__(self) -> int:
        return self._count

    @property
    def metadata(self) -> dict[str, Any]:
        return self._metadata

    @property
    def lengths(self) -> np.ndarray | None:
        """The sizes on the inputs' longest axis that differs among examples. Without one, they are all alike."""
        if not any(isinstance(part, Ragged) for part in parts((self.x, self.y))):
            return None
        axes = [sizes for part in parts(self.x) if isinstance(part, Ragged) for sizes in part.shapes.T if np.ptp(sizes)]
        return max(axes, key=np.sum, default=np.ones(len(self), np.int64))

    def shapes(self, count: int) -> tuple[tuple[int, ...], ...]:
        """The shapes of the inputs in a batch of `count` examples."""
        return tuple(
            tuple(count if position == axis else size for position, size in enumerate(array.shape))
            for array, axis in zip(self.x, self.axes)
        )

    def take(self, indices: Any, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        x = tuple([_rows(array, axis, indices) for array, axis in zip(self.x, self.axes)])
        return x, label_rows(self.y, indices)

    def digest(self) -> str:
        return digests.of_arrays([*self.x, *as_tuple(self.y)])

    def gatherer(self, batch_size: int) -> Callable[[np.ndarray], tuple[Any, Any]]:
        """Like `take`, but into buffers that every batch reuses, since allocating costs more than copying."""
        # `np.take` would copy the whole of any other array first.
        if set(self.axes) != {0} or not all(array.flags.c_contiguous and array.flags.aligned for array in self.x):
            return self.take
        buffers = [_aligned((batch_size, *array.shape[1:]), array.dtype) for array in self.x]

        def gather(indices: np.ndarray) -> tuple[Any, Any]:
            x = [array.take(indices, 0, buffer[: len(indices)], "clip") for array, buffer in zip(self.x, buffers)]
            return tuple(x), label_rows(self.y, indices)

        return gather


class Labelled(Dataset):
    """A bound loader's examples, with the labels `y` as `Arrays` has them."""

    def __init__(self, examples: Dataset, y: Any, metadata: Mapping[str, Any]) -> None:
        _require_labels_for(len(examples), y)
        self._examples, self.y, self._metadata = examples, y, metadata

    def __len__(self) -> int:
        return len(self._examples)

    @property
    def metadata(self) -> dict[str, Any]:
        theirs = self._examples.metadata
        merged = {**theirs, **self._metadata}
        if "table" in merged:
            merged["table"] = theirs.get("table", {}) | self._metadata.get("table", {})
        return merged

    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        return self._examples.take(indices, rng)[0], label_rows(self.y, indices)

    @property
    def lengths(self) -> np.ndarray | None:
        lengths = self._examples.lengths
        if lengths is None and any(isinstance(part, Ragged) for part in parts(self.y)):
            return np.ones(len(self), np.int64)
        return lengths

    def fitted_to(self, indices: np.ndarray | None = None) -> "Labelled":
        return Labelled(self._examples.fitted_to(indices), self.y, self._metadata)

    def digest(self) -> str:
        return f"{self._examples.digest()}{digests.of_arrays(as_tuple(self.y))}"


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """An empty array that is aligned, so that XLA reads it without a copy."""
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

    def tokens(self, epoch: int = 0) -> list[int]:
        """For text, the tokens in each batch of an epoch, without padding."""
        return []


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
    sample_weight: np.ndarray | dict[str, np.ndarray] | None = None
    subset: np.ndarray | None = None
    fill: bool = False

    @property
    def count(self) -> int:
        return len(self.dataset if self.subset is None else self.subset)

    @property
    def steps(self) -> int:
        return math.ceil(self.count / self.batch_size)

    def fitted(self) -> "Indexed":
        """These batches, with the data set's preprocessing, such as its scales, fitted to their examples."""
        return replace(self, dataset=self.dataset.fitted_to(self.subset))

    def split(self, share: float) -> tuple["Indexed", "Indexed"]:
        """These batches without a `share` of the examples, and plain batches of that share."""
        trained, held_out = self.dataset.holding_out(share, np.random.default_rng([self.seed, _SPLIT]))
        if not len(trained) or not len(held_out):
            raise ValueError(f"validation_split: {share} of {self.count} examples leaves one side empty")
        rest = replace(self, subset=trained).fitted()
        return rest, replace(rest, subset=held_out, shuffle=False, augment=False, fill=False)

    def _order(self, epoch: int) -> np.ndarray | None:
        """The positions of an epoch's examples, or None for all of them in turn."""
        order = self.subset
        if self.shuffle:
            rng = np.random.default_rng([self.seed, _ORDER, epoch])
            order = rng.permutation(self.count if order is None else order)
        if self.fill and self.count % self.batch_size:
            order = np.resize(np.arange(self.count) if order is None else order, self.steps * self.batch_size)
        return order

    def _batch_order(self, epoch: int, count: int) -> np.ndarray:
        """A random order of `count` batches, for examples that are grouped."""
        return np.random.default_rng([self.seed, _BATCH_ORDER, epoch]).permutation(count)

    def rows(self, epoch: int = 0) -> list[np.ndarray]:
        """The positions of the examples in each batch of an epoch."""
        order = self._order(epoch)
        order = np.arange(self.count) if order is None else order
        return [order[start : start + self.batch_size] for start in range(0, len(order), self.batch_size)]

    def tokens(self, epoch: int = 0) -> list[int]:
        if not self.dataset.text_model or (lengths := self.dataset.lengths) is None:
            return []
        return [int(lengths[rows].sum()) for rows in self.rows(epoch)]

    def batch(self, rows: np.ndarray, rng: np.random.Generator | None = None) -> RawBatch:
        return RawBatch(*self.dataset.take(rows, rng), label_rows(self.sample_weight, rows))

    def epoch(self, number: int = 0, start: int = 0) -> Iterator[RawBatch]:
        size, steps = self.batch_size, range(start, self.steps)
        if isinstance(self.dataset, Arrays):
            order = self._order(number)
            take = self.dataset.take if order is None else self.dataset.gatherer(min(size, len(order)))
            for step in steps:
                span = slice(step * size, (step + 1) * size)
                rows: Any = span if order is None else order[span]
                yield RawBatch(*take(rows), label_rows(self.sample_weight, rows))
            return
        batches = self.rows(number)
        # Making a generator takes as long as a quick `take`.
        draws = self.augment and (self.dataset.is_prefetched or self.dataset.augments)

        def fetch(step: int) -> RawBatch:
            rng = np.random.default_rng([self.seed, _AUGMENTATION, number, step]) if draws else None
            return self.batch(batches[step], rng)

        yield from _prefetched(fetch, steps) if self.dataset.is_prefetched else map(fetch, steps)


def _prefetched(fetch: Callable[[int], RawBatch], steps: range) -> Iterator[RawBatch]:
    """Each step's batch, fetched by another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "mstrain-loader") as loader:
        pending = deque(loader.submit(fetch, step) for step in steps[:1])
        for step in steps[1:]:
            pending.append(loader.submit(fetch, step))
            yield pending.popleft().result()
        yield from (future.result() for future in pending)


def _has_positions(values: Any) -> bool:
    return len(outline(values)) == 2


def _shifted(values: Any, last: int) -> Any:
    """For each position of each example, the value of the next one."""
    rows = [np.append(np.asarray(row)[1:], [last]) for row in values]
    return rows if differs_in_length(rows) else np.stack(rows)


@dataclass(frozen=True)
class Stream(Batches):
    """A user's own batches, in their own order.

    Attributes:
        input_names: The model's inputs. The other entries of a dict may be labels.
        output_names: The model's outputs, after which a dict's labels may be named.
        prepare: Turns a batch's `x` and `y` into what the model takes.
        is_decoder: Whether the model predicts the next token. It is asked only of a batch that has "labels".
    """

    source: Iterable[Any]
    name: str = "x"
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()
    prepare: Callable[[Any, Any], tuple[Any, Any]] = lambda x, y: (x, y)
    is_decoder: Callable[[], bool] = lambda: False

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

    def inputs(self) -> Iterator[Any]:
        """Each batch without any labels."""
        for batch in self.source:
            if isinstance(batch, Mapping):
                x = self._unpacked(batch).x
            elif isinstance(batch, tuple | list) and (len(self.input_names) == 1 or not hasattr(batch[0], "shape")):
                x = batch[0]
            else:
                x = batch
            yield x

    def _labelled(self, batch: Any, position: int) -> RawBatch:
        if isinstance(batch, Mapping):
            x, y, weights = self._unpacked(batch)
            # Transformers gives each position its own token as a label, and shifts them inside the model.
            if y is not None and y is batch.get("labels") and _has_positions(y) and self.is_decoder():
                y, weights = _shifted(y, IGNORED), _shifted(weights, 0) if _has_positions(weights) else weights
        elif isinstance(batch, Sequence) and len(batch) in (2, 3):
            x, y, weights = RawBatch(*batch)
        else:
            x, y, weights = RawBatch(batch)
        if np.isscalar(y) or getattr(y, "ndim", None) == 0:
            raise ValueError(
                f"{self.name}: expected batches, got one example at position {position}. "
                "Batch the stream, as with .batch(32) or a DataLoader."
            )
        if y is not None or is_frame(x):
            x, y = self.prepare(x, y)
        if y is None:
            found = f"the keys {list(batch)}" if isinstance(batch, Mapping) else f"a {type(batch).__name__}"
            raise ValueError(
                f"{self.name}: without y, expected batches that are pairs (x, y) or dicts with a 'label', "
                f"got {found} at position {position}"
            )
        return RawBatch(x, y, weights)

    def _unpacked(self, batch: Mapping[str, Any]) -> RawBatch:
        """A dict's inputs, labels and weights. Labels have one of the `LABEL_NAMES`, or the outputs' names."""
        others = [name for name in batch if name not in self.input_names]
        named = [name for name in LABEL_NAMES if name in others]
        y, taken = None, [name for name in self.output_names if name in others]
        # An output may itself be called "label" or "class", beside others that have labels too.
        if len(named) == 1 and (len(taken) < 2 or named[0] not in taken):
            y, taken = batch[named[0]], named
        elif taken:
            y = {name: batch[name] for name in taken}
        weights = batch[_WEIGHTS] if _WEIGHTS in others else None
        x = {name: batch[name] for name in batch if name in self.input_names or name not in (*taken, _WEIGHTS)}
        return RawBatch(next(iter(x.values())) if len(x) == 1 and len(self.input_names) < 2 else x, y, weights)
