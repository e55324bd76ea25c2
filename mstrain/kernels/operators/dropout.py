"""Dropout's mask, from the same counter hash as the op's definition."""

import math
from collections.abc import Sequence

import numpy as np

from mstrain.kernels.codegen.code import Code, IntVector
from mstrain.kernels.codegen.ir import Index, Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))


def _folded_in(first: IntVector, second: IntVector, stream: Int) -> tuple[IntVector, IntVector]:
    """Return what `jax.random.fold_in` makes of a key's two words: Threefry-2x32 of the counter (0, stream)."""
    keys = first, second, first ^ second ^ 0x1BD11BDA
    a, b = first, second + stream
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            a += b
            b = ((b << bits) | (b >> (32 - bits))) ^ a
        a, b = a + keys[group % 3], b + keys[(group + 1) % 3] + group
    return a, b


def draw_mask(target: Target, key: Tensor, *, stream: int, shape: Sequence[int], threshold: int) -> list[Tensor]:
    """Return 1 where the top 24 bits of an element's hash reach `threshold`, and 0 elsewhere."""
    k, size = Kernel("draw_mask", target), math.prod(shape)
    given, mask, vectors = k.input(key), k.output(shape), ceil_div(size, target.width)
    tasks = k.task_count(vectors, 24 * vectors)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        seeds = _folded_in(c.broadcast_int(c[given]), c.broadcast_int(c[given] + 1), c.parameter(stream))
        lanes, least = c.int_constants(range(c.width)).view(np.uint32), c.ints(c.parameter(threshold))

        def draw(element: Index, count: Index | None) -> None:
            bits = lanes + element
            for seed in seeds:
                bits ^= seed
                bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
                bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
                bits ^= bits >> 16
            c.store(c[mask] + element, c.vector(1.0).where(bits >> 8 >= least), count)

        first, stop = c.share(task, c.parameter(tasks), c.parameter(vectors))
        c.each_vector(first * c.width, c.minimum(stop * c.width, c.parameter(size)), draw)

    return k.run()
