"""A few rows times a transposed matrix, as dot products.

Packing the matrix for the register tile would take as long as the product, so here the depth lies across the lanes.
"""

import operator

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain
from mstrain.kernels.parts.decoding import Dequantizer
from mstrain.kernels.parts.patches import MatrixRows
from mstrain.kernels.parts.staging import stage_all
from mstrain.kernels.parts.tiling import Panels
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.products.level_dots import LevelDots, prefetch_rows, suits_level_dots
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, even_size
from mstrain.kernels.target import Target

_COLUMNS = 4  # of a tile
_LEVEL_COLUMNS = 2  # more read memory further out of order
_MOST_ROWS = 32
_MOST_ROWS_IF_PACKED = 3  # these wait for memory either way, and dot products need no copy


def suits_dots(target: Target, rows: int, matrix: Weights) -> bool:
    """Tell whether summing each result's lanes costs less than packing the matrix."""
    fits = FLOAT_BYTES * rows * matrix.depth <= target.l2 // 2
    most_rows = _MOST_ROWS_IF_PACKED if matrix.is_packed else _MOST_ROWS
    return rows <= most_rows and matrix.depth >= max(2, rows // 2) * target.width and fits


def add_phases(k: Kernel, left: MatrixRows, matrix: Buffer | Dequantizer, result: Chain) -> None:
    """Add the phases that multiply `left` by the transpose of `matrix` [columns, depth]."""
    width, depth = k.target.width, left.reader.channels
    left.cut(left.count, 1)
    find, panels = stage_all(k, left), Panels(1, result.channels, width)
    tile = even_size(left.count, (k.target.registers - _COLUMNS - 1) // _COLUMNS)
    sums = k.local(left.count, width, width)
    tasks = k.task_count(panels.total, panels.total * depth * (left.count + 4))
    # A quantised column is decoded as it is read, unless several tiles would each do so.
    decoded = k.local(_COLUMNS, depth) if isinstance(matrix, Dequantizer) and tile < left.count else None
    by_levels = None
    if left.count == 1 and isinstance(matrix, Dequantizer) and suits_level_dots(width, matrix):
        by_levels = LevelDots(k, matrix, _LEVEL_COLUMNS)

    def load_columns(c: Code, first: Index, columns: int, place: Index, lanes: int) -> list[Vector]:
        if decoded:
            return [c.load(c[decoded] + (j * depth + place), lanes) for j in range(columns)]
        buffer, pitch = (matrix.values, matrix.pitch) if isinstance(matrix, Dequantizer) else (matrix, depth)
        rows = c[buffer] + first * pitch
        if left.count == 1:
            prefetch_rows(c, rows, columns * pitch, place // width, ceil_div(depth, width))
        if isinstance(matrix, Dequantizer):
            return [matrix.load(c, first + j, place, lanes) for j in range(columns)]
        start = rows + place
        return [c.load(start + j * depth, lanes) for j in range(columns)]

    def multiply(c: Code, inputs: Pointer, first: Index, columns: int, to: Pointer) -> None:
        """Store a vector for each result of some columns, whose lanes add up to it."""
        if by_levels:
            for j, vector in enumerate(by_levels.multiply(c, first, columns)):
                c.store(to + j * width, vector)
            return
        if decoded and isinstance(matrix, Dequantizer):
            with c.loop(columns) as index:
                matrix.store_row(c, first + index, c[decoded] + index * depth)
        for row, rows in c.blocks(left.count, tile):
            totals = {(r, j): Variable(c.vector(0.0)) for r in range(rows) for j in range(columns)}
            start = inputs + row * left.pitch
            for place, count in c.blocks(depth, width):
                x, vectors = start + place, load_columns(c, first, columns, place, count)
                for r in range(rows):
                    value = c.load(x + r * left.pitch, count)
                    for j, vector in enumerate(vectors):
                        totals[r, j].value = c.fma(value, vector, totals[r, j].value)
            at = to + row * width**2
            for (r, j), total in totals.items():
                c.store(at + (r * width + j) * width, total.value)

    @result.phase(tasks)
    def _(c: Code, task: Int) -> None:
        inputs = find(c, c.int(0))
        if by_levels:
            by_levels.take_row(c, inputs)
        for _, _, first, lanes in panels.each(c, *c.share(task, tasks, panels.total)):
            for column, columns in c.blocks(lanes, _LEVEL_COLUMNS if by_levels else _COLUMNS):
                multiply(c, inputs, first + column, columns, c[sums] + column * width)
            with result.column(c, first, lanes) as apply, c.loop(left.count) as number:
                at = c[sums] + number * width**2
                products = [c.load(at + j * width) if j < lanes else c.vector(0.0) for j in range(width)]
                apply([sum_each(products)], number, [0])


def sum_each(vectors: list[Vector]) -> Vector:
    """Return a vector whose lane i is the sum of the lanes of `vectors[i]`."""
    c = vectors[0].code
    while (half := len(vectors) // 2) > 0:
        vectors = [operator.add(*c.interleave(a, b, half)) for a, b in zip(vectors[:half], vectors[half:])]
    return vectors[0]
