"""Activations and their gradients on vectors. NaN passes through each, as in the op's definition."""

from collections.abc import Callable
from typing import NamedTuple

from mstrain.graph.enums import Activation
from mstrain.kernels.codegen import functions
from mstrain.kernels.codegen.code import Vector
from mstrain.kernels.codegen.ir import Flag


class Formulas(NamedTuple):
    """An activation.

    Attributes:
        forward: (x, alpha, beta) to the result.
        gradient: (dy, value, alpha, beta) to the gradient, where `value` is what ActivationGrad is given.
        cost: Vector operations of either, roughly.
    """

    forward: Callable[[Vector, float, float], Vector]
    gradient: Callable[[Vector, Vector, float, float], Vector]
    cost: int = 2


def _unless(blocked: Flag, dy: Vector) -> Vector:
    return dy.code.select(blocked, dy.code.vector(0.0), dy)


def _hard_sigmoid(x: Vector, slope: float, offset: float) -> Vector:
    return (x * slope + offset).at_least(0.0).at_most(1.0)


def _hard_sigmoid_gradient(dy: Vector, x: Vector, slope: float, offset: float) -> Vector:
    y = x * slope + offset
    return _unless((y <= 0.0) | (y >= 1.0), dy * slope)


def _hard_swish_gradient(dy: Vector, x: Vector, alpha: float, beta: float) -> Vector:
    return dy * _hard_sigmoid(x, 1 / 6, 0.5) + _hard_sigmoid_gradient(dy * x, x, 1 / 6, 0.5)


def _smooth(function: Callable[[Vector], Vector], slope: Callable[[Vector], Vector], cost: int) -> Formulas:
    return Formulas(lambda x, *_: function(x), lambda dy, x, *_: dy * slope(x), cost)


def _elu(x: Vector, alpha: float, gain: float) -> Vector:
    return x.where(x > 0.0, functions.exp_less_one(x.at_most(0.0)) * alpha) * gain


def _elu_gradient(dy: Vector, x: Vector, alpha: float, gain: float) -> Vector:
    return dy.where(x > 0.0, dy * alpha * functions.decay(x.at_most(0.0))) * gain


ACTIVATIONS: dict[str, Formulas] = {
    Activation.RELU: Formulas(lambda x, alpha, beta: x.at_least(0.0), lambda dy, y, alpha, beta: _unless(y <= 0.0, dy)),
    Activation.RELU6: Formulas(
        lambda x, alpha, beta: x.at_least(0.0).at_most(6.0),
        lambda dy, y, alpha, beta: _unless((y <= 0.0) | (y >= 6.0), dy),
    ),
    Activation.LEAKY_RELU: Formulas(
        lambda x, alpha, beta: x.where(x > 0.0, x * alpha), lambda dy, x, alpha, beta: dy.where(x > 0.0, dy * alpha)
    ),
    Activation.HARD_SIGMOID: Formulas(_hard_sigmoid, _hard_sigmoid_gradient, 5),
    Activation.HARD_SWISH: Formulas(lambda x, alpha, beta: x * _hard_sigmoid(x, 1 / 6, 0.5), _hard_swish_gradient, 8),
    Activation.SIGMOID: Formulas(lambda x, *_: functions.sigmoid(x), lambda dy, y, *_: dy * y * (1.0 - y), 22),
    Activation.TANH: Formulas(lambda x, *_: functions.tanh(x), lambda dy, y, *_: dy * (1.0 - y * y), 22),
    Activation.ELU: Formulas(
        lambda x, alpha, _: _elu(x, alpha, 1), lambda dy, x, alpha, _: _elu_gradient(dy, x, alpha, 1), 20
    ),
    Activation.SELU: Formulas(_elu, _elu_gradient, 20),
    Activation.SOFTPLUS: _smooth(functions.softplus, functions.sigmoid, 30),
    Activation.GELU: _smooth(functions.gelu, functions.gelu_slope, 28),
    Activation.GELU_TANH: _smooth(functions.gelu_tanh, functions.gelu_tanh_slope, 28),
    Activation.SWISH: _smooth(functions.swish, functions.swish_slope, 22),
}
