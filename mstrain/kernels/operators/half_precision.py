"""Rounding floats to bfloat16 or float16, and widening them again.

Float16 holds only sizes from 6e-5 to 65,504 with all its digits. A vector with any other is kept in its place as
bfloat16, which has float32's range, so nothing overflows or vanishes. A flag for each vector says whether it is.
"""

from collections.abc import Callable

import numpy as np

from mstrain.kernels.codegen.code import BFLOAT16, Code
from mstrain.kernels.codegen.ir import Index, Int
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.target import Target
from mstrain.kernels.tensor import Tensor

_FLOAT16 = np.finfo(np.float16)


def _add_phase(k: Kernel, size: int, body: Callable[[Code, Index, int], None]) -> None:
    """Call `body(code, number, lanes)` for every vector of `size` elements."""
    whole, rest = divmod(size, k.target.width)
    tasks = k.task_count(whole, work=4 * whole)

    @k.phase(tasks)
    def _(c: Code, task: Int) -> None:
        if whole:
            with c.loop(*c.share(task, c.parameter(tasks), c.parameter(whole))) as vector:
                body(c, vector, c.width)
        if rest:
            with c.when(task < 1):
                body(c, whole, rest)


def pack(target: Target, x: Tensor, *, dtype: str) -> list[Tensor]:
    """Return `x` in 16 bits, and for float16 also the flags."""
    k = Kernel("pack", target)
    source, result = k.input(x), k.output(x.shape, dtype)
    flags = k.output((ceil_div(x.size, target.width),), np.bool_) if dtype == "float16" else None
    unused = k.local(target.width, dtype=BFLOAT16)

    def body(c: Code, vector: Index, lanes: int) -> None:
        value, address = c.load(c[source] + vector * c.width, lanes), c[result] + vector * c.width
        c.store(address, value, lanes)
        if flags:
            size = c.math("fabs", value)
            is_wide = ((size > float(_FLOAT16.max)) | ((size > 0.0) & (size < float(_FLOAT16.smallest_normal)))).any()
            c.store_int(c[flags] + vector, c.select(is_wide, c.int(1), c.int(0)))
            # A branch here would often be mispredicted.
            c.store(c.select(is_wide, address.view(BFLOAT16), c[unused]), value, lanes)

    _add_phase(k, x.size, body)
    return k.run()


def unpack(target: Target, x: Tensor, wide: Tensor | None = None) -> list[Tensor]:
    """Return the float32 tensor that `pack` was given, rounded."""
    k = Kernel("unpack", target)
    source, flags, result = k.input(x), None if wide is None else k.input(wide), k.output(x.shape)

    def body(c: Code, vector: Index, lanes: int) -> None:
        address = c[source] + vector * c.width
        value = c.load(address, lanes)
        if flags:
            value = c.load(address.view(BFLOAT16), lanes).where(c.broadcast_int(c[flags] + vector) > 0, value)
        c.store(c[result] + vector * c.width, value, lanes)

    _add_phase(k, x.size, body)
    return k.run()
