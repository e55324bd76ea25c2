"""`Loss` and its options. tests/extended/test_losses.py holds each against PyTorch."""

import numpy as np
import pytest
from scipy.special import log_softmax

from mstrain import Loss, Model, kernels
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.spec import Goal
from tests.models import Sketch, compiled, examples, linear
from tests.session.objectives.classifiers import classifier

X, Y = examples(4, (2, 3, 3))[0], examples(36)[1].reshape(4, 3, 3)


def segmenter(softmax=False):
    s = Sketch(x=(2, 3, 3))
    y = s.conv("x", "conv", 2, 3)
    return s.model(s.add("Softmax", y, axis=1) if softmax else y)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("mse", {"label_smoothing": 0.1}, "label_smoothing: the loss 'mse' has no such option"),
        ("l1", {"from_logits": True}, "from_logits: the loss 'l1'"),
        ("kl", {"ignore_label": 0}, "ignore_label: the loss 'kl'"),
        ("binary_cross_entropy", {"ignore_label": 0}, "no binary label"),
        ("cross_entropy", {"label_smoothing": 2}, "at most 1"),
        ("cross_entropy", {"weight": -1}, "at least 0"),
        ("cross_entropy", {"class_axis": 0}, "holds the examples"),
        ("cross_entropy", {"class_axis": 2}, "expected an axis of the output"),
        ("dise", {}, "Did you mean 'dice'"),
    ],
)
def test_an_option_that_cannot_apply_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        linear().compile("sgd", Loss(name, **options))


@pytest.mark.parametrize("ignored", [0, 255])
def test_metrics_leave_out_the_label_that_the_loss_does(ignored):
    model = compiled(segmenter(), loss=Loss("cross_entropy", ignore_label=ignored), metrics=["accuracy", "perplexity"])
    y = np.where(Y == 0, ignored, Y).astype(np.uint8)
    scores, counted = log_softmax(np.moveaxis(model.predict(X), 1, -1), -1)[Y > 0], Y[Y > 0]
    loss = -scores[np.arange(len(counted)), counted].mean()
    expected = {"loss": loss, "accuracy": (scores.argmax(1) == counted).mean(), "perplexity": np.exp(loss)}
    assert model.evaluate(X, y, verbose=False) == pytest.approx(expected, rel=1e-5)
    assert f"ignore_label={ignored}" in model.summary()


@pytest.mark.skipif(not kernels.enabled(), reason="the kernels are off")
@pytest.mark.parametrize(
    "loss", ["cross_entropy", Loss("cross_entropy", ignore_label=0, label_smoothing=0.1, weight=2)]
)
def test_one_kernel_gives_the_cross_entropy_and_its_gradient(loss):
    session = compiled(segmenter(softmax=True), loss=loss)._session
    step = lower(session.specs.for_batch(Goal.TRAIN, session.check(X, Y).types))
    ops = [node.op for node in step.nodes]
    assert ops.count("KernelCrossEntropy") == 1 and not {"Loss", "Gradient"}.intersection(ops)


@pytest.mark.parametrize(
    ("y", "message"),
    [([[1, 0, 2]], "class 0 is CTC's blank"), ([[1, 1, 2]], "needs 4 frames"), ([[1, 7, 2]], "from 0 to 2, got 7")],
)
def test_ctc_refuses_labels_that_it_cannot_align(y, message):
    s = Sketch(x=(3, 4))
    model = compiled(s.model(s.dense("x", "fc", 4, 3)), loss="ctc")
    with pytest.raises(ValueError, match=message):
        model.train_step(np.zeros((1, 3, 4), np.float32), np.array(y))
    with pytest.raises(ValueError, match="Subclass Metric"):
        model.compile("sgd", "ctc", metrics=["accuracy"])


@pytest.mark.parametrize(
    "loss", [Loss("cross_entropy", ignore_label=2, label_smoothing=0.1, weight=2), "dice", "kl"], ids=str
)
def test_a_training_export_keeps_the_options(loss, tmp_path):
    model, y = compiled(segmenter(softmax=loss != "dice"), "sgd", loss, learning_rate=0.5), Y
    if loss == "kl":
        y = np.exp(log_softmax(X[:, [0, 1, 1]], 1))
    model.train_step(X, y)
    with pytest.warns(UserWarning, match="NHWC"):
        model.export(tmp_path / "step.ms", training=True)
    loaded = Model.load(tmp_path / "step.ms")
    for _ in range(2):
        assert loaded.train_step(X.transpose(0, 2, 3, 1), y) == pytest.approx(model.train_step(X, y), rel=1e-4)


@pytest.mark.parametrize(
    ("steps", "loss"),
    [
        ("y = Softmax(z)", "cross_entropy"),
        ("p = Softmax(z) y = Clip(p, small, large)", "cross_entropy"),
        ("p = Sigmoid(z) q = Sigmoid(other) s = Add(p, q) y = Mul(s, half)", "binary_cross_entropy"),
    ],
)
def test_a_training_export_predicts_what_the_model_does(steps, loss, tmp_path):
    x, y = examples(8)[0], np.eye(3)[np.arange(8) % 3]
    model = compiled(Model.load(classifier(steps)), "sgd", loss, learning_rate=0.5)
    model.train_step(x, y)
    model.export(tmp_path / "step.ms", training=True)
    loaded = Model.load(tmp_path / "step.ms")
    assert loaded.train_step(x, y) == pytest.approx(model.train_step(x, y), rel=1e-4)
    np.testing.assert_allclose(loaded.predict(x), model.predict(x), atol=1e-5)
