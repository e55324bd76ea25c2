import math

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as judge

from mstrain import metrics
from mstrain.metrics import AUC, MAE, Accuracy, Metric, TopKAccuracy

CLASS_METRICS = ["accuracy", "top_2_accuracy", "precision", "recall", "f1", "confusion_matrix", "auc", "perplexity"]


def measure(name, y_pred, y, batch=1000, *, probabilities=False, class_axis=-1):
    metric = metrics.get(name)
    metric.configure(probabilities=probabilities, class_axis=class_axis)
    for start in range(0, len(y), batch):
        metric.update(y_pred[start : start + batch], y[start : start + batch])
    return metric.eval()


def sample(outputs, count=60):
    rng = np.random.default_rng(outputs)
    return rng.normal(size=(count, outputs)).round(1).astype(np.float32), rng.integers(max(2, outputs), size=count)


def chances(logits):
    logits = logits.astype(np.float64)
    return softmax(np.pad(logits, [(0, 0), (1, 0)]) if logits.shape[1] == 1 else logits, axis=1)


def expected(name, p, y):
    binary, said = p.shape[1] == 2, p.argmax(1)
    average = {"average": "binary" if binary else "macro", "zero_division": 0}
    return {
        "accuracy": lambda: judge.accuracy_score(y, said),
        "top_2_accuracy": lambda: 1.0 if binary else judge.top_k_accuracy_score(y, p, k=2),
        "precision": lambda: judge.precision_score(y, said, **average),
        "recall": lambda: judge.recall_score(y, said, **average),
        "f1": lambda: judge.f1_score(y, said, **average),
        "confusion_matrix": lambda: judge.confusion_matrix(y, said),
        "auc": lambda: judge.roc_auc_score(y, p[:, 1] if binary else p, multi_class="ovr"),
        "perplexity": lambda: math.exp(judge.log_loss(y, p)),
    }[name]()


@pytest.mark.parametrize("outputs", [1, 2, 5])
@pytest.mark.parametrize("name", CLASS_METRICS)
def test_equals_scikit_learn_at_any_batch_size_and_label_shape(name, outputs):
    logits, y = sample(outputs)
    want = expected(name, chances(logits), y)
    forms = [y, y[:, None], y.astype(np.float32)] + [np.eye(outputs)[y % outputs]] * (outputs > 1)
    for labels in forms:
        for batch in (1, outputs, 7, 60):
            np.testing.assert_allclose(measure(name, logits, labels, batch), want, rtol=1e-5)


@pytest.mark.parametrize("outputs", [1, 5])
@pytest.mark.parametrize("name", CLASS_METRICS)
def test_takes_probabilities(name, outputs):
    logits, y = sample(outputs)
    p = chances(logits)
    np.testing.assert_allclose(measure(name, p[:, -outputs:], y, probabilities=True), expected(name, p, y), rtol=1e-5)


@pytest.mark.parametrize("name", CLASS_METRICS)
def test_tokens_and_pixels_with_ignored_labels(name):
    logits, y = sample(4)
    y[::7] = -100
    want = expected(name, chances(logits)[y >= 0], y[y >= 0])
    np.testing.assert_allclose(measure(name, logits.reshape(6, 10, 4), y.reshape(6, 10), 4), want, rtol=1e-5)
    images = logits.reshape(3, 4, 5, 4).transpose(0, 3, 1, 2)
    for labels in (y.reshape(3, 4, 5), y.reshape(3, 1, 4, 5)):
        np.testing.assert_allclose(measure(name, images, labels, 2, class_axis=1), want, rtol=1e-5)


def test_multi_label_targets():
    logits, _ = sample(3)
    y = np.random.default_rng(0).integers(2, size=logits.shape)
    assert measure("accuracy", logits, y, 1) == pytest.approx(judge.accuracy_score(y, logits > 0))
    assert measure("f1", logits, y, 1) == pytest.approx(judge.f1_score(y, logits > 0, average="macro"))
    assert measure("auc", logits, y, 1) == pytest.approx(judge.roc_auc_score(y, expit(logits)))
    with pytest.raises(ValueError, match="one class per example"):
        measure("confusion_matrix", logits, y)


