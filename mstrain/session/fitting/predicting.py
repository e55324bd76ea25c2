"""Predicting for any number of examples, batch by batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data.batches import Arrays, Indexed
from mstrain.data.dataset import Dataset
from mstrain.data.preprocessing import Preprocessor, Rows
from mstrain.graph import fits
from mstrain.session.fitting.feeding import DEFAULT_BATCH_SIZE, default_batch_size, example_axes, is_stream, stream_of
from mstrain.session.network.core import Network
from mstrain.session.network.inputs import batch_axes
from mstrain.session.objectives.label_forms import without_axis


def predict(network: Network, x: Any, batch_size: int | None, metadata: Mapping[str, Any]) -> tuple[np.ndarray, ...]:
    """The outputs for all of `x`, in its order."""
    if batch_size is not None:
        checks.integer("batch_size", batch_size, minimum=1)
    parts = [network.run(arrays) for arrays in _unlabelled_batches(network, x, batch_size, metadata)]
    if not parts:
        raise ValueError("x: expected at least one example, got none")
    if len(parts) == 1:
        return parts[0]
    return tuple(map(_joined, zip(*parts), network.batch_axes))


def _joined(pieces: tuple[np.ndarray, ...], axis: int | None) -> np.ndarray:
    """One output over all batches. `axis` is None for an output that has no examples."""
    if axis is None:
        return pieces[0]
    for piece in pieces:
        if not piece.ndim or without_axis(piece.shape, axis) != without_axis(pieces[0].shape, axis):
            raise ValueError(
                f"x: its batches give outputs of shapes {pieces[0].shape} and {piece.shape}, which make no one array. "
                "Call the model on each batch."
            )
    return np.concatenate(pieces, axis)


def _unlabelled_batches(
    network: Network, x: Any, batch_size: int | None, metadata: Mapping[str, Any]
) -> Iterator[tuple[np.ndarray, ...]]:
    preprocessor = Preprocessor(network.graph.inputs, metadata, x)
    if not isinstance(x, Dataset) and _is_stream(preprocessor.data):
        if batch_size is not None:
            raise ValueError(
                "batch_size: x is a stream, which keeps its own batches. Pass arrays, or leave batch_size out."
            )
        return (network.inputs.arrange(preprocessor.batch_inputs(x)) for x in stream_of(network, preprocessor).inputs())
    x = x.bind(network.graph.inputs, metadata) if isinstance(x, Dataset) else preprocessor.examples(preprocessor.data)
    if isinstance(x, Dataset):
        batches = Indexed(x, batch_size or default_batch_size(network))
        return (network.inputs.arrange(batch.x) for batch in batches.epoch())
    return _split(network, network.inputs.arrange(x), batch_size)


def _is_stream(x: Any) -> bool:
    """Stricter than `is_stream`: without labels, nested lists may be one array, or one array for each input."""

    def is_batch(item: Any) -> bool:
        if isinstance(item, tuple):
            return hasattr(item[0], "shape") or isinstance(item[0], Mapping | Rows)
        return isinstance(item, Mapping)

    return is_stream(x) and (not isinstance(x, list | tuple) or all(map(is_batch, x)))


def _split(
    network: Network, arrays: tuple[np.ndarray, ...], batch_size: int | None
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
        yield from (examples.take(slice(start, start + size))[0] for start in range(0, len(examples), size))
