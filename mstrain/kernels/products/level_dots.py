"""One row times the transpose of a matrix of integer levels, as generating a token needs.

No weight is formed. Within a block, the products of the row and the levels are summed first, and scaled once:

    sum(x * ((levels - zero_point) * scale + offset)) = scale * (sum(x * levels) - zero_point * sum(x)) + offset * sum(x)

Levels that share bytes stay in the lane that loads them, and the row is put into that order once for each task.
"""

import functools
import operator

import numpy as np

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Pointer, Variable
from mstrain.kernels.codegen.vectors import IntVector, Vector
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.decoding import Dequantizer, load_fields, spread
from mstrain.kernels.sizes import ceil_div, round_up

_AHEAD, _LINE = 8192, 64  # bytes


def prefetch_rows(c: Code, rows: Pointer, elements: int, step: Index, steps: int) -> None:
    """In each of the `steps` over rows that lie side by side, ask for a share of as many `elements` further on."""
    size = elements * rows.dtype.itemsize
    share = ceil_div(size, steps)
    start = rows.plus_bytes(step * share + max(_AHEAD, size))
    for line in range(0, share, _LINE):
        c.prefetch(start.plus_bytes(line))


def _per_lane(matrix: Dequantizer) -> int:
    """How many neighbouring levels a lane loads at once."""
    return {0: 1, 4: 8}.get(matrix.bits, 2)


def suits_level_dots(width: int, matrix: Dequantizer) -> bool:
    """Tell whether all the levels that a lane gets in one step have the same parameters."""
    if not matrix.parameters or len(matrix.shape) != 2 or matrix.columns % (2 * width) or matrix.bits == 2:
        return False
    if all(shape[-1] == 1 for _, shape in matrix.parameters):
        return True
    block = matrix.blocks[-1]
    return block.bit_count() == 1 and block >= (_per_lane(matrix) if matrix.bits else 2 * width)


