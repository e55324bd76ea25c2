"""Holding the labels of a padded batch against each example's own part of an output."""

from dataclasses import replace

import numpy as np

from mstrain.data.ragged import Ragged
from mstrain.graph.windows import Ints
from mstrain.session.network.padding import Extent
from mstrain.session.objectives.label_forms import without_axis


def require_lengths(place: str, values: Ragged, lengths: np.ndarray, whose: str) -> None:
    """Refuse `values` unless each column of the (examples, axes) `lengths` is their size on some axis."""
    own = values.shapes if values.shapes.size else np.ones((len(values), 1), np.int64)
    for expected in lengths.T:
        differs = own != expected[:, None]
        wrong = differs[:, differs.sum(0).argmin()]
        if wrong.any():
            index = wrong.argmax()
            raise ValueError(
                f"{place}: expected the length {expected[index]} that {whose} for the example, "
                f"got shape {values.examples[index].shape}"
            )


def padded_like(y: Ragged, extent: Extent) -> np.ndarray:
    """A label for each position of the output. Those at padding repeat a real one, so that any loss takes them."""
    lengths = extent.sizes[:, extent.axes]
    require_lengths("y", y, lengths, "the output has")
    # An example with too many labels, in another batch, must not make this one fail too.
    shape = list(y.padded_shape)
    for axis in np.flatnonzero((y.shapes != y.padded_shape).any(0)):
        sizes = [extent.shape[at] for at, own in zip(extent.axes, lengths.T) if (own == y.shapes[:, axis]).all()]
        if sizes and shape[axis] not in sizes:
            shape[axis] = sizes[0]
    return np.asarray(replace(y, padded_shape=tuple(shape), fill=None))


def real_positions(extent: Extent, shape: Ints) -> np.ndarray | None:
    """Weights that are 0 at padding, for losses of the output's shape or of that without one axis. Else None."""
    mask = extent.mask()
    if shape == extent.shape:
        return np.broadcast_to(mask, shape)
    for axis in reversed(range(1, mask.ndim)):
        if axis not in extent.axes and without_axis(extent.shape, axis) == shape:
            return np.broadcast_to(mask.squeeze(axis), shape)
    return None
