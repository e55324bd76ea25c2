"""The left operand of a product: the rows of a matrix, or the windows of images.

Both are cut into units that fit a cache. A unit is staged, that is, copied with its source's steps applied and zeros
around it, unless it can be read where it lies.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.parts.axes import Axes, Axis
from mstrain.kernels.parts.chain import SourceReader
from mstrain.kernels.parts.prefetching import MemoryRange
from mstrain.kernels.parts.tiling import row_shapes
from mstrain.kernels.sizes import FLOAT_BYTES, ceil_div, even_size, round_up, split
from mstrain.kernels.target import LINE, Target


class TapLoop(NamedTuple):
    """Filter taps along one axis: how many, the floats between their cells, and the distance of their numbers."""

    iterations: Index
    floats: int
    taps: int


class Tile(NamedTuple):
    """The rows of the left operand for one register tile.

    Attributes:
        address: The first row's first float.
        offsets: Floats from there to each row.
        row: The number of the result's row for the first of them.
        rows: The distance from there to each result row.
        first_tap: The number of the filter tap that meets `address`.
        taps: The loops over the taps.
    """

    address: Pointer
    offsets: Sequence[int]
    row: Index
    rows: Sequence[int]
    first_tap: Index = 0
    taps: Sequence[TapLoop] = ()


def staged_pitch(channels: int, width: int) -> int:
    """Return the floats between staged rows: whole vectors, and not so round that rows crowd into few cache sets."""
    if channels < width:
        return channels
    return channels + LINE if channels % 128 == 0 else round_up(channels, width)


class MatrixRows:
    """The rows of a matrix.

    Attributes:
        count: Rows of the result.
        pitch: Floats from one row to the next, as the unit is read.
        depth_stride: Floats from one element of a row to the next.
        most_units: Into how many units the rows can be cut.
        in_place: Units are read where they lie.
    """

    taps = classes = 1

    def __init__(
        self, target: Target, reader: SourceReader, count: int, *, transposed: bool = False, stage: bool = False
    ):
        self.target, self.reader, self.count = target, reader, count
        self.in_place = reader.is_plain and not stage
        self.pitch = reader.channels if self.in_place else staged_pitch(reader.channels, target.width)
        self.depth_stride = 1
        if transposed:
            self.pitch, self.depth_stride = 1, count
        self.row_stride, self.most_units = self.pitch, count
        self.tile = self.unit_rows = self.units = self.staged_size = 0

    def reading(self, reader: SourceReader) -> "MatrixRows":
        """Return the rows of the same matrix as another reader gives it."""
        return MatrixRows(self.target, reader, math.prod(reader.shape[:-1]))

    def tile_shapes(self) -> dict[int, list[tuple[int, int]]]:
        """Return the possible tiles, for `choose_tile`."""
        return row_shapes(self.count)

    def cut(self, tile: int, least_units: int, most_rows: int = 0, multiple: int = 1) -> None:
        """Fix the tile's shape and the units, of at most about `most_rows` rows if that is given."""
        fitting = most_rows or max(48, self.target.l1 // (12 * self.reader.channels))
        self.cut_into(tile, even_size(self.count, min(fitting, 256), math.lcm(tile, multiple), least_units))

    def cut_into(self, tile: int, unit_rows: int) -> None:
        """Fix the tile's shape, and units of exactly `unit_rows` rows."""
        self.tile, self.unit_rows = tile, unit_rows
        self.units = ceil_div(self.count, self.unit_rows)
        self.staged_size = round_up(self.unit_rows * self.pitch, LINE)

    def extent(self, c: Code, unit: Int) -> tuple[Int, Index]:
        """Return a unit's first row and its number of rows."""
        first = unit * self.unit_rows
        return first, c.minimum(self.unit_rows, self.count - first) if self.count % self.unit_rows else self.unit_rows

    def origin(self, c: Code, unit: Int) -> Pointer:
        """Return where a unit that is read in place starts."""
        return c[self.reader.buffer] + unit * (self.unit_rows * self.pitch)

    def memory_ranges(self, c: Code, unit: Int) -> list[MemoryRange]:
        """Return the memory that a unit comes from."""
        return self.reader.memory_ranges(unit * self.unit_rows, self.unit_rows)

    def results(self, c: Code, unit: Int) -> tuple[Index, int]:
        """Return the first result row of a unit, and how many a whole unit has."""
        return unit * self.unit_rows, self.unit_rows

    def stage(self, c: Code, unit: Int, destination: Pointer) -> None:
        """Compute a unit into `staged_size` floats."""
        self.reader.copy(c, *self.extent(c, unit), destination, self.pitch)

    def tiles(self, c: Code, unit: Int, address: Pointer) -> Iterator[Tile]:
        """Loop over the tiles of the unit at `address`."""
        first, count = self.extent(c, unit)
        rest = self.count % self.tile

        def tile(start: Index, rows: int) -> Tile:
            return Tile(address + start * self.pitch, [r * self.pitch for r in range(rows)], first + start, range(rows))

        with c.loop(0, count - (self.tile - 1), self.tile) as start:
            yield tile(start, self.tile)
        if rest:
            with c.when(unit.equals(self.units - 1)):
                yield tile(count - rest, rest)

    def row_loops(self, c: Code, unit: Int) -> list[tuple[Index, int, int]]:
        """Return loops over a unit's rows, as (iterations, floats of this operand, rows of the result)."""
        return [(self.extent(c, unit)[1], self.pitch, 1)]

    def tap_offsets(self) -> list[list[int]]:
        """Return the floats from a row's start to each tap's cell, line by line."""
        return [[0]]


class ImageWindows:
    """The windows of images [N, H, W, C]. A unit is some whole images, or a band of one.

    Each plane of a volume's result counts as an image. Its staged lines hold those of all the planes that it reads, one
    after another and `plane` floats apart.
    """

    depth_stride = 1

    def __init__(self, target: Target, reader: SourceReader, axes: Axes, *, planar: bool = False) -> None:
        """With `planar`, a unit is staged one vector of channels at a time."""
        self.target, self.reader, self.axes = target, reader, axes
        self.z, self.y, self.x = z, y, x = axes
        self.batch, self.taps = reader.shape[0] * z.results, z.window * y.window * x.window
        self.classes, self.most_units = y.classes * x.classes, self.batch * y.positions()
        self.count = self.batch * y.results * x.results
        self.in_place = reader.is_plain and z.is_pointwise and not (y.needs_zeros or x.needs_zeros or planar)
        if planar:
            self.pitch = target.width
        else:
            self.pitch = reader.channels if self.in_place else staged_pitch(reader.channels, target.width)
        self.plane = (x.size if self.in_place else x.cells) * self.pitch
        self.line = z.window * self.plane
        self.row_stride = self.pitch * x.step
        # Tiles of one line leave out the taps that meet only zeros, where those are many.
        inside = sum(0 <= p * y.step + tap.cell < y.size for p in range(y.positions()) for tap in y.taps[0])
        self._share_inside = inside / (y.positions() * y.window)
        self._skips_lines = (
            y.classes == 1 and y.spacing.cell != 0 and len(y.taps[0]) == y.window and self._share_inside < 0.95
        )
        self.tile = (1, 1, 1)
        self.images = self.band = self.bands = self.units = self.unit_rows = self.image = self.staged_size = 0

    def reading(self, reader: SourceReader) -> "ImageWindows":
        """Return the same windows of the images as another reader gives them."""
        return type(self)(self.target, reader, self.axes)

    def tile_shapes(self) -> dict[tuple[int, int, int], list[tuple[int, int]]]:
        """Return the possible tiles as (images, height, width), for `choose_tile`."""
        height, widths = self.y.positions(), [self.x.positions(c) for c in range(self.x.classes)]
        heights = [1] if self.y.results % self.y.classes else [h for h in range(1, 17) if height % h == 0]
        shapes = {}
        for h, w in itertools.product(heights, range(1, min(widths[0], 16) + 1)):
            for n in range(1, 16 // (h * w) + 1):
                if n == 1 or ((h, w) == (height, widths[0]) and self.batch % n == 0):
                    times = self.batch // n * (height // h)
                    if h == 1 and self._skips_lines:
                        times = max(1, round(times * self._share_inside))
                    shapes[n, h, w] = [(n * h * run, times * m) for size in set(widths) for run, m in split(size, w)]
        return shapes

    def cut(self, tile: tuple[int, int, int], least_units: int, most_rows: int = 0, budget: int = 0) -> None:
        """Fix the tile's shape and the units, of at most about `most_rows` results and `budget` staged bytes."""
        y, height = self.y, self.y.positions()
        lines = (budget or self.target.l2 // 8) // (FLOAT_BYTES * self.line)
        fitting = max((lines - y.span) // y.step + 1, y.span)
        # A band that is lower than its windows would be staged mostly for its margins.
        wanted = max(ceil_div(most_rows or self.count, self.x.results), 1 if self.in_place else y.span // y.step)
        fitting = min(fitting, ceil_div(self.batch * height, least_units), wanted)
        self.tile = tile
        shares = min(least_units, self.target.threads)
        shares_of_image = shares // math.gcd(shares, self.batch) if fitting < height else 1
        self.band = height if tile[0] > 1 else even_size(height, fitting, tile[1], shares_of_image)
        self.images = even_size(self.batch, min(fitting // height, lines // y.cells), tile[0], shares)
        self.bands = ceil_div(height, self.band)
        self.units = ceil_div(self.batch, self.images) * self.bands
        self.unit_rows = self.images * self.band * self.x.results
        self.image = (y.size if self.in_place else (self.band - 1) * y.step + y.span) * self.line
        self.staged_size = round_up(self.images * self.image, LINE)

    def bounds(self, c: Code, unit: Int) -> tuple[Int, Index, Index, Index]:
        """Return a unit's first image, its number of images, its first vertical position and its number of those."""
        image, top = unit // self.bands * self.images, (unit % self.bands * self.band if self.bands > 1 else 0)
        height = self.y.positions()
        images = c.minimum(self.images, self.batch - image) if self.batch % self.images else self.images
        return image, images, top, c.minimum(self.band, height - top) if height % self.band else self.band

    def extent(self, c: Code, unit: Int) -> tuple[Int, Index]:
        """Return the first result row of a unit that has one class, and its number of rows."""
        image, images, top, lines = self.bounds(c, unit)
        return (image * self.y.results + top) * self.x.results, images * lines * self.x.results

    def origin(self, c: Code, unit: Int) -> Pointer:
        """Return where a unit that is read in place starts."""
        image, _, top, _ = self.bounds(c, unit)
        first = image * self.image + (top * self.y.step + self.y.low) * self.line + self.x.low * self.pitch
        return c[self.reader.buffer] + first

    def memory_ranges(self, c: Code, unit: Int) -> list[MemoryRange]:
        """Return the memory that a unit comes from."""
        (image, _, top, _), y = self.bounds(c, unit), self.y
        lines = self.images * min(y.size, (self.band - 1) * y.step + y.span)
        image = self._source_image(image, 0 if self.z.transposed else self.z.window - 1)[0]  # the others are cached
        return self.reader.memory_ranges(
            (image * y.size + c.maximum(0, top * y.step + y.low)) * self.x.size, lines * self.x.size
        )

    def results(self, c: Code, unit: Int) -> tuple[Index, int]:
        """Return the first result row of a unit, and how many a whole unit has."""
        image, _, top, _ = self.bounds(c, unit)
        return (image * self.y.results + top * self.y.classes) * self.x.results, self.unit_rows * self.y.classes

    def stage(self, c: Code, unit: Int, destination: Pointer) -> None:
        """Compute a unit into `staged_size` floats."""
        for line, before, row, count in self.staged_lines(c, unit, destination):
            c.fill(line, before * self.pitch)
            self.reader.copy(c, row, count, line + before * self.pitch, self.pitch)
            c.fill(line + (before + count) * self.pitch, (self.x.cells - before - count) * self.pitch)

    def staged_lines(self, c: Code, unit: Int, destination: Pointer) -> Iterator[tuple[Pointer, int, Int, int]]:
        """Zero a unit's lines that lie outside the image, and loop over the others.

        Yields:
            The line's place, its cells before the image, and the first and the number of the source's rows.
        """
        y, x = self.y, self.x
        first_image, images, top, positions = self.bounds(c, unit)
        inside = max(0, min(x.size, x.low + x.cells) - max(0, x.low))
        with c.loop(images) as image, c.loop(self.z.window) as plane:
            source, has_plane = self._source_image(first_image + image, plane)
            with c.loop((positions - 1) * y.step + y.span) as line:
                cell = line + (top * y.step + y.low)
                address = destination + (image * self.image + line * self.line + plane * self.plane)
                has_line = has_plane & (cell >= 0) & (cell < y.size)
                with c.when(has_line):
                    row = (source * y.size + cell) * x.size + max(0, x.low)
                    yield address, min(max(0, -x.low), x.cells), row, inside
                if y.needs_zeros or not self.z.is_pointwise:
                    with c.when(~has_line):
                        c.fill(address, self.plane)

    def _source_image(self, image: Int, plane: Index) -> tuple[Int, Flag]:
        """Return the image of the source that one tap across the planes meets, and whether there is one."""
        cell, exists = self.z.cell(image % self.z.results, plane)
        return image // self.z.results * self.z.size + cell, exists

    def lines(self, c: Code, unit: Int, address: Pointer, remainder: Index) -> Iterator[tuple[Pointer, Int, Int]]:
        """Loop over one vertical class of a unit, a tile's height at a time, as (cells, result row, position)."""
        y = self.y
        first_image, images, top, positions = self.bounds(c, unit)
        if y.results % y.classes:
            positions = c.minimum(positions, (y.results + y.classes - 1 - remainder) // y.classes - top)
        with c.loop(0, images, self.tile[0]) as image, c.loop(0, positions, self.tile[1]) as position:
            row = ((first_image + image) * y.results + (position + top) * y.classes + remainder) * self.x.results
            yield address + (image * self.image + position * (y.step * self.line)), row, position + top

    def tiles(self, c: Code, unit: Int, address: Pointer) -> Iterator[Tile]:
        """Loop over the tiles of the unit at `address`."""
        y, x = self.y, self.x
        for y_class, _, y_taps, y_tap, y_cell in _classes(c, y, [range(y.classes)]):
            for cells, row, position in self.lines(c, unit, address, y_class):
                skips_taps = self.tile[1] == 1 and self._skips_lines
                skipped, y_count = self._taps_inside(c, position) if skips_taps else (0, y_taps)
                cells += skipped * (y.spacing.cell * self.line)
                longer = x.results % x.classes
                for x_class, width, x_taps, x_tap, x_cell in _classes(c, x, [range(longer), range(longer, x.classes)]):
                    taps = (
                        TapLoop(self.z.window, self.plane, y.window * x.window),
                        TapLoop(y_count, y.spacing.cell * self.line, y.spacing.number * x.window),
                        TapLoop(x_taps, x.spacing.cell * self.pitch, x.spacing.number),
                    )
                    for start, run in self._runs(c, unit, width):
                        places = list(itertools.product(range(self.tile[0]), range(self.tile[1]), range(run)))
                        yield Tile(
                            cells + (y_cell * self.line + (start * x.step + x_cell) * self.pitch),
                            [n * self.image + h * y.step * self.line + w * self.row_stride for n, h, w in places],
                            row + start * x.classes + x_class,
                            [(n * y.results + h * y.classes) * x.results + w * x.classes for n, h, w in places],
                            (y_tap + skipped * y.spacing.number) * x.window + x_tap,
                            taps,
                        )

    def _runs(self, c: Code, unit: Int, width: int) -> Iterator[tuple[Index, int]]:
        """Loop over the tiles along a unit's line of `width` positions, as (first position, positions)."""
        return c.blocks(width, self.tile[2])

    def _taps_inside(self, c: Code, position: Int) -> tuple[Index, Index]:
        """Return how many vertical taps at a position meet zeros before the first that meets the image, and how many do."""
        y = self.y
        cell = position * y.step + y.taps[0][0].cell
        distance = cell if y.spacing.cell > 0 else y.size - 1 - cell  # from the edge at which the taps come in
        gap = abs(y.spacing.cell)
        skipped, passed = (c.maximum(0, (edge + gap - 1) - distance) // gap for edge in (0, y.size))
        return skipped, c.minimum(y.window, passed) - skipped

    def row_loops(self, c: Code, unit: Int) -> list[tuple[Index, int, int]]:
        """Return loops over the windows of a unit that has one class, as (iterations, floats, rows of the result)."""
        _, images, _, lines = self.bounds(c, unit)
        width = self.x.results
        return [
            (images, self.image, self.band * width),
            (lines, self.y.step * self.line, width),
            (width, self.row_stride, 1),
        ]

    def tap_offsets(self) -> list[list[int]]:
        """Return the floats from a window's start to each tap's cell, line by line."""
        y, x = self.y, self.x
        lines = [
            plane * self.plane + (tap.cell - y.low) * self.line for plane in range(self.z.window) for tap in y.taps[0]
        ]
        return [[line + (tap.cell - x.low) * self.pitch for tap in x.taps[0]] for line in lines]


def _classes(c: Code, axis: Axis, runs: Sequence[range]) -> Iterator[tuple[Index, int, Index, Index, Index]]:
    """Loop over runs of classes, as (class, positions, taps, first tap's index, first tap's cell past `low`)."""
    summaries = [(len(taps), taps[0].number, taps[0].cell - axis.low) if taps else (0, 0, 0) for taps in axis.taps]
    for run in filter(None, runs):
        if len(run) == 1:
            yield run[0], axis.positions(run[0]), *summaries[run[0]]
            continue
        table = c.table(list(itertools.chain(*summaries)))
        with c.loop(run.start, run.stop) as number:
            taps, index, cell = (c.load_int(table + (number * 3 + column)) for column in range(3))
            yield number, axis.positions(run[0]), taps, index, cell


Patches = MatrixRows | ImageWindows


def span_of(c: Code, patches: Patches, start: Int, units: int) -> tuple[Int, Int, Int]:
    """For up to `units` units from `start` on, return the unit after them, their first row and their number of rows."""
    stop = c.minimum(start + units, patches.units)
    first, (last, count) = patches.extent(c, start)[0], patches.extent(c, stop - 1)
    return stop, first, last + count - first
