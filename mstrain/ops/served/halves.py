"""Keeping a float32 tensor in 16 bits."""

from mstrain.graph.windows import Ints
from mstrain.kernels import halves
from mstrain.ops.registry import Array, op
from mstrain.ops.served.calls import kernel_target


@op("ServedPack")
def pack(x: Array, *, dtype: str) -> Array:
    return halves.pack(kernel_target(), x, dtype)


@op("ServedUnpack")
def unpack(words: Array, *, shape: Ints, dtype: str) -> Array:
    return halves.unpack(kernel_target(), words, shape, dtype)
