"""Predicting for any number of examples, batch by batch."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.data.batches import Indexed, Stream
from mstrain.data.dataset import Dataset
from mstrain.graph import fits
from mstrain.session.fitting.feeding import DEFAULT_BATCH_SIZE, default_batch_size, is_stream
from mstrain.session.network.core import Network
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
    inputs = network.inputs
    if isinstance(x, Dataset):
        batches = Indexed(x.bind(network.graph.inputs, metadata), batch_size or default_batch_size(network))
        yield from (inputs.arrange(batch.x) for batch in batches.epoch())
    elif is_stream(x) and (
        not isinstance(x, list | tuple) or all(isinstance(item, tuple) and hasattr(item[0], "shape") for item in x)
    ):
        if batch_size is not None:
            raise ValueError(
                "batch_size: x is a stream, which keeps its own batches. Pass arrays, or leave batch_size out."
            )
        yield from map(inputs.arrange, Stream(x).inputs(inputs.names))
    else:
        arrays = inputs.arrange(x)
        shapes = [array.shape for array in arrays]
        inputs.check_shapes(shapes)
        count = shapes[0][0] if shapes and shapes[0] else 1
        if not count:
            return
        as_declared = all(fits(spec.shape, shape) for spec, shape in zip(inputs.specs, shapes))
        # Splitting is right only where examples are known not to affect each other.
        if count <= (batch_size or DEFAULT_BATCH_SIZE) or not network.any_batch:
            if as_declared and batch_size is not None and count > batch_size:
                raise ValueError(
                    "batch_size: the rows of x are not independent examples of this model, so x cannot be split"
                )
            yield arrays
            return
        network.require_one_count(shapes)
        size, batched = batch_size or DEFAULT_BATCH_SIZE, network.batched_inputs
        for start in range(0, count, size):
            yield tuple(
                array[start : start + size] if is_batched else array for array, is_batched in zip(arrays, batched)
            )
