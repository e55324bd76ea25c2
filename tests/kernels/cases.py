"""Generated cases: a function that calls kernels, the same through the ops' JAX definitions, and its arguments."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
import ml_dtypes
import numpy as np

from mstrain.graph import Node, Quantized
from mstrain.graph.enums import Activation
from mstrain.graph.tensors import Encoding
from mstrain.graph.windows import geometry
from mstrain.kernels import current_target
from mstrain.kernels.operators import convolution, embedding, half_precision, matmul, pooling
from mstrain.kernels.operators.cached_attention import cached_attention
from mstrain.kernels.operators.dequantize import dequantize
from mstrain.kernels.operators.stream import stream
from mstrain.kernels.steps import AFFINE, BIAS, FIRST, SECOND, STORE, VALUE, Source, Step, StepKind
from mstrain.kernels.target import baseline_target
from mstrain.kernels.terms import term
from mstrain.ops import OPS
from mstrain.ops.formulas import formula_of
from mstrain.ops.images.pooling import cell_counts

CHANNELS = [1, 2, 3, 5, 8, 15, 16, 17, 23, 24, 32, 33, 48, 70, 128, 131]


class Case(NamedTuple):
    by_kernels: Callable  # (target, *arrays) -> arrays
    defined: Callable  # (*arrays) -> arrays
    arrays: list
    label: str
    scheduled: Callable | None = None  # like `by_kernels`, but as the programs of a step


def normal(rng, *shapes):
    return [rng.standard_normal(shape, dtype=np.float32) for shape in shapes]


def pick(rng, *options):
    return options[rng.integers(len(options))]


def define(name, *arrays, **attrs):
    return OPS[name](*arrays, **attrs)[0]


def activation_step(kind, *values):
    """The activation, or its gradient if that is given its value."""
    node = Node("ActivationGrad" if values else "Activation", (), (), {"kind": kind, "alpha": 0.2, "beta": 0.5})
    operands = (VALUE, FIRST) if values else (VALUE,)
    formula = formula_of(node, operands, (np.dtype(np.float32),) * len(operands))
    return Step(StepKind.APPLY, values, formula, tensors=len(values))


def adding(tensor):
    return Step(StepKind.APPLY, (tensor,), term("Add", VALUE, FIRST), tensors=1)


def rectified(x, a, b, fused):
    return Source(x, (Step(StepKind.APPLY, (a, b), AFFINE), activation_step("relu"))) if fused else Source(x)


def rectify(x, a, b, fused):
    return jnp.maximum(x * a + b, 0) if fused else x


def moments(y):
    rows = y.reshape(-1, y.shape[-1])
    return [rows.mean(0), rows.var(0)]


def centred_sums(g, x, mean):
    return [value.reshape(-1, g.shape[-1]).sum(0) for value in (g, g * (x - mean))]


def convolution_case(rng, kind):
    rank = pick(rng, 2, 2, 3) if kind == "3x3" else pick(rng, 1, 2, 2, 2, 3)
    groups = {"grouped": pick(rng, 2, 3), "depthwise": pick(rng, *CHANNELS[1:])}.get(kind, 1)
    depth, columns = (1, 1) if kind == "depthwise" else (pick(rng, *CHANNELS), pick(rng, *CHANNELS))
    window = tuple(pick(rng, 1, 2, 3, 3, 4, 5) for _ in range(rank))
    strides, dilations = (
        tuple(pick(rng, *options) for _ in range(rank)) for options in ((1, 1, 2, 2, 3), (1, 1, 1, 2))
    )
    pads = tuple((pick(rng, 0, 1, 2), pick(rng, 0, 1, 3)) for _ in range(rank))
    if kind == "pointwise":
        window, strides, pads = (1,) * rank, (1,) * rank, ((0, 0),) * rank
    if kind == "3x3":
        window, strides, dilations = (*window[:-2], 3, 3), (*strides[:-2], 1, 1), (*dilations[:-2], 1, 1)
        depth, columns = (pick(rng, *CHANNELS[6:]) if rank == 2 else pick(rng, 16, 32, 48) for _ in range(2))
    if kind == "narrow":
        columns, depth = pick(rng, 1, 2, 3, 6), pick(rng, 1, 2, 4, 8)
    spare = 7 if rank == 3 else 14
    sizes = tuple(
        max(1, (w - 1) * d + 1 - sum(p)) + int(rng.integers(spare)) for w, d, p in zip(window, dilations, pads)
    )
    batch, fused = pick(rng, 1, 2, 3) if rank == 3 else pick(rng, 1, 2, 3, 4, 7, 12), pick(rng, False, True)
    return convolution_of(rng, batch, sizes, depth, columns, window, strides, pads, dilations, groups, fused)


def long_line_case(rng):
    """Sounds that are cut into segments."""
    window, stride, dilation = pick(rng, 2, 3, 7, 10), pick(rng, 1, 1, 2, 5), pick(rng, 1, 1, 16)
    pads = (pick(rng, (0, 0), (1, 1), ((window - 1) * dilation, 0), (70, 130)),)
    sizes = ((window - 1) * dilation + stride * int(rng.integers(100, 400)),)
    depth, columns, groups = pick(rng, 1, 5, 16, 40), pick(rng, 2, 8, 19, 48), pick(rng, 1, 1, 1, 2)
    batch, fused = pick(rng, 1, 2, 3), pick(rng, False, True)
    return convolution_of(rng, batch, sizes, depth, columns, (window,), (stride,), pads, (dilation,), groups, fused)


def many_taps_case(rng):
    """Windows that Winograd's blocks take piece by piece, or along one axis."""
    window = pick(rng, (3,), (7,), (7,), (9,), (20,), (5, 5), (7, 5), (1, 7), (3, 1), (2, 5, 3))
    dilation = pick(rng, 1, 1, 4) if len(window) == 1 else 1
    sizes = tuple(dilation * int(rng.integers(40, 120) if len(window) == 1 else rng.integers(7, 15)) for _ in window)
    pads = pick(rng, "same", tuple(((size - 1) * dilation, 0) for size in window), ((0, 0),) * len(window))
    depth, columns, ones = pick(rng, 48, 64), pick(rng, 48, 64, 70), (1,) * len(window)
    batch, fused = pick(rng, 1, 3), pick(rng, False, True)
    return convolution_of(rng, batch, sizes, depth, columns, window, ones, pads, (*ones[1:], dilation), 1, fused)


