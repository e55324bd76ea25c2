import errno
import os
import shutil
import signal
import subprocess
import sys
from collections import Counter, deque
from pathlib import Path

import numpy as np
import optax
import pytest

from mstrain import LoRA
from mstrain.callbacks import EarlyStopping, LambdaCallback
from mstrain.data.batches import Arrays
from mstrain.metrics import Accuracy, Metric
from mstrain.session.fitting.checkpoints import CheckpointDirectory
from tests.models import assert_same, compiled, linear, mlp
from tests.session.fitting.resumable import StepCounter, X, Y, at_step, train

TESTS = Path(__file__).parents[2]


class Crash(Exception):
    pass


def crash(run):
    raise Crash


@pytest.fixture(scope="module")
def whole_run():
    return train(None)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    train(folder := tmp_path_factory.mktemp("finished"))
    return folder


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def assert_same_run(found, expected):
    assert_same(found[0], expected[0])
    assert_same(found[0].get_optimizer_state(), expected[0].get_optimizer_state())
    assert found[1:] == expected[1:]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.npz")}


def test_a_run_that_crashes_anywhere_ends_as_if_it_had_not(whole_run, tmp_path):
    crashes = [
        at_step(3, crash),
        LambdaCallback(on_eval_step_end=crash),
        at_step(5, crash),
        LambdaCallback(on_train_epoch_end=crash),
    ]
    for callback in crashes:
        with pytest.raises(Crash):
            train(tmp_path, extra=[callback])
    train(tmp_path, extra=[at_step(12, lambda run: run.request_stop())])
    assert_same_run(train(tmp_path), whole_run)


def test_sigterm_saves_before_the_process_ends(whole_run, tmp_path):
    command = [sys.executable, "-m", "tests.session.fitting.resumable", tmp_path, "3", "7"]
    assert subprocess.run(command, cwd=TESTS.parent, capture_output=True).returncode == -signal.SIGTERM
    assert_same_run(train(tmp_path, extra=[at_step(7, crash)]), whole_run)


def test_a_finished_run_trains_nothing_and_more_epochs_go_on(whole_run, folder, capsys):
    assert_same_run(train(folder, verbose=True, extra=[LambdaCallback(on_train_step_begin=crash)]), whole_run)
    assert "finished 3 epochs already" in capsys.readouterr().err
    assert_same_run(train(folder, 4), train(None, 4))


def test_a_run_that_stopped_early_stays_stopped_with_its_best_weights(tmp_path):
    def run():
        model = compiled(linear(), "sgd", learning_rate=30)
        return model, model.fit(
            X, Y, epochs=50, callbacks=[EarlyStopping(patience=1)], checkpoint=tmp_path, verbose=False
        )

    first, second = run(), run()
    assert len(first[1]["loss"]) < 50
    assert_same_run(second, first)


@pytest.mark.parametrize(
    ("options", "difference"),
    [
        ({"batch_size": 2}, "batch_size: 4 there, 2 here"),
        ({"seed": 1}, "seed: 0 there, 1 here"),
        ({"compile_options": {"optimizer": "sgd"}}, "optimizer: 'adam' there, 'sgd' here"),
        ({"compile_options": {"trainable": "fc*"}}, "trainable: only one of the two has"),
    ],
)
def test_another_configuration_is_refused_by_name(folder, options, difference):
    before = contents(folder)
    with pytest.raises(ValueError, match=difference):
        train(folder, 4, **options)
    assert contents(folder) == before


def test_another_model_is_refused_by_name(folder):
    with pytest.raises(ValueError, match=r"weights: 'bn.weight' has shape \[8\] there and none here"):
        compiled(mlp()).fit(X, Y, checkpoint=folder)


def test_a_damaged_checkpoint_falls_back_to_the_one_before(whole_run, folder):
    newest = max(folder.glob("*.npz"))
    newest.write_bytes(newest.read_bytes()[:-100])
    with pytest.warns(RuntimeWarning, match=f"{newest.name} is not a whole .*the one before"):
        assert_same_run(train(folder), whole_run)
    for path in folder.glob("*.npz"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match="every checkpoint is damaged"):
        train(folder)


def test_a_mutated_checkpoint_is_refused_or_unchanged(folder):
    older, newest = sorted(folder.glob("*.npz"))
    older.unlink()
    original, expected, rng = newest.read_bytes(), CheckpointDirectory(folder).load().state, np.random.default_rng(0)
    for _ in range(200):
        data = np.frombuffer(original, np.uint8).copy()
        data[rng.integers(len(data))] = rng.integers(256)
        newest.write_bytes(data.tobytes())
        try:
            found = CheckpointDirectory(folder).load().state
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            np.testing.assert_equal(found, expected)


