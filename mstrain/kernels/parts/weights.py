"""The right operand of a product, and packing it for the register tile."""

from dataclasses import dataclass

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Pointer
from mstrain.kernels.sizes import ceil_div, lanes_of
from mstrain.kernels.target import LINE


@dataclass(frozen=True)
class Weights:
    """The right operand, [groups, taps, depth, columns], with the floats between neighbours on each axis.

    Either its columns or its depth are contiguous.
    """

    buffer: Buffer
    groups: int
    taps: int
    depth: int
    columns: int
    group_stride: int
    tap_stride: int
    depth_stride: int
    column_stride: int

    def address(self, c: Code, group: Index, column: Index) -> Pointer:
        """Return the first float of a column."""
        return c[self.buffer] + (group * self.group_stride + column * self.column_stride)

    def fetches(self, c: Code, source: Pointer, columns: int, number: Index) -> tuple[Pointer, int]:
        """Return the start and stride of `depth` cache lines; the runs numbered from 0 on cover some columns of one tap."""
        if self.column_stride in (1, self.depth):
            line = c.minimum(number, (columns - 1) // LINE)
            if self.column_stride == 1:
                return source + line * LINE, self.depth_stride
            return source + line * (LINE * self.depth), LINE
        lines = ceil_div(self.depth, LINE)
        run = c.minimum(number, lines * ceil_div(columns, self.depth) - 1)
        return source + (run % lines * LINE + run // lines * (self.depth * self.column_stride)), self.column_stride

    def pack(self, c: Code, source: Pointer, columns: int, destination: Pointer) -> None:
        """Copy some columns to [taps, depth, whole vectors], filled up with zeros."""
        lanes = lanes_of(columns, c.width)
        pitch = len(lanes) * c.width
        with c.loop(self.taps) as tap:
            source, destination = source + tap * self.tap_stride, destination + tap * (self.depth * pitch)
            if self.column_stride == 1:
                with c.loop(self.depth) as level:
                    start, to = source + level * self.depth_stride, destination + level * pitch
                    for v, count in enumerate(lanes):
                        c.store(to + v * c.width, c.load(start + v * c.width, count))
                return
            for column, count in c.blocks(columns, c.width):
                for row, rows in c.blocks(self.depth, c.width):
                    start, to = source + (column * self.column_stride + row), destination + (row * pitch + column)
                    for i, vector in enumerate(c.load_transposed(start, self.column_stride, count, rows)):
                        c.store(to + i * pitch, vector)
