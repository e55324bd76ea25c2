"""Gradient ops that belong to no single family."""

from typing import Any

import jax
import jax.numpy as jnp

from mstrain.graph import Graph
from mstrain.graph.enums import Activation
from mstrain.graph.windows import Ints
from mstrain.ops.activations import activation
from mstrain.ops.axes import ALONG_AXIS
from mstrain.ops.registry import OPS, Array, op

SATURATING = (Activation.SIGMOID, Activation.TANH)
"""Their slope is computed from the output's distance to its limit, so it magnifies any rounding of the output."""
GRADIENT_FROM_OUTPUT = (Activation.RELU, Activation.RELU6, *SATURATING)


@op("Gradient", host=True)
def gradient(*values: Any, of: str, attrs: tuple[tuple[str, Any], ...], arity: int, wrt: Ints) -> tuple[Array, ...]:
    """The gradients of the op `of` for its inputs at the positions `wrt`, by `jax.vjp` of its definition.

    `values` are the op's `arity` inputs, then the gradient of each of its outputs, absent where there is none.
    """
    inputs, incoming = values[:arity], values[arity:]
    # Shapes inside a subgraph may follow from constants, so only there do they stay NumPy arrays.
    if not any(isinstance(value, Graph) for _, value in attrs):
        inputs = tuple(None if value is None else jnp.asarray(value) for value in inputs)

    def forward(*varied: Array) -> list[Array]:
        changed = dict(zip(wrt, varied))
        outputs = OPS[of](*(changed.get(position, value) for position, value in enumerate(inputs)), **dict(attrs))
        return [output for output, dy in zip(outputs, incoming) if dy is not None]

    pull_back = jax.vjp(forward, *(jnp.asarray(inputs[position]) for position in wrt))[1]
    return pull_back([dy for dy in incoming if dy is not None])


@op("ActivationGrad", elementwise=True)
def activation_grad(dy: Array, value: Array, *, kind: str, alpha: float = 0.0, beta: float = 0.0) -> Array:
    """`value` is the activation's output for the kinds in `GRADIENT_FROM_OUTPUT`, and otherwise its input."""
    if kind == Activation.SIGMOID:
        return dy * value * (1 - value)
    if kind == Activation.TANH:
        return dy * (1 - jnp.square(value))
    # ReLU and ReLU6 have the same slope at their output as at their input.
    return jax.vjp(lambda x: activation(x, kind=kind, alpha=alpha, beta=beta), value)[1](dy)[0]


@op("SoftmaxGrad", axes=ALONG_AXIS)
def softmax_grad(dy: Array, y: Array, *, axis: int = -1) -> Array:
    return y * (dy - (dy * y).sum(axis, keepdims=True))


@op("BiasGrad", images=(0,))
def bias_grad(dy: Array) -> Array:
    """Sum each channel."""
    return dy.sum(tuple(range(dy.ndim - 1)))


@op("AbsGrad", elementwise=True)
def abs_grad(dy: Array, x: Array) -> Array:
    return dy * jnp.sign(x)


@op("SqrtGrad", elementwise=True)
def sqrt_grad(dy: Array, y: Array) -> Array:
    return dy / (2 * y)


@op("RsqrtGrad", elementwise=True)
def rsqrt_grad(dy: Array, y: Array) -> Array:
    return -0.5 * dy * y**3


@op("MaximumGrad")
def maximum_grad(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The gradients of both operands. A tie goes to `b`."""
    return _to_winner(dy, a, b, a > b)


@op("MinimumGrad")
def minimum_grad(dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
    """The gradients of both operands. A tie goes to `b`."""
    return _to_winner(dy, a, b, a < b)


def _to_winner(dy: Array, a: Array, b: Array, a_wins: Array) -> tuple[Array, Array]:
    return jax.vjp(lambda a, b: jnp.where(a_wins, a, b), a, b)[1](dy.reshape(a_wins.shape))
