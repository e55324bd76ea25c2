"""The ops that ONNX Runtime's optimisers put in the place of several, taken apart again."""

from typing import Any

from mstrain import checks
from mstrain.formats.onnx import names
from mstrain.formats.onnx.hints import BOOL, INT
from mstrain.formats.onnx.readers import arithmetic, layers
from mstrain.formats.onnx.readers.shapes import move_axis
from mstrain.formats.onnx.registry import Floats, Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph import Ref
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.windows import Ints


def _activated(at: Site, x: str, op_type: str, parameters: Floats) -> str:
    if op_type == "Clip":
        return arithmetic.clip(at, x, *map(at.constant, parameters))
    form = names.ACTIVATIONS[checks.choice("activation", op_type, names.ACTIVATIONS)]
    if len(parameters) < len(form.parameters):
        raise ValueError(f"expected {len(form.parameters)} parameters for {op_type}, got {len(parameters)}")
    return at.add("Activation", x, kind=form.kind, **dict(zip(("alpha", "beta"), parameters[: len(form.parameters)])))


@reader("com.microsoft.FusedConv")
@layers.windowed
def conv(
    at: Site, x: str, w: str, bias: str = "", residual: str = "", *,
    activation: str = "", activation_params: Floats = (), group: int = 1, **window: Any,
) -> str:  # fmt: skip
    y = layers.conv(at, x, w, bias, group=group, **window)
    y = at.add("Add", y, residual) if residual else y
    return _activated(at, y, activation, activation_params) if activation else y


@reader("com.microsoft.FusedGemm")
def gemm(
    at: Site, a: str, b: str, c: str = "", *, activation: str, activation_alpha: float | None = None,
    activation_beta: float | None = None, activation_gamma: float | None = None, alpha: float = 1.0, beta: float = 1.0,
    transA: int = 0, transB: int = 0,
) -> str:  # fmt: skip
    y = arithmetic.gemm(at, a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    given = tuple(value for value in (activation_alpha, activation_beta, activation_gamma) if value is not None)
    return _activated(at, y, activation, given)


@reader("com.microsoft.FusedMatMul")
def matmul(
    at: Site, a: str, b: str, *,
    alpha: float = 1.0, transA: int = 0, transB: int = 0, transBatchA: int = 0, transBatchB: int = 0,
) -> str:  # fmt: skip
    operands = (move_axis(at, x, 0, -2) if moved else x for x, moved in ((a, transBatchA), (b, transBatchB)))
    flags = {"transpose_a": transA and at.hint(a).rank != 1, "transpose_b": transB and at.hint(b).rank != 1}
    y = at.add("MatMul", *operands, **{key: True for key, given in flags.items() if given})
    return y if alpha == 1 else at.add("Mul", y, at.constant(alpha))


@reader("com.microsoft.QuickGelu")
def quick_gelu(at: Site, x: str, *, alpha: float = 1.702) -> str:
    return at.add("Mul", x, at.add("Activation", at.add("Mul", x, at.constant(alpha)), kind=Activation.SIGMOID))


@reader("com.microsoft.FastGelu", "com.microsoft.BiasGelu")
def biased_gelu(at: Site, x: str, bias: str = "") -> str:
    kind = Activation.GELU if at.op_type.endswith("BiasGelu") else Activation.GELU_TANH
    return at.add("Activation", at.add("Add", x, bias) if bias else x, kind=kind)


@reader("com.microsoft.SkipLayerNormalization")
def skip_layer_norm(
    at: Site, x: str, skip: str, scale: str, offset: str = "", bias: str = "", *, epsilon: float = 1e-12
) -> Texts:
    total = at.add("Add", at.add("Add", x, bias) if bias else x, skip)
    statistics = [at.withheld("its statistics exist only in a training step")] * 2
    return at.add("LayerNorm", total, scale, offset, epsilon=epsilon), *statistics, total


def _positions(at: Site, x: str) -> str:
    return at.add("Range", start=0, limit=Ref(at.size(x, 1)), delta=1, dtype=INT)


# `mask_index_type` tells only whether the lengths are wanted, which the node's outputs tell too.
@reader("com.microsoft.EmbedLayerNormalization")
def embed_layer_norm(
    at: Site, ids: str, segments: str = "", word_table: str = "", position_table: str = "",
    segment_table: str = "", scale: str = "",
    offset: str = "", mask: str = "", positions: str = "", *, epsilon: float = 1e-12, mask_index_type: int = 0,
) -> Texts:  # fmt: skip
    total = at.add("Gather", position_table, positions or _positions(at, ids))
    total = at.add("Add", at.add("Gather", word_table, ids), total)
    if segments:
        total = at.add("Add", total, at.add("Gather", segment_table, segments))
    lengths = at.add("Reduce", mask, kind=Reduction.SUM, axes=(1,)) if mask else at.withheld("that node has no mask")
    return at.add("LayerNorm", total, scale, offset, epsilon=epsilon), lengths, total


@reader("com.microsoft.Attention")
def attention(
    at: Site, x: str, w: str, bias: str = "", mask: str = "", past: str = "", score_bias: str = "", *, num_heads: int,
    qkv_hidden_sizes: Ints = (), scale: float = 0.0, unidirectional: int = 0, mask_filter_value: float = -10000.0,
) -> Texts:  # fmt: skip
    """Self-attention over [N, tokens, width]. A mask holds each example's length, or 1 for each token that counts."""
    if past or unidirectional or w not in at.model.stored or (mask and at.hint(mask).rank not in (1, 2)):
        raise ValueError("expected stored weights and a mask of rank 1 or 2, without `past` or `unidirectional`")
    widths = qkv_hidden_sizes or (at.model.stored[w].shape[-1] // 3,) * 3
    query, key, value = (
        at.add("Transpose", at.add("Reshape", part, shape=(0, 0, num_heads, -1), copy_zeros=True), perm=(0, 2, 1, 3))
        for part in at.add_many("Split", 3, at.add("MatMul", x, w, bias), axis=-1, sizes=widths)
    )
    scores = at.add("MatMul", query, key, transpose_b=True)
    scores = at.add("Mul", scores, at.constant(scale or (widths[0] // num_heads) ** -0.5))
    if mask:
        if at.hint(mask).rank == 1:
            mask = at.add("Less", _positions(at, x), at.add("Unsqueeze", mask, axes=(1,)))
        penalty = at.add("Where", arithmetic.cast_to(at, mask, BOOL), at.constant(0.0), at.constant(mask_filter_value))
        scores = at.add("Add", scores, at.add("Unsqueeze", penalty, axes=(1, 2)))
    scores = at.add("Add", scores, score_bias) if score_bias else scores
    heads = at.add("Transpose", at.add("MatMul", at.add("Softmax", scores, axis=-1), value), perm=(0, 2, 1, 3))
    return at.add("Reshape", heads, shape=(0, 0, -1), copy_zeros=True), at.withheld("its cache is not supported")
