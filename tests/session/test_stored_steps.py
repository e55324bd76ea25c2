"""Deferred updates and exports of a step that came with its file."""

import numpy as np
import pytest

from mstrain import Model
from tests.formats.ms.test_roles import Regression, W, X, Y
from tests.helpers import LITE


def with_sgd():
    file = Regression()
    velocity, first = file.constant(np.ones(6), "velocity"), file.constant([1.0], "first")
    file.node("SGD", file.w, file.gradient, [0.1], velocity, [0.5], first, dampening=0.25)
    return Model(file.read())


def sgd_weights(steps):
    w, velocity = W, None
    for _ in range(steps):
        gradient = X.T @ (X @ w - Y)
        velocity = gradient if velocity is None else 0.5 * velocity + 0.75 * gradient
        w = w - 0.1 * velocity
    return w


def test_accumulation_defers_the_first_step_keeps_momentum_and_can_be_turned_off():
    model = with_sgd()
    model.compile(accumulate=2)
    for updates in (0, 1, 1, 2):
        model.train_step(X, Y)
        np.testing.assert_allclose(model.get_weights()["w"], sgd_weights(updates), atol=1e-5)
    model.compile()
    model.train_step(X, Y)
    np.testing.assert_allclose(model.get_weights()["w"], sgd_weights(3), atol=1e-5)


def test_applied_gradients_start_and_keep_momentum():
    model = with_sgd()
    for _ in range(2):
        model.apply_gradients(model.gradients(X, Y))
    np.testing.assert_allclose(model.get_weights()["w"], sgd_weights(2), atol=1e-5)


def test_a_training_export_is_whole_and_in_float32(tmp_path):
    model = Model.load(LITE / "mlp_adam.ms")
    for options in ({"outputs": model.outputs[0].name}, {"quantize": "int8"}):
        with pytest.raises(ValueError, match="without quantize or outputs"):
            model.export(tmp_path / "model.ms", training=True, **options)
    assert not list(tmp_path.iterdir())
