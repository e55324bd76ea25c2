"""Cutting windows out of a table's rows, in the shape that a model has for them."""

import itertools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from mstrain.data.lazy_rows import LazyRows
from mstrain.data.rows import RowFormat
from mstrain.data.timeline import Timeline
from mstrain.graph.enums import Layout


class WindowShape(NamedTuple):
    """The shape of one window, and whether each column's values come together in it rather than each row's."""

    shape: tuple[int, ...]
    channels_first: bool

    @property
    def layout(self) -> str:
        return (Layout.CHANNELS_FIRST if self.channels_first else Layout.CHANNELS_LAST).value


def arrangements(declared: tuple[int | None, ...], steps: int, channels: int) -> list[WindowShape]:
    """The ways in which `steps` rows of `channels` values fill a `declared` shape, in which None is any size."""
    found = []
    for channels_first in (False, True):
        sizes = [size for size in ((channels, steps) if channels_first else (steps, channels)) if size != 1]
        # A dynamic axis of a model that takes one channel is time.
        for filling in (sizes, [steps * channels]):
            for axes in itertools.combinations(range(len(declared)), len(filling)):
                shape = tuple(dict(zip(axes, filling)).get(axis, 1) for axis in range(len(declared)))
                is_flattened = len(filling) < len(sizes)
                if all(own == size or (own is None and not is_flattened) for own, size in zip(declared, shape)):
                    is_first = channels_first if len(sizes) == 2 else len(shape) > 1 and shape[-1] > 1 == channels
                    found.append(WindowShape(shape, is_first))
    return list(dict.fromkeys(found))


@dataclass(frozen=True, eq=False)
class Cuts(LazyRows):
    """For each window, some rows of `values`.

    Attributes:
        starts: The position of each window's first row on the `timeline`.
        steps: The rows to take, counted from there.
        form: What scales the rows. Labels have none.
    """

    values: np.ndarray
    timeline: Timeline
    starts: np.ndarray
    steps: np.ndarray
    arrangement: WindowShape
    form: RowFormat | None

    def __len__(self) -> int:
        return len(self.starts)

    def rows(self, indices: np.ndarray) -> np.ndarray:
        positions = self.starts[indices, None] + self.steps
        chosen = self.timeline.rows(positions.ravel())
        # `take` is several times as fast, but would first copy the whole of an array with another order.
        rows = self.values.take(chosen, 0) if self.values.flags.c_contiguous else self.values[chosen]
        windows = (self.form.finish(rows) if self.form else rows).reshape(*positions.shape, -1)
        if self.arrangement.channels_first:
            windows = np.ascontiguousarray(windows.swapaxes(1, 2))
        return windows.reshape(len(windows), *self.arrangement.shape)
