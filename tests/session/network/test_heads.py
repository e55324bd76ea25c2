"""New heads and added classes. tests/extended/test_heads.py has PyTorch's exports and quantised files."""

import numpy as np
import pytest
from scipy.special import softmax

from mstrain import Loss, Model, ModelError
from tests.formats.onnx.files import model_of
from tests.helpers import LITE
from tests.models import Sketch, compiled, examples, linear
from tests.session.objectives.classifiers import FEATURES, X, classifier, in_runtime, onnx_model, weights

TOKENS = np.random.default_rng(3).normal(size=(2, 9, FEATURES)).astype(np.float32)


def test_a_head_keeps_the_other_axes_and_what_followed_the_old_layer(tmp_path):
    steps = "t = Transpose<perm = [0, 2, 1]>(z) r = Reshape(t, image) u = Resize(r, , twice) y = Softmax<axis = 1>(u)"
    model = Model.load(classifier(steps, TOKENS)).replace_head(5)
    assert [(spec.name, spec.shape) for spec in model.outputs] == [("y", ("n", 5, 6, 6))]
    assert list(model.get_weights()) == ["head.weight", "head.bias"]
    logits = (TOKENS @ model.get_weights()["head.weight"].T).transpose(0, 2, 1).reshape(2, 5, 3, 3)
    model.export(tmp_path / "new.onnx")
    expected = softmax(logits.repeat(2, 2).repeat(2, 3), 1)
    np.testing.assert_allclose(in_runtime(tmp_path / "new.onnx", TOKENS), expected, atol=1e-6)


def test_two_averaged_heads_are_both_replaced():
    model = Model.load(classifier("s = Add(z, other) y = Mul(s, half)")).replace_head(2)
    assert set(model.trainable_names) == {"head.weight", "head.bias", "head.2.weight", "head.2.bias"}
    new = model.get_weights()
    np.testing.assert_allclose(model.predict(X), X @ (new["head.weight"] + new["head.2.weight"]).T / 2, atol=1e-6)


def test_classes_that_may_lie_on_two_axes_are_asked_for():
    source = Model.load(classifier("y = Reshape(z, grid)", classes=12))
    with pytest.raises(ModelError, match="class_axis"):
        source.replace_head(2)
    assert compiled(source, loss=Loss("cross_entropy", class_axis=1)).replace_head(2).predict(X).shape == (8, 2, 4)


@pytest.mark.parametrize(
    "steps",
    ["y = Identity(z)", "y = Slice(z, second, three, last)", "s = Mul(z, gain) y = Sub(s, gain)", "y = Mean(z, other)"],
)
def test_added_classes_come_after_the_old_scores(steps):
    layers = "p = MatMul(x, w) z = Add(p, b) " + "other = MatMul(x, v) " * ("other" in steps)
    source = onnx_model("(float[n, 4] x) => (float y)", layers + steps, **weights(w=(4, 3), v=(4, 3), b=3, gain=3))
    old, model = in_runtime(source, X), Model.load(source).add_classes(["cat", "dog"])
    new = model.predict(X)
    np.testing.assert_allclose(new[:, :-2], old, atol=1e-5)
    assert (new.argmax(1) == old.argmax(1)).all()
    assert model.metadata["classes"] == [*map(str, range(old.shape[1])), "cat", "dog"]


def test_added_classes_train_under_a_frozen_backbone():
    source = Model.load(LITE / "mlp_adam.ms")
    model = compiled(source.add_classes("new"), learning_rate=0.1)
    x = examples(8, source.inputs[0].shape[1:])[0]
    y = np.full(8, model.outputs[0].shape[1] - 1)
    model.fit(x, y, epochs=20, verbose=False)
    assert model.trainable_names == ("head.weight", "head.bias")
    assert (model.predict(x).argmax(1) == y).all()


def test_a_third_class_turns_one_sigmoid_into_a_softmax():
    source = linear(1, "sigmoid")
    with pytest.raises(ValueError, match=r"one class or for two. Set model.metadata\['classes'\]"):
        source.add_classes(["maybe"])
    source.metadata["classes"] = ["no", "yes"]
    model = source.add_classes(["maybe"])
    p = model.predict(X)
    np.testing.assert_allclose(p[:, 1] / p[:, :2].sum(1), source.predict(X)[:, 0], rtol=1e-5)
    assert (model.output_activation, model.metadata["classes"]) == ("softmax", ["no", "yes", "maybe"])
    assert source.metadata["classes"] == ["no", "yes"]


@pytest.mark.parametrize(
    ("classes", "names", "message"),
    [
        ("abc", ["b"], "'b' is there already"),
        ("abc", ["d", "d"], "'d' is there"),
        ("abc", [], "at least one"),
        ("ab", ["d"], "2 names"),
    ],
)
def test_names_that_do_not_fit_are_refused(classes, names, message):
    source = linear()
    source.metadata["classes"] = list(classes)
    with pytest.raises(ValueError, match=message):
        source.add_classes(names)


@pytest.mark.parametrize("told", [None, "padding"])
def test_a_mask_is_found_by_what_attention_does_with_it(told):
    steps = """tokens = Gather(table, ids) keys = Transpose<perm = [0, 2, 1]>(tokens) raw = MatMul(tokens, keys)
        hidden = Unsqueeze(padding, second) masked = Where(hidden, lowest, raw) p = Softmax(masked) y = MatMul(p, tokens)"""
    source = onnx_model("(int64[n, t] ids, bool[n, t] padding) => (float y)", steps, **weights(table=(5, 4)))
    inputs = np.array([[1, 2, 3, 4]]), np.array([[False, False, False, True]])
    model = Model.transfer(Model.load(source), 2, mask=told)
    # A mask that is named is 0 at the tokens to leave out, whatever the graph does with it.
    tokens = in_runtime(source, *inputs)[:, slice(3, 4) if told else slice(3)]
    np.testing.assert_allclose(model.predict(inputs), tokens.mean(1) @ model.get_weights()["head.weight"].T, atol=1e-6)


def test_a_backbone_keeps_reading_its_batch_size():
    s = Sketch(x=(4,))
    count = s.add("Cast", s.add("Gather", s.add("Shape", "x"), s.constant(np.int32(0))), dtype=np.dtype(np.float32))
    model = s.model(s.dense(s.add("Mul", "x", count), "fc", 4, 3)).replace_head(2)
    np.testing.assert_allclose(model(X), len(X) * X @ model.get_weights()["head.weight"].T, atol=1e-5)


def test_a_softmax_of_an_old_opset_keeps_no_trace_of_the_old_layer():
    text = """(float[n, 4, 2, 2] x) => (float[n, 7, 1, 1] y)
        { c = Conv(x, w) r = Relu(c) p = GlobalAveragePool(r) y = Softmax(p) }"""
    model = Model.load(model_of(text, 9, **weights(w=(7, 4, 1, 1))).SerializeToString()).replace_head(3)
    x, new = examples(2, (4, 2, 2))[0], model.get_weights()
    assert list(new) == ["head.weight", "head.bias"]
    expected = softmax(x.mean((2, 3)) @ new["head.weight"].T, 1)
    np.testing.assert_allclose(model.predict(x), expected[..., None, None], atol=1e-6)
