"""Images as blocks of results, and the choice of the block's size."""

import contextlib
import math
from collections.abc import Iterator

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.axes import Axes, Axis
from mstrain.kernels.parts.chain import Chain, SourceReader
from mstrain.kernels.parts.pairs import suits_channel_pairs
from mstrain.kernels.parts.patches import ImageWindows
from mstrain.kernels.parts.prefetching import Prefetcher
from mstrain.kernels.parts.staging import stage_each
from mstrain.kernels.products.winograd.transforms import Transforms, to_points
from mstrain.kernels.sizes import ceil_div, round_up
from mstrain.kernels.target import LINE, Target

# Cycles to transform one vector of a block's inputs, of its results, and of the filters.
_TRANSFORM_CYCLES = {2: (45, 30, 45), 4: (130, 90, 110)}
_FETCH_CYCLES = 0.8  # for each float of filters that were transformed ahead of time
_INTEGER_TIME = 1.2  # of a product of words, with their staging, beside one of floats
_BFLOAT16_TIME = 0.55  # of the direct method, with its staging. Blocks stay float32: their transforms magnify rounding.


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
    """Return the block size that should be fastest, or 0 for the direct method.

    Args:
        packed: The filters are transformed ahead of time.
        in_integers: The direct method would multiply integers.
    """
    z, *axes = volume
    if any((axis.window, axis.stride, axis.dilation) != (3, 1, 1) for axis in axes):
        return 0
    if z.window > 1 and depth % target.width:
        return 0
    batch, depth = batch * z.results, depth * z.window
    inputs, outputs = ceil_div(depth, target.width), ceil_div(columns, target.width)
    cycles = {0: 0.9 * batch * math.prod(axis.results for axis in axes) * 9 * depth * outputs / 2}
    if in_integers:
        cycles[0] *= _INTEGER_TIME / target.levels_per_word
    elif suits_channel_pairs(target, batch * math.prod(axis.results for axis in axes), depth):
        cycles[0] *= _BFLOAT16_TIME
    for block, (input_cycles, result_cycles, filter_cycles) in _TRANSFORM_CYCLES.items():
        if block <= largest:
            count = batch * math.prod(ceil_div(axis.results, block) for axis in axes)
            points = (block + 2) ** 2
            products = 1.1 * max(count, 8) * points / 2
            if packed:
                products = max(products, points * target.width * _FETCH_CYCLES)
            else:
                products += filter_cycles
            cycles[block] = depth * outputs * products + count * (inputs * input_cycles + outputs * result_cycles)
    return min(cycles, key=cycles.__getitem__)


def point_pitch(points: int, floats: int) -> int:
    """Return the floats from one block's points to the next's: an odd number of cache lines, to spread over the sets."""
    return (ceil_div(points * floats, LINE) | 1) * LINE


class Blocks:
    """The inputs of a convolution, transformed a unit at a time to [blocks, points, channels].

    The planes under a volume's window count as further channels.

    Attributes:
        windows: The overlapping squares of the input that the blocks read.
        depth: Floats from one point to the next.
        pitch: Floats from one block to the next.
        are_whole: No block reaches past the results' edge.
        result_rows: The rows from a block's first result to each of its results.
    """

    def __init__(self, k: Kernel, reader: SourceReader, volume: Axes, block: int) -> None:
        z, *axes = volume
        self.k, self.axes, self.planes, self.transforms = k, axes, z.window, Transforms(block)
        y, x = (Axis(axis.size, ceil_div(axis.results, block), block + 2, block, 1, -axis.low) for axis in axes)
        self.windows = ImageWindows(k.target, reader, Axes(z, y, x))
        self.channels = z.window * reader.channels
        self.depth = round_up(self.channels, k.target.width)
        self.pitch = point_pitch(self.transforms.points, self.depth)
        self.count = self.windows.count
        self.are_whole = all(axis.results % block == 0 for axis in axes)
        self.result_rows = [a * axes[1].results + b for a in range(block) for b in range(block)]

    def cut(self, least_units: int, most_blocks: int) -> None:
        """Fix the units."""
        self.windows.cut((1, 1, 1), least_units, most_blocks, self.k.target.l2)
        self._fetch = stage_each(self.k, self.windows)

    @contextlib.contextmanager
    def each(self, c: Code, unit: Int) -> Iterator[tuple[Int, Int, Int, Int]]:
        """Loop over a unit's blocks, as (number in the unit, and the row, line and position of its first result)."""
        windows, (y, x), block = self.windows, self.axes, self.transforms.block
        first_image, images, top, lines = windows.bounds(c, unit)
        with c.loop(images) as image, c.loop(lines) as line, c.loop(windows.x.results) as position:
            number = (image * windows.band + line) * windows.x.results + position
            line, position = (line + top) * block, position * block
            yield number, ((first_image + image) * y.results + line) * x.results + position, line, position

    def prefetcher(self, c: Code, unit: Int, results: Chain | SourceReader, tiles: int, iterations: int) -> Prefetcher:
        """Return a prefetcher for a unit's inputs, and for its rows of a tensor that has the results' shape."""
        windows, (y, x), block = self.windows, self.axes, self.transforms.block
        image, _, top, _ = windows.bounds(c, unit)
        rows = windows.images * min(y.results, windows.band * block) * x.results
        ranges = results.memory_ranges((image * y.results + top * block) * x.results, rows)
        return Prefetcher(c, [*windows.memory_ranges(c, unit), *ranges], tiles, iterations)

    def transform(self, c: Code, unit: Int, destination: Pointer) -> None:
        """Write the points of a unit's blocks."""
        windows, address, channels = self.windows, self._fetch(c, unit), self.windows.reader.channels
        (_, images, _, lines), offsets = windows.bounds(c, unit), windows.tap_offsets()[: windows.y.window]
        with c.loop(images) as image, c.loop(lines) as line, c.loop(windows.x.results) as position:
            cells = address + (
                image * windows.image + line * (windows.y.step * windows.line) + position * windows.row_stride
            )
            points = destination + ((image * windows.band + line) * windows.x.results + position) * self.pitch
            with c.loop(self.planes) as plane:
                for channel, lanes in c.blocks(channels, c.width):
                    source, target = cells + (plane * windows.plane + channel), points + (plane * channels + channel)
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