def test_macro_average_leaves_out_classes_that_never_occur():
    y, said = np.array([0, 1, 1, 3]), np.array([0, 1, 2, 1])
    assert measure("recall", np.eye(6)[said], y) == pytest.approx(
        judge.recall_score(y, said, average="macro", zero_division=0)
    )


@pytest.mark.parametrize("name", [name for name in CLASS_METRICS if name != "auc"] + ["mae", "mse"])
def test_compiled_sums_equal_the_host(name):
    logits, y = sample(4)
    for labels in [np.eye(4, dtype=np.float32)[y]] + [y.astype(np.int32)] * (name in CLASS_METRICS):
        metric = metrics.get(name)
        with jax.numpy_rank_promotion("raise"):
            totals = jax.jit(metric.batch_sums)(logits, labels)
        metric.add(np.asarray(totals))
        assert totals.dtype == np.float32
        np.testing.assert_allclose(metric.eval(), measure(name, logits, labels), rtol=1e-5)


def test_sums_can_key_a_cache():
    functions = [
        metrics.get(name).batch_sums for name in ("accuracy", "top_2_accuracy", "top_3_accuracy", "f1", "mae", "mse")
    ]
    assert len(set(functions)) == len(set(map(repr, functions))) == 6
    assert Accuracy().batch_sums == functions[0]
    assert "0x" not in repr(functions)


def test_errors_never_broadcast():
    y_pred, y = sample(1)
    for shaped in (y, y[:, None]):
        assert measure("mse", y_pred, shaped, 7) == pytest.approx(judge.mean_squared_error(y, y_pred))
        assert measure("mae", y_pred[:, 0], shaped, 7) == pytest.approx(judge.mean_absolute_error(y, y_pred))
    with pytest.raises(ValueError, match=r"\(3, 3\), got \(3,\)"):
        MAE().update(np.zeros((3, 3)), np.zeros(3))
    with pytest.raises(ValueError, match=r"\(1, 3\), got \(3,\)"):
        Accuracy().update(np.zeros((1, 3)), np.zeros(3))


@pytest.mark.parametrize("label", [3, -1, 0.5, math.nan])
@pytest.mark.parametrize("kind", [Accuracy, AUC])
def test_refuses_labels_that_are_no_class(kind, label):
    with pytest.raises(ValueError, match="1 labels are neither"):
        kind().update(np.zeros((2, 3)), np.array([0, label]))


@pytest.mark.parametrize("name", CLASS_METRICS)
def test_state_carries_over_and_clear_forgets(name):
    logits, y = sample(3)
    first, second = metrics.get(name), metrics.get(name)
    first.update(logits[:25], y[:25])
    second.load_state_dict(first.state_dict())
    second.update(logits[25:], y[25:])
    np.testing.assert_allclose(second.eval(), measure(name, logits, y), rtol=1e-6)
    second.clear()
    assert math.isnan(second.eval())


def test_a_subclass_with_its_own_update_runs_on_the_host():
    class LastTokenAccuracy(Accuracy):
        def update(self, y_pred, y):
            super().update(y_pred[:, -1], y[:, -1])

    metric = LastTokenAccuracy()
    metric.update(np.eye(3)[[[0, 1], [0, 2]]], np.array([[2, 1], [2, 0]]))
    assert (metric.batch_sums, metric.name, metric.eval()) == (None, "last_token_accuracy", 0.5)
    assert AUC().batch_sums is None


def test_names():
    assert [metrics.get(name).name for name in ("ACCURACY", "Top_3_Accuracy")] == ["accuracy", "top_3_accuracy"]
    assert [m.name for m in (MAE(), metrics.F1(), TopKAccuracy(name="top"))] == ["mae", "f1", "top"]
    with pytest.raises(ValueError, match="Did you mean 'accuracy'"):
        metrics.get("acuracy")
    with pytest.raises(TypeError, match="instance of Metric"):
        metrics.get(Accuracy)
    with pytest.raises(TypeError, match="update"):
        type("Half", (Metric,), {"clear": print, "eval": print})()
