"""The optimizer and loss of a step that came with its file."""

import numpy as np
import pytest

from mstrain import Model
from tests.formats.ms.test_roles import Regression, W, X, Y
from tests.helpers import LITE
from tests.models import Sketch, assert_same, compiled, examples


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


@pytest.mark.parametrize("name", ["mlp_adam", "resnet_sgd"])
def test_a_files_loss_and_optimizer_serve_the_differentiated_graph(name):
    golden, model = np.load(LITE / f"{name}.npz"), Model.load(LITE / f"{name}.ms")
    model.compile(trainable="*")
    np.testing.assert_allclose(
        [model.train_step(*batch) for batch in zip(golden["x"], golden["y"])], golden["loss"], rtol=1e-4
    )


def test_a_stored_step_fills_its_last_batch_and_evaluates_any_count():
    golden = np.load(LITE / "mlp_adam.npz")
    x, y = np.concatenate(golden["x"])[:11], np.concatenate(golden["y"])[:11]
    fitted, stepped = Model.load(LITE / "mlp_adam.ms"), Model.load(LITE / "mlp_adam.ms")
    logits = fitted.predict(x)
    expected = (np.log(np.exp(logits).sum(1)) - (logits * y).sum(1)).mean()
    assert fitted.evaluate(x, y.argmax(1), verbose=False)["loss"] == pytest.approx(expected, rel=1e-5)
    fitted.fit(x, y, shuffle=False, verbose=False)
    for rows in (np.arange(8), np.arange(8, 16) % 11):
        stepped.train_step(x[rows], y[rows])
    assert_same(fitted, stepped)


def test_class_weights_equal_sample_weights_on_a_stored_graph_and_repeat_no_example():
    golden = np.load(LITE / "mlp_adam.npz")
    x, y = np.concatenate(golden["x"])[:11], np.concatenate(golden["y"])[:11].argmax(1)
    by_class, by_example = Model.load(LITE / "mlp_adam.ms"), Model.load(LITE / "mlp_adam.ms")
    by_class.fit(x, y, class_weight={0: 3}, verbose=False)
    by_example.fit(x, y, sample_weight=np.where(y == 0, 3, 1), verbose=False)
    assert_same(by_class, by_example)


def test_adding_metrics_keeps_a_stored_steps_state_and_schedule():
    golden, model = np.load(LITE / "mlp_adam.npz"), Model.load(LITE / "mlp_adam.ms")
    model.compile(learning_rate=lambda count: {0: 0.1, 1: 0.2}.get(count, 0.3))
    model.train_step(golden["x"][0], golden["y"][0])
    state = model.get_optimizer_state()
    model.compile(metrics=["accuracy"])
    assert_same(model.get_optimizer_state(), state)
    model.train_step(golden["x"][0], golden["y"][0])
    assert model.learning_rate == 0.3


def test_ignored_labels_have_no_weight_in_an_exported_training_graph(tmp_path):
    s = Sketch(x=(3, 4))
    source = compiled(s.model(s.dense("x", "fc", 4, 3)), "sgd", learning_rate=0.5)
    x, y = examples(8, (3, 4))[0], np.random.default_rng(0).integers(3, size=(8, 3))
    y[0] = y.flat[-1] = y.flat[2] = -100
    source.train_step(x[:4], y[:4])
    source.export(tmp_path / "step.ms", training=True)
    stored = Model.load(tmp_path / "step.ms")
    assert stored.evaluate(x, y, verbose=False) == pytest.approx(source.evaluate(x, y, verbose=False), rel=1e-5)
    source.compile("sgd", "cross_entropy", learning_rate=0.5, accumulate=2)
    stored.compile(accumulate=2)
    for options in ({}, {"sample_weight": np.arange(1, 9)}):
        found, expected = (model.fit(x, y, batch_size=4, verbose=False, **options) for model in (stored, source))
        assert found["loss"] == pytest.approx(expected["loss"], rel=1e-5)
        assert_same(stored, source, 1e-5)
