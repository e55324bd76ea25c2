import numpy as np
import pytest

from mstrain import LoRA
from tests.models import FIRST, Sketch, assert_same, cnn, compiled, examples, mlp

X, Y = examples(8, (2, 6, 6))


def test_frozen_batch_norm_never_moves():
    model = compiled(cnn(), "adamw", trainable=["fc.*"])
    before = model.get_weights()
    model.fit(X + 5, Y, epochs=2, verbose=False)
    assert [name for name, value in model.get_weights().items() if not np.array_equal(value, before[name])] == [
        "fc.weight",
        "fc.bias",
    ]


def test_freeze_batch_norm_keeps_statistics_but_trains_scale_and_offset():
    model = compiled(cnn(), freeze_batch_norm=True)
    before, loss = model.get_weights(), model.evaluate(X, Y, verbose=False)["loss"]
    assert model.train_step(X, Y) == pytest.approx(loss, rel=1e-6)
    assert [name for name, value in model.get_weights().items() if np.array_equal(value, before[name])] == [
        "bn1.mean",
        "bn1.var",
    ]


def test_running_statistics_follow_the_unbiased_moving_average_without_decay():
    s = Sketch(x=(4,))
    model = compiled(s.model(s.dense(s.norm("x", "bn", 4), "fc", 4, 3)), "adamw", learning_rate=0.5)
    mean, var = 0.2, 1.5
    for seed in range(3):
        x, y = examples(seed=seed)
        model.train_step(x + 5, y)
        mean, var = 0.9 * mean + 0.1 * (x + 5).mean(0), 0.9 * var + 0.1 * x.var(0, ddof=1)
    # A batch of one has no variance to learn from.
    model.train_step(x[:1], y[:1])
    assert_same(
        {name: model.get_weights()[name] for name in model.statistic_names}, {"bn.mean": mean, "bn.var": var}, 1e-5
    )


def test_dropout_drops_only_in_training_and_not_in_a_frozen_prefix():
    x, y = examples()
    model = compiled(mlp(dropout=0.5), "sgd", learning_rate=0)
    np.testing.assert_array_equal(model.predict(x), mlp().predict(x))
    loss = model.evaluate(x, y, verbose=False)["loss"]
    assert len({loss, model.train_step(x, y), model.train_step(x, y)}) == 3
    model.compile("sgd", "cross_entropy", trainable="fc2.*")
    assert model.train_step(x, y) == pytest.approx(loss, rel=1e-6)


def test_dropout_keeps_the_right_share_at_the_right_scale():
    s = Sketch(x=(4000,))
    model = s.model(s.add("Dropout", s.add("PRelu", "x", s.store("slope", np.ones(4000))), rate=0.25))
    model.compile("sgd", lambda y_pred, y: y_pred.sum(1))
    gradient = -model.gradients(-np.ones((1, 4000)), [0])["slope"]
    assert np.unique(gradient) == pytest.approx([0, 4 / 3])
    assert (gradient == 0).mean() == pytest.approx(0.25, abs=0.02)


def test_weights_are_told_from_preprocessing_masks_and_scalars():
    s = Sketch(x=(4,))
    y = s.dense(s.add("Sub", "x", s.weight("mean", 4)), "fc", 4, 4)
    for op, name, values in [
        ("Mul", "layer_scale", [1] * 4),
        ("Add", "mask", [0, 0, 0, -1e9]),
        ("Mul", "bits", [1, 1, 0, 1]),
        ("Mul", "gain", 2),
    ]:
        y = s.add(op, y, s.store(name, np.array(values, np.float32)))
    model = s.model(y)
    assert list(model.get_weights()) == ["fc.weight", "fc.bias", "layer_scale"]
    (row,) = (line for line in model.summary().splitlines() if " mean " in line)
    assert " ".join(row.split()).endswith("mean (4,) constant: a stored statistic, by its name")
    model.compile("sgd", "mse", trainable=["gain", "mean"])
    assert all(gradient.any() for gradient in model.gradients(examples()[0], np.zeros((10, 4))).values())
    assert model.trainable_names == ("gain", "mean")


def test_a_tied_weight_gets_the_sum_of_its_gradients():
    s = Sketch(x=(4,))
    w = s.weight("w", 4, 4)
    model = compiled(
        s.model(s.add("MatMul", s.add("MatMul", "x", w), s.add("Transpose", w))), "sgd", lambda y_pred, y: y_pred.sum(1)
    )
    x, matrix = examples()[0], model.get_weights()["w"]
    outer = np.outer(x.mean(0), np.ones(4))
    assert_same(model.gradients(x, np.zeros(10)), {"w": (outer + outer.T) @ matrix}, 1e-5)


def test_dropout_of_the_input_belongs_to_the_first_layer():
    s = Sketch(x=(4,))
    model = s.model(s.dense(s.dense(s.add("Dropout", "x", rate=0.5), "fc1", 4, 8), "fc2", 8, 3))

    def drops(model, **options):
        return bool(compiled(model, **options)._session.specs.dropping)

    assert drops(model) and drops(model, trainable="fc1.*") and drops(model, lora=LoRA(2))
    assert not drops(model, trainable="fc2.*") and not drops(model.replace_head(2))


def test_batch_norm_without_weights_moves_unless_it_is_in_a_frozen_prefix():
    s = Sketch(x=(4,))
    statistics = s.store("mean", np.zeros(4)), s.store("var", np.ones(4))
    y = s.add("BatchNorm", "x", "", "", *statistics, epsilon=1e-5, momentum=0.1, **FIRST)
    model, (x, y) = compiled(s.model(s.dense(s.dense(y, "fc1", 4, 8), "fc2", 8, 3))), examples()
    model.train_step(x + 5, y)
    np.testing.assert_allclose(model.get_weights()["mean"], 0.1 * (x + 5).mean(0), rtol=1e-5)
    assert not compiled(model, trainable="fc2.*").statistic_names
    assert not compiled(model.replace_head(2)).statistic_names


def test_each_max_pool_window_sends_its_gradient_once_to_its_first_maximum():
    s = Sketch(x=(1, 3, 3))
    y = s.add("Add", "x", s.store("shift", np.zeros((1, 3, 3))))
    model = s.model(s.add("MaxPool", y, window=(2, 2), strides=(1, 1), **FIRST))
    model.compile("sgd", lambda y_pred, y: y_pred.sum((1, 2, 3)), trainable="shift")
    x = np.array([[[[1, 1, 0], [1, 1, 2], [0, 0, 2]]]], np.float32)
    assert model.gradients(x, [0])["shift"].tolist() == [[[1, 0, 0], [1, 0, 2], [0, 0, 0]]]


def test_a_loop_of_gradients_and_apply_gradients_drops_as_train_step_does():
    (x, y), (apart, together) = examples(), (compiled(mlp(dropout=0.5), "sgd", learning_rate=0.5) for _ in range(2))
    for _ in range(3):
        apart.apply_gradients(apart.gradients(x, y))
        together.train_step(x, y)
    assert_same(apart, together, 1e-6)
