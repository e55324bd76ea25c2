"""Elementwise ops that the package does not know. This file is all that defines them."""

import contextlib
import math
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from mstrain.ops import OPS, op
from tests.models import Sketch

# As an author would write each, and its value in NumPy.
UNARY = {
    "SquaredRelu": (lambda x: jnp.where(x <= 0, 0, x) ** 2, lambda x: np.maximum(x, 0) ** 2),
    "Celu": (lambda x: jax.nn.celu(x, 0.5), lambda x: np.where(x > 0, x, 0.5 * np.expm1(2 * x))),
    "LogSigmoid": (jax.nn.log_sigmoid, lambda x: -np.logaddexp(0, -x)),
    "HardTanh": (jax.nn.hard_tanh, lambda x: x.clip(-1, 1)),
    "SquarePlus": (jax.nn.squareplus, lambda x: (x + np.sqrt(x * x + 4)) / 2),
    "SoftShrink": (lambda x: jnp.sign(x) * jax.nn.relu(jnp.abs(x) - 0.5), lambda x: x - x.clip(-0.5, 0.5)),
    "SignedLog": (lambda x: jnp.sign(x) * jnp.log1p(jnp.abs(x)), lambda x: np.copysign(np.log1p(np.abs(x)), x)),
    "ExactGelu": (
        lambda x: jax.nn.gelu(x, approximate=False),
        lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    ),
    "Snake": (lambda x: x + jnp.sin(x) ** 2, lambda x: x + np.sin(x) ** 2),
}


@contextlib.contextmanager
def registered():
    with mock.patch.dict(OPS):

        @op("Mish", elementwise=True)
        def mish(x, *, beta=1.0):
            return x * jnp.tanh(jax.nn.softplus(beta * x))

        @op("SmoothMaximum", elementwise=True)
        def smooth_maximum(a, b):
            return (a + b + jnp.sqrt((a - b) ** 2 + 0.1)) / 2

        for name, (function, _) in UNARY.items():
            op(name, elementwise=True)(function)
        yield


def model(name="Mish"):
    s = Sketch(x=(4,))
    y = s.add(name, s.dense("x", "fc1", 4, 8), **({"beta": 1.5} if name == "Mish" else {}))
    y = s.add("SmoothMaximum", s.dense(y, "fc2", 8, 8), s.weight("floor", 8))
    return s.model(s.dense(y, "fc3", 8, 3))


def in_float64(weights, x, name="Mish"):
    """What `model(name)` predicts."""

    def dense(x, layer):
        return x @ np.float64(weights[f"{layer}.weight"]).T + weights[f"{layer}.bias"]

    y = dense(x, "fc1")
    y = dense(y * np.tanh(np.logaddexp(0, 1.5 * y)) if name == "Mish" else UNARY[name][1](y), "fc2")
    return dense((y + weights["floor"] + np.sqrt((y - weights["floor"]) ** 2 + 0.1)) / 2, "fc3")
