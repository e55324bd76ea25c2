"""How ONNX spells our ops and attribute values. Reading and writing share these tables."""

from collections.abc import Sequence
from typing import NamedTuple

from mstrain.graph.enums import Activation, Padding, Reduction
from mstrain.ops.recurrent import AFFINE, SCALED_TANH

METADATA_KEY = "mstrain"
NAME_TAIL = slice(-200, None)
"""The part of a name that goes into the names derived from it, which would otherwise grow without bound."""

_UNARY = """Abs Neg Sign Floor Ceil Round Sqrt Reciprocal Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh
    Erf Not IsNaN BitwiseNot Det"""
_BINARY = "Add Sub Mul Div Pow Equal Less Greater And Or Xor BitwiseAnd BitwiseOr BitwiseXor PRelu"
SAME_MEANING = {name: name for name in (*_UNARY.split(), *_BINARY.split(), "Where")} | {
    "LessOrEqual": "LessEqual",
    "GreaterOrEqual": "GreaterEqual",
}
"""ONNX ops without attributes, and our ops that take the same inputs."""

SAME_ATTRIBUTES: dict[str, dict[str, int | float | str]] = {
    "Flatten": {"axis": 1},
    "Gather": {"axis": 0},
    "GatherElements": {"axis": 0},
    "GatherND": {"batch_dims": 0},
    "ScatterElements": {"axis": 0, "reduction": "none"},
    "ScatterND": {"reduction": "none"},
    "ReverseSequence": {"batch_axis": 1, "time_axis": 0},
    "Einsum": {"equation": ""},
}
"""Ops that have the same name, inputs and attributes on both sides, with ONNX's defaults."""


def without_absent_tail(inputs: Sequence[str]) -> tuple[str, ...]:
    """`inputs` without the absent ones at the end, which ONNX may write as "" or leave out."""
    count = max((position + 1 for position, name in enumerate(inputs) if name), default=0)
    return tuple(inputs[:count])


class ActivationForm(NamedTuple):
    """Our `kind`, with the ONNX names and defaults of what we call `alpha` and `beta`."""

    kind: str
    parameters: tuple[tuple[str, float], ...] = ()


ACTIVATIONS = {
    "Relu": ActivationForm(Activation.RELU),
    "LeakyRelu": ActivationForm(Activation.LEAKY_RELU, (("alpha", 0.01),)),
    "Sigmoid": ActivationForm(Activation.SIGMOID),
    "Tanh": ActivationForm(Activation.TANH),
    "Elu": ActivationForm(Activation.ELU, (("alpha", 1.0),)),
    "Selu": ActivationForm(Activation.SELU, (("alpha", 1.6732631921768188), ("gamma", 1.0507010221481323))),
    "HardSigmoid": ActivationForm(Activation.HARD_SIGMOID, (("alpha", 0.2), ("beta", 0.5))),
    "HardSwish": ActivationForm(Activation.HARD_SWISH),
    "Softplus": ActivationForm(Activation.SOFTPLUS),
    "Softsign": ActivationForm(Activation.SOFTSIGN),
    "ThresholdedRelu": ActivationForm(Activation.THRESHOLDED_RELU, (("alpha", 1.0),)),
}

GATES = ACTIVATIONS | {
    "Affine": ActivationForm(AFFINE, (("alpha", 1.0), ("beta", 0.0))),
    "ScaledTanh": ActivationForm(SCALED_TANH, (("alpha", 1.0), ("beta", 1.0))),
}
"""The activations of recurrent ops."""

REDUCTIONS = {
    "ReduceSum": Reduction.SUM,
    "ReduceMean": Reduction.MEAN,
    "ReduceMax": Reduction.MAX,
    "ReduceMin": Reduction.MIN,
    "ReduceProd": Reduction.PROD,
}

AUTO_PADS = {"VALID": Padding.VALID, "SAME_UPPER": Padding.SAME, "SAME_LOWER": Padding.SAME_LOWER}

RESIZE = {
    "mode": "mode",
    "coordinates": "coordinate_transformation_mode",
    "nearest": "nearest_mode",
    "cubic_slope": "cubic_coeff_a",
    "exclude_outside": "exclude_outside",
    "antialias": "antialias",
    "aspect": "keep_aspect_ratio_policy",
    "outside": "extrapolation_value",
}
"""Our attributes of Resize, and ONNX's. Their values and defaults are the same."""
