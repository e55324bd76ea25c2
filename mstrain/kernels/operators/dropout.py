"""Dropout's mask, from the same counter hash as the op's definition."""

import math
from collections.abc import Sequence

import jax

from mstrain.kernels.codegen.code import Code
from mstrain.kernels.codegen.ir import Flag, Index, Int, Value
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.target import Target


def draw_mask(target: Target, seeds: jax.Array, *, shape: Sequence[int], threshold: int) -> list[jax.Array]:
    """Return 1 where the top 24 bits of an element's hash reach `threshold`, and 0 elsewhere."""
    k, size = Kernel("draw_mask", target), math.prod(shape)
    given, mask, vectors = k.input(seeds), k.output(shape), ceil_div(size, target.width)
    tasks = k.task_count(vectors, 24 * vectors)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        integers = f"<{c.width} x i32>"

        def splat(value: Int) -> str:
            first = c.assign(f"insertelement {integers} poison, i32 {c.assign(f'trunc {value} to i32')}, i32 0")
            return c.assign(f"shufflevector {integers} {first}, {integers} poison, {integers} zeroinitializer")

        def folded(bits: Value, shift: int) -> Value:
            return bits.like(f"xor {bits}, {c.assign(f'lshr {bits}, splat (i32 {shift})')}")

        keys, least = [splat(c.load_int(c[given] + index)) for index in range(2)], splat(c.parameter(threshold))
        lanes = Value(c, integers, f"<{', '.join(f'i32 {lane}' for lane in range(c.width))}>")

        def draw(element: Index, count: Index | None) -> None:
            bits = lanes.like(f"add {lanes}, {splat(c.int(element))}")
            for key in keys:
                bits = bits.like(f"xor {bits}, {key}")
                for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
                    bits = bits.like(f"mul {folded(bits, shift)}, splat (i32 {factor - 2**32})")
                bits = folded(bits, 16)
            survives = c.assign(f"icmp uge {bits.like(f'lshr {bits}, splat (i32 8)')}, {least}")
            c.store(c[mask] + element, c.vector(1.0).where(Flag(c, f"<{c.width} x i1>", survives)), count)

        first, stop = c.share(task, c.parameter(tasks), c.parameter(vectors))
        c.each_vector(first * c.width, c.minimum(stop * c.width, c.parameter(size)), draw)

    return k.run()
