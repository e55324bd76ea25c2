"""Fetching the next unit's memory a little at a time, while the arithmetic on this unit runs."""

from collections.abc import Iterable
from typing import NamedTuple

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Pointer, Variable
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.target import LINE

_FEW_LINES, _MOST_LINES = 4, 16


class Stretch(NamedTuple):
    """Consecutive floats of a buffer."""

    buffer: Buffer
    start: Index
    floats: int


class Lookahead:
    """Prefetches stretches in the course of about `tiles` tiles of `turns` turns each.

    A unit is first copied or transformed and then multiplied, so by itself it would use memory and arithmetic in turns.
    A few lines are asked for ahead of each tile; many would stall it, so they are spread over its turns.
    """

    def __init__(self, c: Code, stretches: Iterable[Stretch] = (), tiles: int = 1, turns: int = 1) -> None:
        self.c = c
        self._by_tile: list[tuple[Variable[Pointer], int]] = []
        self._by_turn: list[tuple[Variable[Pointer], int, bool]] = []
        for buffer, start, floats in {stretch.buffer: stretch for stretch in stretches}.values():
            cursor, share = Variable(c[buffer] + start), ceil_div(floats, max(1, tiles))
            if share > _FEW_LINES * LINE and turns > 1:
                self._by_turn.append((cursor, min(ceil_div(share, turns), 4 * LINE), True))
            else:
                self._by_tile.append((cursor, min(ceil_div(share, LINE), _MOST_LINES)))

    def follow(self, start: Pointer, stride: int) -> "Lookahead":
        """Also fetch one line in each turn, `stride` floats apart."""
        self._by_turn.append((Variable(start), stride, False))
        return self

    def tile(self) -> None:
        """Ask for a tile's share."""
        for cursor, lines in self._by_tile:
            self._advance(cursor, range(0, lines * LINE, LINE), lines * LINE)

    def turns(self, count: int) -> None:
        """Ask for the share of `count` turns."""
        for cursor, stride, is_dense in self._by_turn:
            self._advance(cursor, range(0, count * stride, LINE if is_dense else stride), count * stride)

    def _advance(self, cursor: Variable[Pointer], offsets: range, floats: int) -> None:
        address = cursor.value
        for offset in offsets:
            self.c.prefetch(address + offset)
        cursor.value = address + floats
