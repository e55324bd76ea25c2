"""The filters of a convolution, transformed to points."""

from dataclasses import dataclass, replace

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.packing import Packing
from mstrain.kernels.parts.tiling import Panels
from mstrain.kernels.products.winograd.blocks import point_pitch
from mstrain.kernels.products.winograd.transforms import Transforms, to_points
from mstrain.kernels.sizes import round_up

_SLICE = 16  # input channels


@dataclass(frozen=True)
class FilterPoints(Packing):
    """Panels of `size` output channels, each [points, planes * depth, size], for blocks of `block` results a side.

    Attributes:
        taps: The numbers of a plane's taps, line by line in the order of the cells that they meet.
    """

    size: int
    block: int
    taps: tuple[tuple[int, ...], ...]

    @property
    def panels(self) -> Panels:
        return Panels(1, self.weights.columns, self.size)

    @property
    def shape(self) -> tuple[int, int, int]:
        channels = self.weights.taps // 9 * self.weights.depth
        return self.panels.total, (self.block + 2) ** 2, point_pitch(channels, self.size)

    def skipped(self, z_tap: Index, first: Index) -> Index:
        """Return the elements of the filters before an input channel of one plane."""
        return z_tap * (9 * self.weights.tap_stride) + first * self.weights.depth_stride

    def add_phase(self, k: Kernel, destination: Buffer) -> None:
        (count, points, plane), depth = self.shape, self.weights.depth
        slices, staged = Panels(self.weights.taps // 9, depth, _SLICE), k.local(9, _SLICE, self.size)
        tasks = k.task_count(slices.total, 4 * count * points * plane / k.target.width, 1)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            for _, z_tap, first, channels in slices.each(c, *c.share(task, tasks, slices.total)):
                for panel, _, column, columns in self.panels.each(c, 0, count):
                    to = c[destination] + (panel * (points * plane) + (z_tap * depth + first) * self.size)
                    self.transform(c, self.skipped(z_tap, first), channels, column, columns, c[staged], to, plane)

    def transform(
        self,
        c: Code,
        skipped: Index,
        count: int,
        column: Index,
        columns: int,
        staged: Pointer,
        destination: Pointer,
        plane: int,
    ) -> None:
        """Write [points, count, size], with points `plane` floats apart, for `count` input channels after `skipped`.

        `staged` is room for [9, count, size].
        """
        filters, matrix = self.weights, Transforms(self.block).filters
        if filters.is_quantized or filters.column_stride != 1 or columns % c.width:
            replace(filters, taps=9, depth=count).pack(c, filters.start(0, column) + skipped, columns, staged)
            row_stride = round_up(columns, c.width)
            source, tap_stride = staged, count * row_stride
        else:
            source = filters.address(c, 0, column) + skipped
            tap_stride, row_stride = filters.tap_stride, filters.depth_stride
        with c.loop(count) as row, c.loop(0, columns, c.width) as lane:
            start, to = source + (row * row_stride + lane), destination + (row * self.size + lane)
            grid = [[c.load(start + tap * tap_stride) for tap in line] for line in self.taps]
            for point, value in enumerate(to_points(matrix, grid)):
                c.store(to + point * plane, value)
