"""Depthwise convolution: one routine for the result, the input gradient and the filter gradient.

Channels lie across the lanes. One vector of them is staged at a time, as a plane that stays in the first-level cache,
with its filter in registers. A tile is a run of results along a line, whose windows share their loads.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from mstrain.kernels.codegen.code import Buffer, Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Apply, Chain, Read, SourceReader
from mstrain.kernels.parts.partials import Partials
from mstrain.kernels.parts.patches import ImageWindows
from mstrain.kernels.parts.prefetching import Prefetcher
from mstrain.kernels.parts.tiling import Panels, TaskGrid
from mstrain.kernels.sizes import ceil_div, even_size

_UNROLLED_TAPS = 9


def add_phases(
    k: Kernel,
    windows: ImageWindows,
    filters: Buffer | None = None,
    result: Chain | None = None,
    partner: tuple[SourceReader, Buffer] | None = None,
) -> None:
    """Add the phases of a depthwise convolution, of a filter gradient, or of both.

    Args:
        k: The kernel.
        windows: The input; or for an input gradient the result's gradient, with transposed axes.
        filters: [taps, channels], to multiply the windows by.
        result: The epilogue of that product.
        partner: For a filter gradient: its other factor, which has the product's shape, and the buffer for the result.
    """
    target, channels, x = k.target, windows.reader.channels, windows.x
    windows = ImageWindows(target, windows.reader, windows.axes, planar=True)
    vectors = ceil_div(channels, target.width)
    work, panels = windows.count * vectors * (windows.taps + 4), Panels(1, channels, target.width)
    tasks = k.task_count(windows.most_units * vectors, work, 4 if windows.count > 1024 else 1)
    # A pointwise layer with so few rows shares out its channels too, so each thread finds its own in its cache.
    down = 1 if 2 * windows.count < channels else min(tasks, windows.most_units)
    windows.cut((1, 1, 1), down, budget=min(target.l1 // 2, target.l2 // (8 * vectors * windows.classes)))
    down = min(down, windows.units)
    grid = TaskGrid(down, min(vectors, tasks // down), target.width)
    staged = k.local(windows.staged_size)
    weights, sums = k.local(windows.taps, target.width), k.local(windows.taps, target.width)
    partials = Partials(k, down, windows.taps * channels, partner[1]) if partner else None
    most = target.registers // (5 if partner and result else 4)
    run = even_size(x.positions(), max(1, most // x.classes)) * x.classes

    def stage(c: Code, unit: Int, channel: Index, lanes: int) -> None:
        with windows.reader.column(c, channel, lanes) as read:
            for line, before, row, count in windows.staged_lines(c, unit, c[staged]):
                for start, length in c.blocks(count, even_size(max(count, 1), 8)):
                    destination = line + (start + before) * c.width
                    for offset, value in enumerate(read(row + start, range(length))):
                        c.store(destination + offset * c.width, value)

    def plane(c: Code, unit: Int, channel: Index, lanes: int, ahead: Prefetcher) -> None:
        tile = _PlaneOperands(c, windows, ahead)
        with contextlib.ExitStack() as stack:
            if filters and result:
                tile.weights = _TapVectors(
                    c, c[weights], windows.taps, lambda tap: c.load(c[filters] + (tap * channels + channel), lanes)
                )
                tile.apply = stack.enter_context(result.column(c, channel, lanes))
            if partner:
                tile.sums = _TapVectors(c, c[sums], windows.taps, lambda tap: c.vector(0.0))
                tile.read_partner = stack.enter_context(partner[0].column(c, channel, lanes))
            for y_class in range(windows.y.classes):
                for cells, row, _ in windows.lines(c, unit, c[staged], y_class):
                    for start, count in c.blocks(x.results, run):
                        tile.emit(cells + start // x.classes * windows.row_stride, y_class, row + start, count)
        if partials and tile.sums:
            for tap in tile.sums.each():
                address = partials.of(c, c.task // grid.across) + (tap * channels + channel)
                c.store(address, c.load(address, lanes) + tile.sums[tap], lanes)

    @(result.phase(grid) if result else k.phase(grid.tasks))
    def _(c: Code, task: Int) -> None:
        c.fill(c[staged], windows.staged_size)  # the cells beside the image stay zero
        own = c.share(task % grid.across, grid.across, vectors) if grid.across > 1 else (0, vectors)
        if partials:
            with c.loop(windows.taps) as tap:
                for _, _, channel, lanes in panels.each(c, *own):
                    c.fill(partials.of(c, task // grid.across) + (tap * channels + channel), lanes)
        with c.loop(*c.share(task // grid.across, down, windows.units)) as unit:
            (row, rows), ranges = windows.results(c, unit + 1), windows.memory_ranges(c, unit + 1)
            if result:
                ranges += result.memory_ranges(row, rows)
            if partner:
                ranges += partner[0].memory_ranges(row, rows)
            ahead = Prefetcher(c, ranges if grid.across == 1 else (), rows // run * vectors)
            for _, _, channel, lanes in panels.each(c, *own):
                stage(c, unit, channel, lanes)
                plane(c, unit, channel, lanes, ahead)

    if partials:
        partials.add_total_phase()


class _TapVectors:
    """A vector for each tap: in registers for a small filter, else in local memory."""

    def __init__(self, c: Code, memory: Pointer, taps: int, initial: Callable[[Index], Vector]) -> None:
        self.c, self.memory, self.taps = c, memory, taps
        self.registers = [Variable(c.vector(0.0)) for _ in range(taps)] if taps <= _UNROLLED_TAPS else []
        for tap in self.each():
            self[tap] = initial(tap)

    def each(self) -> Iterator[Index]:
        """Loop over the taps."""
        if self.registers:
            yield from range(self.taps)
            return
        with self.c.loop(self.taps) as tap:
            yield tap

    def __getitem__(self, tap: Index) -> Vector:
        if self.registers and isinstance(tap, int):
            return self.registers[tap].value
        return self.c.load(self.memory + tap * self.c.width)

    def __setitem__(self, tap: Index, value: Vector) -> None:
        if self.registers and isinstance(tap, int):
            self.registers[tap].value = value
        else:
            self.c.store(self.memory + tap * self.c.width, value)


@dataclass
class _PlaneOperands:
    """What a plane's tiles work with: `weights` and `apply` for a product, `sums` and `read_partner` for a gradient."""

    c: Code
    windows: ImageWindows
    ahead: Prefetcher
    weights: _TapVectors | None = None
    apply: Apply | None = None
    sums: _TapVectors | None = None
    read_partner: Read | None = None

    def _lines(self, y_class: int) -> Iterator[tuple[Index, Index]]:
        """Loop over the lines of a class's window, as (number in the filter, floats from the window's start)."""
        windows, (z, y, x) = self.windows, self.windows.axes
        taps = y.taps[y_class]

        def line(plane: Index, index: Index) -> tuple[Index, Index]:
            number, cell = index * y.spacing.number + taps[0].number, index * y.spacing.cell + taps[0].cell
            return plane * y.window + number, plane * windows.plane + (cell - y.low) * windows.line

        if z.window * len(taps) * x.window <= _UNROLLED_TAPS:
            yield from itertools.starmap(line, itertools.product(range(z.window), range(len(taps))))
            return
        with self.c.loop(z.window) as plane, self.c.loop(len(taps)) as index:
            yield line(plane, index)

    def emit(self, cells: Pointer, y_class: int, row: Index, count: int) -> None:
        """Write the code for `count` consecutive results."""
        c, x = self.c, self.windows.x
        self.ahead.tile()
        totals = [Variable(c.vector(0.0)) for _ in range(count)]
        partners = self.read_partner(row, range(count)) if self.read_partner else []
        for y_tap, offset in self._lines(y_class):
            line = cells + offset

            @functools.cache
            def cell(number: int, line: Pointer = line) -> Vector:
                return c.load(line + (number - x.low) * c.width)

            for x_class, taps in enumerate(x.taps[:count]):
                for tap in taps:
                    uses = [(i, cell(i // x.classes * x.step + tap.cell)) for i in range(x_class, count, x.classes)]
                    number = y_tap * x.window + tap.number
                    if self.weights:
                        weight = self.weights[number]
                        for i, value in uses:
                            totals[i].value = c.fma(value, weight, totals[i].value)
                    if self.sums:
                        total = self.sums[number]
                        for i, value in uses:
                            total = c.fma(value, partners[i], total)
                        self.sums[number] = total
        if self.apply:
            self.apply([total.value for total in totals], row, range(count))
