import copy
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mstrain import LoRA, Model
from mstrain.callbacks import LambdaCallback
from mstrain.metrics import Metric
from tests.models import Sketch, assert_same, cnn, compiled, examples, linear, mlp

X, Y = examples(8)
WAYS = {"copy": copy.copy, "deepcopy": copy.deepcopy, "pickle": lambda model: pickle.loads(pickle.dumps(model))}


def with_closures():
    class Count(Metric):
        def clear(self):
            self.count = 0

        def update(self, y_pred, y):
            self.count += len(y)

        def eval(self):
            return self.count

    def loss(y_pred, y):
        return jnp.square(y_pred[:, 0] - y)

    return compiled(linear(), optax.adam(0.1), loss, metrics=[Count()])


MODELS = {
    "plain": lambda: compiled(mlp(dropout=0.3, norm=True), metrics=["accuracy"]),
    "in mid-accumulation": lambda: compiled(
        mlp(), learning_rate=optax.linear_schedule(0.1, 0, 9), accumulate=2, lora=LoRA(2)
    ),
    "with closures": with_closures,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("kind", MODELS)
def test_a_copy_trains_on_as_the_original_does_and_shares_nothing(kind, way):
    """From the second way on, the original's steps come from the compile cache."""
    model = MODELS[kind]()
    model.train_step(X, Y)
    model.predict(X)
    twin, before, state = WAYS[way](model), model.get_weights(), model.get_optimizer_state()
    twin.metadata["classes"] = ["a", "b", "c"]
    history = twin.fit(X, Y, epochs=2, verbose=False)
    assert_same(model, before)
    assert_same(model.get_optimizer_state(), state)
    assert "classes" not in model.metadata
    assert model.fit(X, Y, epochs=2, verbose=False) == history
    assert_same(model, twin)


@pytest.mark.parametrize("way", WAYS)
def test_a_stored_step_and_a_quantised_model_are_copied(way, tmp_path):
    model = compiled(linear())
    model.train_step(X, Y)
    model.export(tmp_path / "training.ms", training=True)
    stored = Model.load(tmp_path / "training.ms")
    stored.train_step(X, Y)
    assert WAYS[way](stored).train_step(X, Y) == stored.train_step(X, Y)
    model.export(tmp_path / "int8.ms", quantize="int8")
    quantized = Model.load(tmp_path / "int8.ms")
    np.testing.assert_array_equal(WAYS[way](quantized).predict(X), quantized.predict(X))


@pytest.mark.parametrize("way", WAYS)
def test_a_callback_can_take_a_copy_while_features_are_cached(way):
    model, (x, y), copies = compiled(cnn(width=32, depth=2), trainable="fc.*"), examples(4, (2, 6, 6)), []
    taker = LambdaCallback(on_train_epoch_end=lambda run: copies.append(WAYS[way](run.model)))
    model.fit(x, y, epochs=2, callbacks=[taker], verbose=False)
    copies[0].fit(x, y, verbose=False)
    assert_same(copies[0], model)


def test_a_pickle_holds_the_weights_once_and_no_machine_code():
    s = Sketch(x=(4,))
    model = compiled(s.model(s.dense(s.dense("x", "fc1", 4, 8000), "fc2", 8000, 3)), "sgd")
    model.fit(X, Y, verbose=False)
    model.predict(X)
    data = pickle.dumps(model)
    assert len(data) < 1.1 * sum(values.nbytes for values in model.get_weights().values())
    assert b"ELF" not in data
    assert b"xecutable" not in data
