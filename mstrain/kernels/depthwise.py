"""Depthwise convolution: one routine for the result, the input gradient and the filter gradient.

Channels lie across the lanes, and a tile is a run of results along a line, whose windows share their loads.
"""

import functools
from collections.abc import Iterator

from mstrain.kernels.code import Buffer, Code, Vector
from mstrain.kernels.ir import Index, Int, Pointer, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.lookahead import Lookahead
from mstrain.kernels.patches import Windows, even_size
from mstrain.kernels.steps import Chain, Reader
from mstrain.kernels.tile import ceil_div
from mstrain.kernels.weight_gradient import Partials

_UNROLLED_TAPS = 9


def add_phases(
    k: Kernel,
    windows: Windows,
    filters: Buffer | None = None,
    result: Chain | None = None,
    partner: tuple[Reader, Buffer] | None = None,
) -> None:
    """Add the phases of a depthwise convolution, of a filter gradient, or of both.

    Args:
        k: The kernel.
        windows: The input; or for an input gradient the result's gradient, with transposed axes.
        filters: [taps, channels], to multiply the windows by.
        result: What becomes of that product.
        partner: A tensor of the product's shape, and the buffer for the sums of it times each tap's cells.
    """
    target, channels = k.target, windows.reader.channels
    work = windows.count * ceil_div(channels, target.width) * (windows.taps + 4)
    tasks = k.task_count(windows.batch * windows.y.positions(), work, 4 if windows.count > 1024 else 1)
    windows.cut((1, 1, 1), tasks)
    tasks = min(tasks, windows.units)
    staged = None if windows.in_place else k.local(windows.staged_size)
    partials = Partials(k, tasks, windows.taps * channels, partner[1]) if partner else None
    most = target.registers // (5 if partner and result else 4)
    run = even_size(windows.x.positions(), max(1, most // windows.x.classes))

    @(result.phase(tasks) if result else k.phase(tasks))
    def _(c: Code, task: Int) -> None:
        sums = partials.of(c, task) if partials else None
        if sums is not None:
            c.fill(sums, windows.taps * channels)
        tile = _Tile(c, windows, filters, result, partner[0] if partner else None, sums)
        with c.loop(*c.share(task, tasks, windows.units)) as unit:
            address = c[staged] if staged else windows.origin(c, unit)
            if staged:
                windows.stage(c, unit, address)
            x, (next_row, rows) = windows.x, windows.results(c, unit + 1)
            stretches = windows.stretches(c, unit + 1)
            for user in (result, partner and partner[0]):
                stretches += user.stretches(next_row, rows) if user else []
            ahead = Lookahead(c, stretches, rows // (run * x.classes) * ceil_div(channels, c.width))
            for y_class in range(windows.y.classes):
                for cells, row, _ in windows.lines(c, unit, address, y_class):
                    for start, count in c.blocks(x.results, run * x.classes):
                        first = cells + start // x.classes * windows.row_stride
                        for channel, lanes in c.blocks(channels, c.width):
                            ahead.tile()
                            tile.emit(first + channel, y_class, row + start, count, channel, lanes)

    if partials:
        partials.add_total_phase()


class _Tile:
    def __init__(
        self,
        c: Code,
        windows: Windows,
        filters: Buffer | None,
        result: Chain | None,
        partner: Reader | None,
        sums: Pointer | None,
    ) -> None:
        self.c, self.windows, self.filters, self.result, self.partner, self.sums = (
            c,
            windows,
            filters,
            result,
            partner,
            sums,
        )

    def _lines(self, y_class: int) -> Iterator[tuple[Index, Index]]:
        """Loop over a class's vertical taps, as (index, cell)."""
        y = self.windows.y
        taps = y.taps[y_class]
        if len(taps) * self.windows.x.window <= _UNROLLED_TAPS or not taps:
            yield from taps
            return
        with self.c.loop(len(taps)) as turn:
            yield turn * y.spacing.number + taps[0].number, turn * y.spacing.cell + taps[0].cell

    def emit(self, cells: Pointer, y_class: int, row: Index, count: int, channel: Index, lanes: int) -> None:
        """Write the code for `count` consecutive results."""
        c, windows = self.c, self.windows
        x, channels = windows.x, windows.reader.channels
        totals = [Variable(c.vector(0.0)) for _ in range(count)]
        partners = self.partner.read(c, row, range(count), channel, lanes) if self.partner else []
        for y_tap, y_cell in self._lines(y_class):
            line = cells + (y_cell - windows.y.low) * windows.line

            @functools.cache
            def cell(number: int, line: Pointer = line) -> Vector:
                return c.load(line + (number - x.low) * windows.pitch, lanes)

            for x_class, taps in enumerate(x.taps):
                for tap in taps:
                    uses = [(i, cell(i // x.classes * x.step + tap.cell)) for i in range(x_class, count, x.classes)]
                    place = (y_tap * x.window + tap.number) * channels + channel
                    if self.filters and uses:
                        weight = c.load(c[self.filters] + place, lanes)
                        for i, value in uses:
                            totals[i].value = c.fma(value, weight, totals[i].value)
                    if self.sums is not None and uses:
                        total = c.load(self.sums + place, lanes)
                        for i, value in uses:
                            total = c.fma(value, partners[i], total)
                        c.store(self.sums + place, total, lanes)
        if self.result:
            self.result.apply(c, [total.value for total in totals], row, range(count), channel, lanes)
