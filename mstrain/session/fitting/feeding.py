"""Turning the data arguments of `fit`, `evaluate` and `predict` into batches."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data.batches import Arrays, Batches, Indexed, Stream, as_tuple, require_same_length
from mstrain.data.dataset import Dataset
from mstrain.graph import fits
from mstrain.session.network.core import Network
from mstrain.session.objectives.batch import label_arrays
from mstrain.session.objectives.labels import sample_weights
from mstrain.session.training.train_session import TrainSession

DEFAULT_BATCH_SIZE = 32

_CHECKED_AT_ONCE = 2**20


def _is_stream(x: Any) -> bool:
    if isinstance(x, list | tuple):
        return all(
            isinstance(item, tuple | list) and len(item) in (2, 3) and not np.isscalar(item[0]) for item in x[:2]
        )
    return isinstance(x, Iterable) and not isinstance(x, Mapping | str | bytes) and not hasattr(x, "__array__")


def labelled_batches(
    session: TrainSession,
    x: Any,
    y: Any,
    *,
    metadata: Mapping[str, Any],
    name: str = "x",
    batch_size: int | None = None,
    usual_size: int | None = None,
    sample_weight: Any = None,
    **order: Any,
) -> Batches:
    """`order` holds further fields of `Indexed`."""
    if batch_size is not None:
        checks.integer("batch_size", batch_size, minimum=1)
    dataset: Dataset
    if isinstance(x, Dataset):
        if y is not None:
            raise ValueError(f"y: expected None, as the loader {name} has its own labels")
        dataset = x.bind(session.network.graph.inputs, metadata)
    elif y is not None:
        dataset = Arrays(session.network.inputs.arrange(x), label_arrays(y, session.network.graph.outputs))
    elif _is_stream(x):
        refused = {
            "batch_size": batch_size is not None,
            "shuffle": order.get("shuffle"),
            "sample_weight": sample_weight is not None,
        }
        for option in (option for option, asked in refused.items() if asked):
            raise ValueError(
                f"{option}: {name} is a stream, which keeps its own order and batches. Pass arrays, or leave {option} out."
            )
        return Stream(x, name)
    else:
        raise ValueError(f"y: expected labels for {name}, which is neither a loader nor an iterable of (x, y) batches")
    if not len(dataset):
        raise ValueError(f"{name}: expected at least one example, got none")
    weights = None if sample_weight is None else sample_weights(sample_weight, len(dataset))
    order["shuffle"] = order.get("shuffle") is not False and order.get("augment", False)
    size = batch_size or usual_size or default_batch_size(session.network)
    batches = Indexed(dataset, size, sample_weight=weights, **order)
    _refuse_time_major(session.network, name)
    if isinstance(dataset, Arrays):
        _check_arrays(session, dataset, min(size, len(dataset)))
    return batches


def _refuse_time_major(network: Network, name: str) -> None:
    """Batches are cut along axis 0, which would shuffle and split the sequences of such a model."""
    graph = network.graph
    layers = [node for node in graph.nodes if node.op in ("RNN", "GRU", "LSTM")]
    if layers and not network.any_batch:
        data = graph.descendants(graph.input_names)
        turned = graph.descendants(
            node.output(0) for node in graph.nodes if node.op == "Transpose" and node.input(0) in data
        )
        if layers[0].input(0) not in turned:
            raise ValueError(
                f"{name}: {layers[0]} takes time on axis 0, where examples are expected. "
                "Pass a list of (x, y) batches, or export the model with the batch first."
            )


class FitData:
    """The training and validation batches of one `fit`.

    Attributes:
        metadata: The class names and preprocessing of a loader.
    """

    def __init__(
        self,
        session: TrainSession,
        metadata: Mapping[str, Any],
        x: Any,
        y: Any,
        batch_size: int | None,
        sample_weight: Any,
        class_weight: Any,
        shuffle: bool | None,
        seed: int,
    ) -> None:
        stored = session.recipes.stored_batch_size if sample_weight is None and class_weight is None else None
        self.training = labelled_batches(
            session,
            x,
            y,
            metadata=metadata,
            batch_size=batch_size,
            usual_size=stored,
            sample_weight=sample_weight,
            shuffle=shuffle,
            augment=True,
            seed=seed,
            fill=stored is not None and batch_size in (None, stored),
        )
        self.validation: Batches | None = None
        self.metadata = self.training.dataset.metadata if isinstance(self.training, Indexed) else {}
        self._session, self._known = session, {**metadata, **self.metadata}

    def validate_on(self, data: Any, split: float | None) -> None:
        if data is not None and split is not None:
            raise ValueError("validation_split: expected it or validation_data, got both")
        if split is not None:
            if not isinstance(self.training, Indexed):
                raise ValueError("validation_split: x is a stream, which cannot be split. Pass validation_data.")
            self.training, self.validation = self.training.split(checks.fraction("validation_split", split))
        elif data is not None:
            is_arrays = isinstance(data, tuple | list) and not (_is_stream(data) and isinstance(data, list))
            if is_arrays and len(data) not in (2, 3):
                raise ValueError(f"validation_data: expected (x, y) or (x, y, sample_weight), got {len(data)} items")
            x, y, weights = (*data, None)[:3] if is_arrays else (data, None, None)
            size = self.training.batch_size if isinstance(self.training, Indexed) else None
            self.validation = labelled_batches(
                self._session,
                x,
                y,
                metadata=self._known,
                name="validation_data",
                usual_size=size,
                sample_weight=weights,
            )

    @property
    def batch_size(self) -> int | None:
        return min(self.training.batch_size, self.training.count) if isinstance(self.training, Indexed) else None

    @property
    def may_repeat(self) -> bool:
        """Whether a later epoch can bring an example of an earlier one."""
        augments = isinstance(self.training, Indexed) and getattr(self.training.dataset, "augments", False)
        return not augments or self.validation is not None

    def require_servable(self, epochs: int) -> None:
        """Refuse now what would fail only at the end of an epoch, or in the next."""
        network = self._session.network
        for batches in (self.training, self.validation):
            if isinstance(batches, Indexed) and isinstance(batches.dataset, Arrays) and not batches.fill:
                last = batches.count % batches.batch_size or batches.batch_size
                network.at(tuple((last, *array.shape[1:]) for array in batches.dataset.x))
            if isinstance(batches, Stream) and batches.is_one_shot and epochs > 1:
                raise ValueError(
                    f"{batches.name}: an iterator gives its batches once, "
                    f"which is not enough for {epochs} epochs. Pass a list or a re-iterable."
                )


def default_batch_size(network: Network) -> int:
    declared = network.graph.inputs[0].shape[:1]
    return declared[0] if declared and isinstance(declared[0], int) and not network.any_batch else DEFAULT_BATCH_SIZE


def _check_arrays(session: TrainSession, data: Arrays, batch_size: int) -> None:
    """Refuse a wrong label or id anywhere in the arrays, before any step has changed a weight."""
    network = session.network
    network.inputs.check_shapes([array.shape for array in data.x])
    outputs = network.at(tuple((batch_size, *array.shape[1:]) for array in data.x))[1]
    in_full = [holds_ids or array.dtype.kind != "f" for holds_ids, array in zip(network.inputs.hold_ids, data.x)]
    widest = max(array[0].size for array in (*as_tuple(data.y), *itertools.compress(data.x, in_full)))
    rows = max(1, _CHECKED_AT_ONCE // max(widest, outputs[0].size // batch_size, 1))
    for start in range(0, len(data), rows):
        x, y = data.take(slice(start, start + rows))
        network.inputs.convert([array if whole else array[:1] for whole, array in zip(in_full, x)])
        kinds = [kind._replace(shape=(len(x[0]), *kind.shape[1:])) for kind in outputs]
        session.setup.objective.labels(as_tuple(y), kinds)


def predict(network: Network, x: Any, batch_size: int | None, metadata: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
    """The outputs for all of `x`, in its order."""
    if batch_size is not None:
        checks.integer("batch_size", batch_size, minimum=1)
    parts = [network.run(arrays) for arrays in _unlabelled_batches(network, x, batch_size, metadata)]
    if not parts:
        raise ValueError("x: expected at least one example, got none")
    if len(parts) == 1:
        return parts[0]
    return tuple(
        pieces[0] if axis is None else np.concatenate(pieces, axis)
        for pieces, axis in zip(zip(*parts), network.batch_axes)
    )


def _unlabelled_batches(
    network: Network, x: Any, batch_size: int | None, metadata: Mapping[str, Any]
) -> Iterator[tuple[np.ndarray, ...]]:
    inputs = network.inputs
    if isinstance(x, Dataset):
        batches = Indexed(x.bind(network.graph.inputs, metadata), batch_size or default_batch_size(network))
        yield from (inputs.arrange(batch.x) for batch in batches.epoch())
    elif _is_stream(x) and (
        not isinstance(x, list | tuple) or all(isinstance(item, tuple) and hasattr(item[0], "shape") for item in x)
    ):
        if batch_size is not None:
            raise ValueError(
                "batch_size: x is a stream, which keeps its own batches. Pass arrays, or leave batch_size out."
            )
        for batch in x:
            paired = isinstance(batch, tuple | list) and (len(inputs.names) == 1 or not hasattr(batch[0], "shape"))
            yield inputs.arrange(batch[0] if paired else batch)
    else:
        arrays = inputs.arrange(x)
        shapes = [array.shape for array in arrays]
        inputs.check_shapes(shapes)
        count = shapes[0][0] if shapes and shapes[0] else 1
        if not count:
            return
        as_declared = all(fits(spec.shape, shape) for spec, shape in zip(inputs.specs, shapes))
        # Splitting is right only where examples are known not to affect each other.
        if count <= (batch_size or DEFAULT_BATCH_SIZE) or not (graph := network.any_batch):
            if as_declared and batch_size is not None and count > batch_size:
                raise ValueError(
                    "batch_size: the rows of x are not independent examples of this model, so x cannot be split"
                )
            yield arrays
            return
        batched = [spec.shape[:1] == graph.inputs[0].shape[:1] for spec in graph.inputs]
        require_same_length([array for array, is_batched in zip(arrays, batched) if is_batched])
        size = batch_size or DEFAULT_BATCH_SIZE
        for start in range(0, count, size):
            yield tuple(
                array[start : start + size] if is_batched else array for array, is_batched in zip(arrays, batched)
            )
