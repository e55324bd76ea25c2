"""Reading a weight as float32 vectors, whether it is stored as floats or is `Quantized`."""

import math

import numpy as np

from mstrain.graph import Quantized
from mstrain.kernels.codegen.code import Buffer, Code
from mstrain.kernels.codegen.ir import Index, Pointer
from mstrain.kernels.codegen.vectors import IntVector, Vector
from mstrain.kernels.kernel import Kernel
from mstrain.kernels.sizes import ceil_div
from mstrain.kernels.tensor import Tensor

Weight = Tensor | Quantized
"""An operand of a kernel that can dequantise. The parts of such a `Quantized` are `Tensor`s."""


class Dequantizer:
    """A `Quantized` input, seen as rows along its last axis. Its vectors have the very bits that `expand` gives."""

    def __init__(self, k: Kernel, tensor: Quantized) -> None:
        self.shape, self.columns = tensor.shape, tensor.shape[-1]
        self.encoding = tensor.encoding
        self.bits, self.blocks = tensor.encoding.bits, tensor.encoding.blocks or (1,) * tensor.ndim
        self.values, self.pitch = k.read(tensor.values), tensor.values.shape[-1]
        self.parameters = [(k.read(part), part.shape) for part in tensor.parts[1:]] if tensor.has_levels else []

    def load(self, c: Code, row: Index, column: Index, lanes: int) -> Vector:
        """Return `lanes` elements of a row from a `column` that is a multiple of the vector width, then zeros."""
        start = c[self.values] + row * self.pitch
        if self.bits:
            low, *high = (load_fields(c, start + at.start, column, bits, lanes) for bits, at in self.encoding.planes)
            levels = ((low & 15) | (high[0] << 4) if high else low).to_floats()
        else:
            levels = c.load(start + column, lanes)
        if not self.parameters:
            return levels
        scale, zero_point, offset = (self._parameter(c, *part, row, column, lanes) for part in self.parameters)
        return ((levels - zero_point) * scale + offset).only(lanes)

    def store_row(self, c: Code, row: Index, destination: Pointer) -> None:
        """Write one whole row as float32."""
        for column, lanes in c.blocks(self.columns, c.width):
            c.store(destination + column, self.load(c, row, column, lanes), lanes)

    def entries(self, c: Code, buffer: Buffer, shape: tuple[int, ...], row: Index) -> Pointer:
        """Return the address of the entries that one of the `parameters` has for a row."""
        address = c[buffer]
        for axis, count in enumerate(shape[:-1]):
            if count > 1:
                position = row // math.prod(self.shape[axis + 1 : -1])
                position = position % self.shape[axis] if axis else position
                address += position // self.blocks[axis] * math.prod(shape[axis + 1 :])
        return address

    def _parameter(
        self, c: Code, buffer: Buffer, shape: tuple[int, ...], row: Index, column: Index, lanes: int
    ) -> Vector:
        address, block = self.entries(c, buffer, shape, row), self.blocks[-1]
        if shape[-1] == 1:
            return c.broadcast(address)
        vector = spread(c, address, block, column, lanes)
        if group := self.encoding.group:
            return vector * spread(c, address + self.encoding.first_factor, block * group, column, lanes)
        return vector


def spread(c: Code, entries: Pointer, block: int, column: Index, lanes: int) -> Vector:
    """Give each of `lanes` columns the entry of its block."""
    if block == 1:
        return c.load(entries + column, lanes)
    vector = c.broadcast(entries + column // block)
    # Blocks can start only at these lanes.
    step = math.gcd(block, c.width)
    for lane in range(step, lanes, step):
        vector = vector.where(c.first_lanes(lane), c.broadcast(entries + (column + lane) // block))
    return vector


def load_fields(c: Code, row: Pointer, column: Index, bits: int, lanes: int) -> IntVector:
    """Load `lanes` integers of `bits` bits each. Lanes past them hold anything."""
    per_byte = 8 // bits
    data = c.load_ints(row + column // per_byte, ceil_div(lanes, per_byte))
    data = c.shuffle(data, data, [lane // per_byte for lane in range(c.width)])
    if per_byte > c.width:  # A vector may start inside a byte.
        data = data >> (column % per_byte * bits)
    at_top = data << c.int_constants(32 - bits - lane % per_byte * bits for lane in range(c.width))
    return (at_top.view(row.dtype) >> (32 - bits)).view(np.int32)
