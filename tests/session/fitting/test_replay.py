import pickle

import numpy as np
import pytest

from mstrain import Model
from mstrain.data import NumpyFile

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 4)).astype(np.float32), np.repeat([0, 1, 2], [2, 4, 10])
WEIGHT = RNG.normal(size=(4, 2))


@pytest.fixture
def model():
    model = Model.from_jax(lambda weights, x: x @ weights["w"], {"w": WEIGHT}, X)
    model.metadata["classes"] = ["one", "other"]
    model = model.add_classes("new")
    model.compile("sgd", "cross_entropy")
    return model


def class_losses(model):
    logits = model.predict(X)
    losses = np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(Y)), Y]
    return [losses[number == Y].mean() for number in range(3)]


@pytest.mark.parametrize("form", ["numbers", "column", "one-hot", "loader", "pickled"])
def test_each_old_class_has_three_times_the_share_of_a_new_one(model, form, tmp_path):
    np.savez(tmp_path / "data.npz", x=X, y=Y)
    forms = {"column": (X, Y[:, None]), "one-hot": (X, np.eye(3)[Y]), "loader": (NumpyFile(tmp_path / "data.npz"),)}
    model = pickle.loads(pickle.dumps(model)) if form == "pickled" else model
    expected = np.average(class_losses(model), weights=[3, 3, 1])
    assert model.fit(*forms.get(form, (X, Y)), verbose=False)["loss"] == pytest.approx([expected], rel=1e-5)


@pytest.mark.parametrize("weights", [{"class_weight": {}}, {"sample_weight": np.ones(16)}])
def test_given_weights_take_their_place(model, weights):
    expected = np.average(class_losses(model), weights=[2, 4, 10])
    assert model.fit(X, Y, verbose=False, **weights)["loss"] == pytest.approx([expected], rel=1e-5)


def test_ignored_labels_are_not_counted(model):
    x, y = np.concatenate([X, X]), np.concatenate([Y, np.full(16, -100)])
    expected = np.average(class_losses(model), weights=[3, 3, 1])
    assert model.fit(x, y, verbose=False)["loss"] == pytest.approx([expected], rel=1e-5)
