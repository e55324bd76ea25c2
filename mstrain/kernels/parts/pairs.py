"""Operands of products in bfloat16.

A CPU's dot product takes two bfloat16 numbers from each 32-bit word, and adds both products to one float. So an operand
whose reduction is paired off into words looks like a float32 operand of half the length, and is cut, staged and
multiplied by the same code.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mstrain.kernels.codegen.code import BFLOAT16, Code, Vector
from mstrain.kernels.codegen.ir import FLOAT32, Index, Pointer
from mstrain.kernels.parts.chain import Read, SourceReader
from mstrain.kernels.parts.prefetching import MemoryRange
from mstrain.kernels.parts.tile import Dot
from mstrain.kernels.target import Target

# With less, rounding and staging the operands takes longer than the products save.
_LEAST_DEPTH, _LEAST_ROWS, _LEAST_PRODUCTS_PER_ELEMENT = 16, 32, 10


def dot_of(paired: bool) -> Dot:
    return Code.dot_pairs if paired else Code.fma


def suits_channel_pairs(target: Target, rows: int, depth: int) -> bool:
    """Tell whether a product that sums over `depth` channels should run in bfloat16."""
    return target.uses_bfloat16 and depth % 2 == 0 and depth >= _LEAST_DEPTH and rows >= _LEAST_ROWS


def suits_row_pairs(target: Target, examples: int, depth: int, columns: int) -> bool:
    """Tell whether a weight's gradient [depth, columns], a sum over rows or images, should run in bfloat16."""
    has_reuse = depth * columns >= _LEAST_PRODUCTS_PER_ELEMENT * (depth + columns)
    return target.uses_bfloat16 and examples % 2 == 0 and has_reuse


class ChannelPairs(SourceReader):
    """A source whose words each hold two neighbouring channels. One that is stored in bfloat16 is read where it lies."""

    def __init__(self, source: SourceReader) -> None:
        self.source, self.chain, self.channels = source, source.chain, source.channels // 2
        self.shape = (*source.shape[:-1], self.channels)
        self.buffer = replace(source.buffer, dtype=FLOAT32)
        self.is_plain = source.buffer.dtype == BFLOAT16 and not source.chain.steps

    def memory_ranges(self, row: Index, rows: int) -> list[MemoryRange]:
        return self.source.memory_ranges(row, rows)

    def copy(self, c: Code, row: Index, count: Index, destination: Pointer, pitch: int) -> None:
        self.source.copy(c, row, count, destination.view(BFLOAT16), 2 * pitch)


class RowPairs(SourceReader):
    """A source whose words each hold one channel of two rows.

    The rows of a matrix pair with their neighbours. Images pair with those of the batch's second half, which keeps
    their windows whole.
    """

    def __init__(self, source: SourceReader, *, of_images: bool) -> None:
        self.source, self.chain, self.buffer, self.channels = source, source.chain, source.buffer, source.channels
        self.is_plain = False
        half = math.prod(source.shape[:-1]) // 2
        self.shape = (source.shape[0] // 2, *source.shape[1:]) if of_images else (half, self.channels)
        self._step, self._distance = (1, half) if of_images else (2, 1)

    @contextlib.contextmanager
    def column(self, c: Code, channel: Index, lanes: int) -> Iterator[Read]:
        def read(row: Index, rows: Sequence[int]) -> list[Vector]:
            offsets = [offset * self._step + shift for offset in rows for shift in (0, self._distance)]
            values = read_floats(row * self._step, offsets)
            return list(map(c.pair, values[::2], values[1::2]))

        with self.source.column(c, channel, lanes) as read_floats:
            yield read

    def memory_ranges(self, row: Index, rows: int) -> list[MemoryRange]:
        ranges = self.source.memory_ranges(row * self._step, rows * self._step)
        if self._step == 1:
            ranges += [memory._replace(half=1) for memory in self.source.memory_ranges(row + self._distance, rows)]
        return ranges


def pair_rows(c: Code, source: Pointer, rows: int, length: int, destination: Pointer) -> None:
    """Pair off neighbouring rows of `length` floats, which fill whole vectors. `destination` may be `source`."""
    with c.loop(rows // 2) as row, c.loop(0, length, c.width) as start:
        first = source + (row * (2 * length) + start)
        c.store(destination + (row * length + start), c.pair(c.load(first), c.load(first + length)))
