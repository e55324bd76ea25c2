"""Stacks of matrix products on views: attention's heads are multiplied where they lie."""

import math
from collections.abc import Sequence

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.tile import Loop, multiply
from mstrain.kernels.parts.tiling import Panels, choose_tile, row_shapes
from mstrain.kernels.parts.weights import Weights
from mstrain.kernels.sizes import ceil_div, lanes_of
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor
from mstrain.kernels.views import View, distance, positions


def arranged(left: View, right: View, result: View) -> tuple[View, View, View] | None:
    """Return the same product in a form that `view_product` takes, if there is one."""
    for a, b, to in ((left, right, result), (right.mirrored, left.mirrored, result.mirrored)):
        if to.has_runs and (b.has_runs or b.mirrored.has_runs):
            return a, b, to
    return None


def view_product(
    target: Target, *arrays: Tensor, views: tuple[View, View, View], factor: float, shape: Sequence[int]
) -> list[Tensor]:
    """Multiply two views of `arrays`, and by `factor`, into the third view, which covers a result of `shape`."""
    k, (left, right, to) = Kernel("view_product", target), views
    inputs, result = [k.input(array) for array in arrays], k.output(shape)
    *stack, rows, columns = to.shape
    depth, (row_stride, depth_stride) = left.shape[-1], left.strides[-2:]
    strides = (right.strides[-2], 1) if right.has_runs else (1, right.strides[-1])
    weights = Weights(inputs[right.tensor], 1, 1, depth, columns, 0, 0, *strides)
    tile, vectors = choose_tile(target, row_shapes(rows), columns, depth, row_stride or 1)
    panels = Panels(math.prod(stack), columns, vectors * target.width)
    packed = k.local(depth, panels.size)
    tasks = k.task_count(panels.total, math.prod(stack) * rows * ceil_div(columns, target.width) * depth)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        for _, matrix, column, count in panels.each(c, *c.share(task, tasks, panels.total)):
            position, lanes = positions(matrix, stack), lanes_of(count, c.width)
            a_start, b_start, y_start = (distance(position, view.strides) + view.offset for view in views)
            a, y = c[inputs[left.tensor]] + a_start, c[result] + y_start
            weights.pack(c, b_start + weights.start(0, column), count, c[packed])
            for row, height in c.blocks(rows, tile):
                offsets, loop = [r * row_stride for r in range(height)], Loop(depth, depth_stride, len(lanes) * c.width)
                sums = multiply(c, a + row * row_stride, offsets, c[packed], [c.width] * len(lanes), [loop])
                first = y + (row * to.strides[-2] + column)
                for r in range(height):
                    for v, length in enumerate(lanes):
                        value = sums[v][r] if factor == 1 else sums[v][r] * factor
                        c.store(first + (r * to.strides[-2] + v * c.width), value, length)

    return k.run()
