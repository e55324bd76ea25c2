"""Float16 gives JAX's float32 gradients to within its rounding, however large or small the values on the way are."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from mstrain import Model
from tests.models import compiled, examples, linear


def rms_norm(x, epsilon=1e-5):
    return x * jax.lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + epsilon)


def layer_norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


ROWS, COLUMNS = np.logspace(-9, 9, 8, dtype=np.float32)[:, None], np.logspace(-8, 0, 21, dtype=np.float32)
# Each gives what lies between two layers, and what the first layer's input is multiplied by.
CASES = {
    "squares overflow": (rms_norm, 3e4),
    "activations overflow": (layer_norm, 1e7),
    "an overflow that tanh would hide": (lambda x: jnp.tanh(x * 1e-6), 1e6),
    "squares vanish": (lambda x: rms_norm(x, 1e-30), 1e-4),
    "activations vanish": (jax.nn.relu, 1e-8),
    "gradients vanish": (lambda x: jax.nn.gelu(x) * 1e-12, 1),
    "rows of all sizes": (lambda x: rms_norm(x, 1e-30), ROWS),
    "columns of all sizes": (lambda x: jax.nn.softplus(x) * COLUMNS, 1),
    "a mask of the lowest float": (lambda x: jax.nn.log_softmax(x.at[:, 0].add(-3e38)).at[:, 0].set(0), 1),
}
# Only the kernels keep the forward pass in float32, which these need.
OFFSET_CASES = {
    "a mean that dwarfs the spread": (lambda x: layer_norm(x + 3000), 1),
    "a sine of large angles": (lambda x: jnp.sin(x * 1000), 1),
    "saturation": (lambda x: jnp.tanh(x * 0.1 + 4), 1),
}


def check(between, scale):
    def apply(params, x):
        return between(x @ params["first"]) @ params["last"]

    rng = np.random.default_rng(0)
    params = {"first": rng.normal(0, 0.3, (12, 21)), "last": rng.normal(0, 0.3, (21, 3))}
    params = {name: values.astype(np.float32) for name, values in params.items()}
    x, y = examples(8, (12,))
    x *= scale
    expected = jax.jit(jax.grad(lambda params: -jax.nn.log_softmax(apply(params, x))[np.arange(8), y].mean()))(params)
    found = compiled(Model.from_jax(apply, params, x), precision="float16").gradients(x, y)
    for name, gradient in found.items():
        # Row by row, since Adam gives the smallest as much say as the largest.
        exact = np.asarray(expected[name], np.float64)
        assert (np.linalg.norm(gradient - exact, axis=1) <= 0.02 * np.linalg.norm(exact, axis=1)).all(), name


@pytest.mark.parametrize("kernels", ["", "xla"])
@pytest.mark.parametrize("case", CASES)
def test_values_outside_the_range_of_float16(case, kernels, monkeypatch):
    if kernels:
        monkeypatch.setenv("MSTRAIN_KERNELS", kernels)
    check(*CASES[case])


@pytest.mark.parametrize("case", OFFSET_CASES)
def test_values_whose_gradient_magnifies_rounding(case, monkeypatch):
    monkeypatch.delenv("MSTRAIN_KERNELS", raising=False)
    check(*OFFSET_CASES[case])


def test_an_optimizer_state_with_the_loss_scale_of_release_0_1_0_is_taken():
    model = compiled(linear(), precision="float16")
    state = {"optimizer/loss_scale": 512.0, "optimizer/steps_at_this_loss_scale": 7, "optimizer/learning_rate": 0.5}
    model.set_optimizer_state(state)
    assert model.learning_rate == 0.5