def long_window_case(rng):
    """Over sound: a filter bank with a long stride, a grouped position embedding, or a depthwise filter."""
    window, stride, groups, depth, columns = pick(
        rng, (400, 160, 1, 1, 9), (128, 1, 2, 6, 5), (87, pick(rng, 1, 2), 19, 1, 1)
    )
    sizes, pads = (window + stride * pick(rng, 2, 21) + 3,), (pick(rng, (0, 0), (window // 2, window // 2)),)
    return convolution_of(rng, pick(rng, 1, 3), sizes, depth, columns, (window,), (stride,), pads, (), groups)


def convolution_of(rng, batch, sizes, depth, columns, window, strides, pads, dilations=(), groups=1, fused=False):
    label = str({key: value for key, value in locals().items() if key != "rng"})
    attrs = {"strides": strides, "pads": pads, "dilations": dilations, "groups": groups}
    path = geometry(sizes, window, strides, pads, dilations)
    inputs, outputs = depth * groups, columns * groups
    shapes = (batch, *sizes, inputs), (*window, depth, outputs), (batch, *path.out_sizes, outputs)

    def by_kernels(target, x, w, dy, a, b, bias):
        source, gradient = (
            rectified(x, a, b, fused),
            Source(dy, (Step(StepKind.APPLY, (bias,), BIAS),) if fused else ()),
        )
        forward = (Step(StepKind.APPLY, (bias,), BIAS), *STORE, Step(StepKind.MOMENTS))
        backward = (adding(x), *STORE, Step(StepKind.WEIGHTED_SUMS, (x, b), term("Sub", FIRST, SECOND), tensors=1))
        return [
            *convolution.convolve(target, source, w, path, groups, forward),
            *convolution.gradients(target, gradient, source, w, path, groups, backward),
            *convolution.input_gradient(target, gradient, w, sizes, path, groups),
            *convolution.filter_gradient(target, gradient, source, path, groups),
        ]

    def defined(x, w, dy, a, b, bias):
        source, dy = rectify(x, a, b, fused), dy + bias if fused else dy
        y = define("Conv", source, w, bias, **attrs)
        dx = define("ConvInputGrad", dy, w, sizes=sizes, **attrs)
        dw = define("ConvWeightGrad", dy, source, window=window, **attrs)
        return [y, *moments(y), dw, dx + x, *centred_sums(dx + x, x, b), dx, dw]

    return Case(by_kernels, defined, normal(rng, *shapes, inputs, inputs, outputs), label)


def matmul_case(rng):
    rows, depth, columns = (pick(rng, *CHANNELS, 300, 517) for _ in range(3))
    rows = pick(rng, rows, rows, 1, 6)
    transpose_a, transpose_b = pick(rng, False, True), pick(rng, False, True)
    stack = pick(rng, (), (), (3,), (2, 2))
    a = (*stack, depth, rows) if transpose_a and stack else (*stack, rows, depth)
    b = (*stack, columns, depth) if transpose_b else (*stack, depth, columns)
    flags = {"transpose_b": transpose_b} | ({"transpose_a": transpose_a} if stack else {})

    def by_kernels(target, a, b, bias):
        steps = (Step(StepKind.APPLY, (bias,), BIAS), *STORE, Step(StepKind.SUM))
        if stack:
            return matmul.batched_matmul(target, a, b, steps, **flags)
        y, total = matmul.matmul(target, Source(a), b, steps, **flags)
        return [y, total, *matmul.matrix_gradient(target, Source(a), Source(y))]

    def defined(a, b, bias):
        y = define("MatMul", a, b, bias, **flags)
        return [y, define("BiasGrad", y), *([] if stack else [a.T @ y])]

    return Case(by_kernels, defined, normal(rng, a, b, columns), f"{a} {b} {flags}")


def pool_case(rng):
    rank = pick(rng, 1, 2, 2)
    window = tuple(pick(rng, 1, 2, 2, 3, 5) for _ in range(rank))
    strides = pick(rng, window, tuple(pick(rng, 1, 2, 3) for _ in range(rank)))
    pads = pick(rng, ((0, 0),) * rank, tuple((int(rng.integers(w // 2 + 1)), w // 2) for w in window))
    sizes = tuple(w * pick(rng, 1, 2, 4) + pick(rng, 0, 0, 1) for w in window)
    attrs = {"window": window, "strides": strides, "pads": pads, "rounding": pick(rng, "floor", "ceil")}
    count_pads, batch, channels = pick(rng, False, True), pick(rng, 1, 3, 8), pick(rng, *CHANNELS)
    path = geometry(sizes, **attrs)
    divisors = [n.tolist() for n in cell_counts(sizes, path, count_pads)]
    x, dy = normal(rng, (batch, *sizes, channels), (batch, *path.out_sizes, channels))

    def by_kernels(target, x, dy):
        return [
            *pooling.pool(target, Source(x), path),
            *pooling.max_pool_gradient(target, Source(dy), Source(x), path),
            *pooling.pool(target, Source(x), path, divisors),
            *pooling.average_pool_gradient(target, dy, sizes, path, divisors),
        ]

    def defined(x, dy):
        return [
            define("MaxPool", x, **attrs),
            define("MaxPoolGrad", dy, x, **attrs),
            define("AvgPool", x, count_pads=count_pads, **attrs),
            define("AvgPoolGrad", dy, sizes=sizes, count_pads=count_pads, **attrs),
        ]

    return Case(by_kernels, defined, [x.round(), dy], f"{x.shape} {attrs} {count_pads}")  # rounding makes ties


def activation_case(rng, kind=None):
    kind = kind or pick(rng, *Activation)
    shape = (pick(rng, 1, 7, 64, 1001), pick(rng, *CHANNELS))
    attrs = {"kind": kind, "alpha": 0.2, "beta": 0.5}
    x, dy = normal(rng, shape, shape)

    def by_kernels(target, x, dy):
        forward, slope = activation_step(kind), activation_step(kind, x)
        return [
            *stream(target, Source(x), (forward, *STORE)),
            *stream(target, Source(dy), (slope, *STORE, Step(StepKind.SUM))),
        ]

    def defined(x, dy):
        dx = define("ActivationGrad", dy, x, **attrs)
        return [define("Activation", x, **attrs), dx, dx.sum(0)]

    return Case(by_kernels, defined, [4 * x, dy], f"{kind} {shape}")


def quantized(rng, *shape):
    """A weight in one of the encodings, and its values by plain NumPy."""
    if rng.random() < 0.15:
        values = normal(rng, shape)[0].astype(pick(rng, np.float16, ml_dtypes.bfloat16))
        return Quantized.of_floats(values), values.astype(np.float32)
    bits, dtype = pick(rng, 2, 4, 4, 5, 6, 8, 8), pick(rng, np.int8, np.uint8)
    low = -(2 ** (bits - 1)) if dtype is np.int8 else 0
    levels = rng.integers(low, low + 2**bits, shape).astype(dtype)
    axis, block = pick(rng, len(shape) - 1, int(rng.integers(len(shape)))), pick(rng, 0, 0, 3, 8, 16, 32)
    blocks = tuple(block if other == axis else 1 for other in range(len(shape))) if block else ()
    if block:
        grid = [-(-size // each) for size, each in zip(shape, blocks)]
    else:
        grid = [pick(rng, size, size, 1) if other == axis else 1 for other, size in enumerate(shape)]
    scale, offset = normal(rng, grid, grid)
    parts = scale / 2**bits, rng.integers(low, low + 2**bits, grid).astype(pick(rng, dtype, np.int32)), offset / 8
    full = [np.repeat(part, block, axis).take(range(shape[axis]), axis) if block else part for part in parts]
    group = pick(rng, 0, 2, 8) if block and bits < 8 and grid[-1] > 1 else 0
    if group:
        factors = normal(rng, (*grid[:-1], -(-grid[-1] // group)))[0].astype(np.float16)
        entries = rng.integers(-4, 5, grid).astype(np.float16) / 2**bits
        scale = np.float32(entries) * factors.repeat(group, -1)[..., : grid[-1]]
        parts = np.concatenate([entries, factors], -1), *np.zeros((2, *[1] * len(shape)), np.float32)
        full = np.repeat(scale, block, axis).take(range(shape[axis]), axis), 0, 0
    weight = Quantized(levels, *parts, encoding=Encoding(blocks, group=group))
    return weight.packed(bits) if bits < 8 else weight, (np.float32(levels) - np.float32(full[1])) * full[0] + full[2]


def quantized_label(weight):
    return f"{weight.shape} {weight.values.dtype} {weight.encoding} {weight.scale.shape}"


def quantized_matmul_case(rng):
    rows, (depth, columns) = pick(rng, 1, 3, 8, 32, 300), (pick(rng, *CHANNELS[3:], 300) for _ in range(2))
    weight, values = quantized(rng, depth, columns)
    ids = rng.integers(-depth, depth, (2, 3), dtype=np.int32)

    def by_kernels(target, x, dy, ids, weight):
        return [
            *matmul.matmul(target, Source(x), weight),
            *matmul.matmul(target, Source(dy), weight, transpose_b=True),
            *embedding.look_up(target, weight, ids),
            *dequantize(target, weight),
        ]

    def defined(x, dy, ids, weight):
        return [x @ values, dy @ values.T, jnp.asarray(values)[ids], values]

    arrays = [*normal(rng, (rows, depth), (rows, columns)), ids, weight]
    return Case(by_kernels, defined, arrays, f"{rows} rows {quantized_label(weight)}")


def one_row_case(rng):
    depth, columns = pick(rng, 32, 64, 96, 576), pick(rng, 1, 6, 16, 37)
    weight, values = quantized(rng, columns, depth)

    def by_kernels(target, x, weight):
        return matmul.matmul(target, Source(x), weight, transpose_b=True)

    return Case(by_kernels, lambda x, _: [x @ values.T], [*normal(rng, (1, depth)), weight], quantized_label(weight))


def cached_attention_case(rng):
    length, groups, sharing = pick(rng, 1, 1, 5, 32), pick(rng, 1, 3), pick(rng, 1, 3)
    size, capacity = pick(rng, 2, 24, 64, 130), pick(rng, 32, 75)
    shapes = (1, length, groups * sharing, size), *[(1, length, groups, size)] * 2, (2, groups, capacity, size)
    start = np.int32(pick(rng, 0, capacity - length, rng.integers(capacity - length + 1)))
    options = {"scale": size**-0.5, "window": pick(rng, 0, 0, 1, 20)}
    by_kernels, defined = partial(cached_attention, **options), partial(OPS["CachedAttention"], **options)
    return Case(by_kernels, defined, [*normal(rng, *shapes), np.asarray(start)], f"{shapes} {start} {options}")


def quantized_filter_case(rng):
    window, strides = pick(rng, ((3, 3), (1, 1)), ((3, 3), (1, 1)), ((2, 3), (2, 1)), ((1, 1), (1, 1)))
    groups, depth, columns = pick(rng, 1, 1, 1, 3), pick(rng, *CHANNELS[2:14]), pick(rng, *CHANNELS[2:14])
    weight, values = quantized(rng, *window, depth, groups * columns)
    batch, sizes, attrs = pick(rng, 1, 4), (pick(rng, 4, 13), 10), {"strides": strides, "groups": groups}
    path, ids = geometry(sizes, window, strides), np.int32([0, -1])

    def by_kernels(target, x, dy, ids, weight):
        return [
            *convolution.convolve(target, Source(x), weight, path, groups),
            *convolution.input_gradient(target, Source(dy), weight, sizes, path, groups),
            *embedding.look_up(target, weight, ids),
        ]

    def defined(x, dy, ids, weight):
        w = jnp.asarray(values)
        return [define("Conv", x, w, **attrs), define("ConvInputGrad", dy, w, sizes=sizes, **attrs), w[ids]]

    arrays = normal(rng, (batch, *sizes, groups * depth), (batch, *path.out_sizes, groups * columns))
    return Case(by_kernels, defined, [*arrays, ids, weight], f"{batch} {sizes} {attrs} {quantized_label(weight)}")


def half_precision_case(rng):
    dtype, (x,) = pick(rng, "float16", "bfloat16"), normal(rng, (pick(rng, 1, 7, 1001), pick(rng, *CHANNELS)))
    # Either all of a vector is within float16's range, or none.
    x = np.copysign(np.abs(x) + 0.01, x) * np.float32(gain := pick(rng, 1, 1e8))

    def by_kernels(target, x):
        packed = half_precision.pack(target, x, dtype=dtype)
        assert (packed[0].shape, packed[0].dtype) == (x.shape, dtype)
        return half_precision.unpack(target, *packed)

    rounded = x.astype(dtype if gain == 1 else ml_dtypes.bfloat16).astype(np.float32)
    return Case(by_kernels, lambda x: [rounded], [x], f"{x.shape} {dtype} {gain}")


FAMILIES = {
    **{
        kind: partial(convolution_case, kind=kind)
        for kind in ("dense", "pointwise", "grouped", "depthwise", "3x3", "narrow")
    },
    "long_window": long_window_case,
    "long_line": long_line_case,
    "many_taps": many_taps_case,
    "matmul": matmul_case,
    "quantized_matmul": quantized_matmul_case,
    "one_row": one_row_case,
    "cached_attention": cached_attention_case,
    "quantized_filter": quantized_filter_case,
    "half_precision": half_precision_case,
    "pool": pool_case,
    "activation": activation_case,
}


def some_target(rng):
    """One that this machine can run. A small cache sends small shapes down the paths for large ones."""
    target = pick(rng, current_target(), baseline_target())
    return replace(
        target, threads=pick(rng, 1, 2, 3, 12), l1=pick(rng, 4 << 10, 48 << 10), l2=pick(rng, 32 << 10, 1 << 20)
    )


def assert_close(actual, expected, label=""):
    assert len(actual) == len(expected)
    for index, (got, wanted) in enumerate(zip(actual, expected)):
        assert got.shape == wanted.shape, f"result {index} of {label}"
        bound = 3e-5 * max(1.0, float(np.abs(wanted).max()))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound, err_msg=f"result {index} of {label}")
