"""Refusing a wrong label or id anywhere in the data, before any step has changed a weight."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mstrain.data.batches import Arrays, Indexed, Labelled, as_tuple, label_rows
from mstrain.data.buckets import Bucketed
from mstrain.data.dataset import Dataset
from mstrain.data.labels import place_in_y, rarest_class
from mstrain.data.loader import Loader
from mstrain.graph import TensorType
from mstrain.session.network.core import Network
from mstrain.session.training.train_session import TrainSession

_CHECKED_AT_ONCE, _TEXTS_AT_ONCE = 2**20, 1024


def check_examples(session: TrainSession, data: Dataset, batch_size: int, sample_weight: Any = None) -> None:
    """Check what needs no reading of files: the values and labels of arrays, the labels of loaders, and the weights."""
    network = session.network
    if isinstance(data, Arrays):
        network.inputs.check_shapes([array.shape for array in data.x], data.axes)
        shapes = data.shapes(batch_size)
        _check_values(network, data)
        y, place = data.y, place_in_y
    elif isinstance(data, Loader | Labelled):
        _require_labels(data)
        first = np.arange(1)
        example = network.inputs.arrange(data.fitted_to(first).take(first)[0])
        shapes = tuple((batch_size, *array.shape[1:]) for array in example)
        y, place = (data.labels, data.place) if isinstance(data, Loader) else (data.y, place_in_y)
    else:
        return
    outputs = network.at(shapes)[1]
    _check_labels(session, as_tuple(y), outputs, place, data.metadata.get("classes"))
    if sample_weight is not None:
        objective, rows = session.specs.objective, slice(batch_size)
        labels = objective.labels(label_rows(as_tuple(y), rows), outputs)
        objective.weights(labels, outputs, label_rows(sample_weight, rows), None)


def _require_labels(data: Dataset) -> None:
    if isinstance(data, Loader) and data.labels is None and not (data.text_model and data.text_model.is_decoder):
        raise ValueError(f"y: found no labels in {data.source}. Say where they are with the loader's label option.")


def check_batches(session: TrainSession, batches: Indexed) -> None:
    """For batches that are padded or carry a state: check all, or a loader's labels and its shortest and longest example."""
    data = batches.dataset
    _require_labels(data)
    groups = batches.rows()
    has_other_lists = isinstance(batches, Bucketed) and any(shapes is not None for shapes in batches.shapes[1:])
    if not (isinstance(data, Arrays | Labelled) or has_other_lists):
        ends = [0] if data.lengths is None else [np.argmin(data.lengths), np.argmax(data.lengths)]
        groups = [np.array([row]) for row in ends]
    batches = dataclasses.replace(batches, dataset=data.fitted_to(groups[0]))
    for rows in groups:
        try:
            batch = session.check_with_metrics(*batches.batch(rows))
        except ValueError as error:
            raise blamed(session, batches, rows) or error from None
    if data.text_model:
        check_tokens(session, data)
    if isinstance(data, Loader) and data.labels is not None:
        outputs = session.network.at(tuple(array.shape for array in batch.inputs))[1]
        check_loader_labels(session, data, outputs)


def check_tokens(session: TrainSession, data: Dataset) -> None:
    """Refuse a token that the model's table lacks, as one that was added to its tokenizer."""
    inputs, name = session.network.inputs, data.text_model.ids.name
    rows = inputs.table_rows(name)
    for start in range(0, len(data), _TEXTS_AT_ONCE):
        x, _ = data.take(np.arange(start, min(start + _TEXTS_AT_ONCE, len(data))))
        for index, ids in enumerate(x[name], start):
            if rows is not None and ids.max() >= rows:
                place = data.place(index) if isinstance(data, Loader) else f"example {index + 1}"
                raise ValueError(f"{place}: the tokenizer gives the id {ids.max()}, but the model has {rows} tokens")


def check_loader_labels(session: TrainSession, data: Loader | Labelled, outputs: Sequence[TensorType]) -> None:
    y, place = (data.labels, data.place) if isinstance(data, Loader) else (session.arrange(data.y), place_in_y)
    _check_labels(session, as_tuple(y), outputs, place, data.metadata.get("classes"))


def blamed(session: TrainSession, batches: Indexed, rows: np.ndarray) -> ValueError | None:
    """The fault of the first of `rows` that has one on its own."""
    for row in np.sort(rows):
        try:
            session.check_with_metrics(*batches.batch(np.array([row])))
        except ValueError as error:
            place = batches.dataset.place(row) if isinstance(batches.dataset, Loader) else f"example {row + 1}"
            return type(error)(f"{str(error).rstrip('.')}. See {place}.")
    return None


def _check_values(network: Network, data: Arrays) -> None:
    in_full = [holds_ids or array.dtype.kind != "f" for holds_ids, array in zip(network.inputs.hold_ids, data.x)]
    if not any(in_full):
        network.inputs.convert(data.take(slice(1))[0])
        return
    widest = max(array.size // len(data) for array, whole in zip(data.x, in_full) if whole)
    rows = max(1, _CHECKED_AT_ONCE // max(widest, 1))
    first = data.take(slice(1))[0]
    for start in range(0, len(data), rows):
        block = data.take(slice(start, start + rows))[0]
        network.inputs.convert([array if whole else one for whole, array, one in zip(in_full, block, first)])


def _check_labels(
    session: TrainSession,
    y: tuple[np.ndarray, ...],
    outputs: Sequence[TensorType],
    place: Callable[[int], str],
    classes: list[str] | None,
) -> None:
    def fault(start: int, stop: int) -> ValueError | None:
        labels = tuple(array[start:stop] for array in y)
        kinds = [kind._replace(shape=(len(labels[0]), *kind.shape[1:])) for kind in outputs]
        try:
            session.check_measured(session.specs.objective.labels(labels, kinds), kinds)
        except ValueError as error:
            return error
        return None

    widest = max(1, *(array[0].size for array in y), *(int(np.prod(kind.shape[1:])) for kind in outputs))
    rows, count = max(1, _CHECKED_AT_ONCE // widest), len(y[0])
    for start in range(0, count, rows):
        stop = min(start + rows, count)
        if not (error := fault(start, stop)):
            continue
        # If both the first and the last example fail, the fault is general, such as a wrong shape.
        if fault(0, 1) and fault(count - 1, count) and not classes:
            raise error
        # Bisect for the first example that fails.
        while stop - start > 1:
            middle = (start + stop) // 2
            start, stop = (start, middle) if fault(start, middle) else (middle, stop)
        reason = str(fault(start, stop) or error).rstrip(".")
        are_numbered = classes and y[0].dtype.kind in "iu" and 0 <= np.min(y[0]) <= np.max(y[0]) < len(classes)
        if classes and are_numbered and len(classes) > 2:
            # Names are numbered in sorted order, so a stray one pushes the last out of range.
            raise ValueError(
                f"{reason}, as the data has {len(classes)} classes. {rarest_class(y[0], classes, place)}"
            ) from error
        raise ValueError(f"{reason}. See {place(start)}.") from error
