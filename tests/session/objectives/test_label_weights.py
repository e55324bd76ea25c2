"""Sample weights for each pixel or token."""

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from mstrain import Loss, kernels
from tests.kernels.scheduled import assert_steps_are_one_program
from tests.models import Sketch, assert_same, compiled, examples, linear

RNG = np.random.default_rng(0)
X, TARGETS = examples(6, (2, 4, 5))[0], RNG.random((6, 3, 4, 5), np.float32)
PIXELS = RNG.integers(-1, 3, (6, 4, 5))
WEIGHTS = np.maximum(RNG.normal(size=(6, 4, 5)), 0) * np.arange(6)[:, None, None]


def segmenter():
    s = Sketch(x=(2, 4, 5))
    return s.model(s.conv("x", "conv", 2, 3))


def cross_entropy(z):
    losses = -np.take_along_axis(log_softmax(z, 1), PIXELS[:, None], 1)[:, 0]
    return np.average(losses, weights=WEIGHTS * (PIXELS >= 0))


def squares(z):
    return np.average(np.square(z - TARGETS).mean(1), weights=WEIGHTS)


CASES = {
    "classes": (Loss("cross_entropy", ignore_label=-1), PIXELS, WEIGHTS[:, None], cross_entropy),
    "every element": ("mse", TARGETS, WEIGHTS[:, None].repeat(3, 1), squares),
    "without the channels": ("mse", TARGETS, WEIGHTS, squares),
    "a function": (lambda y_pred, y: jnp.square(y_pred - y).mean(1), TARGETS, WEIGHTS, squares),
}


@pytest.mark.parametrize(("loss", "y", "weights", "expected"), CASES.values(), ids=CASES)
def test_the_loss_is_one_weighted_mean_however_it_is_batched(loss, y, weights, expected):
    whole, parts = (compiled(segmenter(), "sgd", loss, learning_rate=0.5, accumulate=count) for count in (1, 3))
    logs = whole.evaluate(X, y, sample_weight=weights, batch_size=2, verbose=False)
    assert logs["loss"] == pytest.approx(expected(whole.predict(X)), rel=1e-5)
    assert whole.train_step(X, y, sample_weight=weights) == pytest.approx(logs["loss"], rel=1e-5)
    parts.fit(X, y, sample_weight=weights, batch_size=2, verbose=False)
    assert_same(parts, whole, 1e-5)


def test_class_weights_multiply_them():
    model, y, table = compiled(segmenter()), PIXELS % 3, np.array([1, 2, 0.5])
    expected = model.evaluate(X, y, sample_weight=WEIGHTS * table[y], verbose=False)["loss"]
    assert model.fit(X, y, sample_weight=WEIGHTS, class_weight=table, verbose=False)["loss"] == pytest.approx(
        [expected]
    )


@pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
@pytest.mark.parametrize("loss", ["cross_entropy", "dice"])
def test_a_segmentation_step_is_one_program(loss):
    assert_steps_are_one_program(
        compiled(segmenter(), loss=loss, metrics=["iou"]), X, PIXELS % 3, sample_weight=WEIGHTS
    )


@pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
def test_a_ctc_step_is_one_program_and_weighs_whole_examples():
    s = Sketch(x=(7, 4))
    model, x, y = compiled(s.model(s.dense("x", "fc", 4, 3)), loss="ctc"), examples(2, (7, 4))[0], [[1, 2], [2, 0]]
    assert_steps_are_one_program(model, x, y, sample_weight=[1, 2])
    with pytest.raises(ValueError, match="ctc has one value for each example"):
        model.fit(x, y, sample_weight=y)


def test_weights_that_fit_in_no_way_or_in_several_are_refused():
    with pytest.raises(ValueError, match=r"\(6,\), or \(6, 4, 5\) for each label, got \(6, 5, 4\)"):
        compiled(segmenter()).fit(X, PIXELS % 3, sample_weight=WEIGHTS.transpose(0, 2, 1))
    with pytest.raises(ValueError, match="that of the losses"):
        compiled(linear(), loss=lambda y_pred, y: y_pred.sum(1)).fit(*examples(), sample_weight=np.ones((10, 3)))
    s = Sketch(x=(3, 4))
    model, x = compiled(s.model(s.dense("x", "fc", 4, 3)), loss="mse"), examples(2, (3, 4))[0]
    with pytest.raises(ValueError, match=r"Reshape it to \(2, 1, 3\) or \(2, 3, 1\)"):
        model.fit(x, x[..., :3], sample_weight=np.ones((2, 3)))