class LevelDots:
    """The dot products of one row with a few neighbouring rows of a matrix that `suits_level_dots`."""

    def __init__(self, k: Kernel, matrix: Dequantizer, most_columns: int) -> None:
        width = k.target.width
        self._matrix, self._block = matrix, matrix.blocks[-1]
        self._vectors = max(2, _per_lane(matrix))
        self._span = self._vectors * width
        self._steps = ceil_div(matrix.columns, self._span)
        self._entries = ceil_div(matrix.columns, self._block)
        self._pitch = round_up(self._entries, width)
        # For each step, the vectors of the row and their sum. Last comes the sum of all steps.
        self._row = k.local(self._steps * (self._vectors + 1) + 1, width)
        # The parameters that change along a row are widened to float32 a vector at a time.
        self._staged = [k.local(most_columns, self._pitch) if shape[-1] > 1 else None for _, shape in matrix.parameters]

    def _row_vector(self, c: Code, step: Index, number: int) -> Pointer:
        return c[self._row] + (step * (self._vectors + 1) + number) * c.width

    def take_row(self, c: Code, x: Pointer) -> None:
        """Copy the row in the order in which the levels come. Each task starts with this."""
        whole = Variable(c.vector(0.0))
        for start, count in c.blocks(self._matrix.columns, self._span):
            places = range(0, self._span, c.width)
            vectors = [c.load(x + (start + place)) if place < count else c.vector(0.0) for place in places]
            for _ in range(_per_lane(self._matrix).bit_length() - 1):
                pairs = list(zip(vectors[::2], vectors[1::2]))
                vectors = [c.shuffle(a, b, range(parity, 2 * c.width, 2)) for parity in (0, 1) for a, b in pairs]
            total = functools.reduce(operator.add, vectors)
            whole.value += total
            if self._matrix.bits == 4:
                vectors[:-1] = [vector * 16.0**-number for number, vector in enumerate(vectors[:-1])]
            for number, vector in enumerate([*vectors, total]):
                c.store(self._row_vector(c, start // self._span, number), vector)
        c.store(self._row_vector(c, self._steps, 0), whole.value)

    def multiply(self, c: Code, first: Index, columns: int) -> list[Vector]:
        """Return a vector for each of `columns` results from `first` on, whose lanes add up to it."""
        matrix = self._matrix
        constants = [[self._stage(c, part, first, j) for part in range(3)] for j in range(columns)]
        totals, rows = [Variable(c.vector(0.0)) for _ in range(columns)], c[matrix.values] + first * matrix.pitch
        shift = 8.0 if matrix.bits == 4 and rows.dtype.kind == "i" else 0.0
        for start, count in c.blocks(matrix.columns, self._span):
            step = start // self._span
            prefetch_rows(c, rows, columns * matrix.pitch, step, self._steps)
            *inputs, row_sum = (c.load(self._row_vector(c, step, number)) for number in range(self._vectors + 1))
            for j, total in enumerate(totals):
                scale, zero_point, offset = (
                    self._parameter(c, staged, j, start, count) if staged else constant
                    for staged, constant in zip(self._staged, constants[j])
                )
                part = row_sum * (-shift - zero_point)
                for levels, x in zip(self._levels(c, rows + j * matrix.pitch, step, count), inputs):
                    part = c.fma(levels, x, part)
                total.value = c.fma(part, scale, total.value)
                if self._staged[2]:
                    total.value = c.fma(row_sum, offset, total.value)
        if self._staged[2]:
            return [total.value for total in totals]
        whole = c.load(self._row_vector(c, self._steps, 0))
        return [c.fma(whole, offset, total.value) for total, (_, _, offset) in zip(totals, constants)]

    def _stage(self, c: Code, part: int, first: Index, column: int) -> Vector:
        """Stage a row of a parameter, or return its one value."""
        matrix, staged = self._matrix, self._staged[part]
        entries = matrix.entries(c, *matrix.parameters[part], first + column)
        if not staged:
            return c.broadcast(entries)
        for start in range(0, self._entries, c.width):
            lanes = min(c.width, self._entries - start)
            c.prefetch((entries + start).plus_bytes(_AHEAD // 8))
            vector = c.load(entries + start, lanes)
            if group := matrix.encoding.group:
                vector *= spread(c, entries + matrix.encoding.first_factor, group, start, lanes)
            c.store(c[staged] + (column * self._pitch + start), vector)
        return c.vector(0.0)

    def _parameter(self, c: Code, staged: Buffer, column: int, start: Index, count: int) -> Vector:
        """Give each lane of a step the entry of its block."""
        address = c[staged] + (column * self._pitch + start // self._block)
        if count <= self._block:
            return c.broadcast(address)
        entries = c.load(address, ceil_div(count, self._block))
        return c.shuffle(entries, entries, [lane * self._vectors // self._block for lane in range(c.width)])

    def _levels(self, c: Code, row: Pointer, step: Index, count: int) -> list[Vector]:
        if not self._matrix.bits:
            start = row + step * self._span
            return [c.load(start), c.load(start + c.width)]
        if self._matrix.bits == 4:
            # Flipping its sign bit adds 8 to a level. A field is not shifted down, since the row is scaled instead.
            words = c.load_ints(row.view(np.uint32) + step * c.width, count // 8)
            words = words ^ 0x88888888 if row.dtype.kind == "i" else words
            fields = [*(words & (15 << 4 * number) for number in range(7)), words >> 28]
            return [field.view(np.int32).to_floats() for field in fields]
        bits, at = self._matrix.encoding.planes[1]
        lows = _halves(c.load_ints(row + step * c.width), 4, row)
        tops = _halves(load_fields(c, row + at.start, step * c.width, 2 * bits, c.width), bits, row)
        return [((low & 15) | (top << 4)).to_floats() for low, top in zip(lows, tops)]


def _halves(pairs: IntVector, bits: int, source: Pointer) -> tuple[IntVector, IntVector]:
    """Split integers of twice `bits` bits into their low and high fields, which are signed if the source is."""
    low = pairs << (32 - bits) >> (32 - bits) if source.dtype.kind == "i" else pairs & (2**bits - 1)
    return low, pairs >> bits
