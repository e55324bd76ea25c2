import copy
import gc
import signal
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from mstrain import LoRA, Model
from mstrain.callbacks import Callback, EarlyStopping, LambdaCallback, LossMonitor, ProgressBar
from mstrain.callbacks.base import HOOKS
from mstrain.metrics import Metric
from mstrain.session.programs import program
from tests.models import Sketch, assert_same, cnn, compiled, examples, mlp

X, Y = examples(16)
QUIET = {"verbose": False, "batch_size": 4}


def noisy(**options):
    return compiled(mlp(dropout=0.5, norm=True), **options)


class Seen(Metric):
    def clear(self):
        self.labels = []

    def update(self, y_pred, y):
        assert isinstance(y_pred, np.ndarray) and y_pred.shape == (len(y), 3)
        self.labels += y.tolist()

    def eval(self):
        return len(self.labels)


def test_a_callback_gets_every_hook_in_order():
    calls = []
    recorder = LambdaCallback(
        **{hook: lambda run, hook=hook: calls.append((hook[3:], run.epoch, run.step)) for hook in HOOKS}
    )
    model = noisy()
    model.fit(X[:4], Y[:4], **QUIET)
    model.fit(X[:8], Y[:8], validation_data=(X[:4], Y[:4]), callbacks=[recorder], **QUIET)
    steps = [(f"train_step_{edge}", 1, step) for step in (0, 1) for edge in ("begin", "end")]
    validation = [
        (f"eval_{hook}", 1, 0) for hook in ("begin", "epoch_begin", "step_begin", "step_end", "epoch_end", "end")
    ]
    assert calls == [
        ("train_begin", 1, 0),
        ("train_epoch_begin", 1, 0),
        *steps,
        *validation,
        ("train_epoch_end", 1, 1),
        ("train_end", 1, 1),
    ]


def test_a_users_metric_sees_every_example_even_with_less_than_a_batch():
    model = noisy(metrics=[seen := Seen()])
    history = model.fit(X[:3], Y[:3], epochs=2, validation_data=(X, Y), **QUIET)
    assert (history["seen"], history["val_seen"]) == ([3, 3], [16, 16])
    assert model.evaluate(X[:8], Y[:8], **QUIET)["seen"] == 8
    assert seen.labels == Y[:8].tolist()


def test_two_fits_equal_one_and_the_second_compiles_nothing(monkeypatch):
    once, twice, reseeded = noisy(), noisy(), noisy()
    history = once.fit(X, Y, epochs=2, validation_split=0.25, **QUIET)
    reseeded.fit(X, Y, epochs=2, validation_split=0.25, seed=1, **QUIET)
    twice.fit(X, Y, validation_split=0.25, **QUIET)
    monkeypatch.setattr(program, "compile_spec", None)
    assert twice.fit(X, Y, validation_split=0.25, **QUIET)["val_loss"] == history["val_loss"][1:]
    assert_same(once, twice)
    assert not np.array_equal(once.get_weights()["fc1.weight"], reseeded.get_weights()["fc1.weight"])


def test_held_out_examples_are_a_fixed_random_sample_that_never_trains():
    class Values(Seen):
        def eval(self):
            return np.sort(np.array(self.labels)[:, 0])

    model = compiled(mlp(), "sgd", "mse", metrics=[Values()])
    history = model.fit(X, np.arange(16.0).repeat(3).reshape(16, 3), epochs=2, validation_split=0.25, **QUIET)
    assert history["val_values"][0].tolist() == history["val_values"][1].tolist() != [12, 13, 14, 15]
    assert sorted([*history["values"][1], *history["val_values"][1]]) == list(range(16))


def test_evaluating_and_exporting_inside_a_callback_change_nothing(tmp_path):
    def meddle(run):
        run.model.evaluate(X, Y, **QUIET)
        run.model.predict(X)
        run.model.export(tmp_path / "model.ms")

    plain, meddled = (noisy(metrics=["accuracy", Seen()]) for _ in range(2))
    callback = LambdaCallback(on_train_step_end=lambda run: run.step == 1 and meddle(run), on_train_epoch_end=meddle)
    assert plain.fit(X, Y, epochs=2, **QUIET) == meddled.fit(X, Y, epochs=2, callbacks=[callback], **QUIET)
    assert_same(plain, meddled)


def test_the_next_step_uses_a_callbacks_edits():
    def edit(model):
        model.set_weights({name: model.get_weights()[name] / 2 for name in ("conv1.weight", "fc.weight")})
        model.learning_rate = 0.5

    x, y = examples(8, (2, 6, 6))
    edited, by_hand = (compiled(cnn(), "sgd", trainable="fc.*") for _ in range(2))
    callback = LambdaCallback(on_train_step_end=lambda run: run.step == 0 and edit(run.model))
    edited.fit(x, y, shuffle=False, callbacks=[callback], **QUIET)
    by_hand.train_step(x[:4], y[:4])
    edit(by_hand)
    fresh = compiled(cnn(), "sgd", trainable="fc.*", learning_rate=0.5)
    fresh.set_weights(by_hand.get_weights())
    fresh.train_step(x[4:], y[4:])
    assert_same(edited, fresh, 1e-6)


