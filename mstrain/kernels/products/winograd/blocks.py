"""Images as blocks of results, and the choice of the block's size."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.axes import Axes, Axis
from mstrain.kernels.parts.chain import Chain, SourceReader
from mstrain.kernels.parts.pairs import suits_channel_pairs
from mstrain.kernels.parts.patches import ImageWindows
from mstrain.kernels.parts.prefetching import Prefetcher
from mstrain.kernels.parts.staging import stage_each
from mstrain.kernels.products.winograd.pieces import FilterPieces
from mstrain.kernels.products.winograd.transforms import Transforms, to_points
from mstrain.kernels.sizes import ceil_div, round_up
from mstrain.kernels.target import LINE, Target
from mstrain.kernels.views import distance

# Cycles to transform one vector of a block's inputs, of its results, and of the filters; by its points.
_TRANSFORM_CYCLES = {4: (16, 12, 12), 6: (28, 24, 20), 16: (45, 30, 45), 36: (130, 90, 110)}
_FETCH_CYCLES = 0.8  # for each float of filters that were transformed ahead of time
_INTEGER_TIME = 1.2  # of a product of words, with their staging, beside one of floats
_BFLOAT16_TIME = 0.55  # of the direct method, with its staging. Blocks stay float32: their transforms magnify rounding.


def _as_image(volume: Axes) -> Axes:
    """Stand a single line upright, so that units are bands of it. Its cells lie as many abreast as it is dilated."""
    z, y, x = volume
    gap = x.dilation
    if y.size > 1 or not y.is_pointwise or x.stride > 1 or any(count % gap for count in (x.size, x.results, x.pad)):
        return volume
    upright = replace(x, size=x.size // gap, results=x.results // gap, dilation=1, pad=x.pad // gap)
    return Axes(z, upright, Axis(gap, gap))


def _shape(axes: Sequence[Axis], block: int) -> tuple[int, int]:
    lines, cells = (block if axis.window > 1 else 1 for axis in axes)
    return lines, cells


def choose_block(
    target: Target,
    batch: int,
    volume: Axes,
    depth: int,
    columns: int,
    largest: int = 4,
    *,
    packed: bool = False,
    in_integers: bool = False,
) -> int:
    """Return the side of the block that should be fastest, or 0 for the direct method.

    Args:
        packed: The filters are transformed ahead of time.
        in_integers: The direct method would multiply integers.
    """
    z, *axes = volume = _as_image(volume)
    pieces = FilterPieces.of(volume)
    if pieces.shape == (1, 1) or any(axis.window == 2 or (axis.stride, axis.dilation) != (1, 1) for axis in axes):
        return 0
    if pieces.total > 1 and depth % target.width:
        return 0
    batch, outputs = batch * z.results, ceil_div(columns, target.width)
    rows = batch * math.prod(axis.results for axis in axes)
    cycles = {0: 0.9 * rows * math.prod(pieces.window) * depth * outputs / 2}
    if in_integers:
        cycles[0] *= _INTEGER_TIME / target.levels_per_word
    elif suits_channel_pairs(target, rows, depth * z.window):
        cycles[0] *= _BFLOAT16_TIME
    depth *= pieces.total
    for block in range(2, largest + 1, 2):
        shape = _shape(axes, block)
        points = Transforms(shape).points
        input_cycles, result_cycles, filter_cycles = _TRANSFORM_CYCLES[points]
        count = batch * math.prod(ceil_div(axis.results, side) for axis, side in zip(axes, shape))
        products = 1.1 * max(count, 8) * points / 2
        if packed:
            products = max(products, points * target.width * _FETCH_CYCLES)
        else:
            products += filter_cycles
        if pieces.total > 1:
            input_cycles += input_cycles // 2  # their points outgrow the first-level cache
        transforms = ceil_div(depth, target.width) * input_cycles + outputs * result_cycles
        cycles[block] = depth * outputs * products + count * transforms
    return min(cycles, key=cycles.__getitem__)


def point_pitch(points: int, floats: int) -> int:
    """Return the floats from one block's points to the next's: an odd number of cache lines, to spread over the sets."""
    return (ceil_div(points * floats, LINE) | 1) * LINE


class Blocks:
    """The inputs of a convolution, transformed a unit at a time to [blocks, points, channels].

    What each of the filter's `pieces` meets counts as further channels.

    Attributes:
        windows: The overlapping squares of the input that the blocks read.
        depth: Floats from one point to the next.
        pitch: Floats from one block to the next.
        are_whole: No block reaches past the results' edge.
        result_rows: The rows from a block's first result to each of its results.
    """

    def __init__(self, k: Kernel, reader: SourceReader, volume: Axes, block: int) -> None:
        z, *axes = volume = _as_image(volume)
        self.shape = _shape(axes, block)
        self.k, self.axes, self.pieces, self.transforms = k, axes, FilterPieces.of(volume), Transforms(self.shape)
        y, x = (
            Axis(axis.size, ceil_div(axis.results, side), side + axis.window - 1, side, 1, -axis.low)
            for axis, side in zip(axes, self.shape)
        )
        self.windows = ImageWindows(k.target, reader, Axes(z, y, x))
        self.channels = self.pieces.total * reader.channels
        self.depth = round_up(self.channels, k.target.width)
        self.pitch = point_pitch(self.transforms.points, self.depth)
        self.count = self.windows.count
        self.are_whole = all(axis.results % side == 0 for axis, side in zip(axes, self.shape))
        self.result_rows = [a * axes[1].results + b for a in range(self.shape[0]) for b in range(self.shape[1])]

    def cut(self, least_units: int, most_blocks: int) -> None:
        """Fix the units."""
        if 1 in self.shape:  # such blocks have far fewer points
            most_blocks *= 3
        self.windows.cut((1, 1, 1), least_units, most_blocks, self.k.target.l2)
        self._fetch = stage_each(self.k, self.windows)

    @contextlib.contextmanager
    def each(self, c: Code, unit: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Loop over a unit's blocks, as (number in the unit, and the row, line and position of its first result)."""
        windows, (y, x) = self.windows, self.axes
        first_image, images, top, lines = windows.bounds(c, unit)
        with c.loop(images) as image, c.loop(lines) as line, c.loop(windows.x.results) as position:
            number = (image * windows.band + line) * windows.x.results + position
            line, position = (line + top) * self.shape[0], position * self.shape[1]
            yield number, ((first_image + image) * y.results + line) * x.results + position, line, position

    def prefetcher(self, c: Code, unit: Int, results: Chain | SourceReader, tiles: int, iterations: int) -> Prefetcher:
        """Return a prefetcher for a unit's inputs, and for its rows of a tensor that has the results' shape."""
        windows, (y, x), block = self.windows, self.axes, self.shape[0]
        image, _, top, _ = windows.bounds(c, unit)
        rows = windows.images * min(y.results, windows.band * block) * x.results
        ranges = results.memory_ranges((image * y.results + top * block) * x.results, rows)
        return Prefetcher(c, [*windows.memory_ranges(c, unit), *ranges], tiles, iterations)

    def transform(self, c: Code, unit: Int, destination: Pointer) -> None:
        """Write the points of a unit's blocks."""
        windows, address, channels = self.windows, self._fetch(c, unit), self.windows.reader.channels
        (_, images, _, lines), (height, width) = windows.bounds(c, unit), map(len, self.transforms.inputs)
        offsets = [line[:width] for line in windows.tap_offsets()[:height]]
        with c.loop(images) as image, c.loop(lines) as line, c.loop(windows.x.results) as position:
            cells = address + (
                image * windows.image + line * (windows.y.step * windows.line) + position * windows.row_stride
            )
            points = destination + ((image * windows.band + line) * windows.x.results + position) * self.pitch
            with c.loop(self.pieces.total) as piece:
                start = distance(self.pieces.start(c, piece), (windows.plane, windows.line, windows.pitch))
                for channel, lanes in c.blocks(channels, c.width):
                    source, target = cells + (start + channel), points + (piece * channels + channel)
                    grid = [[c.load(source + offset, lanes) for offset in row] for row in offsets]
                    for point, value in enumerate(to_points(self.transforms.inputs, grid)):
                        c.store(target + point * self.depth, value)

    def transform_all(self, spare: int) -> Buffer:
        """Add a phase that writes the points of all blocks, and return their buffer, with room for `spare` more."""
        k, units = self.k, self.windows.units
        points = k.scratch(self.count + spare, self.pitch)
        tasks = k.task_count(units, 8 * self.count * self.pitch / k.target.width)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            with c.loop(*c.share(task, tasks, units)) as unit:
                self.transform(c, unit, c[points] + self.windows.extent(c, unit)[0] * self.pitch)

        return points

    def joined_units(self, most_blocks: int) -> int:
        """Return how many consecutive units have about `most_blocks` blocks."""
        return min(self.windows.units, max(1, most_blocks // self.windows.unit_rows))
