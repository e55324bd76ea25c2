"""Losses, labels, weights and metrics by output. tests/extended/test_outputs.py compares training with PyTorch's."""

import copy
import pickle

import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax

from mstrain import Loss, Model, kernels
from mstrain.callbacks import EarlyStopping, LambdaCallback
from mstrain.metrics import Accuracy, Metric
from mstrain.session.programs.lowering import lower
from mstrain.session.programs.spec import Goal
from tests.kernels.scheduled import assert_steps_are_one_program
from tests.models import Sketch, assert_same, compiled, examples

X, KINDS = examples(12, classes=5)
RNG = np.random.default_rng(3)
BOXES, PRESENT = RNG.normal(size=(12, 4)).astype(np.float32), np.float32([0, 0, 0, 0, 1, 0, 1, 1, 1, 1, 0, 1])
Y = {"kind": np.where(np.isin(np.arange(12), (1, 8, 9)), -100, KINDS), "box": BOXES}
LOSSES = {"kind": "cross_entropy", "box": Loss("mse", weight=5)}


def detector(width=8):
    s = Sketch(x=(4,))
    features = s.act(s.dense("x", "body", 4, width))
    heads = {"box": 4, "spare": 2, "kind": 5}
    weights = {name: s.weight(f"{name}_head.weight", width, size) for name, size in heads.items()}
    return s.model(*(s.add("MatMul", features, weight, output=name) for name, weight in weights.items()))


def by_numpy(model, weights=None):
    box, _, kind = model.predict(X)
    counted = Y["kind"] >= 0
    return {
        "box_loss": 5 * np.average(np.square(box - BOXES).mean(1), weights=weights),
        "kind_loss": -log_softmax(kind, 1)[np.arange(12), KINDS][counted].mean(),
        "kind_accuracy": (kind.argmax(1) == KINDS)[counted].mean(),
        "box_mae": np.abs(box - BOXES).mean(),
    }


@pytest.mark.parametrize("batch_size", [4, 5])
def test_logs_hold_each_loss_and_metric_at_any_batch_size(batch_size):
    model = compiled(detector(), loss=LOSSES, metrics={"kind": ["accuracy"], "box": "mae"})
    logs = model.evaluate(X, Y, batch_size=batch_size, sample_weight={"box": PRESENT}, verbose=False)
    expected = by_numpy(model, PRESENT)
    assert logs == pytest.approx({"loss": expected["box_loss"] + expected["kind_loss"], **expected}, rel=1e-5)


def test_callbacks_monitor_an_output_and_streams_name_theirs():
    model = compiled(detector(), loss=LOSSES, metrics={"kind": ["accuracy"]})
    stopping = EarlyStopping("val_kind_accuracy", patience=9)
    history = model.fit([{"x": X, **Y}], epochs=2, validation_data=(X, Y), callbacks=[stopping], verbose=False)
    assert history["val_box_loss"][0] == pytest.approx(history["box_loss"][1], rel=1e-5)
    assert history["val_kind_accuracy"][stopping.best_epoch] == max(history["val_kind_accuracy"])


def test_outputs_without_a_loss_are_not_computed_and_their_weights_stay():
    model = compiled(detector(), "adamw", {"kind": "cross_entropy"}, metrics=["accuracy"])
    before, session = model.get_weights(), model._session
    assert list(model.fit(X, Y, verbose=False)) == ["loss", "kind_loss", "accuracy"]
    assert {name.split(".")[0] for name, now in model.get_weights().items() if (now != before[name]).any()} == {
        "body",
        "kind_head",
    }
    step = lower(session.specs.for_batch(Goal.TRAIN, session.check(X, Y).types))
    assert not step.readers("box_head.weight")


class Last(Metric):
    def clear(self):
        self.seen = None

    def update(self, y_pred, y):
        self.seen = y_pred, y

    def eval(self):
        return 0.0


