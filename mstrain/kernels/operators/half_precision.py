"""Rounding floats to bfloat16 or float16, two to a word, and widening them again.

Float16 holds only sizes from 6e-5 to 65,504 with all its digits. A vector with any other is kept as bfloat16, which has
float32's range, so nothing overflows or vanishes. After the values, one byte for each vector says whether it is.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Flag, Index, Int, Pointer
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import round_up
from mstrain.kernels.target import Target

_FLOAT16 = np.finfo(np.float16)


def _add_phase(k: Kernel, size: int, body: Callable[[Code, Index, Index, int], None]) -> None:
    """Call `body(code, first float, first word, lanes)` for every vector of `size` floats."""
    width = k.target.width
    whole, rest = divmod(size, width)
    tasks = k.task_count(whole, 4 * whole)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        if whole:
            with c.loop(*c.share(task, c.parameter(tasks), c.parameter(whole))) as vector:
                body(c, vector * width, vector * (width // 2), width)
        if rest:
            with c.when(task < 1):
                body(c, whole * width, whole * (width // 2), rest)


def _round(c: Code, value: Vector, dtype: str) -> str:
    shorts, words = f"<{c.width} x i16>", f"<{c.width} x i32>"
    if dtype == "float16":
        halves = f"<{c.width} x half>"
        return f"{shorts} " + c.assign(f"bitcast {halves} {c.assign(f'fptrunc {value} to {halves}')} to {shorts}")
    # To nearest, ties to even. Adding to the bits of a NaN could turn it into a number, so it is replaced first.
    bits = c.assign(f"bitcast {c.vector(math.nan).where(value.is_nan(), value)} to {words}")
    odd = c.assign(f"and {words} {c.assign(f'lshr {words} {bits}, splat (i32 16)')}, splat (i32 1)")
    nudged = c.assign(f"add {words} {c.assign(f'add {words} {bits}, splat (i32 32767)')}, {odd}")
    return f"{shorts} " + c.assign(f"trunc {words} {c.assign(f'lshr {words} {nudged}, splat (i32 16)')} to {shorts}")


def _widen(c: Code, address: Any, dtype: str) -> Vector:
    if dtype == "float16":
        halves = f"<{c.width} x half>"
        return c.vector(0.0).like(f"fpext {halves} {c.assign(f'load {halves}, {address}, align 4')} to {c.vector_type}")
    shorts, words = f"<{c.width} x i16>", f"<{c.width} x i32>"
    bits = c.assign(f"zext {shorts} {c.assign(f'load {shorts}, {address}, align 4')} to {words}")
    return c.vector(0.0).like(f"bitcast {words} {c.assign(f'shl {words} {bits}, splat (i32 16)')} to {c.vector_type}")


def _leaves_float16(c: Code, value: Vector) -> Flag:
    size = c.math("fabs", value)
    lanes = (size > float(_FLOAT16.max)) | ((size > 0.0) & (size < float(_FLOAT16.smallest_normal)))
    return Flag(c, "i1", c.call("i1", f"llvm.vector.reduce.or.v{c.width}i1", lanes))


def _marker(c: Code, words: Pointer, size: int, first: Index) -> Pointer:
    """The address of the byte for the vector that starts at the float `first`."""
    return (words + c.parameter(round_up(size, c.width) // 2)).plus_bytes(first // c.width)


def pack(target: Target, x: Any, dtype: str) -> jax.Array:
    """The elements of `x` in 16 bits each, padded to whole vectors."""
    k = Kernel("pack", target)
    vectors = round_up(x.size, target.width) // target.width
    markers = round_up(vectors, 4) // 4 if dtype == "float16" else 0
    source, words = k.input(x), k.output((vectors * target.width // 2 + markers,), "uint32")

    def body(c: Code, first: Index, word: Index, lanes: int) -> None:
        value = c.load(c[source] + first, lanes)
        rounded = _round(c, value, dtype)
        if dtype == "float16":
            is_wide = _leaves_float16(c, value)
            c.emit(f"store i8 {c.assign(f'zext {is_wide} to i8')}, {_marker(c, c[words], x.size, first)}")
            rounded = f"<{c.width} x i16> " + c.assign(f"select {is_wide}, {_round(c, value, 'bfloat16')}, {rounded}")
        c.emit(f"store {rounded}, {c[words] + word}, align 4")

    _add_phase(k, x.size, body)
    return k.run()[0]


def unpack(target: Target, packed: Any, shape: Sequence[int], dtype: str) -> jax.Array:
    """The float32 tensor that `pack` was given, rounded."""
    k = Kernel("unpack", target)
    words, result = k.input(packed), k.output(shape)

    def body(c: Code, first: Index, word: Index, lanes: int) -> None:
        value = _widen(c, c[words] + word, dtype)
        if dtype == "float16":
            marker = c.assign(f"load i8, {_marker(c, c[words], math.prod(shape), first)}")
            is_wide = Flag(c, "i1", c.assign(f"icmp ne i8 {marker}, 0"))
            value = c.select(is_wide, _widen(c, c[words] + word, "bfloat16"), value)
        c.store(c[result] + first, value, lanes)

    _add_phase(k, math.prod(shape), body)
    return k.run()[0]
