"""Weights that are folded and packed ahead of time."""

import numpy as np
import pytest

from mstrain import kernels
from mstrain.passes.fusion import packing
from mstrain.session.programs import preparation
from tests.models import Sketch, cnn, compiled, examples

with_kernels = pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
WIDTH = 48
X = np.random.default_rng(0).normal(size=(40, WIDTH)).astype(np.float32)


def by_length():
    sketch = Sketch(x=("length", WIDTH))
    return sketch.model(sketch.add("MatMul", "x", sketch.act(sketch.weight("w", WIDTH, 8))))


def dense():
    sketch = Sketch(x=(WIDTH,))
    return sketch.model(sketch.dense("x", "fc", WIDTH, WIDTH))


def held(model):
    """The distinct arrays that the model's predictions have prepared."""
    preparations = [program._preparation for program in model._network._programs.items.values()]
    return list({id(array): array for each in preparations if each for array in each._results.values()}.values())


def assert_predicts(model, lengths):
    for length in lengths:
        np.testing.assert_allclose(
            model(X[None, :length])[0], X[:length] @ np.tanh(model.get_weights()["w"]), atol=1e-5
        )


def test_shapes_share_what_they_prepare_alike_and_follow_new_weights():
    model = by_length()
    assert_predicts(model, [12, 24, 36])
    assert len(held(model)) < 3
    model.set_weights({"w": -model.get_weights()["w"]})
    assert_predicts(model, [24, 12, 36])


def test_only_recent_shapes_keep_what_they_prepared(monkeypatch):
    monkeypatch.setattr(preparation, "_ALWAYS_KEPT", 2)
    monkeypatch.setattr(preparation, "_KEPT_BYTES", 0)
    monkeypatch.setattr(preparation.Preparation, "key", property(lambda _: None, lambda *_: None), raising=False)
    model = by_length()
    assert_predicts(model, [5, 6, 7, 8, 5])
    assert len(held(model)) == 2


@with_kernels
def test_packed_copies_follow_steps_and_do_not_outlast_them():
    model = compiled(dense(), loss="mse", learning_rate=0.1)
    for _ in range(3):
        weights = model.get_weights()
        np.testing.assert_allclose(model(X), X @ weights["fc.weight"].T + weights["fc.bias"], atol=1e-5)
        assert held(model)
        model.train_step(X, X)
        assert not held(model)


@with_kernels
def test_past_the_budget_only_folded_weights_are_packed(monkeypatch, tmp_path):
    monkeypatch.setenv("MSTRAIN_CACHE_DIR", str(tmp_path))
    x, _ = examples(3, (2, 6, 6))
    expected, folded, plain = cnn(width=16)(x), cnn(width=16), dense()
    monkeypatch.setattr(packing, "_BUDGET", 0)
    plain(X[:37])
    assert not held(plain)
    np.testing.assert_allclose(folded(x[:2]), expected[:2], atol=1e-6)
    assert sorted(array.size for array in held(folded)) == [16, 3 * 3 * 2 * 16]
