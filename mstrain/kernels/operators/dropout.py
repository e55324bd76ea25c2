"""Dropout's mask and other random numbers, from the same counter hash as the ops' definitions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Code, IntVector, Vector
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


def _hashed(bits: IntVector, seed: IntVector | int) -> IntVector:
    bits ^= seed
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13)) * 0xC2B2AE35
    return bits ^ (bits >> 16)


def _fractions(bits: IntVector) -> Vector:
    return (bits >> 8).view(np.int32).to_floats() * 2.0**-24


def _normal(c: Code, bits: IntVector) -> Vector:
    radius = c.math("sqrt", (functions.log_of_normal(1.0 - _fractions(bits)) * -2.0).at_least(0.0))
    angle = (_fractions(_hashed(bits, 0x9E3779B9)) - 0.5) * math.pi
    sine = c.vector(1.0)
    # Taylor's series is as good as float32 within a quarter turn of 0.
    for n in range(12, 0, -2):
        sine = c.fma(sine * angle * angle, -1 / (n * (n + 1)), 1.0)
    return radius * angle * sine


def draw_mask(target: Target, key: Tensor, *, stream: int, shape: Sequence[int], threshold: int) -> list[Tensor]:
    """Return 1 where the top 24 bits of an element's hash reach `threshold`, and 0 elsewhere."""

    def survives(c: Code, bits: IntVector) -> Vector:
        return c.vector(1.0).where(bits >> 8 >= c.ints(c.parameter(threshold)))

    return _drawn(Kernel("draw_mask", target), key, stream, shape, survives)


def draw_numbers(target: Target, key: Tensor, *, stream: int, shape: Sequence[int], normal: bool) -> list[Tensor]:
    """Return standard normal numbers, or uniform ones from 0 to 1."""
    return _drawn(
        Kernel("draw_numbers", target), key, stream, shape, _normal if normal else lambda c, bits: _fractions(bits)
    )


def _drawn(
    k: Kernel, key: Tensor, stream: int, shape: Sequence[int], value: Callable[[Code, IntVector], Vector]
) -> list[Tensor]:
    """Return the `value` of each element's hash."""
    size = math.prod(shape)
    given, result, vectors = k.input(key), k.output(shape), ceil_div(size, k.target.width)
    tasks = k.task_count(vectors, 24 * vectors)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        seeds = _folded_in(c.broadcast_int(c[given]), c.broadcast_int(c[given] + 1), c.parameter(stream))
        lanes = c.int_constants(range(c.width)).view(np.uint32)

        def draw(element: Index, count: Index | None) -> None:
            c.store(c[result] + element, value(c, _hashed(_hashed(lanes + element, seeds[0]), seeds[1])), count)

        first, stop = c.share(task, c.parameter(tasks), c.parameter(vectors))
        c.each_vector(first * c.width, c.minimum(stop * c.width, c.parameter(size)), draw)

    return k.run()
