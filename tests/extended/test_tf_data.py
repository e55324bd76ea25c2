"""Real `tf.data` data sets train as their arrays do. Skips without TensorFlow."""

from pathlib import Path

import numpy as np
import pytest

import mstrain

tf = pytest.importorskip("tensorflow")
slices = tf.data.Dataset.from_tensor_slices

DIGITS = Path(__file__).parents[2] / "examples" / "digits.ms"
X = np.random.default_rng(0).random((40, 8, 8, 1), np.float32)
Y = np.arange(40) % 10

FORMS = {
    "pairs": lambda: slices((X, Y)).batch(16),
    "inputs in a tuple": lambda: slices(((X,), Y)).batch(16),
    "inputs and labels by name": lambda: slices(({"image": X}, {"logits": Y})).batch(16),
    "dicts with a label": lambda: slices({"picture": X, "label": Y}).batch(16),
    "weights": lambda: slices((X, Y, np.ones(40))).batch(16),
    "unknown length": lambda: slices((X, Y)).filter(lambda x, y: y >= 0).batch(16).prefetch(2),
    "a repeat that ends": lambda: slices((X, Y)).batch(16).repeat().take(3),
}


def compiled():
    model = mstrain.Model.load(DIGITS)
    model.compile("sgd", "cross_entropy", metrics=["accuracy"])
    return model


@pytest.mark.parametrize("form", FORMS)
def test_gives_the_result_of_arrays(form):
    model, judge, data = compiled(), compiled(), FORMS[form]()
    history = model.fit(data, epochs=2, validation_data=data, verbose=False)
    want = judge.fit(X, Y, epochs=2, batch_size=16, shuffle=False, validation_data=(X, Y), verbose=False)
    assert dict(history) == {name: pytest.approx(values, rel=1e-5) for name, values in want.items()}
    assert model.evaluate(data, verbose=False) == pytest.approx(judge.evaluate(X, Y, verbose=False), rel=1e-5)
    np.testing.assert_allclose(model.predict(data), judge.predict(X), atol=1e-5)


@pytest.mark.parametrize("x", [X, {"image": X}], ids=["tensors", "dicts"])
def test_predicts_without_labels(x):
    np.testing.assert_allclose(compiled().predict(slices(x).batch(16)), compiled().predict(X), atol=1e-5)


@pytest.mark.parametrize("call", ["fit", "evaluate", "predict"])
def test_an_endless_repeat_is_refused(call):
    with pytest.raises(ValueError, match="repeats for ever"):
        getattr(compiled(), call)(slices((X, Y)).batch(16).repeat())


def test_unbatched_examples_are_refused():
    with pytest.raises(ValueError, match=r"Batch the stream, as with \.batch"):
        compiled().fit(slices((X, Y)), verbose=False)
