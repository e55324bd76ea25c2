"""The filters of a convolution, transformed to points."""

from dataclasses import dataclass, replace

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.packing import Packing
from mstrain.kernels.parts.tiling import Panels
from mstrain.kernels.products.winograd.blocks import point_pitch
from mstrain.kernels.products.winograd.pieces import FilterPieces
from mstrain.kernels.products.winograd.transforms import Transforms, to_points
from mstrain.kernels.sizes import round_up

_SLICE = 16  # input channels


@dataclass(frozen=True)
class FilterPoints(Packing):
    """Panels of `size` output channels, each [points, pieces * depth, size], for blocks of the shape `block`."""

    size: int
    block: tuple[int, int]
    pieces: FilterPieces

    @property
    def panels(self) -> Panels:
        return Panels(1, self.weights.columns, self.size)

    @property
    def shape(self) -> tuple[int, int, int]:
        channels = self.pieces.total * self.weights.depth
        return self.panels.total, Transforms(self.block).points, point_pitch(channels, self.size)

    def add_phase(self, k: Kernel, destination: Buffer) -> None:
        (count, points, plane), depth = self.shape, self.weights.depth
        slices, staged = Panels(self.pieces.total, depth, _SLICE), k.local(9, _SLICE, self.size)
        tasks = k.task_count(slices.total, 4 * count * points * plane / k.target.width, 1)

        @k.phase(tasks)
        def _(c: Code, task: Int) -> None:
            for _, piece, first, channels in slices.each(c, *c.share(task, tasks, slices.total)):
                for panel, _, column, columns in self.panels.each(c, 0, count):
                    to = c[destination] + (panel * (points * plane) + (piece * depth + first) * self.size)
                    self.transform(c, piece, first, channels, column, columns, c[staged], to, plane)

    def transform(
        self,
        c: Code,
        piece: Index,
        first: Index,
        count: int,
        column: Index,
        columns: int,
        staged: Pointer,
        destination: Pointer,
        plane: int,
    ) -> None:
        """Write [points, count, size], with points `plane` floats apart, for `count` input channels from `first` on.

        `staged` is room for [9, count, size].
        """
        filters, taps, (height, width) = self.weights, self.pieces.taps(c, piece), self.pieces.shape
        skipped = self.pieces.first_tap(c, piece) * filters.tap_stride + first * filters.depth_stride
        if filters.is_quantized or filters.column_stride != 1 or columns % c.width:
            source, row_stride = staged, round_up(columns, c.width)
            offsets = [number * count * row_stride for number in range(len(taps))]
            table = c.table([tap.offset for tap in taps])
            with c.loop(len(taps)) as number:
                element = filters.start(0, column) + skipped + c.load_int(table + number) * filters.tap_stride
                replace(filters, taps=1, depth=count).pack(c, element, columns, staged + number * (count * row_stride))
        else:
            source, row_stride = filters.address(c, 0, column) + skipped, filters.depth_stride
            offsets = [tap.offset * filters.tap_stride for tap in taps]
        with c.loop(count) as row, c.loop(0, columns, c.width) as lane:
            start, to = source + (row * row_stride + lane), destination + (row * self.size + lane)
            values = [c.load(start + offset) for offset in offsets]
            values = [value if tap.is_own is None else value.where(tap.is_own) for value, tap in zip(values, taps)]
            grid = [values[line * width : (line + 1) * width] for line in range(height)]
            for point, value in enumerate(to_points(Transforms(self.block).filters, grid)):
                c.store(to + point * plane, value)
