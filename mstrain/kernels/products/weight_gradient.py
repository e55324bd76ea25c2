"""Patches, transposed, times a gradient: the gradient of a filter or of a dense layer's matrix."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import SourceReader
from mstrain.kernels.parts.pairs import RowPairs, dot_of, suits_row_pairs
from mstrain.kernels.parts.partials import Partials
from mstrain.kernels.parts.patches import ImageWindows, MatrixRows, Patches, span_of, staged_pitch
from mstrain.kernels.parts.prefetching import MemoryRange, Prefetcher
from mstrain.kernels.parts.staging import Find, stage_all, stage_each
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import Panels, TwoWayPlan, choose_tile, row_shapes
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, even_size, lanes_of
from mstrain.kernels.target import LINE

_SHORT_RUN = 12  # with fewer contiguous floats in a window, tiles span several runs
_TINY_RESULT = 1 << 14
_PACKED_ROWS = 128
_LEAST_PANELS_FOR_STRIP = 4  # that pay for packing a tile of the left operand
_LATE_TASKS = 0.05  # the part of a task by which threads are taken to end apart


class WeightGradient(TwoWayPlan):
    """The phases of one gradient [taps, depth, groups * columns], a sum over all rows.

    For a small result the tasks share out the rows, and their partial sums are added in order. For a large one they
    share out the result.
    """

    def __init__(self, k: Kernel, left: Patches, gradient: SourceReader, result: Buffer, groups: int = 1) -> None:
        target, of_images = k.target, isinstance(left, ImageWindows)
        self.depth, columns = left.reader.channels // groups, gradient.channels // groups
        examples = left.reader.shape[0] if of_images else left.count
        self.paired = suits_row_pairs(target, examples, left.taps * self.depth, columns)
        self.dot = dot_of(self.paired)
        if self.paired:
            left = left.reading(RowPairs(left.reader, of_images=of_images))
            gradient = RowPairs(gradient, of_images=of_images)
        self.k, self.left, self.gradient, self.result = k, left, gradient, result
        self.size = left.taps * self.depth * gradient.channels
        lines = left.tap_offsets()
        # The result's rows, as equally long runs of floats that are contiguous in a window.
        if lines[0] == list(range(0, len(lines[0]) * self.depth, self.depth)):
            self.runs, self.run = [line[0] for line in lines], len(lines[0]) * self.depth
        else:
            self.runs, self.run = [offset for line in lines for offset in line], self.depth
        self.is_unrolled = self.run < _SHORT_RUN and 1 < len(self.runs) * self.run <= 64
        shapes = row_shapes(self.run * len(self.runs) if self.is_unrolled else self.run)
        self.tile, vectors = choose_tile(target, shapes, columns, 1)
        self.panels = Panels(groups, columns, vectors * target.width)
        # So many rows of a panel stay in the cache, with the lines of the left operand that a tile reads.
        row_floats = max(self.panels.size, min(3 * LINE, left.reader.channels))
        self.block_rows = max(32, target.l1 * 2 // (3 * FLOAT_BYTES * row_floats))
        self.work = left.count * left.taps * self.depth * groups * ceil_div(columns, target.width)
        self.is_small = FLOAT_BYTES * self.size <= target.l2 // 2
        if self.is_small:  # the partial sums pass between cores
            least_rows = 128 if self.size <= _TINY_RESULT else 384
        else:
            least_rows = 6 * self.size // left.reader.channels // max(1, left.taps // 2)
        self.by_rows = left.count >= least_rows * target.threads and left.most_units >= target.threads
        # Rows that are whole pages apart would crowd each other out of the cache.
        if self.by_rows and isinstance(left, MatrixRows) and left.pitch % 1024 == 0:
            self.left = MatrixRows(target, left.reader, left.count, stage=True)

    def row_tasks(self, work: float) -> int:
        """Return how many tasks should share out the rows; each has a partial sum to write and add."""
        per_thread = min(4, self.left.count // (512 * self.k.target.threads)) if self.is_small else 1
        return self.k.task_count(self.left.count, work, max(1, per_thread))

    def _cut(self, least_units: int) -> None:
        if isinstance(self.left, ImageWindows):
            self.left.cut((1, 1, 1), least_units, self.block_rows)
        else:
            self.left.cut(1, least_units, self.block_rows)

    def stage_gradient(self) -> tuple[Find, int]:
        """Return a function that finds a unit's rows of the gradient, staged if that is needed, and their pitch."""
        k, left, gradient = self.k, self.left, self.gradient
        # Rows that are a multiple of 256 bytes apart crowd into few cache sets.
        is_crowded = gradient.channels % 64 == 0 and gradient.channels > 64
        if gradient.is_plain and not is_crowded:
            return lambda c, unit: c[gradient.buffer] + left.extent(c, unit)[0] * gradient.channels, gradient.channels
        pitch = gradient.channels + LINE if is_crowded else staged_pitch(gradient.channels, k.target.width)
        staged = k.local(left.unit_rows, pitch)

        def fetch(c: Code, unit: Int) -> Pointer:
            gradient.copy(c, *left.extent(c, unit), c[staged], pitch)
            return c[staged]

        return fetch, pitch

    def _add_row_phases(self) -> None:
        k, left, gradient = self.k, self.left, self.gradient
        tasks = self.row_tasks(self.work)
        self._cut(tasks)
        tasks = min(tasks, left.units)
        partials = Partials(k, tasks, self.size, self.result)
        fetch, (fetch_gradient, pitch) = stage_each(k, left), self.stage_gradient()

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            start, stop = c.share(task, tasks, left.units)
            with c.loop(start, stop) as unit:
                address, rows = fetch(c, unit), fetch_gradient(c, unit)
                upcoming = [*left.memory_ranges(c, unit + 1), *gradient.memory_ranges(*left.results(c, unit + 1))]
                self.accumulate(c, unit, unit > start, address, rows, pitch, partials.of(c, task), upcoming)

        partials.add_total_phase()

    def _add_panel_phases(self) -> None:
        """A task packs some rows of its panels of the gradient, which stay cached. Each of its tiles meets them all."""
        k, left, gradient, size = self.k, self.left, self.gradient, self.panels.size
        self._cut(1)
        find, panels = stage_all(k, left), self.panels._replace(groups=1)
        tiles = 1 if self.is_unrolled else len(self.runs) * ceil_div(self.run, self.tile)
        joined = even_size(left.units, _PACKED_ROWS // left.unit_rows)
        fitting = max(1, k.target.l2 // 2 // (FLOAT_BYTES * joined * left.unit_rows * size))
        across, down = self._grid(panels.total, fitting, tiles)
        together = ceil_div(panels.total, across)
        if together < _LEAST_PANELS_FOR_STRIP:
            joined = 1
        rows = joined * left.unit_rows
        packed = k.local(together, rows, size)
        strip = k.local(rows * self.tile + k.target.width) if together >= _LEAST_PANELS_FOR_STRIP else None

        @k.phase(self.panels.groups * across * down)
        def _(c: Code, task: Int) -> None:
            group, (low, high) = task // (across * down), c.share(task % across, across, panels.total)
            with c.loop(0, left.units, joined) as start:
                stop, first, count = span_of(c, left, start, joined)
                for row, height in c.runs(count, 4):
                    for panel, _, column, columns in panels.each(c, low, high):
                        to = c[packed] + ((panel - low) * rows + row) * size
                        for v, length in enumerate(lanes_of(columns, c.width)):
                            channel = group * panels.columns + column + v * c.width
                            for r, value in enumerate(gradient.read(c, first + row, range(height), channel, length)):
                                c.store(to + (r * size + v * c.width), value)
                for offset, offsets, row in self._tiles(c, *c.share(task // across % down, down, tiles)):
                    offset += group * self.depth
                    if strip:
                        with c.loop(start, stop) as unit:
                            to = c[strip] + (left.extent(c, unit)[0] - first) * self.tile
                            self._pack_strip(c, unit, find(c, unit) + offset, offsets, to)
                        address, offsets, loops = c[strip], range(len(offsets)), [Loop(count, self.tile, size)]
                    else:
                        address, loops = find(c, start) + offset, self._row_loops(c, start, size)
                    for panel, _, column, columns in panels.each(c, low, high):
                        lanes, right = lanes_of(columns, c.width), c[packed] + (panel - low) * (rows * size)
                        sums = multiply(c, address, offsets, right, [c.width] * len(lanes), loops, dot=self.dot)
                        to = c[self.result] + (row * gradient.channels + group * panels.columns + column)
                        store_tile(c, to, gradient.channels, sums, lanes, start > 0)

    def _grid(self, panels: int, fitting: int, tiles: int) -> tuple[int, int]:
        """Return into how many shares to cut a group's panels, and its tiles. Each cut repeats the other side's packing."""
        threads, groups, least = self.k.target.threads, self.panels.groups, ceil_div(panels, fitting)
        most = max(least * threads, self.k.task_count(groups * panels * tiles, self.work) // groups)
        if self.k.task_count(threads, self.work) == 1:
            return least, 1

        def time(grid: tuple[int, int]) -> float:
            tasks = groups * grid[0] * grid[1]
            task = (ceil_div(panels, grid[0]) + 1) * (ceil_div(tiles, grid[1]) + 0.7)
            return task * (ceil_div(tasks, threads) + _LATE_TASKS)

        shares = range(least, min(panels, most) + 1)
        return min(((across, down) for across in shares for down in range(1, min(tiles, most // across) + 1)), key=time)

    def _row_loops(self, c: Code, unit: Int, pitch: int) -> list[Loop]:
        """Return the loops over a unit's rows, for a right operand whose rows are `pitch` floats apart."""
        return [Loop(count, floats, rows * pitch) for count, floats, rows in self.left.row_loops(c, unit)]

    def _pack_strip(self, c: Code, unit: Int, source: Pointer, offsets: Sequence[int], strip: Pointer) -> None:
        """Copy one tile's floats of each of a unit's rows. Where they lie, a row takes a cache line, and often a page."""
        starts = [i for i, offset in enumerate(offsets) if not i or offset != offsets[i - 1] + 1]
        with contextlib.ExitStack() as nest:
            for loop in self._row_loops(c, unit, self.tile):
                iteration = nest.enter_context(c.loop(loop.iterations))
                source, strip = source + iteration * loop.left, strip + iteration * loop.right
            for start, stop in itertools.pairwise([*starts, len(offsets)]):
                for i in range(start, stop, c.width):  # later stores overwrite the spare lanes
                    c.store(strip + i, c.load(source + offsets[i], min(c.width, stop - i)))

    def accumulate(
        self,
        c: Code,
        unit: Int,
        continues: Flag,
        left: Pointer,
        rows: Pointer,
        pitch: int,
        sums: Pointer,
        upcoming: Sequence[MemoryRange],
    ) -> None:
        """Add one unit's part to `sums`, or start them with it, given its `rows` of the gradient `pitch` floats apart."""
        tiles, channels = len(self.runs) * ceil_div(self.run, self.tile), self.gradient.channels
        steps = ceil_div(len(self.runs) * self.run, self.tile) if self.is_unrolled else tiles
        ahead = Prefetcher(c, upcoming, self.panels.total * steps, self.left.unit_rows)
        loops = self._row_loops(c, unit, pitch)
        for _, group, column, columns in self.panels.each(c, 0, self.panels.total):
            channel, lanes = group * self.panels.columns + column, lanes_of(columns, c.width)
            right, patches = rows + channel, left + group * self.depth
            for offset, offsets, row in self._tiles(c, 0, tiles):
                first = sums + (row * channels + channel)
                if not self.is_small:
                    for r, line in itertools.product(range(len(offsets)), range(0, columns, LINE)):
                        c.prefetch(first + (r * channels + line))
                tile = multiply(c, patches + offset, offsets, right, lanes, loops, None, ahead, self.dot)
                store_tile(c, first, channels, tile, lanes, continues)

    def _tiles(self, c: Code, start: Index, stop: Index) -> Iterator[tuple[Index, Sequence[int], Index]]:
        """Loop over a range of tiles, as (offset in a window, offsets from there, first row of the result)."""
        if self.is_unrolled:
            offsets = [run + i for run in self.runs for i in range(self.run)]
            for row in range(0, len(offsets), self.tile):
                yield 0, offsets[row : row + self.tile], row
            return
        table = c.table(self.runs) if len(self.runs) > 1 else None
        for _, run, first, rows in Panels(len(self.runs), self.run, self.tile).each(c, start, stop):
            yield first + (0 if table is None else c.load_int(table + run)), range(rows), run * self.run + first
