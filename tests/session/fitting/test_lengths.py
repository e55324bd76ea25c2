"""Lists of examples of different lengths, against NumPy on single examples."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest

from mstrain.callbacks import LambdaCallback
from mstrain.data import Dataset
from mstrain.metrics import Metric
from mstrain.session import lru_cache
from mstrain.session.programs import program
from tests.models import Sketch, assert_same, compiled

QUIET = {"verbose": False}
RNG = np.random.default_rng(0)
LENGTHS = [40, 3, 17, 38, 9, 20, 33, 5, 12]
X = [RNG.normal(size=(length, 4)).astype(np.float32) for length in LENGTHS]
CLASSES = [RNG.integers(3, size=length) for length in LENGTHS]
TARGETS = [RNG.random((length, 3), np.float32) for length in LENGTHS]


def tagger(dropout=0.0):
    sketch = Sketch(x=("length", 4))
    hidden = sketch.act(sketch.dense("x", "body", 4, 8))
    hidden = sketch.add("Dropout", hidden, rate=dropout) if dropout else hidden
    return sketch.model(sketch.dense(hidden, "head", 8, 3))


def scores(model, x):
    w = model.get_weights()
    return np.tanh(x @ w["body.weight"].T + w["body.bias"]) @ w["head.weight"].T + w["head.bias"]


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


@pytest.fixture
def compilations(monkeypatch):
    specs, compile_spec = [], program.compile_spec
    monkeypatch.setattr(program, "compile_spec", lambda spec: specs.append(spec) or compile_spec(spec))
    return specs


class Frames(Dataset):
    lengths = np.array(LENGTHS)

    def __len__(self):
        return len(X)

    def take(self, indices, rng=None):
        return [X[index] for index in indices], [CLASSES[index] for index in indices]


@pytest.mark.parametrize("x", [X, (X,), {"x": [example.tolist() for example in X]}, np.array(X, object), Frames()])
def test_predict_gives_each_example_at_its_own_length_in_order(x):
    model = tagger()
    for found, example in zip(model.predict(x, batch_size=4), X, strict=True):
        np.testing.assert_allclose(found, scores(model, example), atol=1e-5)


class FrameCount(Metric):
    def clear(self):
        self.frames = 0

    def update(self, y_pred, y):
        assert y_pred.shape[:2] == y.shape[:2]
        self.frames += y.shape[0] * y.shape[1]

    def eval(self):
        return self.frames


def test_classes_count_as_in_single_examples():
    model = compiled(tagger(), metrics=["accuracy", FrameCount()])
    logits, y = scores(model, np.concatenate(X)), np.concatenate(CLASSES)
    losses = -log_softmax(logits)[np.arange(len(y)), y]
    expected = {"loss": losses.mean(), "accuracy": (logits.argmax(1) == y).mean(), "frame_count": len(y)}
    for data in ((X, CLASSES), (X, [np.eye(3)[labels] for labels in CLASSES]), (Frames(),)):
        assert model.evaluate(*data, batch_size=9, **QUIET) == pytest.approx(expected, rel=1e-5)
    assert model.evaluate(X, CLASSES, batch_size=4, **QUIET) == pytest.approx(expected, rel=1e-5)
    by_label, by_example = [target[:, 0] for target in TARGETS], np.arange(9.0)
    for weights, flat in ((by_label, np.concatenate(by_label)), (by_example, by_example.repeat(LENGTHS))):
        loss = model.evaluate(X, CLASSES, sample_weight=weights, batch_size=4, **QUIET)["loss"]
        assert loss == pytest.approx(np.average(losses, weights=flat), rel=1e-5)


def squares(y_pred, y):
    return jnp.square(y_pred - y).mean(-1)


@pytest.mark.parametrize(
    ("loss", "formula"),
    [
        ("mse", lambda logits, y: (logits - y) ** 2),
        (squares, lambda logits, y: (logits - y) ** 2),
        ("binary_cross_entropy", lambda logits, y: np.logaddexp(0, logits) - y * logits),
    ],
)
def test_padded_targets_reach_no_loss_or_metric(loss, formula):
    model = compiled(tagger(), loss=loss, metrics=["mae"])
    logits, y = scores(model, np.concatenate(X)), np.concatenate(TARGETS)
    expected = {"loss": formula(logits, y).mean(), "mae": abs(logits - y).mean()}
    assert model.evaluate(X, TARGETS, batch_size=3, **QUIET) == pytest.approx(expected, rel=1e-5)


def test_dice_is_the_mean_over_single_examples():
    model, each = compiled(tagger(), loss="dice"), []
    for x, labels in zip(X, CLASSES):
        p, y = np.exp(log_softmax(scores(model, x))), np.eye(3)[labels]
        each.append(1 - (2 * (p * y).sum(0) + 1e-5) / ((p + y).sum(0) + 1e-5))
    assert model.evaluate(X, CLASSES, batch_size=3, **QUIET)["loss"] == pytest.approx(np.mean(each), rel=1e-5)


@pytest.mark.parametrize("options", [{"accumulate": 3}, {"memory_budget": "1MB"}])
def test_an_update_is_that_of_all_real_frames(options):
    whole = compiled(tagger(), "sgd", "mse", learning_rate=0.5)
    whole.train_step(np.concatenate(X)[None], np.concatenate(TARGETS)[None])
    model = compiled(tagger(), "sgd", "mse", learning_rate=0.5, **options)
    model.fit(X, TARGETS, batch_size=9 // options.get("accumulate", 1), **QUIET)
    assert_same(model.get_weights(), whole.get_weights(), 1e-5)


def test_transcripts_and_the_short_batch_do_not_multiply_compilations(compilations):
    model = compiled(tagger(), loss="ctc")
    model.fit(X, [1 + np.arange(length // 3) % 2 for length in LENGTHS], epochs=4, batch_size=2, **QUIET)
    assert sorted(spec.shapes[0] for spec in compilations if spec.goal == "train") == [
        (1, 20, 4),
        (2, 20, 4),
        (2, 40, 4),
    ]


def test_a_run_resumes_bit_for_bit_and_knows_its_data(tmp_path):
    def train(folder, stop_at=None, x=X):
        model = compiled(tagger(dropout=0.3), metrics=["accuracy"])
        stop = LambdaCallback(on_train_step_end=lambda run: (run.epoch, run.step) == stop_at and run.request_stop())
        options = {"batch_size": 3, "validation_split": 0.3, "checkpoint": folder, "callbacks": [stop]}
        return model, model.fit(x, CLASSES, epochs=3, **options, **QUIET)

    whole, history = train(None)
    train(tmp_path, (1, 0))
    with pytest.raises(ValueError, match="training data: the examples"):
        train(tmp_path, x=[*X[:-1], X[-1] + 1])
    resumed, rest = train(tmp_path)
    assert_same(resumed.get_weights(), whole.get_weights())
    assert rest["val_loss"][-1] == history["val_loss"][-1]
    for other in (copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))):
        assert other.evaluate(X, CLASSES, **QUIET) == whole.evaluate(X, CLASSES, **QUIET)


def changed(examples, index, value):
    return [value if position == index else example for position, example in enumerate(examples)]


@pytest.mark.parametrize(
    ("x", "y", "message"),
    [
        (X, changed(CLASSES, 4, CLASSES[4][:-1]), r"expected the length 9 .* got shape \(8,\). See example 5"),
        (X, changed(CLASSES, 3, np.zeros(41, int)), r"expected the length 38 .* See example 4"),
        (X, changed(CLASSES, 7, CLASSES[7] + 3), "expected classes from 0 to 2.* See example 8"),
        (changed(X, 2, X[2][:, :3]), CLASSES, r"examples of shape \(length, 4\), got \(17, 3\) in example 3"),
        (changed(X, 1, X[1][:0]), CLASSES, r"got \(0, 4\) in example 2"),
        (X, CLASSES[:-1], "one row for each example"),
    ],
)
def test_a_bad_example_is_named_before_any_step(x, y, message):
    model = compiled(tagger())
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        model.fit(x, y, batch_size=2, **QUIET)
    assert_same(model.get_weights(), before)


def test_a_transcript_must_fit_its_own_frames():
    y = changed([[1]] * 9, 1, [1, 1, 2])
    with pytest.raises(ValueError, match=r"needs 4 frames, and the model's output has 3. See example 2"):
        compiled(tagger(), loss="ctc").fit(X, y, **QUIET)


def test_a_stream_of_many_shapes_gets_one_hint_and_stays_compiled(monkeypatch, compilations):
    monkeypatch.setattr(lru_cache, "_FIRST_ROOM", 8)
    model = compiled(tagger())
    stream = [(X[0][None, :length], CLASSES[0][None, :length]) for length in range(1, 11)]
    with pytest.warns(RuntimeWarning, match="10 shapes so far") as warned:
        model.evaluate(stream * 2, **QUIET)
    assert len(warned) == 1
    compilations.clear()
    model.evaluate(stream, **QUIET)
    assert not compilations


def test_the_cache_holds_forty_shapes_and_stays_bounded():
    cache, built = lru_cache.LruCache(), []
    for key in [*range(40)] * 3:
        cache.get(key, lambda: built.append(0))
    assert len(built) == 40
    for key in range(1000):
        cache.get(key, list)
    assert len(cache.items) == 64
