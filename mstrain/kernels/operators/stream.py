"""Steps on their own: one pass over a tensor, for whatever found no other kernel to ride along with."""

import math
from collections.abc import Sequence

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.parts.chain import Chain, SourceReader
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.steps import Source, Step
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_ROWS = 8


def stream(target: Target, source: Source, steps: Sequence[Step]) -> list[Tensor]:
    """Apply steps to a tensor [..., channels] and return their results."""
    k, shape = Kernel("stream", target), source.shape
    size = math.prod(shape)
    is_flat = size % target.width == 0 and not any(step.uses_channels for step in (*source.steps, *steps))
    if is_flat:
        shape = (size // target.width, target.width)
    reader = SourceReader(k, source, shape)
    chain = Chain(k, steps, shape, reuse=reader.buffer)
    blocks = ceil_div(chain.rows, _ROWS)
    tasks = k.task_count(blocks, chain.rows * ceil_div(chain.channels, target.width) * (chain.cost + 2))

    @chain.phase(tasks)
    def _(c: Code, task: Int) -> None:
        first, stop = c.share(task, c.parameter(tasks), c.parameter(blocks))
        count = c.minimum(stop * _ROWS, c.parameter(chain.rows)) - first * _ROWS
        for start, length in c.runs(count, _ROWS, whole=chain.rows % _ROWS == 0):
            row, rows = first * _ROWS + start, range(length)
            for channel, lanes in c.blocks(chain.channels, c.width):
                chain.apply(c, reader.read(c, row, rows, channel, lanes), row, rows, channel, lanes)

    return [result.reshape(source.shape) if is_flat else result for result in k.run()]
