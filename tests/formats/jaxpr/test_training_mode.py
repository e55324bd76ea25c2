"""Functions that are traced with dropout and batch statistics switched on."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import random

from mstrain import Model, ModelError
from mstrain.formats.jaxpr import read
from tests.formats.jaxpr.checks import assert_same_as_jax, normal
from tests.helpers import op_types

KEY = random.key(0)
GAIN = {"gain": np.ones(400, np.float32)}


def kept(x):
    return random.bernoulli(KEY, 0.75, x.shape)


def gained(function):
    return lambda p, x: function(x * p["gain"])


@pytest.mark.parametrize(
    "dropout",
    [
        lambda x: jnp.where(kept(x), x / 0.75, 0),
        lambda x: jnp.where(~kept(x), 0, x * (1 / 0.75)),
        lambda x: x * kept(x) / 0.75,
        lambda x: kept(x) / 0.75 * x,
        lambda x: jnp.where(random.uniform(KEY, x.shape) < 0.25, 0, x) / 0.75,
        lambda x: jax.vmap(lambda key, row: row / 0.75 * (random.uniform(key, row.shape) > 0.25))(
            random.split(KEY, x.shape[0]), x
        ),
    ],
)
def test_dropout_is_one_node_however_it_is_spelled(dropout):
    graph = read(gained(dropout), GAIN, [normal(1, 400)]).graph
    assert op_types(graph) == ["Mul", "Dropout"]
    assert graph.nodes[1].attrs == {"rate": 0.25}


def masks_in_training(model):
    """For one example of ones, the gradient of the sum by each gain is what multiplied it."""
    model.compile("sgd", lambda y_pred, y: y_pred.sum(-1), learning_rate=1e-9)
    x = np.ones((1, 400), np.float32)
    for _ in range(2):
        yield model.gradients(x, x)["gain"]
        model.train_step(x, x)


@pytest.mark.parametrize(
    ("dropout", "mean", "levels"),
    [
        (lambda x: jnp.where(kept(x), x / 0.75, 0), 1, (0, 4 / 3)),
        (lambda x: x * kept(x), 0.75, (0, 1)),
        (lambda x: x * (kept(x[0]) / 0.75), 1, (0, 4 / 3)),
        (lambda x: x * (mask := kept(x)) + 2 * x * mask, 2.25, (0, 3)),
    ],
    ids=["inverted", "unscaled", "shared by examples", "used twice"],
)
def test_masks_are_new_in_each_step_and_predictions_take_their_mean(dropout, mean, levels):
    model = Model.from_jax(gained(dropout), GAIN, normal(1, 400))
    np.testing.assert_allclose(model.predict(normal(3, 400)), mean * normal(3, 400), rtol=1e-5)
    first, second = masks_in_training(model)
    np.testing.assert_allclose(np.unique(first.round(5)), levels, atol=1e-5)
    assert 0.15 < np.mean(first == 0) < 0.35
    assert np.mean((first == 0) != (second == 0)) > 0.2


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + kept(x),
        lambda x: x * (2 * kept(x) - 1),
        lambda x: jnp.where(kept(x), x, 1),
        lambda x: x * (random.uniform(KEY, x.shape, maxval=2) < 0.5),
    ],
)
def test_other_uses_of_random_numbers_draw_in_predictions_too(function):
    model, x = Model.from_jax(gained(function), GAIN, normal(1, 400)), normal(50, 400)
    first, second = model(x), model(x)
    assert not np.array_equal(first, second)
    assert np.mean(first == x) == pytest.approx(float(np.mean(function(x) == x)), abs=0.03)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: jnp.where(mask := kept(x), x, 0) + jnp.where(mask, 0, -x),
        lambda x: x * random.key_data(random.split(KEY)[0])[0],
    ],
)
def test_a_mask_with_a_second_use_and_the_bits_of_a_key_are_refused(function):
    with pytest.raises(ModelError, match="only as dropout masks"):
        read(gained(function), GAIN, [normal(1, 400)])


def test_each_round_of_a_loop_has_its_own_mask():
    def one_round(state, _):
        key, own = random.split(state[0])
        return (key, state[1] * random.bernoulli(own, 0.5, state[1].shape) * 2), None

    model = Model.from_jax(gained(lambda x: jax.lax.scan(one_round, (KEY, x), length=2)[0][1]), GAIN, normal(1, 400))
    np.testing.assert_allclose(model.predict(normal(3, 400)), normal(3, 400), rtol=1e-5)
    mask = next(masks_in_training(model))
    assert set(mask) == {0, 4} and 0.65 < np.mean(mask == 0) < 0.85


def test_a_loop_may_walk_over_keys_that_are_plain_integers():
    def apply(p, x):
        keys = random.split(random.PRNGKey(0))
        return jax.lax.scan(lambda x, key: (x * random.bernoulli(key, 0.5, x.shape), None), x, keys)[0]

    np.testing.assert_allclose(Model.from_jax(apply, {}, normal(1, 4))(normal(3, 4)), normal(3, 4) / 4)


def test_a_key_is_no_input_or_output():
    with pytest.raises(ModelError, match="returns a random key"):
        read(lambda p, x: (x, KEY), {}, [normal(1, 2)])
    with pytest.raises(TypeError, match="example input 1 is a random key"):
        read(lambda p, x, key: x, {}, [normal(1, 2), KEY])


STATE = {"gain": normal(3), "mean": normal(3, seed=1), "var": 1 + normal(3, seed=2) ** 2}


def batch_norm(average, ddof=0):
    def apply(p, x):
        mean, var = x.mean((0, 1)), x.var((0, 1), ddof=ddof)
        y = (x - mean) / jnp.sqrt(var + 1e-3) * p["gain"]
        count = x.shape[0] * x.shape[1]
        average(p["mean"], mean), average(p["var"], var * count / (count - 1))
        return y

    return apply


def decayed(old, new):
    return 0.97 * old + 0.03 * new


@pytest.mark.parametrize("average", [decayed, lambda old, new: old + 0.03 * (jax.lax.stop_gradient(new) - old)])
def test_batch_norm_takes_the_functions_momentum(average):
    apply, x = batch_norm(average), 5 + normal(6, 4, 3)
    model = Model.from_jax(apply, STATE, x[:1])
    stored = (x - STATE["mean"]) / np.sqrt(STATE["var"] + 1e-3) * STATE["gain"]
    np.testing.assert_allclose(model.predict(x), stored, rtol=1e-5)
    model.compile("sgd", "mse")
    assert model.train_step(x, x) == pytest.approx(float(np.mean((apply(STATE, x) - x) ** 2)), rel=1e-5)
    weights = model.get_weights()
    np.testing.assert_allclose(weights["mean"], decayed(STATE["mean"], x.mean((0, 1))), rtol=1e-5)
    np.testing.assert_allclose(weights["var"], decayed(STATE["var"], x.var((0, 1), ddof=1)), rtol=1e-5)


@pytest.mark.parametrize(
    "apply",
    [batch_norm(lambda old, new: None), batch_norm(decayed, ddof=1), batch_norm(lambda *pair: decayed(*pair) / 0.2)],
    ids=["no averages", "another variance", "debiased"],
)
def test_other_batch_moments_stay_as_the_function_has_them(apply):
    assert "BatchNorm" not in op_types(assert_same_as_jax(apply, STATE, normal(6, 4, 3)).graph)
