"""Several loaders as one: `a + b`."""

import copy
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from mstrain import checks
from mstrain.data import digests
from mstrain.data.array_files import ArrayLoader
from mstrain.data.dataset import Dataset, ModelOutput, join
from mstrain.data.labels import listed
from mstrain.data.lazy_rows import LazyRows
from mstrain.data.loader import Loader
from mstrain.data.ragged import map_parts, parts
from mstrain.data.rows import recorded_table
from mstrain.data.scales import Scales


@join.register(Dataset)
@join.register(tuple)
def _joined(first: Any, second: Any) -> Any:
    if not isinstance(second, Dataset | tuple):
        return NotImplemented
    return JoinedLoader([*_loaders(first), *_loaders(second)])


def _loaders(data: Dataset | tuple[Any, ...]) -> list[Dataset]:
    if isinstance(data, JoinedLoader):
        return list(data.loaders)
    if isinstance(data, Dataset):
        return [data]
    if len(data) != 2:
        raise ValueError(f"expected arrays (x, y) to join to a loader, got a tuple of {len(data)}")
    x = data[0] if isinstance(data[0], Mapping) else {"x": data[0]}
    return [ArrayLoader("the arrays", {name: checks.numeric(name, x[name]) for name in x}, np.asarray(data[1]))]


