"""Predicting for any number of examples, batch by batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data.batches import Arrays
from mstrain.data.buckets import Bucketed, batches_of
from mstrain.data.dataset import Dataset
from mstrain.data.preprocessing import Preprocessor, Rows, records_preprocessing
from mstrain.data.text.loader import Texts, are_texts
from mstrain.graph import fits
from mstrain.session.fitting.feeding import (
    DEFAULT_BATCH_SIZE,
    bound,
    default_batch_size,
    example_axes,
    is_stream,
    refuse_time_major,
    stream_of,
    takes_texts,
    tokenized,
)
from mstrain.session.network.core import Network
from mstrain.session.network.inputs import batch_axes
from mstrain.session.objectives.label_forms import without_axis


def predict(network: Network, x: Any, batch_size: int | None, metadata: Mapping[str, Any]) -> tuple[Any, ...]:
    """The outputs for all of `x`, in its order."""
    if batch_size is not None:
        checks.integer("batch_size", batch_size, minimum=1)
    if _is_ready(network, x, metadata) and x.ndim and 0 < len(x) <= (batch_size or DEFAULT_BATCH_SIZE):
        return network.run_as_file((x,))
    batches, order = unlabelled_batches(network, x, batch_size, metadata)
    parts = [predict_batch(network, batch) for batch in batches]
    if not parts:
        raise ValueError("x: expected at least one example, got none")
    outputs = parts[0] if len(parts) == 1 else tuple(map(_joined, zip(*parts), network.batch_axes))
    if order is None:
        return outputs
    return tuple(_reordered(output, axis, np.argsort(order)) for output, axis in zip(outputs, network.batch_axes))


def predict_as_one_batch(network: Network, x: Any, metadata: Mapping[str, Any]) -> tuple[Any, ...]:
    if _is_ready(network, x, metadata):
        return network.run_as_file((x,))
    return predict_batch(network, Preprocessor(network.inputs.specs, metadata).batch_inputs(x))


def _is_ready(network: Network, x: Any, metadata: Mapping[str, Any]) -> bool:
    return network.inputs.is_plain(x) and not records_preprocessing(metadata)


def predict_batch(network: Network, x: Any) -> tuple[Any, ...]:
    """The outputs for one batch. If it is padded, one with a dynamic axis is a list of each example's own part."""
    if not network.needs_padding(x):
        return network.run_as_file(network.inputs.arrange(x))
    refuse_time_major(network, "x")
    arrays, extents = network.padder.pad(x)
    for name, extent, axis in zip(network.graph.outputs, extents, network.batch_axes):
        if extent is None and axis is not None:
            raise ValueError(
                f"x: the output {name!r} has no row for each example, so its padding cannot be cut off. "
                "Call the model on each example, or load it with other outputs."
            )
    return tuple(
        extent.examples(output) if extent and extent.axes else output
        for output, extent in zip(network.run_as_file(arrays), extents)
    )


def _joined(pieces: tuple[Any, ...], axis: int | None) -> Any:
    """One output over all batches. `axis` is None for an output that has no examples."""
    if axis is None:
        return pieces[0]
    if any(isinstance(piece, list) for piece in pieces):
        return [
            each for piece in pieces for each in (piece if isinstance(piece, list) else np.moveaxis(piece, axis, 0))
        ]
    for piece in pieces:
        if not piece.ndim or without_axis(piece.shape, axis) != without_axis(pieces[0].shape, axis):
            raise ValueError(
                f"x: its batches give outputs of shapes {pieces[0].shape} and {piece.shape}, which make no one array. "
                "Call the model on each batch, or pass a list of the examples."
            )
    return np.concatenate(pieces, axis)


def _reordered(output: Any, axis: int | None, order: np.ndarray) -> Any:
    if isinstance(output, list):
        return [output[index] for index in order]
    return output if axis is None else output.take(order, axis)


def unlabelled_batches(
    network: Network, x: Any, batch_size: int | None, metadata: Mapping[str, Any], *, most: int | None = None
) -> tuple[Iterator[Any], np.ndarray | None]:
    """The batches, and the positions in `x` of their examples if these are grouped by length.

    Args:
        most: Take a seeded draw of up to so many examples, if `x` has them by position.
    """
    if takes_texts(network) and are_texts(x):
        x = Texts(x)
    if isinstance(x, Dataset):
        x = tokenized(network, x.unlabelled() if isinstance(x, Texts) and not x.has_answers else x)
    preprocessor = Preprocessor(network.inputs.specs, metadata, x)
    if not isinstance(x, Dataset) and _is_stream(preprocessor.data):
        if batch_size is not None:
            raise ValueError(
                "batch_size: x is a stream, which keeps its own batches. Pass arrays, or leave batch_size out."
            )
        return _noting_shapes(network, map(preprocessor.batch_inputs, stream_of(network, preprocessor).inputs())), None
    x = bound(network, x, metadata) if isinstance(x, Dataset) else preprocessor.examples(preprocessor.data)
    if network.needs_padding(x):
        x = Arrays(network.padder.arrange(x), axes=example_axes(network))
    if not isinstance(x, Dataset):
        return split_into_batches(network, network.inputs.arrange(x), batch_size, most), None
    if not len(x):
        return iter(()), None
    batches = batches_of(x, batch_size or default_batch_size(network), subset=_drawn(len(x), most))
    order = np.concatenate(batches.rows()) if isinstance(batches, Bucketed) else None
    return (batch.x for batch in batches.epoch()), order


def _noting_shapes(network: Network, batches: Iterator[Any]) -> Iterator[Any]:
    for x in batches:
        arrays = network.padder.arrange(x) if network.needs_padding(x) else network.inputs.arrange(x)
        network.shape_hint.note("predict", tuple([array.shape for array in arrays]))
        yield arrays


def _is_stream(x: Any) -> bool:
    """Stricter than `is_stream`: without labels, nested lists may be one array, or one array for each input."""

    def is_batch(item: Any) -> bool:
        if isinstance(item, tuple):
            return hasattr(item[0], "shape") or isinstance(item[0], Mapping | Rows)
        return isinstance(item, Mapping)

    return is_stream(x) and (not isinstance(x, list | tuple) or all(map(is_batch, x)))


def _drawn(count: int, most: int | None) -> np.ndarray | None:
    return None if most is None else np.random.default_rng(0).choice(count, min(count, most), replace=False)


def split_into_batches(
    network: Network, arrays: tuple[np.ndarray, ...], batch_size: int | None, most: int | None = None
) -> Iterator[tuple[np.ndarray, ...]]:
    shapes, size = [array.shape for array in arrays], batch_size or DEFAULT_BATCH_SIZE
    as_declared = all(fits(spec.shape, shape) for spec, shape in zip(network.inputs.specs, shapes))
    if not as_declared:
        network.inputs.check_shapes(shapes, example_axes(network))
    if not arrays or not shapes[0]:
        yield arrays
    elif not shapes[0][0]:
        return
    # Splitting is right only where examples are known not to affect each other.
    elif shapes[0][0] <= size or not network.any_batch:
        if as_declared and batch_size is not None and shapes[0][0] > batch_size:
            raise ValueError(
                "batch_size: the rows of x are not independent examples of this model, so x cannot be split"
            )
        yield arrays
    else:
        network.require_one_count(shapes)
        examples = Arrays(arrays, axes=batch_axes(network.any_batch))
        rows = _drawn(len(examples), most)
        for start in range(0, len(examples if rows is None else rows), size):
            span = slice(start, start + size)
            yield examples.take(span if rows is None else rows[span])[0]
