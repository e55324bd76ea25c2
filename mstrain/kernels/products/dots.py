"""A few rows times a transposed matrix, as dot products.

Packing the matrix for the register tile would take as long as the product, so here the depth lies across the lanes.
"""

import operator

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain
from mstrain.kernels.parts.decoding import Dequantizer
from mstrain.kernels.parts.patches import MatrixRows
from mstrain.kernels.parts.staging import stage_all
from mstrain.kernels.parts.tiling import Panels
from mstrain.kernels.sizes import FLOAT_BYTES, even_size
from mstrain.kernels.target import Target

_COLUMNS = 4  # of a tile
_MOST_ROWS = 32


def suits_dots(target: Target, rows: int, depth: int) -> bool:
    """Tell whether summing each result's lanes costs less than packing the matrix."""
    fits = FLOAT_BYTES * rows * depth <= target.l2 // 2
    return rows <= _MOST_ROWS and depth >= max(2, rows // 2) * target.width and fits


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

    def load_columns(c: Code, first: Index, columns: int, place: Index, lanes: int) -> list[Vector]:
        if decoded:
            start = c[decoded] + place
        elif isinstance(matrix, Dequantizer):
            return [matrix.load(c, first + j, place, lanes) for j in range(columns)]
        else:
            start = c[matrix] + first * depth + place
        return [c.load(start + j * depth, lanes) for j in range(columns)]

    @result.phase(tasks)
    def _(c: Code, task: Int) -> None:
        inputs = find(c, c.int(0))
        for _, _, first, lanes in panels.each(c, *c.share(task, tasks, panels.total)):
            for column, columns in c.blocks(lanes, _COLUMNS):
                if decoded and isinstance(matrix, Dequantizer):
                    with c.loop(columns) as index:
                        matrix.store_row(c, first + column + index, c[decoded] + index * depth)
                for row, rows in c.blocks(left.count, tile):
                    totals = {(r, j): Variable(c.vector(0.0)) for r in range(rows) for j in range(columns)}
                    start = inputs + row * left.pitch
                    for place, count in c.blocks(depth, width):
                        x, vectors = start + place, load_columns(c, first + column, columns, place, count)
                        for r in range(rows):
                            value = c.load(x + r * left.pitch, count)
                            for j, vector in enumerate(vectors):
                                totals[r, j].value = c.fma(value, vector, totals[r, j].value)
                    to = c[sums] + (row * width + column) * width
                    for (r, j), total in totals.items():
                        c.store(to + (r * width + j) * width, total.value)
            with result.column(c, first, lanes) as apply, c.loop(left.count) as number:
                at = c[sums] + number * width**2
                products = [c.load(at + j * width) if j < lanes else c.vector(0.0) for j in range(width)]
                apply([_sum_each(products)], number, [0])


def _sum_each(vectors: list[Vector]) -> Vector:
    """Return a vector whose lane i is the sum of the lanes of `vectors[i]`."""
    c = vectors[0].code
    while (half := len(vectors) // 2) > 0:
        vectors = [operator.add(*c.interleave(a, b, half)) for a, b in zip(vectors[:half], vectors[half:])]
    return vectors[0]
