"""The domain "ai.onnx.ml": the preprocessing, linear models and class labels of converted scikit-learn pipelines."""

import math

import numpy as np

from mstrain import checks
from mstrain.formats.onnx.hints import FLOAT
from mstrain.formats.onnx.readers.arithmetic import cast_to, divided_unless_by_zero
from mstrain.formats.onnx.registry import Floats, Texts, reader
from mstrain.formats.onnx.site import Site
from mstrain.graph.enums import Activation, Reduction
from mstrain.graph.windows import Ints

_STRING_CLASSES = "its classes are strings, which models do not hold. Fit the classifier on integer labels"


@reader("ai.onnx.ml.Scaler")
def scaler(builder: Site, x: str, *, offset: Floats, scale: Floats) -> str:
    centred = builder.add("Sub", cast_to(builder, x, FLOAT), builder.constant(np.array(offset, FLOAT)))
    return builder.add("Mul", centred, builder.constant(np.array(scale, FLOAT)))


@reader("ai.onnx.ml.Normalizer")
def normalizer(builder: Site, x: str, *, norm: str = "MAX") -> str:
    x, rows = cast_to(builder, x, FLOAT), {"axes": (-1,), "keepdims": True}
    if checks.choice("norm", norm, ("MAX", "L1", "L2")) == "MAX":
        return divided_unless_by_zero(builder, x, builder.add("Reduce", x, kind=Reduction.MAX, **rows))
    source = builder.model.producers.get(x)
    # A softmax's rows add up to 1 already, and a loss can find the logits only if the model ends in the softmax.
    if norm == "L1" and source and source.op == "Softmax" and source.attrs["axis"] == -1:
        return x
    return divided_unless_by_zero(builder, x, builder.add("Norm", x, order=1 if norm == "L1" else 2, **rows))


@reader("ai.onnx.ml.Binarizer")
def binarizer(builder: Site, x: str, *, threshold: float = 0.0) -> str:
    return cast_to(builder, builder.add("Greater", cast_to(builder, x, FLOAT), threshold), builder.dtype(x))


@reader("ai.onnx.ml.Imputer")
def imputer(
    builder: Site, x: str, *, imputed_value_floats: Floats = (), replaced_value_float: float = 0.0,
    imputed_value_int64s: Ints = (), replaced_value_int64: int = 0,
) -> str:  # fmt: skip
    is_float = builder.dtype(x) == FLOAT
    values = imputed_value_floats if is_float else imputed_value_int64s
    marker = replaced_value_float if is_float else replaced_value_int64
    if not values:
        raise ValueError(f"it has no imputed values for {builder.dtype(x)}")
    is_missing = builder.add("IsNaN", x) if math.isnan(marker) else builder.add("Equal", x, marker)
    return builder.add("Where", is_missing, builder.constant(values, like=x), x)


@reader("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(builder: Site, x: str, indices: str) -> str:
    if builder.rank(x) is None:
        raise ValueError("the rank of its input is unknown")
    picked = builder.add("Gather", x, builder.add("Reshape", indices, shape=(-1,)), axis=-1)
    return builder.add("Unsqueeze", picked, axes=(0,)) if builder.rank(x) == 1 else picked


def _scores(builder: Site, x: str, coefficients: Floats, intercepts: Floats, count: int) -> str:
    """A dense layer of `count` outputs, whose weights are named after the node and its attributes."""
    if count < 1 or not coefficients or len(coefficients) % count or len(intercepts) not in (0, count):
        raise ValueError(
            f"{len(coefficients)} coefficients and {len(intercepts)} intercepts do not make {count} outputs"
        )

    def weight(name: str, values: np.ndarray) -> str:
        return builder.model.store(builder.model.names.fresh(f"{builder.label}.{name}"), values.astype(FLOAT))

    matrix = weight("coefficients", np.reshape(coefficients, (count, -1)))
    bias = weight("intercepts", np.array(intercepts)) if intercepts else ""
    rows = builder.add("Reshape", x, shape=(1, -1)) if builder.rank(x) == 1 else x
    return builder.add("MatMul", cast_to(builder, rows, FLOAT), matrix, bias, transpose_b=True)


def _transformed(builder: Site, scores: str, transform: str) -> str:
    if checks.choice("post_transform", transform, ("NONE", "SOFTMAX", "LOGISTIC")) == "NONE":
        return scores
    if transform == "SOFTMAX":
        return builder.add("Softmax", scores, axis=-1)
    return builder.add("Activation", scores, kind=Activation.SIGMOID)


@reader("ai.onnx.ml.LinearRegressor")
def linear_regressor(
    builder: Site, x: str, *,
    coefficients: Floats, intercepts: Floats = (), targets: int = 1, post_transform: str = "NONE",
) -> str:  # fmt: skip
    if targets == 1 and post_transform != "NONE":
        raise ValueError("post_transform is supported only for several targets")
    return _transformed(builder, _scores(builder, x, coefficients, intercepts, targets), post_transform)


# `multi_class` tells how the model was fitted, and changes no result.
@reader("ai.onnx.ml.LinearClassifier")
def linear_classifier(
    builder: Site, x: str, *, coefficients: Floats, intercepts: Floats = (), classlabels_ints: Ints = (),
    classlabels_strings: Texts = (), multi_class: int = 0, post_transform: str = "NONE",
) -> Texts:  # fmt: skip
    count = len(classlabels_strings or classlabels_ints)
    if count < 2:
        raise ValueError(f"expected at least 2 classes, got {count}")
    scores = _scores(builder, x, coefficients, intercepts, count)
    if classlabels_strings:
        labels = builder.withheld(_STRING_CLASSES)
    else:
        labels = builder.add("Gather", classlabels_ints, builder.add("ArgMax", scores, axis=-1, keepdims=False))
    rows = np.reshape(coefficients, (count, -1))
    if post_transform == "LOGISTIC" and len(rows) == 2 and not rows.sum(0).any() and not sum(intercepts):
        # A binary model has the scores -z and z. Their sigmoids equal this softmax, which a loss recognises.
        return labels, builder.add("Softmax", builder.add("Mul", scores, 0.5), axis=-1)
    return labels, _transformed(builder, scores, post_transform)


@reader("ai.onnx.ml.ZipMap")
def zip_map(builder: Site, scores: str, *, classlabels_int64s: Ints = (), classlabels_strings: Texts = ()) -> str:
    """A dict of scores for each example stays a matrix, with a column for each of the keys."""
    if classlabels_strings:
        raise ValueError(_STRING_CLASSES)
    return scores
