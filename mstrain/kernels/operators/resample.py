"""A fixed sparse matrix applied along one axis: resizing, padding, and their gradients."""

import math

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int, Variable
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div, lanes_of
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_VECTORS = 4  # that share the loop over the taps


def resample(target: Target, x: Tensor, starts: Tensor, cells: Tensor, weights: Tensor) -> list[Tensor]:
    """Return [outer, places, inner]: place j sums `weights[t] * x[:, cells[t]]` for t from `starts[j]` to the next."""
    k, (outer, length, inner), places = Kernel("resample", target), x.shape, starts.size - 1
    source, first_taps, cell_of, weight_of = map(k.input, (x, starts, cells, weights))
    result = k.output((outer, places, inner))
    tasks = k.task_count(outer * places, math.prod((outer, cells.size + places, ceil_div(inner, target.width))))

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        with c.loop(*c.share(task, tasks, outer * places)) as row:
            plane, place = c[source] + row // places * (length * inner), row % places
            first, stop = (c.load_int(c[first_taps] + (place + step)) for step in (0, 1))
            for column, count in c.blocks(inner, _VECTORS * c.width):
                vectors = enumerate(lanes_of(count, c.width))
                sums = [(v * c.width, lanes, Variable(c.vector(0.0))) for v, lanes in vectors]
                with c.loop(first, stop) as tap:
                    cell = plane + (c.load_int(c[cell_of] + tap) * inner + column)
                    weight = c.broadcast(c[weight_of] + tap)
                    for offset, lanes, total in sums:
                        total.value = c.fma(c.load(cell + offset, lanes), weight, total.value)
                for offset, lanes, total in sums:
                    c.store(c[result] + (row * inner + column + offset), total.value, lanes)

    return k.run()
