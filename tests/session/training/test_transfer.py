import os

import numpy as np
import pytest

from mstrain import Model
from mstrain.callbacks import LambdaCallback
from mstrain.graph import Quantized
from mstrain.session.training import feature_cache, transfer
from tests.helpers import LITE
from tests.models import Sketch, assert_same, cnn, compiled, examples

X, Y = examples(10, (2, 6, 6))


def personal():
    return compiled(cnn(width=16, depth=2).replace_head(3), learning_rate=0.05)


@pytest.fixture
def prefix_runs(monkeypatch):
    """How many examples have missed the feature cache."""
    misses, original = [], feature_cache.FeatureCache.put
    monkeypatch.setattr(feature_cache.FeatureCache, "put", lambda *arguments: misses.append(original(*arguments)))
    return misses


@pytest.mark.parametrize("memory", [feature_cache.DEFAULT_MEMORY, 8000])
def test_the_prefix_runs_once_for_each_example_in_memory_or_on_disk(memory, prefix_runs, monkeypatch):
    monkeypatch.setattr(transfer, "DEFAULT_MEMORY", memory)
    cached, uncached = (
        compiled(cnn(width=16, depth=3), trainable=["conv3.*", "fc.*"], learning_rate=0.01) for _ in range(2)
    )
    options = {"epochs": 3, "batch_size": 4, "validation_data": (X[:4] + 1, Y[:4]), "verbose": False}
    history = cached.fit(X, Y, **options)
    assert len(prefix_runs) == 14
    assert_same(dict(history), dict(uncached.fit(X, Y, cache_features=False, **options)), 1e-5)
    assert_same(cached, uncached, 1e-4)
    assert set(os.listdir(os.environ["MSTRAIN_CACHE_DIR"])) <= {"programs"}


@pytest.mark.parametrize("change", ["data", "weights"])
def test_features_are_never_stale(change, prefix_runs):
    def train(cache_features):
        model, x = personal(), X.copy()

        def edit(run):
            if change == "data":
                x[3, 1, 2, 2] += 50
            else:
                model.set_weights({"bn1.mean": model.get_weights()["bn1.mean"] - 1})

        model.fit(
            x,
            Y,
            epochs=3,
            callbacks=[LambdaCallback(on_train_epoch_end=edit)],
            cache_features=cache_features,
            verbose=False,
        )
        return model

    assert_same(train(True), train(False), 1e-4)
    assert len(prefix_runs) == {"data": 12, "weights": 20}[change]


def test_a_prefix_that_mixes_examples_is_not_cached(prefix_runs):
    s = Sketch(x=(2, 6, 6))
    y = s.conv(s.conv("x", "conv1", 2, 32), "conv2", 32, 32)
    y = s.add("Reduce", s.add("Sub", y, s.add("Reduce", y, kind="mean", axes=(0,))), kind="max", axes=(2, 3))
    compiled(s.model(s.dense(y, "fc", 32, 3)), trainable="fc.*").fit(X, Y, epochs=2, batch_size=5, verbose=False)
    assert not prefix_runs


def test_frozen_weights_have_no_optimizer_state():
    assert not [name for name in personal().get_optimizer_state() if "conv" in name or "bn" in name]


def test_frozen_int8_weights_stay_int8():
    model = compiled(Model.load(LITE / "cnn_weight_int8.ms").replace_head(3))
    model.fit(*examples(4, (16, 16, 3)), verbose=False)
    held = model._network.store.values
    assert any(isinstance(value, Quantized) and value.values.dtype == np.int8 for value in held.values())
    model.compile("adam", "cross_entropy", trainable="*")
    assert not any(isinstance(value, Quantized) for value in held.values())
    assert all(gradient.any() for gradient in model.gradients(*examples(4, (16, 16, 3))).values())
