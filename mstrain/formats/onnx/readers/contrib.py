"""The ops that ONNX Runtime's quantiser writes, in its domain "com.microsoft"."""

from typing import Any

import numpy as np

from mstrain.formats.onnx.hints import FLOAT
from mstrain.formats.onnx.readers import arithmetic, layers, recurrent
from mstrain.formats.onnx.readers.quantized import (
    Grid,
    dequantized,
    dequantized_bias,
    dynamic_quantize_linear,
    quantized,
)
from mstrain.formats.onnx.registry import Floats, Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph.enums import Activation, Reduction


def _floats(at: Site, *triples: str) -> list[str]:
    """Dequantise operands that each come as levels, scale and zero point."""
    return [dequantized(at, triples[i], Grid(*triples[i + 1 : i + 3])) for i in range(0, len(triples), 3)]  # type: ignore[arg-type]


def _levels(at: Site, y: str, like: str, scale: str, zero_point: str = "") -> str:
    return quantized(at, y, Grid(scale, zero_point), at.hint(like).dtype)


@reader("com.microsoft.QLinearAdd", "com.microsoft.QLinearMul")
def binary(at: Site, a: str, *rest: str) -> str:
    return _levels(at, at.add(at.op_type[-3:], *_floats(at, a, *rest[:5])), a, *rest[5:])


@reader("com.microsoft.QLinearWhere")
def where(at: Site, condition: str, a: str, *rest: str) -> str:
    return _levels(at, at.add("Where", condition, *_floats(at, a, *rest[:5])), a, *rest[5:])


@reader("com.microsoft.QLinearConcat")
def concat(at: Site, scale: str, zero_point: str, *parts: str, axis: int) -> str:
    return _levels(at, at.add("Concat", *_floats(at, *parts), axis=axis), parts[0], scale, zero_point)


@reader("com.microsoft.QLinearSigmoid")
def sigmoid(at: Site, x: str, *rest: str) -> str:
    return _levels(at, at.add("Activation", *_floats(at, x, *rest[:2]), kind=Activation.SIGMOID), x, *rest[2:])


@reader("com.microsoft.QLinearLeakyRelu")
def leaky_relu(at: Site, x: str, *rest: str, alpha: float = 0.01) -> str:
    y = at.add("Activation", *_floats(at, x, *rest[:2]), kind=Activation.LEAKY_RELU, alpha=alpha)
    return _levels(at, y, x, *rest[2:])


@reader("com.microsoft.QLinearSoftmax")
def softmax(at: Site, x: str, *rest: str, opset: int, axis: int = -1) -> str:
    (real,) = _floats(at, x, *rest[:2])
    return _levels(at, arithmetic.softmax_of_opset(at, "Softmax", real, axis, opset), x, *rest[2:])


def _channels_first(at: Site, x: str, grid: Texts, channels_last: int) -> str:
    if channels_last:
        raise ValueError("channels_last is not supported")
    return _floats(at, x, *grid)[0]


@reader("com.microsoft.QLinearGlobalAveragePool")
def global_average_pool(at: Site, x: str, *rest: str, channels_last: int = 0) -> str:
    real = _channels_first(at, x, rest[:2], channels_last)
    y = at.add("Reduce", real, kind=Reduction.MEAN, axes=layers.space_axes(at, real), keepdims=True)
    return _levels(at, y, x, *rest[2:])


@reader("com.microsoft.QLinearAveragePool")
@layers.windowed
def average_pool(
    at: Site, x: str, *rest: str, channels_last: int = 0, ceil_mode: int = 0, count_include_pad: int = 0, **window: Any
) -> str:
    real = _channels_first(at, x, rest[:2], channels_last)
    y = layers.average_pool(at, real, ceil_mode=ceil_mode, count_include_pad=count_include_pad, **window)
    return _levels(at, y, x, *rest[2:])


