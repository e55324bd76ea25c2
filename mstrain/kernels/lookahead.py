"""Fetching the next unit's memory a little at a time, while the arithmetic on this unit runs."""

from collections.abc import Iterable
from typing import NamedTuple

from mstrain.kernels.code import Buffer, Code
from mstrain.kernels.ir import Index, Variable
from mstrain.kernels.tile import ceil_div

_LINE = 16  # floats
_UNROLLED_LINES, _MOST_LINES = 4, 48  # at each step, of each stretch


class Stretch(NamedTuple):
    """Consecutive floats of a buffer."""

    buffer: Buffer
    start: Index
    floats: int


class Lookahead:
    """Prefetches stretches in the course of about `steps` calls of `step`.

    A unit is first copied or transformed and then multiplied, so by itself it would use memory and arithmetic in turns.
    """

    def __init__(self, c: Code, stretches: Iterable[Stretch], steps: int) -> None:
        self.c = c
        distinct = {stretch.buffer: stretch for stretch in stretches}.values()
        self._cursors = [
            (Variable(c[buffer] + start), min(_MOST_LINES, ceil_div(floats, _LINE * max(1, steps))))
            for buffer, start, floats in distinct
        ]

    def step(self) -> None:
        """Ask for the next few lines of each stretch."""
        for cursor, lines in self._cursors:
            address = cursor.value
            for first, count in self.c.blocks(lines, _UNROLLED_LINES):
                at = address + first * _LINE
                for line in range(count):
                    self.c.prefetch(at + line * _LINE)
            cursor.value = address + lines * _LINE
