"""Patches times weights: matrix products, convolutions and their input gradients."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from mstrain.kernels.code import Buffer, Code, Vector
from mstrain.kernels.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.lookahead import LINE, Lookahead, Stretch
from mstrain.kernels.patches import Patches, Tile
from mstrain.kernels.steps import Chain
from mstrain.kernels.tile import Loop, Panels, ceil_div, choose_tile, lanes_of, multiply

_LONG_TILE = 64  # turns after which memory that was asked for at a tile's start has arrived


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
        if self.column_stride == 1 or self.column_stride == self.depth:
            line = c.minimum(number, (columns - 1) // LINE)
            return (
                (source + line * LINE, self.depth_stride)
                if self.column_stride == 1
                else (source + line * (LINE * self.depth), LINE)
            )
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
                    square = [c.load(start + i * self.column_stride, rows) for i in range(count)]
                    for i, vector in enumerate(c.transpose(square + [c.vector(0.0)] * (c.width - count))[:rows]):
                        c.store(to + i * pitch, vector)


class Product:
    """The phases of one product.

    Small weights are packed once and the tasks share out the rows. Large weights are shared out instead: each task
    packs the panel that it is working on, and all read the same rows.

    Attributes:
        by_rows: The tasks share out the rows.
    """

    def __init__(
        self,
        k: Kernel,
        left: Patches,
        right: Weights,
        result: Chain,
        group_floats: int = 0,
        group_rows: int = 0,
        neighbours: int = 1,
    ) -> None:
        """Plan a product.

        From one group to the next, `left` moves `group_floats`, and the result `group_rows` rows if that is given, or
        else its columns. Each row of the product holds `neighbours` rows of the result.
        """
        self.k, self.left, self.right, self.result = k, left, right, result
        self.group_floats, self.group_rows = group_floats, group_rows
        self.neighbours = neighbours
        target, depth = k.target, right.taps * right.depth
        shapes: dict[Any, list[tuple[int, int]]] = left.tile_shapes()
        fits = 4 * depth * right.groups * right.columns <= target.l2 // 2
        # With very many rows it is they that must be read only once, even if the weights then come from further away.
        self.by_rows = not group_rows and left.count >= right.groups * right.columns * (0.5 if fits else 12)
        self.by_rows &= left.most_units >= target.threads
        shares = 1 if self.by_rows or right.groups > 1 else target.threads
        self.tile, vectors = choose_tile(target, shapes, right.columns, depth, left.row_stride, shares=shares)
        result.is_grouped = right.groups > 1
        self.panels = Panels(right.groups, right.columns, vectors * target.width)
        self.panel_size = depth * self.panels.size
        self.tile_rows = shapes[self.tile][0][0]
        row_tiles = sum(times for _, times in shapes[self.tile])
        is_dense = right.depth_stride == right.columns == self.panels.size
        self.packs = right.column_stride != 1 or not (is_dense or row_tiles <= 2)
        self.work = left.count * right.groups * ceil_div(right.columns, target.width) * (depth + result.cost)

    def add_phases(self) -> None:
        """Add the phases to the kernel."""
        if self.by_rows:
            self.add_row_phases(self.cut_rows(self.k.task_count(self.left.count, self.work)))
        else:
            self._add_panel_phases()

    def cut_rows(self, tasks: int) -> int:
        """Cut the rows into units for about so many tasks, and return how many there are to be."""
        self.left.cut(self.tile, tasks)
        return min(tasks, self.left.units)

    def add_row_phases(self, tasks: int, also: Callable[[Code, Int, Pointer], list[Stretch]] | None = None) -> None:
        """Add phases whose tasks share out the rows.

        `also(code, unit, address)` may use each unit first; it returns what it has fetched of the next one.
        """
        k, left, panels = self.k, self.left, self.panels
        packed = k.scratch(panels.total, self.panel_size) if self.packs else None
        staged = None if left.in_place else k.local(left.staged_size)
        if packed:
            packers = k.task_count(panels.total, 8 * panels.total * self.panel_size / k.target.width, 1)

            @k.phase(packers)
            def _(c: Code, task: Int) -> None:
                for panel, group, column, columns in panels.each(c, *c.share(task, packers, panels.total)):
                    self.right.pack(
                        c, self.right.address(c, group, column), columns, c[packed] + panel * self.panel_size
                    )

        @self.result.phase(tasks)
        def _(c: Code, task: Int) -> None:
            with c.loop(*c.share(task, tasks, left.units)) as unit:
                address = c[staged] if staged else left.origin(c, unit)
                if staged:
                    left.stage(c, unit, address)
                fetched = {stretch.buffer for stretch in also(c, unit, address)} if also else set()
                row, rows = left.results(c, unit + 1)
                stretches = [
                    *left.stretches(c, unit + 1),
                    *self.result.stretches(row * self.neighbours, rows * self.neighbours),
                ]
                stretches = [stretch for stretch in stretches if stretch.buffer not in fetched]
                ahead = Lookahead(
                    c,
                    stretches,
                    panels.total * ceil_div(rows, self.tile_rows),
                    self.panel_size // panels.size // left.classes,
                )
                for panel, group, column, columns in panels.each(c, 0, panels.total):
                    weights = c[packed] + panel * self.panel_size if packed else self.right.address(c, group, column)
                    self._multiply(c, unit, address, weights, group, column, columns, ahead)

    def _add_panel_phases(self) -> None:
        k, left, panels = self.k, self.left, self.panels
        across, down = share_grid(
            k, panels.total, min(left.most_units, left.count // 48), self.work + panels.total * self.panel_size / 4
        )
        left.cut(self.tile, max(down, 1 if left.in_place else k.target.threads))
        down = min(down, left.units)
        find = stage_all(k, left)
        packed = k.local(self.panel_size) if self.packs else None

        @self.result.phase(across * down)
        def _(c: Code, task: Int) -> None:
            for _, group, column, columns in panels.each(c, *c.share(task % across, across, panels.total)):
                weights = self.right.address(c, group, column)
                if packed:
                    self.right.pack(c, weights, columns, c[packed])
                with c.loop(*c.share(task // across, down, left.units)) as unit:
                    self._multiply(c, unit, find(c, unit), c[packed] if packed else weights, group, column, columns)

    def _multiply(
        self,
        c: Code,
        unit: Int,
        address: Pointer,
        weights: Pointer,
        group: Index,
        column: Index,
        columns: int,
        ahead: Lookahead | None = None,
    ) -> None:
        right, lanes = self.right, lanes_of(columns, c.width)
        pitch = len(lanes) * c.width if self.packs else right.depth_stride
        tap_stride = right.depth * pitch if self.packs else right.tap_stride
        channel = column if self.group_rows else group * right.columns + column
        for tile in self.left.tiles(c, unit, address + group * self.group_floats):
            if not ahead and self.neighbours == 1 and right.taps * right.depth >= _LONG_TILE:
                self.result.prefetch(c, tile.row + group * self.group_rows, tile.rows, channel, columns)
            loops = [Loop(turns, floats, taps * tap_stride) for turns, floats, taps in tile.taps]
            loops.append(Loop(right.depth, self.left.depth_stride, pitch))
            read = [c.width] * len(lanes) if self.packs else lanes
            sums = multiply(
                c, tile.address, tile.offsets, weights + tile.first_tap * tap_stride, read, loops, ahead=ahead
            )
            if self.neighbours > 1:
                self._apply_apart(c, sums[0], tile)
                continue
            row = tile.row + group * self.group_rows
            for v, count in enumerate(lanes):
                self.result.apply(c, sums[v], row, tile.rows, channel + v * c.width, count)

    def _apply_apart(self, c: Code, sums: Sequence[Vector], tile: Tile) -> None:
        count, channels = self.neighbours, self.result.channels
        parts = [[(n * channels + lane) % c.width for lane in range(c.width)] for n in range(count)]
        values = [c.shuffle(vector, vector, lanes) for vector in sums for lanes in parts]
        rows = [row * count + n for row in tile.rows for n in range(count)]
        self.result.apply(c, values, tile.row * count, rows, 0, channels)


def share_grid(k: Kernel, panels: int, pieces: int, work: float) -> tuple[int, int]:
    """Return into how many shares to cut the panels, and each of those along its other axis of at most `pieces`."""
    wanted, threads = k.task_count(panels * max(1, pieces), work), k.target.threads
    if wanted < threads:
        across = min(wanted, panels)
        return across, wanted // across
    # Cutting the other axis repeats work for each panel, so it is done only to give all threads the same load.
    if panels % threads == 0 or panels >= 8 * threads or pieces < 2:
        return min(panels, 8 * threads), 1
    return panels, min(pieces, next(n for n in range(2, threads + 1) if panels * n % threads == 0))


def stage_all(k: Kernel, patches: Patches) -> Callable[[Code, Int], Pointer]:
    """Add a phase that stages every unit, if that is needed, and return a function that finds a unit."""
    if patches.in_place:
        return patches.origin
    staged = k.scratch(patches.units, patches.staged_size)
    tasks = k.task_count(
        patches.units, patches.units * patches.staged_size * (2 + patches.reader.chain.cost) / k.target.width
    )

    def find(c: Code, unit: Int) -> Pointer:
        return c[staged] + unit * patches.staged_size

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, patches.units)) as unit:
            patches.stage(c, unit, find(c, unit))

    return find
