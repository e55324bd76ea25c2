"""Convolutions with so few output channels that one vector holds several neighbouring results.

Those results are one result of a convolution with a wider window and a longer stride, whose filter holds a shifted
copy of the true one for each of them.
"""

from dataclasses import dataclass

from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.axes import Axis
from mstrain.kernels.parts.chain import Chain
from mstrain.kernels.parts.lines import windows_of
from mstrain.kernels.parts.packing import Packing
from mstrain.kernels.parts.patches import ImageWindows
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.products.direct import Product


def _window(x: Axis, neighbours: int) -> int:
    return x.span + (neighbours - 1) * x.step


def choose_neighbours(width: int, x: Axis, filters: Weights) -> int:
    """Return how many results along a line should share a vector."""
    if filters.groups > 1 or x.classes > 1 or len(x.taps[0]) < x.window:
        return 1
    counts = [count for count in range(2, min(4, width // filters.columns) + 1) if x.results % count == 0]
    cost = {1: 0.8 * x.window} | {count: _window(x, count) / count for count in counts}
    return min(cost, key=cost.__getitem__)


@dataclass(frozen=True)
class _WidenedFilter(Packing):
    """[lines, window, depth, one vector], for `neighbours` results along `x`."""

    x: Axis
    neighbours: int
    width: int

    @property
    def shape(self) -> tuple[int, int, int, int]:
        return self.weights.taps // self.x.window, _window(self.x, self.neighbours), self.weights.depth, self.width

    def add_phase(self, k: Kernel, destination: Buffer) -> None:
        x, filters, (lines, window, depth, width) = self.x, self.weights, self.shape

        @k.phase()
        def _(c: Code, task: Int) -> None:
            c.fill(c[destination], lines * window * depth * width)
            with c.loop(filters.taps) as number, c.loop(depth) as level, c.loop(filters.columns) as column:
                line, kx = number // x.window, number % x.window
                tap = line * x.window + kx * x.spacing.number + x.taps[0][0].number
                value = c.broadcast(
                    filters.address(c, 0, column) + (tap * filters.tap_stride + level * filters.depth_stride)
                )
                cell = line * window + kx * x.spacing.cell + (x.taps[0][0].cell - x.low)
                first = c[destination] + ((cell * depth + level) * width + column)
                for neighbour in range(self.neighbours):
                    c.store(first + neighbour * (x.step * depth * width + filters.columns), value, 1)


def add_phases(k: Kernel, left: ImageWindows, filters: Weights, result: Chain, neighbours: int) -> None:
    """Add the phases of a product in which `neighbours` results share a vector."""
    x, widened = left.x, _WidenedFilter(filters, left.x, neighbours, k.target.width)
    lines, window, depth, width = widened.shape
    axis = Axis(x.size, x.results // neighbours, window, neighbours * x.step, 1, -x.low)
    right = Weights(widened.packed(k), 1, lines * window, depth, width, 0, depth * width, width, 1)
    windows = windows_of(k.target, left.reader, left.axes._replace(x=axis))
    Product(k, windows, right, result, neighbours=neighbours).add_phases()
