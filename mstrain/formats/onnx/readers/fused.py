"""The fused ops of ONNX Runtime's optimisers, each read as the ops that it replaced."""

from typing import Any

from mstrain import checks
from mstrain.formats.onnx import names
from mstrain.formats.onnx.hints import BOOL
from mstrain.formats.onnx.readers import arithmetic, layers
from mstrain.formats.onnx.readers.shapes import move_axis
from mstrain.formats.onnx.registry import Floats, Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.windows import Ints


def _activated(builder: Site, x: str, op_type: str, parameters: Floats) -> str:
    if op_type == "Clip":
        return arithmetic.clip(builder, x, *map(builder.constant, parameters))
    form = names.ACTIVATIONS[checks.choice("activation", op_type, names.ACTIVATIONS)]
    if len(parameters) < len(form.parameters):
        raise ValueError(f"expected {len(form.parameters)} parameters for {op_type}, got {len(parameters)}")
    attrs = dict(zip(("alpha", "beta"), parameters[: len(form.parameters)]))
    return builder.add("Activation", x, kind=form.kind, **attrs)


@reader("com.microsoft.FusedConv")
@layers.windowed
def conv(
    builder: Site, x: str, w: str, bias: str = "", residual: str = "", *,
    activation: str = "", activation_params: Floats = (), group: int = 1, **window: Any,
) -> str:  # fmt: skip
    y = layers.conv(builder, x, w, bias, group=group, **window)
    y = builder.add("Add", y, residual) if residual else y
    return _activated(builder, y, activation, activation_params) if activation else y


@reader("com.microsoft.FusedGemm")
def gemm(
    builder: Site, a: str, b: str, c: str = "", *, activation: str, activation_alpha: float | None = None,
    activation_beta: float | None = None, activation_gamma: float | None = None, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> str:  # fmt: skip
    y = arithmetic.gemm(builder, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = tuple(value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None)
    return _activated(builder, y, activation, given)


@reader("com.microsoft.FusedMatMul")
def matmul(
    builder: Site, a: str, b: str, *,
    alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> str:  # fmt: skip
    operands = (move_axis(builder, x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    flags = {"transpose_a": transA and builder.rank(a) != 1, "transpose_b": transB and builder.rank(b) != 1}
    y = builder.add("MatMul", *operands, **{key: True for key, given in flags.items() if given})
    return y if alpha == 1 else builder.add("Mul", y, alpha)


@reader("com.microsoft.QuickGelu")
def quick_gelu(builder: Site, x: str, *, alpha: float = 1.702) -> str:
    return builder.add("Mul", x, builder.add("Activation", builder.add("Mul", x, alpha), kind=Activation.SIGMOID))


@reader("com.microsoft.FastGelu", "com.microsoft.BiasGelu")
def biased_gelu(builder: Site, x: str, bias: str = "") -> str:
    kind = Activation.GELU if builder.op_type.endswith("BiasGelu") else Activation.GELU_TANH
    return builder.add("Activation", builder.add("Add", x, bias) if bias else x, kind=kind)


@reader("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    builder: Site, x: str, skip: str, scale: str, offset: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> Texts:
    total = builder.add("Add", builder.add("Add", x, bias) if bias else x, skip)
    statistics = [builder.withheld("its statistics exist only in a training step")] * 2
    return builder.add("LayerNorm", total, scale, offset, epsilon=epsilon), *statistics, total


# `mask_index_type` tells only whether the lengths are wanted, which the node's outputs tell too.
@reader("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    builder: Site, ids: str, segments: str = "", word_table: str = "", position_table: str = "",
    segment_table: str = "", scale: str = "",
    offset: str = "", mask: str = "", positions: str = "", *, epsilon: float = 1e-12, mask_index_type: int = 0,
) -> Texts:  # fmt: skip
    total = builder.add("Gather", position_table, positions or builder.positions(ids, 1))
    total = builder.add("Add", builder.add("Gather", word_table, ids), total)
    if segments:
        total = builder.add("Add", total, builder.add("Gather", segment_table, segments))
    no_mask = "that node has no mask"
    lengths = builder.add("Reduce", mask, kind=Reduction.SUM, axes=(1,)) if mask else builder.withheld(no_mask)
    return builder.add("LayerNorm", total, scale, offset, epsilon=epsilon), lengths, total


@reader("com.microsoft.Attention")
def attention(
    builder: Site, x: str, w: str, bias: str = "", mask: str = "", past: str = "", score_bias: str = "", *, num_heads: int,
    qkv_hidden_sizes: Ints = (), scale: float = 0.0, unidirectional: int = 0, mask_filter_value: float = -10000.0,
) -> Texts:  # fmt: skip
    """Self-attention over [N, tokens, width]. A mask holds each example's length, or 1 for each token that counts."""
    if past or unidirectional or w not in builder.model.stored or (mask and builder.rank(mask) not in (1, 2)):
        raise ValueError("expected stored weights and a mask of rank 1 or 2, without `past` or `unidirectional`")
    widths = qkv_hidden_sizes or (builder.model.stored[w].shape[-1] // 3,) * 3
    parts = builder.add_many("Split", 3, builder.add("MatMul", x, w, bias), axis=-1, sizes=widths)
    by_head = (builder.add("Reshape", part, shape=(0, 0, num_heads, -1), copy_zeros=True) for part in parts)
    query, key, value = (builder.add("Transpose", part, perm=(0, 2, 1, 3)) for part in by_head)
    scores = builder.add("MatMul", query, key, transpose_b=True)
    scores = builder.add("Mul", scores, builder.constant(scale or (widths[0] // num_heads) ** -0.5))
    if mask:
        if builder.rank(mask) == 1:
            mask = builder.add("Less", builder.positions(x, 1), builder.add("Unsqueeze", mask, axes=(1,)))
        penalty = builder.add("Where", arithmetic.cast_to(builder, mask, BOOL), 0.0, mask_filter_value)
        scores = builder.add("Add", scores, builder.add("Unsqueeze", penalty, axes=(1, 2)))
    scores = builder.add("Add", scores, score_bias) if score_bias else scores
    heads = builder.add("MatMul", builder.add("Softmax", scores, axis=-1), value)
    y = builder.add("Reshape", builder.add("Transpose", heads, perm=(0, 2, 1, 3)), shape=(0, 0, -1), copy_zeros=True)
    return y, builder.withheld("its cache is not supported")