def test_metrics_work_beside_functions_and_on_outputs_without_a_loss():
    last, shared = Last(), [Accuracy()]
    losses = {"box": lambda y_pred, y: 5 * jnp.square(y_pred - y)}
    model = compiled(detector(), loss=losses, metrics={"kind": [*shared, last], "spare": shared})
    logs = model.evaluate(X, Y | {"spare": PRESENT}, verbose=False)
    expected, (_, spare, kind) = by_numpy(model), model.predict(X)
    assert (logs["loss"], logs["kind_accuracy"]) == pytest.approx((expected["box_loss"], expected["kind_accuracy"]))
    assert logs["spare_accuracy"] == pytest.approx((spare.argmax(1) == PRESENT).mean())
    np.testing.assert_allclose(last.seen[0], kind, atol=1e-6)
    np.testing.assert_array_equal(last.seen[1], Y["kind"])

    model.compile("sgd", lambda y_pred, y: jnp.square(y_pred[0] - y[0]), metrics={"kind": ["accuracy"]})
    logs = model.evaluate(X, Y | {"spare": PRESENT}, verbose=False)
    assert logs["kind_accuracy"] == pytest.approx(expected["kind_accuracy"])


def test_a_metric_finds_the_classes_beside_a_teachers_scores():
    s = Sketch(x=(4,))
    model = s.model(s.dense("x", "fc", 4, 3))
    kinds = KINDS % 3
    model.compile("sgd", lambda y_pred, y: jnp.square(y_pred - y[0]), metrics=["accuracy", "mae", "auc"])
    logs, scores = model.evaluate(X, (BOXES[:, :3], kinds), verbose=False), model.predict(X)
    assert logs["accuracy"] == pytest.approx((scores.argmax(1) == kinds).mean())
    assert logs["mae"] == pytest.approx(np.abs(scores - BOXES[:, :3]).mean())
    with pytest.raises(ValueError, match="one of the 2 arrays of labels to hold integers, got 0"):
        model.evaluate(X, (BOXES[:, :3], BOXES[:, :3]))


def test_one_named_loss_goes_where_the_labels_say():
    model = compiled(detector(), loss="cross_entropy", metrics=["accuracy"])
    expected = by_numpy(model)
    for y in ({"spare": PRESENT}, {"kind": Y["kind"]}):
        logs = model.evaluate(X, y, verbose=False)
    assert logs == pytest.approx({"loss": expected["kind_loss"], "accuracy": expected["kind_accuracy"]})
    with pytest.raises(ValueError, match=r"validation_data: y: expected labels for the outputs \['kind'\]"):
        model.fit(X, {"kind": KINDS}, validation_data=(X, {"spare": PRESENT}))
    model.compile("sgd", "cross_entropy")
    history = model.fit([(X, {"kind": Y["kind"], "spare": PRESENT})], verbose=False)
    assert history["kind_loss"] == pytest.approx([expected["kind_loss"]])


WEIGHTED = {"sample_weight": {"box": PRESENT}, "class_weight": {"kind": {0: 3.0}}, "shuffle": False, "verbose": False}


def test_accumulated_steps_equal_one_large_batch():
    whole, parts = (compiled(detector(), "sgd", LOSSES, learning_rate=0.1, accumulate=count) for count in (1, 3))
    expected = whole.fit(X, Y, epochs=2, batch_size=12, **WEIGHTED)
    history = parts.fit(X, Y, epochs=2, batch_size=4, **WEIGHTED)
    assert_same(whole, parts, 1e-5)
    assert_same(expected, history, 1e-5)


def test_train_step_accumulates_only_what_it_can_know():
    whole, parts = (compiled(detector(), "sgd", LOSSES, learning_rate=0.1, accumulate=count) for count in (1, 2))
    whole.train_step(X[:8], {"kind": KINDS[:8], "box": BOXES[:8]})
    for rows in (slice(4), slice(4, 8), slice(4)):
        parts.train_step(X[rows], {"kind": KINDS[rows], "box": BOXES[rows]})
    assert_same(whole, parts, 1e-5)
    with pytest.raises(ValueError, match=r"accumulate: .* Use fit"):
        parts.train_step(X[:4], {name: labels[:4] for name, labels in Y.items()})


