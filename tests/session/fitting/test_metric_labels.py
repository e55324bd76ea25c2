"""A wrong label that only a metric reads is refused before it can change a weight."""

import numpy as np
import pytest

from mstrain import Model, Objective
from mstrain.data import NumpyFile

X = np.random.default_rng(0).random((12, 4), np.float32)
KINDS = np.where(np.arange(12) == 6, 3, np.arange(12) % 3)


def compiled(loss, metrics):
    def forward(weights, x):
        return {"kind": x @ weights["w"], "box": x @ weights["w"] + 1} if isinstance(loss, dict) else x @ weights["w"]

    model = Model.from_jax(forward, {"w": np.ones((4, 3), np.float32)}, X)
    model.compile("sgd", loss, metrics=metrics)
    return model


def assert_refused(model, message, *data, **options):
    with pytest.raises(ValueError, match=message):
        model.fit(*data, verbose=False, **options)
    np.testing.assert_array_equal(model.get_weights()["w"], 1)


@pytest.mark.parametrize("metric", ["accuracy", "auc"])
def test_an_output_without_a_loss(metric):
    model = compiled({"box": "mse"}, {"kind": [metric]})
    assert_refused(model, r"y\['kind'\]: .*neither.*See y\[6\]", X, {"box": X[:, :3], "kind": KINDS}, batch_size=2)


@pytest.mark.parametrize("loss", [lambda y_pred, y: y_pred.sum(1), Objective(lambda net, batch: net(batch[0]).sum(1))])
def test_a_function_and_an_objective(loss, tmp_path):
    model = compiled(loss, ["accuracy"])
    np.savez(tmp_path / "data.npz", x=X, y=KINDS)
    assert_refused(model, r"neither.*See (y\[6\]|example 7)", X, KINDS, batch_size=2)
    assert_refused(model, "neither.*7", NumpyFile(tmp_path / "data.npz"), batch_size=2)
    assert_refused(model, "validation_data.*neither", X, KINDS % 3, validation_data=(X, KINDS))
    assert_refused(model, "neither", [(X, KINDS)])
