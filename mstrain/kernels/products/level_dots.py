"""One row times the transpose of a matrix of integer levels, as generating a token needs.

No weight is formed. Within a block, the products of the row and the levels are summed first, and scaled once:

    sum(x * ((levels - zero_point) * scale + offset)) = scale * (sum(x * levels) - zero_point * sum(x)) + offset * sum(x)

A step takes two vectors of levels. Those that share bytes come as the even and the odd ones, and so does the row.
"""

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


def suits_level_dots(width: int, matrix: Dequantizer) -> bool:
    """Tell whether each lane's two levels always have the same parameters."""
    if not matrix.parameters or len(matrix.shape) != 2 or matrix.columns % (2 * width) or matrix.bits == 2:
        return False
    if all(shape[-1] == 1 for _, shape in matrix.parameters):
        return True
    return matrix.blocks[-1] % (2 if matrix.bits else 2 * width) == 0


class LevelDots:
    """The dot products of one row with a few neighbouring rows of a matrix that `suits_level_dots`."""

    def __init__(self, k: Kernel, matrix: Dequantizer, most_columns: int) -> None:
        self._matrix, self._block = matrix, matrix.blocks[-1]
        self._entries = ceil_div(matrix.columns, self._block)
        self._pitch = round_up(self._entries, k.target.width)
        # The parameters that change along a row are widened to float32 a vector at a time.
        self._staged = [k.local(most_columns, self._pitch) if shape[-1] > 1 else None for _, shape in matrix.parameters]

    def multiply(self, c: Code, x: Pointer, first: Index, columns: int) -> list[Vector]:
        """Return a vector for each of `columns` results from `first` on, whose lanes add up to it."""
        matrix, span = self._matrix, 2 * c.width
        constants = [[self._stage(c, part, first, j) for part in range(3)] for j in range(columns)]
        totals = [Variable(c.vector(0.0)) for _ in range(columns)]
        row_sum, rows = Variable(c.vector(0.0)), c[matrix.values] + first * matrix.pitch
        with c.loop(matrix.columns // span, hot=True) as step:
            prefetch_rows(c, rows, columns * matrix.pitch, step, matrix.columns // span)
            a, b = c.load(x + step * span), c.load(x + (step * span + c.width))
            if matrix.bits:
                a, b = (c.shuffle(a, b, range(parity, span, 2)) for parity in (0, 1))
            both = a + b
            row_sum.value += both
            for j, total in enumerate(totals):
                scale, zero_point, offset = (
                    self._parameter(c, staged, j, step) if staged else constant
                    for staged, constant in zip(self._staged, constants[j])
                )
                low, high = self._levels(c, rows + j * matrix.pitch, step)
                total.value = c.fma(c.fma(high, b, c.fma(low, a, both * -zero_point)), scale, total.value)
                if self._staged[2]:
                    total.value = c.fma(both, offset, total.value)
        if self._staged[2]:
            return [total.value for total in totals]
        return [c.fma(row_sum.value, offset, total.value) for total, (_, _, offset) in zip(totals, constants)]

    def _stage(self, c: Code, part: int, first: Index, column: int) -> Vector:
        """Stage a row of a parameter, or return its one value."""
        matrix, staged = self._matrix, self._staged[part]
        entries = matrix.entries(c, *matrix.parameters[part], first + column)
        if not staged:
            return c.broadcast(entries)
        for start in range(0, self._entries, c.width):
            lanes = min(c.width, self._entries - start)
            vector = c.load(entries + start, lanes)
            if group := matrix.encoding.group:
                vector *= spread(c, entries + matrix.encoding.first_factor, group, start, lanes)
            c.store(c[staged] + (column * self._pitch + start), vector)
        return c.vector(0.0)

    def _parameter(self, c: Code, staged: Buffer, column: int, step: Index) -> Vector:
        return spread(c, c[staged] + column * self._pitch, self._block // 2, step * c.width, c.width)

    def _levels(self, c: Code, row: Pointer, step: Index) -> tuple[Vector, Vector]:
        if not self._matrix.bits:
            start = row + step * (2 * c.width)
            return c.load(start), c.load(start + c.width)
        if self._matrix.bits == 4 and c.target.name == "avx512":
            pairs = c.load_ints(row.view(np.uint8) + step * c.width)
            return _look_up_nibbles(c, pairs, row), _look_up_nibbles(c, pairs >> 4, row)
        even, odd = _halves(c.load_ints(row + step * c.width), 4, row)
        for bits, at in self._matrix.encoding.planes[1:]:
            tops = _halves(load_fields(c, row + at.start, step * c.width, 2 * bits, c.width), bits, row)
            even, odd = ((low & 15) | (top << 4) for low, top in zip((even, odd), tops))
        return even.to_floats(), odd.to_floats()


def _look_up_nibbles(c: Code, fields: IntVector, source: Pointer) -> Vector:
    """One permutation of the 16 levels does for masking the lowest four bits, extending their sign and converting."""
    levels = c.int_constants([*range(8), *range(-8, 0)] if source.dtype.kind == "i" else range(16)).to_floats()
    return Vector(c, levels.type, c.call(levels.type, "llvm.x86.avx512.permvar.sf.512", levels, fields))


def _halves(pairs: IntVector, bits: int, source: Pointer) -> tuple[IntVector, IntVector]:
    """Split integers of twice `bits` bits into their low and high fields, which are signed if the source is."""
    low = pairs << (32 - bits) >> (32 - bits) if source.dtype.kind == "i" else pairs & (2**bits - 1)
    return low, pairs >> bits