def test_micro_batches_equal_whole_ones():
    x, y = np.tile(X, (40, 1)), {name: np.concatenate([labels] * 40) for name, labels in Y.items()}
    options = WEIGHTED | {"sample_weight": {"box": np.linspace(0, 1, 480) ** 4}, "batch_size": 480}
    whole, parts = (
        compiled(detector(256), "sgd", LOSSES, learning_rate=0.01, memory_budget=size) for size in (None, "600kB")
    )
    assert_same(whole.fit(x, y, **options), parts.fit(x, y, **options), 1e-5)
    assert "micro-batches" in parts.summary()
    assert_same(whole, parts, 1e-5)


def test_a_run_resumes_in_the_middle_of_an_update(tmp_path):
    def train(folder, callbacks=()):
        model = compiled(detector(), loss=LOSSES, metrics={"kind": ["accuracy"]}, accumulate=3)
        options = {"checkpoint": folder, "checkpoint_every": 1, "callbacks": callbacks}
        return model, model.fit(X, Y, epochs=2, batch_size=4, **options, **WEIGHTED)

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "cut", [LambdaCallback(on_train_step_begin=lambda run: 1 / (run.epoch + run.step - 3))])
    for resumed, straight in zip(train(tmp_path / "cut"), train(tmp_path / "whole")):
        assert_same(resumed, straight)


def test_copies_and_training_exports_keep_the_losses(tmp_path):
    model = compiled(detector(), "sgd", LOSSES | {"kind": Loss("cross_entropy", from_logits=True)})
    y = Y | {"kind": KINDS}
    model.train_step(X, y)
    model.export(tmp_path / "step.ms", training=True)
    stored, copies = Model.load(tmp_path / "step.ms"), (copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    expected = model.train_step(X, y)
    assert [each.train_step(X, y) for each in copies] == [expected, expected]
    stored.compile(metrics={"kind": ["accuracy"]})
    logs = stored.fit(X, y, verbose=False)
    assert logs["loss"] == pytest.approx([expected], rel=1e-5)
    assert "set by from_logits" in stored.summary()


@pytest.mark.skipif(not kernels.enabled(), reason="no CPU kernels on this machine")
def test_the_step_is_one_program():
    model = compiled(detector(), loss=LOSSES, metrics={"kind": ["accuracy", "iou"], "box": ["mae"]})
    assert_steps_are_one_program(model, X, Y, sample_weight={"box": np.abs(BOXES)})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": {"kinds": "mse"}}, "loss: 'kinds' is none of the model's outputs .* Did you mean 'kind'"),
        ({"loss": {}}, "at least one of the outputs"),
        ({"loss": {"box": "msa"}}, r"loss\['box'\]: expected one of"),
        ({"metrics": {"boxes": ["mae"]}}, "metrics: 'boxes' is none of the model's outputs"),
        ({"metrics": ["accuracy"]}, r"Name the output, as in metrics=\{output"),
        ({"y": {"kind": KINDS}}, r"each of the outputs \['box', 'kind'\], got \['kind'\]"),
        ({"y": KINDS}, "expected a dict with labels"),
        ({"y": Y | {"bx": BOXES}}, "y: 'bx' is none"),
        ({"y": Y | {"kind": np.where(np.arange(12) == 7, 5, KINDS)}}, r"y\['kind'\]: expected classes .* See y\[7\]"),
        ({"y": Y | {"box": BOXES[:, :3]}}, r"y\['box'\]: expected shape"),
        ({"sample_weight": {"spare": PRESENT}}, "sample_weight: 'spare' is none of the loss's outputs"),
        ({"sample_weight": {"box": PRESENT - 1}}, r"sample_weight\['box'\]: .* got -1.0 in row 0"),
        ({"sample_weight": np.abs(BOXES)}, r"sample_weight\['kind'\]: expected shape \(12,\)"),
        ({"validation_data": (X, Y, {"box": np.ones((12, 3))})}, r"validation_data: sample_weight\['box'\]"),
        ({"class_weight": {0: 2}}, "class_weight: expected a dict by output"),
    ],
)
def test_refusals_name_the_output_before_any_weight_changes(options, message):
    model, options = detector(), {"loss": LOSSES, "metrics": (), "y": Y} | options
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        compiled(model, loss=options.pop("loss"), metrics=options.pop("metrics")).fit(X, **options)
    assert_same(model, before)
