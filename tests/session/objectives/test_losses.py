import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error, roc_auc_score

from mstrain.metrics import AUC
from tests.models import Sketch, assert_same, compiled, examples, linear

X, Y = examples()
TARGETS = np.random.default_rng(2).normal(size=(10, 3)) * 2
BITS = (TARGETS > 0).astype(int)
WEIGHTS = np.arange(10) % 4


def loss_of(model, x, y, **options):
    """The loss that an epoch reports, when nothing moves."""
    model.learning_rate = 0
    return model.fit(x, y, verbose=False, **options)["loss"][0]


def huber(error):
    return np.where(abs(error) < 1, error**2 / 2, abs(error) - 0.5).mean()


@pytest.mark.parametrize(
    ("loss", "y", "expected"),
    [
        ("cross_entropy", Y, lambda z: log_loss(Y, softmax(z, 1))),
        ("Binary_Cross_Entropy", BITS, lambda z: log_loss(BITS.ravel(), expit(z).ravel())),
        ("mse", TARGETS, lambda z: mean_squared_error(TARGETS, z)),
        ("l1", TARGETS, lambda z: mean_absolute_error(TARGETS, z)),
        ("smooth_l1", TARGETS, lambda z: huber(z - TARGETS)),
        (lambda y_pred, y: jnp.abs(y_pred - y).max(1), TARGETS, lambda z: abs(z - TARGETS).max(1).mean()),
    ],
)
def test_each_example_counts_once_at_any_batch_size(loss, y, expected):
    model = compiled(linear(), "sgd", loss)
    value = expected(model.predict(X).astype(np.float64))
    assert model.evaluate(X, y, batch_size=4, verbose=False) == {"loss": pytest.approx(value, rel=1e-5)}
    assert loss_of(model, X, y) == pytest.approx(value, rel=1e-5)


def test_gradients_are_those_of_logistic_regression():
    model = compiled(linear(), "sgd")
    error = (softmax(model.predict(X), 1) - np.eye(3)[Y]) / len(X)
    assert_same(model.gradients(X, Y), {"fc.weight": error.T @ X, "fc.bias": error.sum(0)}, 1e-5)


@pytest.mark.parametrize("count", [1, 3])
def test_every_form_of_label_gives_one_result(count):
    model, x, y = compiled(linear()), X[:count], Y[:count]
    forms = [y, y[:, None], y.astype(np.float64), y.tolist(), np.eye(3)[y], np.eye(3, dtype=int)[y]]
    losses = [model.evaluate(x, form, verbose=False)["loss"] for form in forms]
    assert losses == pytest.approx([losses[0]] * len(forms), rel=1e-6)


def test_a_column_of_predictions_is_never_broadcast_against_a_row_of_labels():
    model, y = compiled(linear(1), "sgd", "mse"), TARGETS[:, 0]
    assert model.evaluate(X, y, verbose=False)["loss"] == pytest.approx(
        mean_squared_error(y, model.predict(X)), rel=1e-5
    )
    model.compile("sgd", lambda y_pred, y: jnp.square(y_pred - y).mean(-1))
    with pytest.raises(ValueError, match=r"broadcasts predictions of shape \(10, 1\) against labels of shape \(10,\)"):
        model.train_step(X, y)
    model.compile("sgd", lambda y_pred, y: jnp.square(y_pred[:, 0] - y).mean())
    with pytest.raises(ValueError, match="one loss for each example"):
        model.train_step(X, y)


def test_sample_and_class_weights_give_a_weighted_mean():
    model = compiled(linear(), "sgd")
    probabilities, by_class = softmax(model.predict(X).astype(np.float64), 1), np.array([1, 5, 0.5])
    expected = log_loss(Y, probabilities, sample_weight=WEIGHTS * by_class[Y])
    for y, class_weight in (
        (Y, {1: 5, 2: 0.5}),
        (Y * 1.0, dict(zip(np.unique(Y * 1.0), by_class))),
        (np.eye(3)[Y], by_class),
    ):
        found = loss_of(model, X, y, sample_weight=WEIGHTS, class_weight=class_weight, batch_size=5)
        assert found == pytest.approx(expected, rel=1e-5)


def test_a_weight_of_two_is_the_example_twice():
    weighted, repeated = compiled(linear(), "sgd"), compiled(linear(), "sgd")
    weighted.fit(X, Y, sample_weight=WEIGHTS, verbose=False)
    repeated.fit(X.repeat(WEIGHTS, 0), Y.repeat(WEIGHTS), verbose=False)
    assert_same(weighted, repeated, 1e-6)