@reader("com.microsoft.QGemm")
def gemm(
    at: Site, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, bias: str = "", y_scale: str = "",
    y_zero: str = "", *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> str:  # fmt: skip
    inputs = dequantized(at, a, Grid(a_scale, a_zero)), dequantized(at, b, Grid(b_scale, b_zero, 0 if transB else 1))
    offset = dequantized_bias(at, bias, a_scale, b_scale)
    y = arithmetic.gemm(at, *inputs, offset, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return _levels(at, y, a, y_scale, y_zero) if y_scale else y


@reader("com.microsoft.MatMulIntegerToFloat")
def matmul_to_float(
    at: Site, a: str, b: str, a_scale: str, b_scale: str, a_zero: str = "", b_zero: str = "", bias: str = ""
) -> str:
    inputs = dequantized(at, a, Grid(a_scale, a_zero, -1)), dequantized(at, b, Grid(b_scale, b_zero, -1))
    return at.add("MatMul", *inputs, bias)


@reader("com.microsoft.DynamicQuantizeMatMul")
def dynamic_matmul(at: Site, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = "") -> str:
    levels, scale, zero_point = dynamic_quantize_linear(at, a)
    return matmul_to_float(at, levels, b, scale, b_scale, zero_point, b_zero, bias)


@reader("com.microsoft.DynamicQuantizeLSTM")
def dynamic_lstm(
    at: Site, x: str, w: str, r: str, *rest: str, activations: Texts = (), activation_alpha: Floats = (),
    activation_beta: Floats = (), clip: float | None = None, direction: str = "forward", hidden_size: int = 0,
    input_forget: int = 0,
) -> Texts:  # fmt: skip
    """Only the weights are quantised here: the input and the state stay float."""
    *operands, w_scale, w_zero, r_scale, r_zero = rest

    def weight(levels: str, scale: str, zero_point: str) -> str:
        # There is a scale for each direction, or for each of its columns: one block of all the rows.
        sides, rows, _ = at.model.stored[levels].shape
        parts = (at.constant(np.reshape(at.model.stored[name], (sides, 1, -1))) for name in (scale, zero_point))
        return at.add("Transpose", dequantized(at, levels, Grid(next(parts), next(parts), 1, rows)), perm=(0, 2, 1))

    return recurrent.recurrent(
        at, x, weight(w, w_scale, w_zero), weight(r, r_scale, r_zero), *operands, activations=activations,
        activation_alpha=activation_alpha, activation_beta=activation_beta, clip=clip, direction=direction,
        hidden_size=hidden_size, input_forget=input_forget,
    )  # fmt: skip


# `accuracy_level` permits coarser arithmetic, and does not ask for it.
@reader("com.microsoft.MatMulNBits")
def matmul_n_bits(
    at: Site, a: str, b: str, scales: str, zero_points: str = "", order: str = "", bias: str = "", *,
    K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0,
) -> str:  # fmt: skip
    if order or bits not in (2, 4, 8) or any(at.stored(name) is None for name in (b, scales, zero_points) if name):
        raise ValueError("expected stored weights of 2, 4 or 8 bits, without g_idx")

    def rows(name: str, count: int) -> np.ndarray:
        values = np.reshape(at.model.stored[name], (N, -1))
        if values.dtype == np.uint8:
            values = (values[..., None] >> np.arange(0, 8, bits, dtype=np.uint8) & (2**bits - 1)).reshape(N, -1)
        return values[:, :count]

    blocks = -(-K // block_size)
    zero_point = rows(zero_points, blocks) if zero_points else 2 ** (bits - 1)
    grid = Grid(at.constant(rows(scales, blocks)), at.constant(np.asarray(zero_point, FLOAT)), 1, block_size)
    levels = at.constant(rows(b, K))
    weight = dequantized(at, levels, grid)
    at.model.preferred[weight] = b
    return at.add("MatMul", a, weight, bias, transpose_b=True)