def test_a_stop_request_ends_the_run_after_that_step():
    class Stop(Callback):
        def on_train_step_end(self, run):
            run.request_stop()

    model = noisy()
    assert len(model.fit(X, Y, epochs=3, callbacks=[Stop()], **QUIET)["loss"]) == 1
    assert model.get_optimizer_state()["optimizer/updates"] == 1


def test_a_stream_keeps_its_order_and_batches():
    batches = [(X[start : start + 4], Y[start : start + 4]) for start in range(0, 16, 4)]
    streamed, plain = noisy(), noisy()
    history = streamed.fit(batches, epochs=2, validation_data=batches, verbose=False)
    assert history == plain.fit(X, Y, epochs=2, validation_data=(X, Y), shuffle=False, **QUIET)
    np.testing.assert_array_equal(streamed.predict(batches), plain.predict(X, batch_size=4))
    for options, message in [
        ({"shuffle": True}, "shuffle: x is a stream"),
        ({"batch_size": 2}, "batch_size: x is a stream"),
        ({"validation_split": 0.5}, "cannot be split"),
    ]:
        with pytest.raises(ValueError, match=message):
            streamed.fit(batches, **options)
    with pytest.raises(ValueError, match="gives its batches once"):
        streamed.fit(iter(batches), epochs=2)
    with pytest.raises(ValueError, match="gave no batch"):
        streamed.fit([], verbose=False)
    assert_same(streamed, plain)


@pytest.mark.parametrize("options", [{}, {"accumulate": 2}, {"optimizer": "momentum"}])
def test_a_non_finite_step_changes_nothing_and_is_named(options):
    x = X.copy()
    x[9, 1] = np.nan
    poisoned, clean = (compiled(mlp(norm=True), **options) for _ in range(2))
    with pytest.warns(RuntimeWarning, match="epoch 0, batch 2: the loss or a gradient is not finite"):
        history = poisoned.fit(x, Y, shuffle=False, **QUIET)
    assert history == clean.fit(np.delete(X, np.s_[8:12], 0), np.delete(Y, np.s_[8:12]), shuffle=False, **QUIET)
    assert_same(poisoned, clean)
    assert_same(poisoned.get_optimizer_state(), clean.get_optimizer_state())


@pytest.mark.filterwarnings("ignore:epoch 0")
@pytest.mark.parametrize("count", [8, 400])
def test_a_run_that_stays_non_finite_stops(count):
    model = noisy()
    before = model.get_weights()
    with pytest.raises(FloatingPointError, match=f"in {min(count // 4, 25)} steps in a row"):
        model.fit(np.full((count, 4), np.inf), np.zeros(count), **QUIET)
    assert_same(model, before)


