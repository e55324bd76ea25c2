"""A convolution, or its input gradient, block by block."""

from collections.abc import Callable
from dataclasses import replace

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain
from mstrain.kernels.parts.patches import span_of
from mstrain.kernels.parts.prefetching import MemoryRange, Prefetcher
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import Panels, TaskGrid, TwoWayPlan, choose_tile, padded_row_shapes, share_grid
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.products.winograd.blocks import Blocks, point_pitch
from mstrain.kernels.products.winograd.filters import FilterPoints
from mstrain.kernels.products.winograd.transforms import from_points
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, round_up, split
from mstrain.kernels.target import LINE

_LEAST_BLOCKS = 8  # that share a pass over the filters

_MultiplyPanel = Callable[[Code, Pointer, Index, Index, Index, int], None]
"""Writes the sums of (the points of some blocks, their count) for (a panel's number, first column, columns)."""


def _blocks_per_visit(filter_bytes: int, l2: int) -> int:
    """The further away the filters lie, the more blocks must share each visit."""
    if filter_bytes < l2 // 2:
        return 16
    return 24 if filter_bytes <= 3 * l2 else 48


class WinogradProduct(TwoWayPlan):
    """The phases of one product, whose rows are blocks.

    Small filters are transformed once, and the tasks share out the blocks. Transformed, large filters would take four
    times their memory traffic, so then the inputs are transformed once, and each task transforms the filters of its own
    output channels, a slice at a time, just before it uses them. Frozen filters may come transformed already.
    """

    def __init__(self, k: Kernel, blocks: Blocks, filters: Weights, result: Chain) -> None:
        self.k, self.blocks, self.filters, self.result = k, blocks, filters, result
        target, self.points = k.target, blocks.transforms.points
        self.work = blocks.count * self.points * blocks.channels * ceil_div(filters.columns, target.width)
        filter_bytes = FLOAT_BYTES * self.points * blocks.channels * filters.columns
        self.by_rows = blocks.count >= filters.columns * (1 if filter_bytes <= 3 * target.l2 else 3)
        if filters.is_packed and filter_bytes <= 3 * target.l2:  # they cost less to fetch than another core's points
            self.by_rows |= blocks.count >= _LEAST_BLOCKS * target.threads
        if self.by_rows:
            tasks = min(k.task_count(blocks.count, self.work), max(target.threads, blocks.count // _LEAST_BLOCKS))
            blocks.cut(tasks, _blocks_per_visit(filter_bytes, target.l2))
        else:
            blocks.cut(target.threads, 64)
        # Units that the same filters meet are multiplied as one, rounded up to whole tiles.
        windows = blocks.windows
        self.joined = 1 if self.by_rows else blocks.joined_units(64)
        count = self.joined * windows.unit_rows
        shapes = padded_row_shapes(count)
        widest = max(target.width, target.l2 // (6 * self.points * count))  # the sums stay in the cache
        shares = 1 if self.by_rows else target.threads
        self.tile, vectors = choose_tile(target, shapes, filters.columns, 1, widest=widest, shares=shares)
        self.packing = FilterPoints(filters, vectors * target.width, blocks.shape, blocks.pieces)
        self.panels = self.packing.panels
        self.rows = round_up(count, self.tile)
        self.sum_pitch = point_pitch(self.points, self.panels.size)
        self.sums = k.local(self.rows, self.sum_pitch)
        cached_depth = target.l2 // 4 // (FLOAT_BYTES * self.points * self.panels.size)
        self.slice = min(filters.depth, max(16, cached_depth // 16 * 16))
        self.spill = k.local(len(blocks.result_rows), target.width)

    def _add_row_phases(self) -> None:
        k, blocks, panels, depth = self.k, self.blocks, self.panels, self.blocks.channels
        filters, plane = self.packing.packed(k), self.packing.shape[2]
        inputs = k.local(self.rows, blocks.pitch)
        tasks = k.task_count(blocks.windows.units, self.work)

        @self.result.phase(tasks)
        def _(c: Code, task: Int) -> None:
            with c.loop(*c.share(task, tasks, blocks.windows.units)) as unit:
                blocks.transform(c, unit, c[inputs])
                count = blocks.windows.extent(c, unit)[1]
                tiles = panels.total * self.points * self.rows // self.tile
                ahead = blocks.prefetcher(c, unit + 1, self.result, tiles, depth)
                for panel, _, column, columns in panels.each(c, 0, panels.total):
                    right = c[filters] + panel * (self.points * plane)
                    self._multiply(c, c[inputs], count, right, plane, depth, columns, ahead)
                    self._finish(c, unit, c[self.sums], column, columns)

    def _add_panel_phases(self) -> None:
        k, blocks, panels, units = self.k, self.blocks, self.panels, self.blocks.windows.units
        groups = ceil_div(units, self.joined)
        inputs = blocks.transform_all(self.tile)
        multiply_panel = self._by_packed_filters() if self.filters.is_packed else self._by_slices()
        across, down = share_grid(k, panels.total, groups, self.work)

        @self.result.phase(TaskGrid(down, across, panels.size))
        def _(c: Code, task: Int) -> None:
            for panel, _, column, columns in panels.each(c, *c.share(task % across, across, panels.total)):
                with c.loop(*c.share(task // across, down, groups)) as group:
                    start = group * self.joined
                    stop, first_block, rows = span_of(c, blocks.windows, start, self.joined)
                    multiply_panel(c, c[inputs] + first_block * blocks.pitch, rows, panel, column, columns)
                    with c.loop(start, stop) as unit:
                        row = blocks.windows.extent(c, unit)[0] - first_block
                        self._finish(c, unit, c[self.sums] + row * self.sum_pitch, column, columns)

    def _by_packed_filters(self) -> _MultiplyPanel:
        filters, plane, depth = self.packing.packed(self.k), self.packing.shape[2], self.blocks.channels
        size, tiles = self.points * plane, self.points * self.rows // self.tile

        def multiply_panel(c: Code, inputs: Pointer, rows: Index, panel: Index, _: Index, columns: int) -> None:
            ahead = Prefetcher(c, [MemoryRange(filters, panel * size + plane, size)], tiles, depth)
            self._multiply(c, inputs, rows, c[filters] + panel * size, plane, depth, columns, ahead)

        return multiply_panel

    def _by_slices(self) -> _MultiplyPanel:
        plane, depth = point_pitch(self.slice, self.panels.size), self.filters.depth
        filters, staged = self.k.local(self.points, plane), self.k.local(9, self.slice, self.panels.size)
        slices = Panels(self.blocks.pieces.total, depth, self.slice)

        def multiply_panel(c: Code, inputs: Pointer, rows: Index, _: Index, column: Index, columns: int) -> None:
            for number, piece, first, count in slices.each(c, 0, slices.total):
                self.packing.transform(c, piece, first, count, column, columns, c[staged], c[filters], plane)
                following = self._next_slice(c, slices, c.int(number) + 1, column)
                continues = c.int(number) > 0 if slices.total > 1 else None
                left = inputs + (piece * depth + first)
                self._multiply(c, left, rows, c[filters], plane, count, columns, None, continues, following)

        return multiply_panel

    def _next_slice(self, c: Code, slices: Panels, number: Int, column: Index) -> Pointer | None:
        """Return the filters of a slice, or after the last those of the next panel, if they are floats of 3x3 taps."""
        filters = self.filters
        if filters.is_quantized or self.blocks.pieces.window[1:] != (3, 3):
            return None
        in_plane = slices.total // slices.groups
        skipped = number // in_plane * (9 * filters.tap_stride) + number % in_plane * (
            self.slice * filters.depth_stride
        )
        deeper = filters.address(c, 0, column) + skipped
        return c.select(number.equals(slices.total), filters.address(c, 0, column + self.panels.size), deeper)

    def _filter_prefetcher(self, c: Code, filters: Pointer, depth: int, point: Int, row: Int) -> Prefetcher:
        """Return the prefetcher of one tile. The tiles of all points share out the cache lines of nine taps."""
        tiles = self.rows // self.tile
        runs = 9 * (ceil_div(self.panels.size, LINE) + 1)
        run = (point * tiles + row // self.tile) // max(1, self.points * tiles // runs)
        tap = filters + run % 9 * self.filters.tap_stride
        return Prefetcher(c).follow(*replace(self.filters, depth=depth).fetches(c, tap, self.panels.size, run // 9))

    def _multiply(
        self,
        c: Code,
        inputs: Pointer,
        count: Index,
        filters: Pointer,
        plane: int,
        depth: int,
        columns: int,
        ahead: Prefetcher | None,
        continues: Flag | None = None,
        following: Pointer | None = None,
    ) -> None:
        """Write the sums of `count` blocks. Rows past them hold anything, and nothing reads their sums.

        Meanwhile fetch `ahead`, or the `following` slice of the filters.
        """
        blocks, lanes = self.blocks, [c.width] * ceil_div(columns, c.width)
        offsets = [row * blocks.pitch for row in range(self.tile)]
        with c.loop(self.points) as point, c.loop(0, count, self.tile) as row:
            left = inputs + (row * blocks.pitch + point * blocks.depth)
            if following is not None:
                ahead = self._filter_prefetcher(c, following, depth, point, row)
                # The next tile's inputs come from the shared cache.
                next_rows, next_point = left + self.tile * blocks.pitch, inputs + (point + 1) * blocks.depth
                upcoming = c.select(row + self.tile < count, next_rows, next_point)
                with c.loop(0, depth, LINE) as line:
                    at = upcoming + line
                    for offset in offsets:
                        c.prefetch(at + offset)
            loops = [Loop(depth, 1, self.panels.size)]
            sums = multiply(c, left, offsets, filters + point * plane, lanes, loops, ahead=ahead)
            to = c[self.sums] + (row * self.sum_pitch + point * self.panels.size)
            store_tile(c, to, self.sum_pitch, sums, lanes, continues)

    def _finish(self, c: Code, unit: Int, sums: Pointer, column: Index, columns: int) -> None:
        """Transform a unit's sums to results, and apply the steps."""
        transforms, (y, x) = self.blocks.transforms, self.blocks.axes
        height, side = self.blocks.shape
        with self.blocks.each(c, unit) as (number, row, line, position):
            for start, lanes in c.blocks(columns, c.width):
                first = sums + (number * self.sum_pitch + start)
                points = [c.load(first + point * self.panels.size) for point in range(self.points)]
                values = [value for part in from_points(transforms.results, points) for value in part]
                if self.blocks.are_whole:
                    self.result.apply(c, values, row, self.blocks.result_rows, column + start, lanes)
                    continue
                for index, value in enumerate(values):
                    c.store(c[self.spill] + index * c.width, value)
                with c.loop(c.minimum(height, y.results - line)) as a:
                    for width, _ in split(x.results, side):
                        with c.when(c.minimum(side, x.results - position).equals(width)):
                            values = [c.load(c[self.spill] + (a * side + b) * c.width) for b in range(width)]
                            self.result.apply(c, values, row + a * x.results, range(width), column + start, lanes)