class JoinedLoader(Loader):
    """The examples of each loader in turn. Their classes are matched by name, and they share one preprocessing.

    Attributes:
        loaders: The loaders as they were given.
    """

    def __init__(self, loaders: Sequence[Dataset]) -> None:
        self.loaders = tuple(loaders)
        self._offsets = np.cumsum([0, *map(len, loaders)])
        super().__init__(" and ".join(map(_source, loaders)), None, None)
        self._parts, self._wants_labels = self.loaders, True
        self.is_prefetched = any(loader.is_prefetched for loader in loaders)
        self._model: tuple[tuple[Any, ...], Mapping[str, Any]] | None = None
        self._output: Callable[[tuple[int, ...]], ModelOutput] | None = None
        self._unscaled: Dataset | None = None
        self._renumbering: tuple[Any, Any, list[np.ndarray | None]] | None = None

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @property
    def augments(self) -> bool:
        return any(part.augments for part in self._parts)

    def tokenized(self, describe: Callable[[], Any]) -> "JoinedLoader":
        loaders = [loader.tokenized(describe) for loader in self.loaders]
        if all(map(operator.is_, loaders, self.loaders)):
            return self
        joined = JoinedLoader(loaders)
        joined._names, joined._wants_labels = self._names, self._wants_labels
        return joined

    @property
    def text_model(self) -> Any:
        return self._parts[0].text_model if all(part.text_model for part in self._parts) else None

    @property
    def lengths(self) -> np.ndarray | None:
        each = [part.lengths for part in self._parts]
        known = [lengths for lengths in each if lengths is not None]
        if 0 < len(known) < len(each):
            raise ValueError(f"{self._source}: only some of them have examples of different lengths")
        return np.concatenate(known) if known else None

    def place(self, index: int) -> str:
        number = int(self._offsets.searchsorted(index, "right")) - 1
        part, index = self._parts[number], index - int(self._offsets[number])
        return part.place(index) if isinstance(part, Loader) else f"{_source(part)}, example {index + 1}"

    def _class_names(self) -> tuple[str, ...] | None:
        named = [names for part in self._parts if (names := part.metadata.get("classes"))]
        if self._names is not None or not named:
            return self._names
        union = tuple(dict.fromkeys(name for names in named for name in names))
        return tuple(sorted(union)) if all(list(names) == sorted(names) for names in named) else union

    @property
    def classes(self) -> list[str] | None:
        each = [part.classes for part in self._parts if isinstance(part, Loader) and part.classes]
        return super().classes or max(each, key=len, default=None)

    def _raw_labels(self) -> np.ndarray | None:
        return self.labels

    @property
    def labels(self) -> Any:
        """The label of each example, as the model gets it."""
        if self._y is None and self._wants_labels:
            each = [part.labels if isinstance(part, Loader) else _Taken(part) for part in self._parts]
            if bare := [part for part, labels in zip(self._parts, each) if labels is None]:
                if len(bare) < len(each):
                    raise ValueError(f"{self._source}: found no labels in {_source(bare[0])}")
                return None
            labels = _JoinedLabels(self, each)
            self._y = labels[:] if all(isinstance(own, np.ndarray) and own.ndim == 1 for own in each) else labels  # type: ignore[assignment]
        return self._y

    def gathered(self, indices: np.ndarray, take: Callable[[int, np.ndarray], Any]) -> Any:
        """One batch, from what `take` gives for each loader's number and its share of the `indices`."""
        numbers = self._offsets.searchsorted(indices, "right") - 1
        pieces = {n: take(n, indices[numbers == n] - self._offsets[n]) for n in np.unique(numbers).tolist()}
        if len(pieces) == 1:
            return next(iter(pieces.values()))
        order = np.argsort(np.argsort(numbers, kind="stable"))
        (first, template), *others = pieces.items()
        for number, piece in others:
            if _outline(piece) != _outline(template):
                raise ValueError(
                    f"{_source(self._parts[first])} gives {_outline(template)}, and {_source(self._parts[number])} "
                    f"{_outline(piece)}. Loaders that are joined must give examples and labels alike."
                )
        joined = (_in_order(each, order) for each in zip(*map(parts, pieces.values())))
        return map_parts(lambda _: next(joined), template)

    def renumbered(self, number: int, y: Any) -> Any:
        """A loader's labels, from its own class numbers to those of all."""
        if (table := self._tables[number]) is None or y is None:
            return y
        y = np.asarray(y)
        if y.dtype.kind == "f" and y.ndim > 1:
            raise ValueError(f"{_source(self._parts[number])}: one-hot labels must have the order of all the classes")
        is_class = (y >= 0) & (y < len(table))
        return np.where(is_class, table.take(y.astype(np.intp), mode="clip"), y).astype(np.int32)

    @property
    def _tables(self) -> list[np.ndarray | None]:
        """For each loader, the number of each of its classes among all, unless they are the same."""
        if self._renumbering is None or self._renumbering[:2] != (self._parts, self._names):
            self._renumbering = (self._parts, self._names, list(map(self._table, self._parts)))
        return self._renumbering[2]

    def _table(self, part: Dataset) -> np.ndarray | None:
        own, names = part.metadata.get("classes"), self._class_names()
        if not own or not names:
            return None
        numbers = {name: number for number, name in enumerate(names)}
        if unknown := [name for name in own if name not in numbers]:
            raise ValueError(
                f"{_source(part)}: {unknown[0]!r} is not one of the classes {listed(names)}."
                f"{checks.suggestion(unknown[0], names)} A model learns new ones after model.add_classes({unknown})."
            )
        table = np.array([numbers[name] for name in own], np.int32)
        return None if (table == np.arange(len(own))).all() else table

    def take(self, indices: np.ndarray, rng: np.random.Generator | None = None) -> tuple[Any, Any]:
        if self._unscaled is not None:
            return self._unscaled.take(np.arange(1))  # Refuses, as only training may set scales.
        return self.gathered(np.asarray(indices), lambda number, own: self._take(number, own, rng))

    def _take(self, number: int, indices: np.ndarray, rng: np.random.Generator | None) -> tuple[Any, Any]:
        x, y = self._parts[number].take(indices, rng)
        return x, self.renumbered(number, y) if self._wants_labels else None

    def _examples(self, indices: np.ndarray, rng: np.random.Generator | None) -> Any:
        return self.take(indices, rng)[0]

    def _adapt(self, inputs: tuple[Any, ...], metadata: Mapping[str, Any]) -> None:
        """Each loader follows the preprocessing of those before it, as it would a model's."""
        self._model, self._output, self._unscaled, self._y = (inputs, dict(metadata)), None, None, None
        shared, bound = {key: value for key, value in metadata.items() if key != "classes"}, []
        for loader in self.loaders:
            part = self._bound(loader, inputs, shared, metadata)
            if isinstance(part, Loader) and part.scaled_rows(None) and "mean" not in recorded_table(part.metadata):
                # Scales from this loader alone stand in until `fitted_to` knows all rows that train.
                self._unscaled, part = part, part.fitted_to()
            shared = {key: value for key, value in part.metadata.items() if key != "classes"} | shared
            bound.append(part)
        self._parts = tuple(bound)
        numbered = [part for part in bound if isinstance(part, Loader) and not part.metadata.get("classes")]
        if self._names:
            # Numbers are class numbers, unless the names are numbers too.
            self._parts = tuple(part.with_classes(self._names) if part in numbered else part for part in bound)
        elif self._wants_labels and self._class_names() and any(part.labels is not None for part in numbered):
            raise ValueError(
                f"{_source(numbered[0])}: its labels are numbers, and the others are names. "
                "Set model.metadata['classes'] to the name of each output."
            )
        self.gathered(self._offsets[:-1], lambda number, own: self._take(number, own, None)[0])

    def _bound(
        self, loader: Dataset, inputs: tuple[Any, ...], shared: Mapping[str, Any], metadata: Mapping[str, Any]
    ) -> Dataset:
        try:
            return loader.bind(inputs, shared)
        except ValueError as error:
            if shared.keys() <= metadata.keys():
                raise
            loader.bind(inputs, {key: shared[key] for key in shared if key in metadata})
            reason = str(error).replace("the model was trained with", "the loader before it has").partition(" Leave")[0]
            raise ValueError(f"{_source(loader)}: {reason} Give joined loaders the same options.") from error

    def aimed_at(self, output: Callable[[tuple[int, ...]], ModelOutput]) -> Self:
        aimed = copy.copy(self)
        aimed._parts, aimed._output, aimed._y = tuple(part.aimed_at(output) for part in self._parts), output, None
        aimed.gathered(self._offsets[:-1], lambda number, own: aimed._take(number, own, None))
        return aimed

    def masked_by(self, with_masks: Callable[[np.ndarray, np.ndarray], Any]) -> Self:
        masked = copy.copy(self)
        masked._parts = tuple(part.masked_by(with_masks) for part in self._parts)
        return masked

    def carrying_order(self, batch_size: int) -> None:
        if any(part.carrying_order(batch_size) is not None for part in self._parts):
            raise ValueError(
                f"{self._source}: a carried state would pass from one series to the next. Fit on each in turn."
            )

    def _shares(self, indices: np.ndarray | None) -> list[np.ndarray]:
        chosen = np.arange(len(self)) if indices is None else np.asarray(indices)
        return [
            chosen[(start <= chosen) & (chosen < end)] - start for start, end in zip(self._offsets, self._offsets[1:])
        ]

    def fitted_to(self, indices: np.ndarray | None = None) -> Self:
        fitted, shares = copy.copy(self), self._shares(indices)
        if self._unscaled is not None and self._model:
            inputs, metadata = self._model
            samples = [part.scaled_rows(own) for part, own in zip(self._parts, shares) if isinstance(part, Loader)]
            table = self._preprocessing()["table"] | Scales.of(*filter(None, samples)).metadata()
            fitted._adapt(inputs, {**metadata, "table": table})
            return fitted if self._output is None else fitted.aimed_at(self._output)
        fitted._parts = tuple(part.fitted_to(own) if len(own) else part for part, own in zip(self._parts, shares))
        return fitted

    def holding_out(self, share: float, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        splits = [
            [side + start for side in part.holding_out(share, rng)] for part, start in zip(self._parts, self._offsets)
        ]
        trained, held_out = map(np.concatenate, zip(*splits))
        return trained, held_out

    def verify(self) -> None:
        faults = []
        for part in self._parts:
            try:
                part.verify()
            except ValueError as error:
                faults.append(str(error))
        if faults:
            raise ValueError("\n".join(faults))

    def unlabelled(self) -> Self:
        bare = super().unlabelled()
        bare._wants_labels = False
        bare.loaders, bare._parts = (
            tuple(part.unlabelled() if isinstance(part, Loader) else part for part in each)
            for each in (self.loaders, self._parts)
        )
        return bare

    def _preprocessing(self) -> dict[str, Any]:
        found = {key: value for part in self._parts[::-1] for key, value in part.metadata.items() if key != "classes"}
        if self._unscaled is not None:
            found["table"] = {key: value for key, value in found["table"].items() if key not in Scales._fields}
        return found

    def _contents(self) -> Iterable[np.ndarray]:
        return [np.array(part.digest()) for part in self._parts]

    def digest(self) -> str | None:  # type: ignore[override]
        each = list(self._contents())
        return None if any(digest.dtype.hasobject for digest in each) else digests.of_arrays(each)


class _Taken(LazyRows):
    """The labels of a user's own loader."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        batches = np.split(indices, range(32, len(indices), 32))
        return np.concatenate([np.asarray(self._dataset.take(batch)[1]) for batch in batches])


class _JoinedLabels(LazyRows):
    def __init__(self, loader: JoinedLoader, each: list[Any]) -> None:
        self._loader, self._each = loader, each

    def __len__(self) -> int:
        return len(self._loader)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        return self._loader.gathered(indices, lambda at, own: self._loader.renumbered(at, self._each[at][own]))


def _source(part: Dataset) -> str:
    return part.source if isinstance(part, Loader) else type(part).__name__


def _outline(batch: Any) -> str:
    """What must agree between batches. Joined to floats, 8-bit and 16-bit values would pass for scaled ones."""

    def outline(part: Any) -> str:
        if isinstance(part, list) and np.ndim(part[0]):
            return "a list"
        part = np.asarray(part)
        is_unscaled = part.ndim > 1 and part.dtype in (np.uint8, np.int16)
        return f"{part.dtype if is_unscaled else 'numbers'} of shape {part.shape[1:]}"

    return str(map_parts(outline, batch)).replace("'", "")


def _in_order(pieces: Sequence[Any], order: np.ndarray) -> Any:
    if isinstance(pieces[0], list) and np.ndim(pieces[0][0]):
        examples = [example for piece in pieces for example in piece]
        return [examples[index] for index in order]
    return np.concatenate(pieces)[order]
