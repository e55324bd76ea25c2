"""Intersection over union, against scikit-learn's Jaccard score."""

import numpy as np
import pytest
from sklearn.metrics import jaccard_score

from mstrain import Loss
from tests.models import Sketch, compiled, examples

X, RNG = examples(7, (2, 4, 5))[0], np.random.default_rng(2)


def logged(channels, loss, y, perm=(0, 1, 2, 3), ending=None):
    """The metric over short batches, and the scores with their channels last."""
    s = Sketch(x=(2, 4, 5))
    scores = s.add("Transpose", s.conv("x", "conv", 2, channels), perm=perm)
    model = compiled(s.model(s.act(scores, ending) if ending else scores), loss=loss, metrics=["IoU"])
    value = model.evaluate(X, y, batch_size=3, verbose=False)["iou"]
    return value, np.moveaxis(model.predict(X), perm.index(1), -1)


@pytest.mark.parametrize("perm", [(0, 1, 2, 3), (0, 2, 3, 1), (0, 2, 1, 3)])
@pytest.mark.parametrize(("classes", "loss"), [(2, "cross_entropy"), (6, "dice")])
def test_the_mean_over_classes_leaves_out_ignored_pixels(classes, loss, perm):
    y = np.where(RNG.random((7, 4, 5)) < 0.2, 255, RNG.integers(classes, size=(7, 4, 5)))
    value, scores = logged(classes, Loss(loss, ignore_label=255), y, perm)
    assert value == pytest.approx(jaccard_score(y[y != 255], scores.argmax(-1)[y != 255], average="macro"))


def test_one_mask_is_judged_by_its_foreground():
    y = RNG.integers(3, size=(7, 1, 4, 5))
    value, scores = logged(1, Loss("binary_cross_entropy", ignore_label=2), y)
    counted = y.ravel() != 2
    assert value == pytest.approx(jaccard_score(y.ravel()[counted], scores.ravel()[counted] > 0))


def test_masks_that_overlap_are_judged_one_by_one():
    y = RNG.random((7, 3, 4, 5)) < 0.4
    value, scores = logged(3, "dice", y, ending="sigmoid")
    truths = np.moveaxis(y, 1, -1).reshape(-1, 3)
    assert value == pytest.approx(jaccard_score(truths, scores.reshape(-1, 3) > 0.5, average="macro"))


def test_masks_that_happen_not_to_overlap_still_leave_a_background():
    y = RNG.integers(4, size=(7, 1, 4, 5)) == np.arange(3)[:, None, None]
    value, scores = logged(3, "binary_cross_entropy", y)
    truths = np.moveaxis(y, 1, -1).reshape(-1, 3)
    assert value == pytest.approx(jaccard_score(truths, scores.reshape(-1, 3) > 0, average="macro"))