def test_a_full_disk_names_the_path_and_loses_nothing(folder, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before, names = contents(folder), sorted(os.listdir(folder))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"No space left.*checkpoint-\d+.npz"):
        train(folder, 4)
    assert (contents(folder), sorted(os.listdir(folder))) == (before, names)


def test_two_runs_cannot_share_a_folder(folder):
    with CheckpointDirectory(folder), pytest.raises(ValueError, match="another run is using"):
        train(folder)


def test_state_that_would_need_a_pickle_is_refused(tmp_path):
    with CheckpointDirectory(tmp_path) as folder, pytest.raises(TypeError, match=r"state\['hooks'\]\[0\] is a set"):
        folder.save({"hooks": [set()]})


def test_a_metrics_containers_and_inner_metrics_come_back_as_what_they_were(tmp_path):
    class Mixed(Metric):
        def clear(self):
            self.counts, self.seen, self.last, self.inner = Counter(), set(), deque(maxlen=2), Accuracy()

        def update(self, y_pred, y):
            self.counts.update(y.tolist())
            self.seen.update(y_pred[:, 0].tolist())
            self.last.append(y[0])
            self.inner.update(y_pred, y)

        def eval(self):
            return [self.counts[0], len(self.seen), *self.last, self.inner.eval()]

    def fit(folder, *callbacks):
        options = {"batch_size": 4, "checkpoint": tmp_path / folder, "checkpoint_every": 1, "verbose": False}
        return compiled(linear(), metrics=[Mixed()]).fit(X, Y, callbacks=callbacks, **options)["mixed"]

    with pytest.raises(Crash):
        fit("resumed", LambdaCallback(on_train_step_begin=lambda run: run.step == run.steps - 1 and crash(run)))
    np.testing.assert_array_equal(fit("resumed"), fit("whole"))


def test_a_model_that_has_had_its_epochs_says_so_with_a_new_folder(tmp_path, capsys):
    model = compiled(linear())
    model.fit(X, Y, batch_size=4, verbose=False)
    model.fit(X, Y, batch_size=4, checkpoint=tmp_path)
    assert "the model has had 1: nothing to train" in capsys.readouterr().err


def test_other_adapters_or_sample_weights_are_refused_by_name(tmp_path):
    options = {"batch_size": 4, "checkpoint": tmp_path, "verbose": False}
    compiled(linear(), lora=LoRA(2, alpha=2)).fit(X, Y, **options)
    with pytest.raises(ValueError, match=r"lora alpha: 2.0 there, 4.0 here\s+sample_weight: False there, True here"):
        compiled(linear(), lora=LoRA(2, alpha=4)).fit(X, Y, sample_weight=np.ones(len(X)), **options)


def test_another_optax_setting_is_refused(tmp_path):
    compiled(linear(), optax.adam(0.1)).fit(X, Y, checkpoint=tmp_path, verbose=False)
    with pytest.raises(ValueError, match=r"first update: '0\.2' there, '0\.02' here"):
        compiled(linear(), optax.adam(0.01)).fit(X, Y, checkpoint=tmp_path, verbose=False)


def fit_linear(folder, epochs, optimizer="sgd", rate=None, *callbacks):
    """Two updates an epoch."""
    model = compiled(linear(), optimizer, learning_rate=rate)
    model.fit(X, Y, epochs=epochs, batch_size=11, checkpoint=folder, callbacks=callbacks, verbose=False)
    return model


@pytest.mark.parametrize(
    ("make", "first", "second"),
    [
        (lambda decay: optax.adam(0.1, b2=decay), 0.999, 0.99),
        (lambda nesterov: optax.sgd(0.1, 0.0, nesterov), False, True),
        (lambda steps: optax.sgd(optax.cosine_decay_schedule(0.1, steps)), 100, 200),
        (lambda decay: optax.inject_hyperparams(optax.adam)(0.1, b1=decay), 0.9, 0.8),
    ],
)
def test_an_optax_setting_that_the_first_step_does_not_show_is_refused(make, first, second, tmp_path):
    fit_linear(tmp_path, 1, make(first))
    with pytest.raises(ValueError, match="the optax transformation has other settings"):
        fit_linear(tmp_path, 2, make(second))
    assert_same(fit_linear(tmp_path, 2, make(first)), fit_linear(None, 2, make(first)))


