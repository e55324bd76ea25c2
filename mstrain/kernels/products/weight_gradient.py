"""Patches, transposed, times a gradient: the gradient of a filter or of a dense layer's matrix."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import SourceReader
from mstrain.kernels.parts.pairs import RowPairs, dot_of, suits_row_pairs
from mstrain.kernels.parts.partials import Partials
from mstrain.kernels.parts.patches import ImageWindows, Patches, span_of, staged_pitch
from mstrain.kernels.parts.prefetching import MemoryRange, Prefetcher
from mstrain.kernels.parts.staging import Find, stage_all, stage_each
from mstrain.kernels.parts.tile import Loop, multiply, store_tile
from mstrain.kernels.parts.tiling import Panels, TwoWayPlan, choose_tile, row_shapes, share_grid
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, even_size, lanes_of
from mstrain.kernels.target import LINE

_SHORT_RUN = 12  # with fewer contiguous floats in a window, tiles span several runs


class _PanelRows(NamedTuple):
    """One panel of a matrix: where it starts, the floats from row to row, and the lanes of each vector of a row."""

    address: Pointer
    pitch: int
    lanes: Sequence[int]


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
        # A panel of so many rows stays in the cache.
        self.block_rows = max(32, target.l1 * 2 // (3 * FLOAT_BYTES * self.panels.size))
        self.work = left.count * left.taps * self.depth * groups * ceil_div(columns, target.width)
        self.is_small = FLOAT_BYTES * self.size <= target.l2 // 2
        least_rows = 128 if self.is_small else 6 * self.size // left.reader.channels // max(1, left.taps // 2)
        self.by_rows = left.count >= least_rows * target.threads and left.most_units >= target.threads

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
        if gradient.is_plain and gradient.channels % 128 != 0:
            return lambda c, unit: c[gradient.buffer] + left.extent(c, unit)[0] * gradient.channels, gradient.channels
        pitch = staged_pitch(gradient.channels, k.target.width)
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
        k, left, gradient, panels = self.k, self.left, self.gradient, self.panels
        self._cut(1)
        find = stage_all(k, left)
        tiles = 1 if self.is_unrolled else len(self.runs) * ceil_div(self.run, self.tile)
        across, down = share_grid(k, panels.total, tiles // 4, self.work)
        if FLOAT_BYTES * left.count * gradient.channels <= k.target.l2 // 4 and tiles >= 4 * k.target.threads:
            # Every task can afford to pack it all, and then writes whole rows, as the optimizer's tasks read them.
            across, down = 1, k.task_count(tiles, self.work, 1)
        # A task packs some rows of its panel of the gradient, and takes it through its part of the result slab by slab.
        joined = even_size(left.units, k.target.l2 // 4 // (FLOAT_BYTES * panels.size * left.unit_rows))
        packed = k.local(joined * left.unit_rows, panels.size)
        slab = max(1, k.target.l2 // 4 // (FLOAT_BYTES * self.tile * panels.size))

        @k.phase(across * down)
        def _(c: Code, task: Int) -> None:
            first_tile, last_tile = c.share(task // across, down, tiles)
            for _, group, column, columns in panels.each(c, *c.share(task % across, across, panels.total)):
                channel, lanes = group * panels.columns + column, lanes_of(columns, c.width)
                with c.loop(0, left.units, joined) as start:
                    stop, first, count = span_of(c, left, start, joined)
                    with c.loop(count) as row:
                        for v, length in enumerate(lanes):
                            (value,) = gradient.read(c, first + row, [0], channel + v * c.width, length)
                            c.store(c[packed] + (row * panels.size + v * c.width), value)
                    with c.loop(first_tile, last_tile, slab) as tile, c.loop(start, stop) as unit:
                        continues, patches = unit > 0, find(c, unit) + group * self.depth
                        rows = c[packed] + (left.extent(c, unit)[0] - first) * panels.size
                        right = _PanelRows(rows, panels.size, [c.width] * len(lanes))
                        result = _PanelRows(c[self.result] + channel, gradient.channels, lanes)
                        slab_tiles = tile, c.minimum(last_tile, tile + slab)
                        self._panel(c, unit, continues, patches, right, result, slab_tiles)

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
        tiles = len(self.runs) * ceil_div(self.run, self.tile)
        steps = ceil_div(len(self.runs) * self.run, self.tile) if self.is_unrolled else tiles
        ahead = Prefetcher(c, upcoming, self.panels.total * steps, self.left.unit_rows)
        for _, group, column, columns in self.panels.each(c, 0, self.panels.total):
            channel, lanes = group * self.panels.columns + column, lanes_of(columns, c.width)
            right, patches = _PanelRows(rows + channel, pitch, lanes), left + group * self.depth
            result = _PanelRows(sums + channel, self.gradient.channels, lanes)
            self._panel(c, unit, continues, patches, right, result, (0, tiles), ahead)

    def _panel(
        self,
        c: Code,
        unit: Int,
        continues: Flag,
        left: Pointer,
        right: _PanelRows,
        result: _PanelRows,
        tiles: tuple[Index, Index],
        ahead: Prefetcher | None = None,
    ) -> None:
        """Multiply a unit by one panel of the gradient, for a range of tiles."""
        loops = [Loop(count, floats, rows * right.pitch) for count, floats, rows in self.left.row_loops(c, unit)]
        for offset, offsets, row in self._tiles(c, *tiles):
            first = result.address + row * result.pitch
            if self.by_rows and not self.is_small:
                for r, line in itertools.product(range(len(offsets)), range(0, sum(result.lanes), LINE)):
                    c.prefetch(first + (r * result.pitch + line))
            sums = multiply(c, left + offset, offsets, right.address, right.lanes, loops, None, ahead, dot_of(self.paired))
            store_tile(c, first, result.pitch, sums, result.lanes, continues)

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
