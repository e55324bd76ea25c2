"""Laying out buffers, whose lifetimes are known, in one workspace."""

from collections.abc import Iterable

import numpy as np

from mstrain.kernels.runtime.program import ARGUMENT_BYTES, aligned

_SKEW = 384  # keeps large buffers of round sizes from meeting in the same cache sets
_TOLERATED_WASTE = 1.05


class Arena:
    """Notes when each buffer is taken and freed. Buffers are known by their numbers until `lay_out` places them."""

    def __init__(self) -> None:
        self._buffers: list[list[int]] = []  # size, first moment, last moment

    def take(self, size: int) -> int:
        self._buffers.append([aligned(max(size, 1)) + (_SKEW if size >= 4096 else 0), len(self._buffers), 2**62])
        return len(self._buffers) - 1

    def free(self, number: int) -> None:
        self._buffers[number][2] = len(self._buffers) - 1

    def lay_out(self) -> tuple[list[int], int]:
        """Return each buffer's offset, and the bytes that all need.

        In the order of time, activations pile up and come off like a stack, so what is reused is still cached. Largest
        first leaves fewer holes, and is chosen where that saves much.
        """
        by_size = sorted(range(len(self._buffers)), key=lambda number: -self._buffers[number][0])
        stacked, packed = self._first_fit(range(len(self._buffers))), self._first_fit(by_size)
        return stacked if stacked[1] <= _TOLERATED_WASTE * packed[1] else packed

    def _first_fit(self, order: Iterable[int]) -> tuple[list[int], int]:
        sizes, firsts, lasts = np.array(self._buffers, np.int64).reshape(-1, 3).T
        offsets = np.zeros(len(sizes), np.int64)
        for number in order:
            meets = np.flatnonzero((offsets > 0) & (firsts <= lasts[number]) & (lasts >= firsts[number]))
            meets = meets[offsets[meets].argsort()]
            starts = np.maximum.accumulate(np.append(ARGUMENT_BYTES, offsets[meets] + sizes[meets]))
            offsets[number] = starts[np.append(offsets[meets] - starts[:-1] >= sizes[number], True).argmax()]
        return offsets.tolist(), int((offsets + sizes).max(initial=ARGUMENT_BYTES))
