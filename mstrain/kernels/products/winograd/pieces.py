"""A filter, cut into pieces of three taps along each axis that has more than one."""

import itertools
import math
from typing import NamedTuple

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Flag, Index
from mstrain.kernels.parts.axes import Axes
from mstrain.kernels.sizes import ceil_div


class PieceTap(NamedTuple):
    """A tap's distance in the filter from its piece's first, and unless it always does, whether it belongs to the piece."""

    offset: int
    is_own: Flag | None


class FilterPieces(NamedTuple):
    """The pieces of a `window` [planes, lines, cells]. What each meets counts as further input channels.

    The last along an axis ends with the window, so it may overlap the one before, which keeps the taps that they share.

    Attributes:
        reversed: Lines and cells meet the taps from the last to the first, as in an input's gradient.
    """

    window: tuple[int, int, int]
    reversed: bool

    @classmethod
    def of(cls, axes: Axes) -> "FilterPieces":
        return cls((axes.z.window, axes.y.window, axes.x.window), axes.y.transposed or axes.x.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        """The lines and cells of one."""
        return min(self.window[1], 3), min(self.window[2], 3)

    @property
    def grid(self) -> tuple[int, int, int]:
        """How many there are along each axis."""
        return self.window[0], ceil_div(self.window[1], 3), ceil_div(self.window[2], 3)

    @property
    def total(self) -> int:
        return math.prod(self.grid)

    def _place(self, piece: Index) -> tuple[Index, Index, Index]:
        _, lines, cells = self.grid
        return piece // (lines * cells), piece // cells % lines if lines > 1 else 0, piece % cells if cells > 1 else 0

    def start(self, c: Code, piece: Index) -> tuple[Index, Index, Index]:
        """Return the plane, line and cell of the window at which a piece starts."""
        plane, *place = self._place(piece)
        line, cell = (c.minimum(3 * i, size - 3) if size > 3 else 0 for i, size in zip(place, self.window[1:]))
        return plane, line, cell

    def first_tap(self, c: Code, piece: Index) -> Index:
        """Return the number in the filter of the tap that meets a piece's start."""
        (plane, line, cell), (_, lines, cells) = self.start(c, piece), self.window
        inside = line * cells + cell
        return plane * (lines * cells) + (lines * cells - 1 - inside if self.reversed else inside)

    def taps(self, c: Code, piece: Index) -> list[PieceTap]:
        """Return a piece's taps, line by line in the order of the cells that they meet."""
        taps = []
        for position in itertools.product(*map(range, self.shape)):
            is_own = None
            for i, tap, size, count in zip(self._place(piece)[1:], position, self.window[1:], self.grid[1:]):
                if size > 3 and tap < 3 * count - size:
                    is_earlier = c.int(i) < count - 1
                    is_own = is_earlier if is_own is None else is_own & is_earlier
            offset = position[0] * self.window[2] + position[1]
            taps.append(PieceTap(-offset if self.reversed else offset, is_own))
        return taps