def test_an_upgrade_of_optax_does_not_orphan_a_checkpoint(tmp_path, monkeypatch):
    fit_linear(tmp_path, 1, optax.sgd(0.1))
    monkeypatch.setattr(optax, "__version__", "99")
    traced_otherwise = optax.chain(optax.scale(-0.05), optax.scale(2))
    assert_same(fit_linear(tmp_path, 2, traced_otherwise), fit_linear(None, 2, optax.sgd(0.1)), 1e-6)


def test_a_schedule_may_differ_only_in_the_updates_to_come(tmp_path):
    def drop_at(count):
        return lambda update: 0.1 if update < count else 0.01

    fit_linear(tmp_path, 2, "sgd", drop_at(100))
    with pytest.raises(ValueError, match=r"at update 3, the schedule gives 0\.1 there and 0\.01 here"):
        fit_linear(tmp_path, 4, "sgd", drop_at(3))
    assert_same(fit_linear(tmp_path, 4, "sgd", drop_at(6)), fit_linear(None, 4, "sgd", drop_at(6)))


def test_a_schedule_that_was_written_to_the_model_is_not_dropped(tmp_path):
    write = LambdaCallback(on_train_step_end=lambda run: setattr(run.model, "learning_rate", lambda n: 1 / (n + 1)))
    fit_linear(tmp_path, 1, "sgd", None, write)
    with pytest.raises(ValueError, match="a schedule there, none here"):
        fit_linear(tmp_path, 2)


@pytest.mark.parametrize("rate", [0.5, optax.linear_schedule(0.5, 0.1, 8)])
@pytest.mark.parametrize("crash_at", [None, (1, 0), (2, 1)])
def test_a_rate_that_is_set_between_two_fits_holds(rate, crash_at, tmp_path):
    def script(folder, crash_at=None):
        model = fit_linear(folder, 1, "sgd", optax.linear_schedule(0.1, 0.0, 8))
        model.learning_rate = rate
        stop = LambdaCallback(on_train_step_begin=lambda run: (run.epoch, run.step) == crash_at and crash(run))
        model.fit(X, Y, epochs=3 if folder else 2, batch_size=11, checkpoint=folder, callbacks=[stop], verbose=False)
        return model

    if crash_at:
        with pytest.raises(Crash):
            script(tmp_path, crash_at)
    assert_same(script(tmp_path), script(None))


def test_a_loader_with_other_preprocessing_or_classes_is_refused(tmp_path):
    class Loader(Arrays):
        metadata = None

    def fit(**metadata):
        (loader := Loader((X,), Y)).metadata = metadata
        compiled(linear()).fit(loader, checkpoint=tmp_path, verbose=False)

    fit(classes=("a", "b", "c"), scale=1)
    fit(classes=["a", "b", "c"], scale=1)
    with pytest.raises(ValueError, match="the loader's scale: 1 there, 2 here"):
        fit(classes=["a", "b", "c"], scale=2)


def test_weights_that_are_set_between_two_fits_hold_and_the_script_can_run_again(tmp_path):
    def script(folder, epochs):
        model = fit_linear(folder, 1, "momentum")
        model.set_weights({"fc.bias": [9, 0, 0]})
        model.fit(X, Y, epochs=epochs if folder else epochs - 1, batch_size=11, checkpoint=folder, verbose=False)
        return model

    for epochs in (2, 2, 3):
        assert_same(script(tmp_path, epochs), script(None, epochs))


def test_restored_best_weights_do_not_count_as_set_between_two_fits(tmp_path):
    model = fit_linear(tmp_path, 2, "sgd", None, EarlyStopping(patience=9, min_delta=9))
    model.fit(X, Y, epochs=3, batch_size=11, checkpoint=tmp_path, callbacks=[EarlyStopping(patience=9)], verbose=False)
    assert_same(model, fit_linear(None, 3))


def test_the_model_that_was_stopped_goes_on_as_a_new_one_would(whole_run, tmp_path):
    model = train(tmp_path, extra=[at_step(7, lambda run: run.request_stop())])[0]
    options = {"batch_size": 4, "validation_split": 0.2, "verbose": False}
    model.fit(X, Y, epochs=3, callbacks=[StepCounter(), EarlyStopping(patience=1000)], checkpoint=tmp_path, **options)
    assert_same(model.get_optimizer_state(), whole_run[0].get_optimizer_state())
