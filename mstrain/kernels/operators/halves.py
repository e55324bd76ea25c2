"""Rounding floats to bfloat16 or float16, two to a word, and widening them again."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from mstrain.kernels.codegen.code import Code, Vector
from mstrain.kernels.codegen.ir import Index, Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import round_up
from mstrain.kernels.target import Target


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


def pack(target: Target, x: Any, dtype: str) -> jax.Array:
    """The elements of `x` in 16 bits each, padded to whole vectors."""
    k = Kernel("pack", target)
    source, words = k.input(x), k.output((round_up(x.size, target.width) // 2,), "uint32")

    def body(c: Code, first: Index, word: Index, lanes: int) -> None:
        c.emit(f"store {_round(c, c.load(c[source] + first, lanes), dtype)}, {c[words] + word}, align 4")

    _add_phase(k, x.size, body)
    return k.run()[0]


def unpack(target: Target, packed: Any, shape: Sequence[int], dtype: str) -> jax.Array:
    """The float32 tensor that `pack` was given, rounded."""
    k = Kernel("unpack", target)
    words, result = k.input(packed), k.output(shape)

    def body(c: Code, first: Index, word: Index, lanes: int) -> None:
        c.store(c[result] + first, _widen(c, c[words] + word, dtype), lanes)

    _add_phase(k, math.prod(shape), body)
    return k.run()[0]
