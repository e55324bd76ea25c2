"""`fit` never returns with a model that has stopped predicting finite values."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest

from mstrain.callbacks import EarlyStopping, LambdaCallback, ModelCheckpoint
from mstrain.session.fitting import divergence
from mstrain.session.fitting.checkpoints import CheckpointDirectory
from mstrain.session.programs import program
from tests.models import Sketch, assert_same, compiled, examples, linear

X, Y = examples(16)
QUIET = {"batch_size": 4, "shuffle": False, "verbose": False}
SKIPS = "ignore:.*the step was skipped:RuntimeWarning"


def with_variance(*, unused=False):
    s = Sketch(x=(4,))
    hidden = s.dense("x", "fc1", 4, 8)
    scaled = s.add(
        "Div", hidden, s.add("Sqrt", s.add("Add", s.store("var", np.full(8, 0.5)), s.weight("shift", 8, scale=0)))
    )
    return s.model(s.dense(hidden, "fc2", 8, 3), scaled) if unused else s.model(s.dense(scaled, "fc2", 8, 3))


def with_filters():
    s = Sketch(x=(4,))
    energies = s.add("MatMul", s.add("Square", "x"), s.store("mel", np.full((4, 8), 0.5)))
    return s.model(s.dense(s.add("Log", s.add("Mul", energies, s.store("gain", np.full(8, 2.0)))), "fc2", 8, 3))


def spoiling(name, update, change=-1.0):
    """SGD, but the `update`-th update, from 1, adds `change` to the tensor `name`."""

    def step(grads, count, params=None):
        changes = {key: -0.01 * gradient for key, gradient in grads.items()}
        return changes | {name: changes[name] + jnp.where(count + 1 == update, change, 0)}, count + 1

    return optax.GradientTransformation(lambda params: jnp.zeros((), jnp.int32), step)


def spoilt(model, name, update, loss="cross_entropy", **options):
    stored = [key for key in ("var", "shift", "mel", "gain") if key in model.to_file().graph.tensors]
    return compiled(model, spoiling(name, update), loss, trainable=["*", *stored], **options)


@pytest.mark.filterwarnings(SKIPS)
@pytest.mark.parametrize("update", [4, 2], ids=["in the last step", "before steps that are all skipped"])
@pytest.mark.parametrize(("make", "name", "op"), [(with_variance, "var", "Sqrt"), (with_filters, "mel", "Log")])
def test_the_cause_is_named_and_put_back_and_the_rest_keeps_its_training(make, name, op, update):
    model, twin = spoilt(make(), name, update), spoilt(make(), name, update)
    start = model.get_weights()[name]
    with pytest.raises(
        FloatingPointError, match=rf"\({op}\) gives NaN, from '{name}' \(values from -0\.\d+ .*'!{name}'"
    ):
        model.fit(X, Y, **QUIET)
    for step in range(update):
        twin.train_step(X[4 * step : 4 * step + 4], Y[4 * step : 4 * step + 4])
    assert_same(model, twin.get_weights() | {name: start})
    assert np.isfinite(model.predict(X)).all()


@pytest.mark.filterwarnings(SKIPS)
@pytest.mark.parametrize("options", [{"epochs": 3}, {"validation_data": (X, Y)}], ids=["early", "with validation"])
def test_the_cause_is_named_however_the_run_ends(options):
    with pytest.raises(FloatingPointError, match="from 'var'"):
        spoilt(with_variance(), "var", 4).fit(X, Y, **QUIET | options)


def test_an_output_that_the_loss_leaves_out_counts():
    model = spoilt(with_variance(unused=True), "var", 4, lambda y_pred, y: jnp.square(y_pred[0][:, 0] - y))
    with pytest.raises(FloatingPointError, match="from 'var'"):
        model.fit(X, Y, **QUIET)


def test_a_tensor_that_is_too_large_to_keep_is_named_and_left(monkeypatch):
    monkeypatch.setattr(divergence, "_KEPT_BYTES", 0)
    model = spoilt(with_variance(), "var", 4)
    with pytest.raises(FloatingPointError, match=r"from 'var' .* as the last update left them"):
        model.fit(X, Y, **QUIET)
    assert model.get_weights()["var"].max() < 0


def test_weights_that_overflow_only_on_stored_statistics_are_put_back():
    """Batch statistics hide the growth from a training step."""
    s = Sketch(x=(4,))
    model = compiled(
        s.model(s.dense(s.norm(s.dense("x", "fc1", 4, 8), "bn", 8), "fc2", 8, 3)), "sgd", learning_rate=1e16
    )
    with pytest.raises(FloatingPointError, match="stopped predicting finite values"):
        model.fit(X[:4], Y[:4], **QUIET)
    assert np.isfinite(model.predict(X)).all()


@pytest.mark.filterwarnings(SKIPS)
def test_a_model_that_fails_on_some_batches_only_is_noticed():
    x = np.float32([[1, 0, 0, 0]] * 8 + [[0, 1, 0, 0]] * 8)
    model = compiled(with_filters(), spoiling("mel", 1, -np.eye(4, 8, -1)), trainable="mel")
    with pytest.raises(FloatingPointError, match="from 'mel'"):
        model.fit(x, Y, **QUIET)


@pytest.mark.parametrize("bad", [0, np.nan, 3e38])
def test_an_example_that_the_model_never_could_take_is_only_skipped(bad):
    x = X.copy()
    x[-1] = bad
    with pytest.warns(RuntimeWarning, match="batch 3"):
        spoilt(with_filters(), "mel", 99).fit(x, Y, **QUIET)


def test_a_saved_model_is_not_overwritten_by_a_broken_one(tmp_path):
    model, saver = spoilt(with_variance(), "var", 8), ModelCheckpoint(tmp_path / "last.npz")
    with pytest.raises(FloatingPointError, match="from 'var'"):
        model.fit(X, Y, epochs=2, callbacks=[saver], **QUIET)
    with np.load(saver.last_path) as saved:
        assert saved["var"].min() > 0


@pytest.mark.filterwarnings(SKIPS)
@pytest.mark.parametrize("update", [5, 8])
def test_the_last_sound_checkpoint_stays_and_the_script_fails_again(update, tmp_path):
    for _ in range(2):
        with pytest.raises(FloatingPointError, match="'var'"):
            spoilt(with_variance(), "var", update).fit(X, Y, epochs=2, checkpoint=tmp_path, checkpoint_every=1, **QUIET)
    max(tmp_path.glob("*.npz")).unlink()
    assert CheckpointDirectory(tmp_path).load().state["variables"]["var"].min() > 0


def test_best_weights_that_are_restored_in_time_count():
    model = spoilt(with_variance(), "var", 8)
    model.fit(X, Y, epochs=2, validation_data=(X, Y), callbacks=[EarlyStopping(patience=5)], **QUIET)
    assert np.isfinite(model.predict(X)).all()


def test_weights_that_a_callback_sets_after_validation_count():
    spoil = LambdaCallback(on_train_end=lambda run: run.model.set_weights({"var": -np.ones(8)}))
    with pytest.raises(FloatingPointError, match="from 'var'"):
        spoilt(with_variance(), "var", 99).fit(X, Y, validation_data=(X, Y), callbacks=[spoil], **QUIET)


@pytest.mark.parametrize(("options", "evaluations"), [({}, 1), ({"validation_data": (X[:4], Y[:4])}, 3)])
def test_the_check_costs_one_batch_in_a_fit_and_none_beside_validation(options, evaluations, monkeypatch):
    updates, original = [], program.Program.__call__

    def counted(self, *arguments):
        updates.append(bool(self.main.updated))
        return original(self, *arguments)

    monkeypatch.setattr(program.Program, "__call__", counted)
    compiled(linear()).fit(X, Y, epochs=3, **QUIET | options)
    assert updates.count(False) == evaluations
