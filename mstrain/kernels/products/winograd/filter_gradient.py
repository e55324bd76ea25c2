"""A filter's gradient, block by block: the transpose of the algorithm for the convolution."""

import contextlib
import math

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import SourceReader
from mstrain.kernels.parts.partials import Partials
from mstrain.kernels.parts.patches import span_of
from mstrain.kernels.parts.prefetching import Prefetcher
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import Panels, TwoWayPlan, choose_tile, padded_row_shapes, share_grid
from mstrain.kernels.products.winograd.blocks import Blocks, point_pitch
from mstrain.kernels.products.winograd.transforms import from_points, to_points
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div


class WinogradFilterGradient(TwoWayPlan):
    """The phases of one gradient [taps, depth, columns].

    Its rows are blocks. Tasks share out only a large result.
    """

    def __init__(self, k: Kernel, blocks: Blocks, gradient: SourceReader, result: Buffer) -> None:
        self.k, self.blocks, self.gradient, self.result = k, blocks, gradient, result
        target, self.points, depth = k.target, blocks.transforms.points, blocks.channels
        self.size = math.prod(blocks.pieces.window) * blocks.windows.reader.channels * gradient.channels
        self.work = blocks.count * self.points * depth * ceil_div(gradient.channels, target.width)
        is_small = FLOAT_BYTES * self.size <= target.l2 // 2 and blocks.count >= 32 * target.threads
        # All the inputs' points at once may take far more memory than a partial sum for each thread.
        self.by_rows = is_small or blocks.count * blocks.pitch > 4 * target.threads * self.size
        blocks.cut(target.threads, 64)
        windows = blocks.windows
        self.joined = 1 if self.by_rows else blocks.joined_units(64)
        count = self.joined * windows.unit_rows
        # The last tile may reach into the next point's channels; those rows are never read.
        shapes = padded_row_shapes(depth)
        widest = max(target.width, target.l2 // (12 * self.points * count))
        self.tile, vectors = choose_tile(target, shapes, gradient.channels, 1, widest=widest)
        self.panels = Panels(1, gradient.channels, vectors * target.width)
        self.plane, self.sum_pitch = point_pitch(count, self.panels.size), point_pitch(self.points, self.panels.size)
        self.gradient_points, self.sums = k.local(self.points, self.plane), k.local(self.tile, self.sum_pitch)

    def _add_row_phases(self) -> None:
        k, blocks, windows = self.k, self.blocks, self.blocks.windows
        are_partials_cheap = blocks.count * blocks.pitch > 16 * k.target.threads * self.size
        tasks = k.task_count(windows.units, self.work, per_thread=2 if are_partials_cheap else 1)
        partials, inputs = Partials(k, tasks, self.size, self.result), k.local(windows.unit_rows + 1, blocks.pitch)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            start, stop = c.share(task, tasks, windows.units)
            with c.loop(start, stop) as unit:
                blocks.transform(c, unit, c[inputs])
                steps = self.panels.total * ceil_div(blocks.channels, self.tile) * self.points
                ahead = blocks.prefetcher(c, unit + 1, self.gradient, steps, windows.unit_rows)
                for _, _, column, columns in self.panels.each(c, 0, self.panels.total):
                    self._transform_gradient(c, unit, 0, column, columns)
                    count, tiles = windows.extent(c, unit)[1], (0, ceil_div(blocks.channels, self.tile))
                    self._accumulate(
                        c, c[inputs], count, tiles, partials.of(c, task) + column, columns, unit > start, ahead
                    )

        partials.add_total_phase()

    def _add_panel_phases(self) -> None:
        k, blocks, panels, windows = self.k, self.blocks, self.panels, self.blocks.windows
        inputs, tiles = blocks.transform_all(1), ceil_div(blocks.channels, self.tile)
        across, down = share_grid(k, panels.total, tiles // 4, self.work)

        @k.phase(across * down)
        def _(c: Code, task: Int) -> None:
            for _, _, column, columns in panels.each(c, *c.share(task % across, across, panels.total)):
                with c.loop(0, windows.units, self.joined) as start:
                    stop, first, count = span_of(c, blocks.windows, start, self.joined)
                    with c.loop(start, stop) as unit:
                        self._transform_gradient(c, unit, windows.extent(c, unit)[0] - first, column, columns)
                    left, share = c[inputs] + first * blocks.pitch, c.share(task // across, down, tiles)
                    self._accumulate(c, left, count, share, c[self.result] + column, columns, start > 0)

    def _transform_gradient(self, c: Code, unit: Int, first: Index, column: Index, columns: int) -> None:
        """Transform a unit of the result's gradient to [points, blocks, panel] from block `first` on."""
        transforms, (y, x) = self.blocks.transforms, self.blocks.axes
        height, width = self.blocks.shape
        with self.blocks.each(c, unit) as (number, row, line, position):
            for start, lanes in c.blocks(columns, c.width):
                if self.blocks.are_whole:
                    values = self.gradient.read(c, row, self.blocks.result_rows, column + start, lanes)
                else:
                    inside = [
                        (line + a < y.results) & (position + b < x.results) for a in range(height) for b in range(width)
                    ]
                    rows = [c.select(flag, row + offset, row) for flag, offset in zip(inside, self.blocks.result_rows)]
                    values = [
                        self.gradient.read(c, safe_row, [0], column + start, lanes)[0].where(flag)
                        for safe_row, flag in zip(rows, inside)
                    ]
                grid = [values[a : a + width] for a in range(0, height * width, width)]
                destination = c[self.gradient_points] + ((number + first) * self.panels.size + start)
                for point, value in enumerate(to_points(transforms.results, grid)):
                    c.store(destination + point * self.plane, value)

    def _accumulate(
        self,
        c: Code,
        inputs: Pointer,
        count: Index,
        tiles: tuple[Index, Index],
        result: Pointer,
        columns: int,
        continues: Flag,
        ahead: Prefetcher | None = None,
    ) -> None:
        """Add the part of `count` blocks to one panel of the result, for a range of tiles of input channels."""
        blocks, whole = self.blocks, [c.width] * ceil_div(columns, c.width)
        with c.loop(*tiles) as tile:
            first = tile * self.tile
            with c.loop(self.points) as point:
                left, right = inputs + (point * blocks.depth + first), c[self.gradient_points] + point * self.plane
                if FLOAT_BYTES * self.joined * blocks.windows.unit_rows * blocks.pitch > self.k.target.l2:
                    # The inputs come from further away, a line from each block.
                    following = c.select(point < self.points - 1, left + blocks.depth, inputs + (first + self.tile))
                    ahead = Prefetcher(c).follow(following + (self.tile - 1), blocks.pitch)
                sums = multiply(
                    c, left, range(self.tile), right, whole, [Loop(count, blocks.pitch, self.panels.size)], ahead=ahead
                )
                store_tile(c, c[self.sums] + point * self.panels.size, self.sum_pitch, sums, whole)
            with c.loop(c.minimum(self.tile, blocks.channels - first)) as row:
                self._store_taps(c, c[self.sums] + row * self.sum_pitch, first + row, result, columns, continues)

    def _store_taps(self, c: Code, sums: Pointer, channel: Int, result: Pointer, columns: int, continues: Flag) -> None:
        """Transform the sums of one of the blocks' channels to the taps of its piece."""
        pieces, depth, pitch = self.blocks.pieces, self.blocks.windows.reader.channels, self.gradient.channels
        piece, channel = (channel // depth, channel % depth) if pieces.total > 1 else (0, channel)
        taps, first = pieces.taps(c, piece), result + (pieces.first_tap(c, piece) * depth + channel) * pitch
        for start, lanes in c.blocks(columns, c.width):
            points = [c.load(sums + (start + point * self.panels.size)) for point in range(self.points)]
            values = [value for part in from_points(self.blocks.transforms.filters, points) for value in part]
            if pieces.grid[1:] == (1, 1):  # its taps follow each other, and are all its own
                store_tile(c, first + start, depth * pitch, [values], [lanes], continues)
                continue
            for tap, value in zip(taps, values):
                with contextlib.nullcontext() if tap.is_own is None else c.when(tap.is_own):
                    store_tile(c, first + (start + tap.offset * depth * pitch), 0, [[value]], [lanes], continues)