def test_ignored_labels_have_no_weight_in_tokens_or_pixels():
    s = Sketch(x=(2, 3, 3))
    model = compiled(s.model(s.conv("x", "conv", 2, 3)), metrics=["accuracy"])
    x, y = examples(4, (2, 3, 3))[0], np.random.default_rng(0).integers(3, size=(4, 3, 3))
    y[0], y[1, :2] = -100, -100
    scores, counted = np.moveaxis(model.predict(x).astype(np.float64), 1, -1), y != -100
    expected = {
        "loss": log_loss(y[counted], softmax(scores[counted], 1)),
        "accuracy": (scores.argmax(-1) == y)[counted].mean(),
    }
    assert model.evaluate(x, y, batch_size=1, verbose=False) == pytest.approx(expected, rel=1e-5)
    before = model.get_weights()
    assert model.train_step(x[:1], y[:1]) == 0
    assert_same(model, before)


@pytest.mark.parametrize(
    ("ending", "loss", "y"), [("softmax", "cross_entropy", Y), ("sigmoid", "binary_cross_entropy", BITS)]
)
def test_a_final_activation_is_undone_even_where_it_saturates(ending, loss, y):
    plain, ended = (compiled(linear(ending=kind), "sgd", loss) for kind in (None, ending))
    assert_same(ended.gradients(X * 300, y), plain.gradients(X * 300, y), 1e-5)


def test_binary_cross_entropy_of_a_softmax_uses_its_probabilities():
    model = compiled(linear(ending="softmax"), "sgd", "binary_cross_entropy")
    expected = log_loss(BITS.ravel(), model.predict(X).ravel().astype(np.float64))
    assert model.evaluate(X, BITS, verbose=False)["loss"] == pytest.approx(expected, rel=1e-5)


def test_several_inputs_and_outputs_take_a_function():
    s = Sketch(a=(4,), b=(4,))
    model = s.model(s.dense("a", "left", 4, 3), s.dense("b", "right", 4, 3))
    model.compile(loss="mse")
    with pytest.raises(ValueError, match="say which of them mse applies to"):
        model.train_step((X, -X), (TARGETS, BITS))
    model.compile(loss=lambda y_pred, y: jnp.square(y_pred[0] - y[0]).sum(1) + jnp.abs(y_pred[1] - y[1]).sum(1))
    left, right = model.predict({"b": -X, "a": X})
    expected = (np.square(left - TARGETS).sum(1) + abs(right - BITS).sum(1)).mean()
    assert model.train_step((X, -X), (TARGETS, BITS)) == pytest.approx(expected, rel=1e-5)


def test_labels_may_be_a_dict_by_output_or_a_data_loaders_list():
    s = Sketch(x=(4,))
    outputs = s.dense("x", "a", 4, 3), s.dense("x", "b", 4, 3)
    model = compiled(s.model(*outputs), loss=lambda y_pred, y: (y_pred[0] * y[0] - y_pred[1] * y[1]).sum(1))
    expected = model.evaluate(X, (TARGETS, BITS), verbose=False)
    assert model.evaluate(X, {outputs[1]: BITS, outputs[0]: TARGETS}, verbose=False) == expected
    assert model.evaluate([[X, [TARGETS, BITS]]], verbose=False) == expected
    with pytest.raises(ValueError, match="expected labels for each of the outputs"):
        model.evaluate(X, {outputs[0]: TARGETS})


def test_a_dense_layer_permuted_to_nchw_has_its_classes_on_axis_1():
    s = Sketch(x=(3, 3, 4))
    model = compiled(s.model(s.add("Transpose", s.dense("x", "fc", 4, 3), perm=(0, 3, 1, 2))))
    x, y = examples(2, (3, 3, 4))[0], examples(18)[1]
    expected = log_loss(y, softmax(model.predict(x).transpose(0, 2, 3, 1).reshape(18, 3), axis=1))
    assert model.evaluate(x, y.reshape(2, 3, 3), verbose=False)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_loss_that_is_not_written_in_jax_is_named():
    model = compiled(linear(), loss=lambda y_pred, y: np.asarray(y_pred).sum(1))
    with pytest.raises(TypeError, match=r"loss: expected a function \(y_pred, y\) written with jax.numpy"):
        model.train_step(X, Y)


@pytest.mark.parametrize("ending", ["softmax", "sigmoid"])
def test_one_column_of_probabilities_is_still_probabilities(ending):
    s = Sketch(x=(4,))
    y = s.dense("x", "fc", 4, 3)
    y = s.add("Softmax", y) if ending == "softmax" else s.act(y, ending)
    model = compiled(s.model(s.add("Gather", y, s.constant(np.int32(1)), axis=1)), loss="binary_cross_entropy")
    expected = log_loss(BITS[:, 0], model.predict(X))
    assert model.train_step(X, BITS[:, 0]) == pytest.approx(expected, rel=1e-5)


def test_two_models_can_share_a_metric():
    shared = AUC()
    logits = compiled(linear(), metrics=[shared])
    compiled(linear(ending="softmax"), metrics=[shared])
    expected = roc_auc_score(Y, softmax(logits.predict(X), 1), multi_class="ovr")
    assert logits.evaluate(X, Y, verbose=False)["auc"] == pytest.approx(expected)