@pytest.fixture
def interruptible():
    """A shell's background jobs start with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_an_interrupt_inside_a_step_leaves_the_last_whole_step(interruptible, monkeypatch, tmp_path):
    model, twin = noisy(), noisy()
    early, calls, original = model.get_weights(), [], program.Program.__call__

    def interrupted(self, *arguments):
        calls.extend([self] * bool(self.main.updated))
        if len(calls) == 3:
            signal.raise_signal(signal.SIGINT)
        return original(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(program.Program, "__call__", interrupted)
        model.fit(X, Y, shuffle=False, **QUIET)
    assert_same(twin, early)
    twin.fit(X[:12], Y[:12], shuffle=False, **QUIET)
    assert_same(model, twin)
    model.export(tmp_path / "model.ms")
    assert np.isfinite(model.fit(X, Y, **QUIET)["loss"][0])


def test_a_failing_source_leaves_a_usable_model():
    def source():
        yield X[:4], Y[:4]
        raise OSError("the card was pulled")

    model, twin = noisy(), noisy()
    with pytest.raises(OSError, match="card"):
        model.fit(source(), verbose=False)
    twin.train_step(X[:4], Y[:4])
    assert model.train_step(X[:4], Y[:4]) == twin.train_step(X[:4], Y[:4])
    model.compile("sgd", "cross_entropy")


def test_evaluating_inside_a_validation_leaves_its_metrics_alone():
    callback = LambdaCallback(on_eval_step_end=lambda run: run.model.evaluate(X[:4], Y[:4], **QUIET))
    history = noisy(metrics=[Seen()]).fit(X[:8], Y[:8], validation_data=(X, Y), callbacks=[callback], **QUIET)
    assert (history["seen"], history["val_seen"]) == ([8], [16])


def test_metrics_count_a_batch_that_has_no_weight():
    model = noisy(metrics=[Seen()])
    history = model.fit(X, Y, sample_weight=np.arange(16) >= 4, shuffle=False, **QUIET)
    assert history["seen"] == [16] and np.isfinite(history["loss"][0])
    assert model.get_optimizer_state()["optimizer/updates"] == 3
    with pytest.raises(ValueError, match="no example has any weight"):
        model.fit(X, Y, sample_weight=np.zeros(16), **QUIET)


@pytest.mark.parametrize("hook", ["on_train_begin", "on_train_step_end", "on_train_epoch_end"])
def test_a_callback_cannot_compile_under_a_running_fit(hook):
    model = noisy()
    with pytest.raises(ValueError, match="compile: the model is in the middle of a fit"):
        model.fit(X, Y, callbacks=[LambdaCallback(**{hook: lambda run: compiled(run.model)})], **QUIET)
    compiled(model)


def test_many_steps_and_fits_leave_no_arrays_or_programs_behind(monkeypatch):
    model = noisy(metrics=["accuracy"])
    model.fit(X, Y, **QUIET)
    monkeypatch.setattr(program, "compile_spec", None)
    gc.collect()
    before = len(jax.live_arrays())
    for _ in range(20):
        model.fit(X, Y, epochs=25, **QUIET)
    assert len(jax.live_arrays()) <= before
    assert model.get_optimizer_state()["optimizer/updates"] == 2004


@pytest.mark.parametrize("suffix", [".ms", ".onnx"])
def test_an_export_holds_what_batch_norm_dropout_and_lora_have_learnt(suffix, tmp_path):
    model = noisy(lora=LoRA(2), trainable="bn.*", learning_rate=0.1)
    model.fit(X + 5, Y, **QUIET)
    model.export(tmp_path / f"model{suffix}")
    loaded = Model.load(tmp_path / f"model{suffix}")
    assert [spec.name for spec in loaded.inputs] == ["x"]
    np.testing.assert_allclose(loaded.predict(X[:1]), model.predict(X[:1]), atol=1e-5)


def test_built_in_callbacks_bear_an_epoch_that_has_no_loss_yet(capsys):
    x = X.copy()
    x[0] = np.nan
    with pytest.warns(RuntimeWarning, match="batch 0"):
        noisy().fit(x, Y, shuffle=False, callbacks=[LossMonitor(every=1)], **QUIET)
    assert "step 1: loss nan" in capsys.readouterr().out
    stop = LambdaCallback(on_train_epoch_begin=lambda run: run.request_stop())
    assert not noisy().fit(X, Y, callbacks=[stop, LossMonitor(), EarlyStopping()], **QUIET)


def test_a_metric_cannot_change_the_users_labels():
    class Careless(Seen):
        def update(self, y_pred, y):
            y[:] = 0

    noisy(metrics=[Careless()]).evaluate(X, y := Y.copy(), **QUIET)
    assert y.tolist() == Y.tolist()


@pytest.mark.parametrize("value", [None, {"score": 1.0}])
def test_a_metric_that_gives_no_number_is_named(value):
    (metric := Seen()).eval = lambda: value
    with pytest.raises(TypeError, match="the result of the metric 'seen': expected"):
        noisy(metrics=[metric]).evaluate(X, Y, **QUIET)


def test_a_progress_bar_outlives_a_fit_that_failed(capsys):
    model, bar = noisy(), ProgressBar()
    with pytest.raises(ZeroDivisionError):
        model.fit(X, Y, callbacks=[bar, LambdaCallback(on_train_step_end=lambda run: 1 / 0)], **QUIET)
    model.evaluate(X, Y, callbacks=[bar], **QUIET)
    model.fit(X, Y, validation_data=(X, Y), callbacks=[bar], **QUIET)
    assert [line.split()[0] for line in capsys.readouterr().err.splitlines()] == ["Evaluation", "Epoch"]


def test_another_thread_can_predict_and_read_weights_during_a_fit():
    model, twin = noisy(), noisy()
    with ThreadPoolExecutor(1) as pool:
        fit = pool.submit(model.fit, X, Y, epochs=200, **QUIET)
        while not fit.done():
            assert np.isfinite(model.predict(X)).all() and model.get_weights()
    assert fit.result() == twin.fit(X, Y, epochs=200, **QUIET)


def test_a_deep_copy_trains_on_its_own():
    model = noisy()
    model.train_step(X, Y)
    twin = copy.deepcopy(model)
    assert twin.train_step(X, Y) == model.train_step(X, Y)
    assert_same(twin, model)


def test_outputs_that_differ_between_batches_are_refused_by_name():
    s = Sketch(x=("time", 4))
    with pytest.raises(ValueError, match=r"x: .* shapes \(2, 5, 3\) and \(2, 6, 3\)"):
        s.model(s.dense("x", "fc", 4, 3)).predict([(np.ones((2, steps, 4)), None) for steps in (5, 6)])
