"""What outputs mean, judged by the loss and accuracy that ONNX Runtime's results imply."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import expit, log_softmax

from mstrain import Loss, Model
from mstrain.session.network.outputs import output_meaning
from tests.session.objectives.classifiers import FEATURES, X, classifier, in_runtime, scores

SUM = "ReduceSum<keepdims = 1>"
SOFTMAXES = {
    "clipped": "p = Softmax(z) y = Clip(p, small, large)",
    "clipped by max and min": "p = Softmax(z) q = Max(p, small) y = Min(q, large)",
    "through float64": "p = Softmax(z) h = Cast<to = 11>(p) y = Cast<to = 1>(h)",
    "exp of a log-softmax": "l = LogSoftmax(z) y = Exp(l)",
    "plain arithmetic": f"e = Exp(z) s = {SUM}(e, last) y = Div(e, s)",
    "two exponentials": f"e = Exp(z) f = Exp(z) s = {SUM}(f, last) r = Reciprocal(s) y = Mul(r, e)",
    "as jax2tf writes it": """m = ReduceMax<axes = [1], keepdims = 0>(z) b = Max(lowest, m) c = Reshape(b, column)
        d = Sub(z, c) e = Exp(d) s = ReduceSum<keepdims = 0>(e, last) t = Reshape(s, column) u = Expand(t, ones)
        y = Div(e, u)""",
    "less a log-sum-exp": "s = ReduceLogSumExp<axes = [1]>(z) d = Sub(z, s) y = Exp(d)",
    "an ensemble": "p = Softmax(z) q = Softmax(other) s = Add(p, q) y = Mul(s, half)",
    "a weighted ensemble": """p = Softmax(z) q = Softmax(other) a = Unsqueeze(p, second) b = Unsqueeze(q, second)
        c = Concat<axis = 1>(a, b) d = Mul(c, shares) y = ReduceSum<keepdims = 0>(d, second)""",
    "the Mean op": "p = Softmax(z) q = Softmax(other) y = Mean(p, q, p)",
    "normalised sigmoids": f"p = Sigmoid(z) s = {SUM}(p, last) y = Div(p, s)",
    "normalised as by skl2onnx": f"""p = Sigmoid(z) s = {SUM}(p, last) b = Cast<to = 9>(s) none = Not(b)
        f = Cast<to = 1>(none) g = Mul(f, half) top = Add(p, f) total = Add(s, g) y = Div(top, total)""",
    "some of the classes": "c = Concat<axis = 1>(z, other) p = Softmax(c) y = Slice(p, start, three, last)",
    "in both branches": """s = ReduceSum<keepdims = 0>(z) c = Greater(s, half)
        y = If(c) <then_branch = a () => (float p) {p = Softmax(z)},
                   else_branch = b () => (float q) {q = Softmax(other)}>""",
}
SIGMOIDS = {
    "clipped": "p = Sigmoid(z) y = Clip(p, small, large)",
    "arithmetic": "n = Neg(z) e = Exp(n) d = Add(e, one) y = Reciprocal(d)",
    "a share of exponentials": "e = Exp(z) d = Add(one, e) y = Div(e, d)",
    "a shifted tanh": "h = Mul(z, half) t = Tanh(h) u = Add(t, one) y = Mul(u, half)",
    "its complement": "p = Sigmoid(z) y = Sub(one, p)",
    "an ensemble": "p = Sigmoid(z) q = Sigmoid(other) s = Add(p, q) y = Mul(s, half)",
    "a product": "p = Sigmoid(z) q = Sigmoid(other) y = Mul(p, q)",
    "the larger of two": "p = Sigmoid(z) q = Sigmoid(other) y = Max(p, q)",
}
LOGITS = {
    "gated": "g = Sigmoid(other) y = Mul(z, g)",
    "a cell's state": "g = Sigmoid(other) t = Tanh(z) y = Mul(t, g)",
    "capped": "t = Tanh(z) y = Div(t, small)",
    "rectified": "y = Relu(z)",
    "a layer on probabilities": "p = Softmax(z) y = MatMul(p, square)",
    "the mean of log-softmaxes": "p = LogSoftmax(z) q = LogSoftmax(other) y = Mean(p, q)",
    "log-odds": "p = Sigmoid(z) q = Sub(one, p) a = Log(p) b = Log(q) y = Sub(a, b)",
}
OPEN = {
    "halved": "p = Softmax(z) y = Mul(p, half)",
    "a root": "p = Softmax(z) y = Sqrt(p)",
    "a sum of two": "p = Softmax(z) q = Softmax(other) y = Add(p, q)",
    "scores clipped to a unit": "y = Clip(z, zero, one)",
    "beside logits": "p = Sigmoid(z) c = Concat<axis = 1>(p, other) y = Slice(c, start, three, last)",
    "in one branch": """s = ReduceSum<keepdims = 0>(z) c = Greater(s, half)
        y = If(c) <then_branch = a () => (float p) {p = Softmax(z)},
                   else_branch = b () => (float q) {q = Neg(z)}>""",
}
CLASSES = np.arange(len(X)) % 3
BITS = np.arange(3 * len(X)).reshape(-1, 3) % 2


def cases(table):
    return pytest.mark.parametrize("steps", table.values(), ids=table)


@cases(SOFTMAXES)
def test_a_softmax_gets_no_second_one(steps):
    source = classifier(steps)
    model, p = Model.load(source), in_runtime(source, X)
    expected = {"loss": -np.log(p[np.arange(len(X)), CLASSES]).mean(), "accuracy": (p.argmax(1) == CLASSES).mean()}
    assert model.output_activation == "softmax"
    assert scores(model, "cross_entropy", X, CLASSES) == pytest.approx(expected, rel=1e-4)


@cases(SIGMOIDS)
def test_a_sigmoid_gets_no_second_one(steps):
    source = classifier(steps)
    model, p = Model.load(source), in_runtime(source, X)
    expected = {"loss": -np.log(np.where(BITS, p, 1 - p)).mean(), "accuracy": ((p > 0.5) == BITS).all(1).mean()}
    assert model.output_activation == "sigmoid"
    assert scores(model, "binary_cross_entropy", X, BITS) == pytest.approx(expected, rel=1e-4)


@cases(LOGITS)
def test_logits_stay_logits(steps):
    assert Model.load(classifier(steps)).output_scale == "logits"


@pytest.mark.parametrize(
    "steps", ["y = LogSoftmax(z)", "p = Sigmoid(z) y = Log(p)", "n = Neg(z) s = Softplus(n) y = Neg(s)"]
)
def test_log_probabilities_reach_a_binary_loss_and_its_metrics(steps):
    source = classifier(steps)
    model, p = Model.load(source), np.exp(in_runtime(source, X))
    assert (model.output_scale, model.output_activation) == ("log-probabilities", None)
    expected = {"loss": -np.log(np.where(p > 0.5, p, 1 - p)).mean(), "accuracy": 1}
    assert scores(model, "binary_cross_entropy", X, (p > 0.5) * 1) == pytest.approx(expected, rel=1e-4)


@cases(OPEN)
def test_two_readings_are_never_guessed_between(steps):
    model = Model.load(classifier(steps))
    assert (model.output_scale, model.output_activation) == (None, None)
    with pytest.raises(ValueError, match="from_logits"):
        model.compile("sgd", "cross_entropy")
    model.compile("sgd", "mse")


@pytest.mark.parametrize("suffix", ["onnx", "ms"])
def test_what_a_user_states_is_followed_shown_and_exported(suffix, tmp_path):
    source = classifier(OPEN["halved"])
    model, picked = Model.load(source), (np.arange(len(X)), CLASSES)
    p = in_runtime(source, X)
    as_logits = scores(model, Loss("cross_entropy", from_logits=True), X, CLASSES)["loss"]
    assert as_logits == pytest.approx(-log_softmax(p, 1)[picked].mean(), rel=1e-5)
    expected = scores(model, Loss("cross_entropy", from_logits=False, class_axis=1), X, CLASSES)
    assert expected["loss"] == pytest.approx(-np.log(p[picked]).mean(), rel=1e-5)
    model.export(tmp_path / f"stated.{suffix}")
    loaded = Model.load(tmp_path / f"stated.{suffix}")
    assert loaded.output_activation == "softmax"
    assert scores(loaded, "cross_entropy", X, CLASSES) == pytest.approx(expected, rel=1e-5)
    assert "set by from_logits and class_axis" in loaded.summary()


def test_probabilities_that_a_quantiser_rounds_to_zero_keep_their_gradient():
    rounded = "p = Softmax(z) q = QuantizeLinear(p, step) y = DequantizeLinear(q, step)"
    found = []
    for steps in (rounded, "y = Identity(z)"):
        model = Model.load(classifier(steps))
        model.compile("sgd", "cross_entropy")
        found.append(model.gradients(30 * X, CLASSES)["w"])
    np.testing.assert_allclose(*found, rtol=1e-5)


def test_a_mean_of_sigmoids_keeps_its_loss_where_they_saturate():
    x = 25 * X
    z, other = (in_runtime(classifier(f"y = Identity({name})"), x).astype(np.float64) for name in ("z", "other"))
    sign = 2 * BITS - 1
    expected = -np.log((expit(sign * z) + expit(sign * other)) / 2).mean()
    found = scores(Model.load(classifier(SIGMOIDS["an ensemble"])), "binary_cross_entropy", x, BITS)["loss"]
    assert found == pytest.approx(expected, rel=1e-4)


TOKENS = np.random.default_rng(3).normal(size=(2, 9, FEATURES)).astype(np.float32)
MOVED = {
    "last": ("y = Identity(z)", (-1,)),
    "transposed": ("y = Transpose<perm = [0, 2, 1]>(z)", (-2,)),
    "as an image": ("t = Transpose<perm = [0, 2, 1]>(z) y = Reshape(t, image)", (-3,)),
    "as a channels-last image": ("y = Reshape(z, image)", (-1,)),
    "upsampled": ("t = Transpose<perm = [0, 2, 1]>(z) r = Reshape(t, image) y = Resize(r, , twice)", (-3,)),
    "through rows": (
        "r = Reshape(z, rows) p = Softmax(r) i = Reshape(p, image) y = Transpose<perm = [0, 1, 3, 2]>(i)",
        (-2,),
    ),
    "a softmax over the tokens": ("y = Softmax<axis = 1>(z)", (1,)),
    "one class": ("y = Gather<axis = 2>(z, index)", ()),
}


@pytest.mark.parametrize(("steps", "axes"), MOVED.values(), ids=MOVED)
def test_classes_are_followed_among_axes_of_their_size(steps, axes):
    assert output_meaning(Model.load(classifier(steps, TOKENS)).to_file()).class_axes == axes


def test_the_labels_decide_between_axes_or_class_axis_must():
    source = classifier("y = Reshape(z, grid)", classes=12)
    model, z = Model.load(source), in_runtime(source, X)
    for axis in (1, 2):
        expected = {"loss": -log_softmax(z, axis).max(axis).mean(), "accuracy": 1}
        assert scores(model, "cross_entropy", X, z.argmax(axis)) == pytest.approx(expected, rel=1e-5)
    source = classifier("y = Reshape(z, grid)", classes=9)
    model, z = Model.load(source), in_runtime(source, X)
    with pytest.raises(ValueError, match="class_axis"):
        scores(model, "cross_entropy", X, z.argmax(1))
    assert scores(model, Loss("cross_entropy", class_axis=1), X, z.argmax(1))["accuracy"] == 1


def test_a_mask_without_a_class_axis_is_scored_token_by_token():
    source = classifier("p = Sigmoid(z) y = Squeeze(p, last)", TOKENS, classes=1)
    y = in_runtime(source, TOKENS) > 0.5
    y[0, 0] ^= True
    assert scores(Model.load(source), "binary_cross_entropy", TOKENS, y)["accuracy"] == pytest.approx(17 / 18)


def test_a_label_beside_the_probabilities_needs_no_loss():
    source = classifier(
        "y = Softmax(z) label = ArgMax<axis = 1, keepdims = 0>(z)", outputs="int64[n] label, float[n, 3] y"
    )
    model = Model.load(source)
    label, p = model.predict(X)
    assert model.output_activation == "softmax"
    assert scores(model, "cross_entropy", X, label) == pytest.approx({"loss": -np.log(p.max(1)).mean(), "accuracy": 1})


@pytest.mark.parametrize(
    "steps",
    [
        "p = Sigmoid(z) q = Sub(one, p) y = Concat<axis = 1>(q, p)",
        "p = Sigmoid(z) q = Sub(one, p) y = Concat<axis = 1>(p, q)",
        "p = Sigmoid(z) n = Neg(z) q = Sigmoid(n) y = Concat<axis = 1>(q, p)",
    ],
)
def test_a_sigmoid_beside_its_complement_is_one_distribution(steps):
    source = classifier(steps, classes=1)
    expected = -np.log(in_runtime(source, X)[np.arange(len(X)), CLASSES % 2]).mean()
    assert scores(Model.load(source), "cross_entropy", X, CLASSES % 2)["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_floor_under_probabilities_stays_in_a_traced_function():
    model = Model.from_jax(
        lambda w, x: jnp.log(jnp.clip(jax.nn.softmax(x @ w), 1e-7)), 500 * np.eye(4, dtype=np.float32), X
    )
    assert model.output_scale == "log-probabilities"
    assert model.predict(X).min() == pytest.approx(np.log(1e-7))
