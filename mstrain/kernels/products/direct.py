"""Patches times weights: matrix products, convolutions and their input gradients."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain
from mstrain.kernels.parts.levels import LevelPacking, LevelRows, level_words
from mstrain.kernels.parts.packing import PanelPacking
from mstrain.kernels.parts.pairs import ChannelPairs, dot_of, suits_channel_pairs
from mstrain.kernels.parts.patches import Patches, Tile
from mstrain.kernels.parts.prefetching import MemoryRange, Prefetcher
from mstrain.kernels.parts.staging import stage_all, stage_each
from mstrain.kernels.parts.tile import Loop, multiply
from mstrain.kernels.parts.tiling import TaskGrid, TwoWayPlan, choose_tile, share_grid
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, lanes_of

_LONG_TILE = 64  # iterations after which memory that was prefetched at a tile's start has arrived


class Product(TwoWayPlan):
    """The phases of one product.

    Small weights are packed once and the tasks share out the rows. Large weights are shared out instead: each task
    packs the panel that it is working on, and all read the same rows. Frozen weights may come packed already.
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
        self.levels = level_words(k.target, right)
        self.paired = not (group_rows or self.levels) and suits_channel_pairs(k.target, left.count, right.depth)
        self.depth = right.depth  # in words
        if self.levels:
            left, self.depth = left.reading(LevelRows(left.reader, self.levels)), self.levels.count(self.depth)
        if self.paired:
            left, self.depth, group_floats = left.reading(ChannelPairs(left.reader)), self.depth // 2, group_floats // 2
        self.k, self.left, self.right, self.result = k, left, right, result
        self.group_floats, self.group_rows = group_floats, group_rows
        self.neighbours = neighbours
        target, depth = k.target, right.taps * self.depth
        shapes: dict[Any, list[tuple[int, int]]] = left.tile_shapes()
        fits = FLOAT_BYTES * depth * right.groups * right.columns <= target.l2 // 2
        # With very many rows it is they that must be read only once, even if the weights then come from further away.
        self.by_rows = not group_rows and left.count >= right.groups * right.columns * (0.5 if fits else 12)
        self.by_rows &= left.most_units >= target.threads
        shares = 1 if self.by_rows or right.groups > 1 else target.threads
        if self.levels and not target.has_byte_dots:  # each product takes a register before it is added
            target = replace(target, registers=target.registers - 1)
        self.tile, vectors = choose_tile(target, shapes, right.columns, depth, left.row_stride, shares=shares)
        result.is_grouped = right.groups > 1
        self.packing = PanelPacking(right, vectors * target.width, self.paired)
        if self.levels:
            self.packing = LevelPacking(right, self.packing.size, words=self.levels)
        self.panels, self.panel_size = self.packing.panels, self.packing.shape[1]
        self.tile_rows = shapes[self.tile][0][0]
        row_tiles = sum(times for _, times in shapes[self.tile])
        is_dense = right.depth_stride == right.columns == self.panels.size
        is_readable = right.column_stride == 1 and not (right.is_quantized or self.paired)
        self.packs = right.is_packed or not (is_readable and (is_dense or row_tiles <= 2))
        self.work = left.count * right.groups * ceil_div(right.columns, target.width) * (depth + result.cost)

    def _add_row_phases(self) -> None:
        tasks = self.k.task_count(self.left.count, self.work)
        self.left.cut(self.tile, tasks)
        self.add_unit_phases(min(tasks, self.left.units))

    def add_unit_phases(
        self, tasks: int, also: Callable[[Code, Int, Pointer], list[MemoryRange]] | None = None
    ) -> None:
        """Add phases whose tasks share out the units into which the rows have been cut.

        `also(code, unit, address)` may use each unit first; it returns what it has fetched of the next one.
        """
        k, left, panels = self.k, self.left, self.panels
        packed = self.packing.packed(k) if self.packs else None
        fetch = stage_each(k, left)

        @self.result.phase(tasks)
        def _(c: Code, task: Int) -> None:
            with c.loop(*c.share(task, tasks, left.units)) as unit:
                address = fetch(c, unit)
                fetched = {memory.buffer for memory in also(c, unit, address)} if also else set()
                row, rows = left.results(c, unit + 1)
                ranges = [
                    *left.memory_ranges(c, unit + 1),
                    *self.result.memory_ranges(row * self.neighbours, rows * self.neighbours),
                ]
                ranges = [memory for memory in ranges if memory.buffer not in fetched]
                tiles = panels.total * ceil_div(rows, self.tile_rows)
                ahead = Prefetcher(c, ranges, tiles, self.panel_size // panels.size // left.classes)
                for panel, group, column, columns in panels.each(c, 0, panels.total):
                    weights = c[packed] + panel * self.panel_size if packed else self.right.address(c, group, column)
                    self._multiply(c, unit, address, weights, group, column, columns, ahead)

    def _add_panel_phases(self) -> None:
        k, left, panels = self.k, self.left, self.panels
        across, down = share_grid(
            k, panels.total, min(left.most_units, left.count // 24), self.work + panels.total * self.panel_size / 4
        )
        left.cut(self.tile, max(down, 1 if left.in_place else k.target.threads))
        down = min(down, left.units)
        find = stage_all(k, left)
        packed = self.packing.packed(k) if self.right.is_packed else None
        together = min(self._panels_in_cache(), ceil_div(panels.total, across))
        own = k.local(together, self.panel_size) if self.packs and not packed else None

        def place(c: Code, first: Int, panel: Index, group: Index, column: Index) -> Pointer:
            if packed:
                return c[packed] + panel * self.panel_size
            return c[own] + (panel - first) * self.panel_size if own else self.right.address(c, group, column)

        # Groups may meet the same channels, or share a vector of them.
        @self.result.phase(TaskGrid(down, across, panels.size) if panels.groups == 1 else across * down)
        def _(c: Code, task: Int) -> None:
            start, stop = c.share(task % across, across, panels.total)
            with c.loop(start, stop, together) as first:
                last, ahead = c.minimum(first + together, stop), None
                if own:
                    for panel, group, column, columns in panels.each(c, first, last):
                        self.packing.pack_panel(c, group, column, columns, place(c, first, panel, group, column))
                if packed:
                    following = MemoryRange(packed, last * self.panel_size, together * self.panel_size)
                    tiles = together * ceil_div(left.count, self.tile_rows * down)
                    ahead = Prefetcher(c, [following], tiles, self.right.taps * self.depth)
                with c.loop(*c.share(task // across, down, left.units)) as unit:
                    for panel, group, column, columns in panels.each(c, first, last):
                        weights = place(c, first, panel, group, column)
                        self._multiply(c, unit, find(c, unit), weights, group, column, columns, ahead)

    def _panels_in_cache(self) -> int:
        """Return how many panels should share a pass over the rows, which come from the shared cache if they are many."""
        room, rows = self.k.target.l2 // 2, FLOAT_BYTES * math.prod(self.left.reader.shape)
        return max(1, room // (FLOAT_BYTES * self.panel_size)) if rows > room and self.panels.groups == 1 else 1

    def _multiply(
        self,
        c: Code,
        unit: Int,
        address: Pointer,
        weights: Pointer,
        group: Index,
        column: Index,
        columns: int,
        ahead: Prefetcher | None = None,
    ) -> None:
        right, lanes = self.right, lanes_of(columns, c.width)
        pitch = len(lanes) * c.width if self.packs else right.depth_stride
        tap_stride = self.packing.rows * pitch if self.packs else right.tap_stride
        channel = column if self.group_rows else group * right.columns + column
        for tile in self.left.tiles(c, unit, address + group * self.group_floats):
            if not self.by_rows and self.neighbours == 1 and right.taps * self.depth >= _LONG_TILE:
                self.result.prefetch(c, tile.row + group * self.group_rows, tile.rows, channel, columns)
            loops = [Loop(count, floats, taps * tap_stride) for count, floats, taps in tile.taps]
            loops.append(Loop(self.depth, self.left.depth_stride, pitch))
            read = [c.width] * len(lanes) if self.packs else lanes
            first = weights + tile.first_tap * tap_stride
            dot = Code.dot_levels if self.levels else dot_of(self.paired)
            sums = multiply(c, tile.address, tile.offsets, first, read, loops, ahead=ahead, dot=dot)
            if self.levels:
                sums = self.levels.corrected(c, sums, tile.address, tile.offsets, first, loops)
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
