"""Cases for weights that are packed ahead of time, as floats or as levels."""

from unittest import mock

import numpy as np

from mstrain.graph import Quantized
from mstrain.graph.windows import geometry
from mstrain.kernels import Kernel
from mstrain.kernels.operators import convolution, matmul
from mstrain.kernels.operators.pack_weights import pack_weights
from mstrain.kernels.parts.weights import InputGrid, PackedWeight
from mstrain.kernels.steps import BIAS, STORE, Source, Step, StepKind
from tests.kernels.cases import CHANNELS, Case, define, normal, pick


def packing_of(layer, w, grid=None):
    with mock.patch.object(Kernel, "run", lambda kernel: kernel.packing):
        return layer(PackedWeight(np.zeros(1, np.float32), w.shape, grid))


def with_packed(target, layer, w, grid=None):
    """The results of `layer(w)`, with the weight packed wherever the pass may do so."""
    packing = packing_of(layer, w, grid)
    if not packing or packing.keeps_levels != bool(grid):
        return layer(w)
    return layer(PackedWeight(*pack_weights(target, w, packing), w.shape, grid))


def levels_weight(rng, shape, axis):
    """Bytes of either kind, with any zero points and offsets."""
    dtype = pick(rng, np.int8, np.int8, np.uint8)
    low = np.iinfo(dtype).min
    entries = [1] * len(shape)
    entries[axis] = pick(rng, shape[axis], shape[axis], 1)
    scale, offset = normal(rng, entries, entries)
    values, zero_point = (rng.integers(low, low + 256, size).astype(dtype) for size in (shape, entries))
    return Quantized(values, scale / 256, zero_point, offset * pick(rng, 0, 0.125))


def on_a_grid(rng, shape):
    grid = InputGrid(float(np.float32(rng.uniform(0.003, 0.03))), pick(rng, 0, 0, -128, -255, -37))
    return np.float32(rng.integers(grid.lowest, grid.lowest + 256, shape)) * np.float32(grid.scale), grid


def operands(rng, in_levels, x_shape, w_shape, axis):
    if in_levels:
        return *on_a_grid(rng, x_shape), levels_weight(rng, w_shape, axis)
    x, w = normal(rng, x_shape, w_shape)
    return x, None, w


def convolution_case(rng, in_levels):
    window, strides = pick(rng, ((3, 3), (1, 1)), ((3, 3), (2, 2)), ((2, 5), (1, 1)), ((1, 1), (1, 1)), ((7,), (2,)))
    depth, columns = (pick(rng, *CHANNELS[6 if in_levels else 1 :]) for _ in range(2))
    sizes = tuple(pick(rng, 2, 6, 13) if len(window) > 1 else 300 for _ in window)
    batch, groups, transposed = pick(rng, 1, 1, 4), 1 if in_levels else pick(rng, 1, 1, 1, 2), pick(rng, 0, 0, 1)
    attrs = {"strides": strides, "pads": "same", "groups": groups}
    path = geometry(sizes, window, strides, "same")
    x_shape = (batch, *path.out_sizes, groups * columns) if transposed else (batch, *sizes, groups * depth)
    x, grid, w = operands(rng, in_levels, x_shape, (*window, depth, groups * columns), -2 if transposed else -1)

    def by_kernels(target, x, w):
        def layer(weight):
            if transposed:
                return convolution.input_gradient(target, Source(x), weight, sizes, path, groups)
            return convolution.convolve(target, Source(x), weight, path, groups)

        return with_packed(target, layer, w, grid)

    def defined(x, w):
        w = w.expand() if in_levels else w
        return [define("ConvInputGrad", x, w, sizes=sizes, **attrs) if transposed else define("Conv", x, w, **attrs)]

    return Case(by_kernels, defined, [x, w], f"{x_shape} {w.shape} {attrs} {transposed} {grid}")


def dense_case(rng, in_levels):
    rows, transposed = pick(rng, 1, 4, 9, 70, 300), pick(rng, False, True)
    depth, columns = (pick(rng, *CHANNELS[6 if in_levels else 0 :], 517) for _ in range(2))
    shape = (columns, depth) if transposed else (depth, columns)
    x, grid, w = operands(rng, in_levels, (rows, depth), shape, 0 if transposed else 1)

    def by_kernels(target, x, w, bias):
        steps = (Step(StepKind.APPLY, (bias,), BIAS), *STORE)
        return with_packed(
            target, lambda b: matmul.matmul(target, Source(x), b, steps, transpose_b=transposed), w, grid
        )

    def defined(x, w, bias):
        return [define("MatMul", x, w.expand() if in_levels else w, bias, transpose_b=transposed)]

    return Case(by_kernels, defined, [x, w, *normal(rng, columns)], f"{x.shape} {shape} {transposed} {grid}")


LEVEL_FAMILIES = {
    "convolution_of_levels": lambda rng: convolution_case(rng, True),
    "dense_of_levels": lambda rng: dense_case(rng, True),
}
PACKED_FAMILIES = LEVEL_FAMILIES | {
    "packed_convolution": lambda rng: convolution_case(rng, False),
    "packed_dense": lambda rng: dense_case(rng, False),
}
