"""Activations and dropout."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp

from mstrain import checks
from mstrain.graph.enums import Activation
from mstrain.ops.axes import ALONG_AXIS, mixing
from mstrain.ops.random import random_bits
from mstrain.ops.registry import Array, op

GELU_TANH_SLOPE, GELU_TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715
"""GELU's approximation is `x * (1 + tanh(slope * (x + cubic * x ** 3))) / 2`."""


def _with_slope(function: Callable[[Array], Array], slope: Callable[[Array], Array]) -> Callable[[Array], Array]:
    """`function` with a slope that takes fewer operations than the derived one, or keeps more precision."""
    result = jax.custom_jvp(function)
    result.defjvps(lambda dx, y, x: dx * slope(x))
    return result


def _normal_cdf(x: Array) -> Array:
    return 0.5 * (1 + jax.lax.erf(x * 0.5**0.5))


def _normal_pdf(x: Array) -> Array:
    return jnp.exp(-jnp.square(x * 0.5**0.5)) * (2 * math.pi) ** -0.5


def _gelu_gate(x: Array) -> Array:
    # (1 + tanh(u)) / 2 is sigmoid(2 u), which keeps its precision for negative u.
    return jax.nn.sigmoid(x * (2 * GELU_TANH_SLOPE + 2 * GELU_TANH_SLOPE * GELU_TANH_CUBIC * jnp.square(x)))


def _gelu_tanh_slope(x: Array) -> Array:
    gate = _gelu_gate(x)
    return x * gate * (1 - gate) * (2 * GELU_TANH_SLOPE + 6 * GELU_TANH_SLOPE * GELU_TANH_CUBIC * jnp.square(x)) + gate


_gelu = _with_slope(lambda x: x * _normal_cdf(x), lambda x: x * _normal_pdf(x) + _normal_cdf(x))
_gelu_tanh = _with_slope(lambda x: x * _gelu_gate(x), _gelu_tanh_slope)
_softplus = _with_slope(lambda x: jnp.maximum(x, 0) + jnp.log1p(jnp.exp(-jnp.abs(x))), jax.nn.sigmoid)
_expm1 = _with_slope(jnp.expm1, jnp.exp)


def _elu(x: Array, alpha: float) -> Array:
    return jnp.where(x > 0, x, alpha * _expm1(jnp.where(x > 0, 0, x)))


def _hard_sigmoid(x: Array, slope: float, offset: float) -> Array:
    y = x * slope + offset
    return jnp.where(y <= 0, 0, jnp.where(y >= 1, 1, y))


# Written with `where` so that NaN passes through and a kink has PyTorch's gradient.
_FUNCTIONS: dict[Activation, Callable[[Array, float, float], Array]] = {
    Activation.RELU: lambda x, alpha, beta: jnp.where(x <= 0, 0, x),
    Activation.RELU6: lambda x, alpha, beta: jnp.where(x <= 0, 0, jnp.where(x >= 6, 6, x)),
    Activation.LEAKY_RELU: lambda x, alpha, beta: jnp.where(x > 0, x, alpha * x),
    Activation.SIGMOID: lambda x, alpha, beta: jax.nn.sigmoid(x),
    Activation.TANH: lambda x, alpha, beta: jnp.tanh(x),
    Activation.ELU: lambda x, alpha, beta: _elu(x, alpha),
    Activation.SELU: lambda x, alpha, beta: beta * _elu(x, alpha),
    Activation.GELU: lambda x, alpha, beta: _gelu(x),
    Activation.GELU_TANH: lambda x, alpha, beta: _gelu_tanh(x),
    Activation.SWISH: lambda x, alpha, beta: jax.nn.silu(x),
    Activation.HARD_SIGMOID: _hard_sigmoid,
    Activation.HARD_SWISH: lambda x, alpha, beta: x * _hard_sigmoid(x, 1 / 6, 0.5),
    Activation.SOFTPLUS: lambda x, alpha, beta: _softplus(x),
    Activation.SOFTSIGN: lambda x, alpha, beta: x / (abs(x) + 1),
    Activation.THRESHOLDED_RELU: lambda x, alpha, beta: jnp.where(x <= alpha, 0, x),
}


@op("Activation", elementwise=True)
def activation(x: Array, *, kind: str, alpha: float = 0.0, beta: float = 0.0) -> Array:
    """`alpha` is the slope, scale or threshold of a kind that has one; `beta` is SELU's gain or HardSigmoid's offset."""
    return _FUNCTIONS[checks.member("kind", kind, Activation)](x, alpha, beta)


@op("PRelu", elementwise=True, weights=(1,))
def prelu(x: Array, slope: Array) -> Array:
    return jnp.where(x > 0, x, slope * x)


@op("Softmax", axes=ALONG_AXIS)
def softmax(x: Array, *, axis: int = -1) -> Array:
    return jax.nn.softmax(x, axis)


@op("LogSoftmax", axes=ALONG_AXIS)
def log_softmax(x: Array, *, axis: int = -1) -> Array:
    shifted = x - jax.lax.stop_gradient(x.max(axis, keepdims=True, initial=-jnp.inf))
    # The largest term is 1, and adding it would round away the log of a probability near 1.
    largest = shifted == 0
    rest = (jnp.exp(shifted) - largest).sum(axis, keepdims=True) + (largest.sum(axis, keepdims=True) - 1)
    return shifted - jnp.log1p(rest)


@op("Dropout", stochastic=True, elementwise=True, identity=True)
def dropout(x: Array, *, rate: float) -> Array:
    """Where a training step drops the share `rate` of the elements. Otherwise the identity."""
    checks.number("rate", rate, minimum=0, maximum=1)
    return x


@op("DropoutTraining", axes=mixing(lambda node: range(node.rank), reordered=lambda node, order: {}))
def dropout_training(x: Array, key: Array, *, rate: float, stream: int) -> tuple[Array, Array]:
    """The survivors, scaled up, and their mask of 0 and 1. Nodes with different `stream`s draw independently."""
    mask = ((random_bits(key, stream, x.shape) >> 8) >= round(rate * 2**24)).astype(x.dtype)
    return dropout_grad(x, mask, rate=rate), mask


@op("DropoutGrad", elementwise=True)
def dropout_grad(dy: Array, mask: Array, *, rate: float) -> Array:
    return dy * mask * (1 / (1 - rate) if rate < 1 else 0)
