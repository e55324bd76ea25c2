import csv
import io
import math
from pathlib import Path

import numpy as np
import pytest

from mstrain.callbacks import (
    Callback,
    CSVLogger,
    EarlyStopping,
    History,
    LambdaCallback,
    LearningRateScheduler,
    LossMonitor,
    ModelCheckpoint,
    ProgressBar,
    ReduceLROnPlateau,
    Run,
    TimeMonitor,
    progress,
)
from mstrain.callbacks.base import HOOKS, active_hooks


class Scripted:
    """A model whose one weight is the number of the epoch that it last trained in."""

    trainable_names, statistic_names = ("w",), ()

    def __init__(self):
        self.w, self.learning_rate, self.rates = np.array(-1), 1.0, []

    def get_weights(self):
        return {"w": self.w.copy()}

    def set_weights(self, weights):
        self.w = weights["w"]

    def export(self, path, training=False):
        Path(path).write_text(str(self.w))


def play(callback, losses, *, model=None, first=0, state=None, **more):
    model = model or Scripted()
    run = Run(model, epoch=first, end_epoch=first + len(losses), steps=2, training=True, resumed=state is not None)
    callback.on_train_begin(run)
    if state is not None:
        callback.load_state_dict(state)
    for run.epoch, loss in enumerate(losses, first):
        if run.stop_requested:
            break
        run.step, run.read_logs = 0, {"loss": 1.0, "val_loss": loss, **more}.copy
        callback.on_train_epoch_begin(run)
        model.w = np.array(run.epoch)
        model.rates.append(model.learning_rate)
        for run.step in range(2):
            callback.on_train_step_end(run)
        callback.on_train_epoch_end(run)
    callback.on_train_end(run)
    return model


@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("on_epoch_end", "on_train_epoch_end"),
        ("on_test_batch_begin", "on_eval_step_begin"),
        ("on_train_ned", "on_train_end"),
    ],
)
def test_an_unknown_hook_is_refused_with_the_right_name(wrong, right):
    with pytest.raises(TypeError, match=f"Did you mean '{right}'"):
        type("Mine", (Callback,), {wrong: lambda self, run: None})
    with pytest.raises(TypeError, match=f"Did you mean '{right}'"):
        LambdaCallback(**{wrong: print})


def test_only_overridden_hooks_are_active():
    assert set(HOOKS) == {name for name in vars(Callback) if name.startswith("on_")}
    assert active_hooks(LambdaCallback(on_eval_end=print)) == {"on_eval_end": print}
    assert list(active_hooks(History())) == ["on_train_begin", "on_train_epoch_end"]


def test_best_weights_come_back_without_a_stop_and_a_new_fit_starts_afresh():
    stopping = EarlyStopping(patience=5)
    assert play(stopping, [0.5, 0.4, 0.1, 0.3, math.nan]).w == 2
    assert (stopping.best, stopping.stopped_epoch) == (0.1, None)
    assert play(stopping, [0.9, 0.8, 0.85]).w == 1


def test_resume_remembers_the_best_and_the_patience():
    before, after = EarlyStopping(patience=2), EarlyStopping(patience=2)
    play(before, [0.5, 0.2, 0.3])
    assert play(after, [0.4, 0.1], first=3, state=before.state_dict()).w == 1
    assert after.stopped_epoch == 3


def test_a_stopped_run_stays_stopped_unless_it_gets_more_epochs():
    before = EarlyStopping()
    play(before, [0.2, 0.3, 0.1])
    assert play(EarlyStopping(), [0.1], first=2, state=before.state_dict()).w == 0
    assert play(EarlyStopping(), [0.1, 0.4], first=2, state=before.state_dict()).w == 2


def test_monitor_mistakes():
    with pytest.raises(ValueError, match="'val_loss', got 'val_accuracy'"):
        play(EarlyStopping("val_accuracy"), [1.0])
    with pytest.raises(ValueError, match="say 'min' or 'max'"):
        EarlyStopping("sharpness")
    assert play(EarlyStopping("val_loss", mode="MAX", min_delta=0.2), [0.1, 0.5, 0.6, 0.9]).w == 1


def test_checkpoint_keeps_the_best_across_resumes_and_fits(tmp_path):
    path = tmp_path / "new" / "best.ms"
    before, after = ModelCheckpoint(path, save_best_only=True), ModelCheckpoint(path, "val_loss")
    play(before, [0.5, 0.2])
    model = play(after, [0.4], first=2, state=before.state_dict())
    play(after, [0.3], first=3, model=model)
    assert path.read_text() == "1"
    play(after, [0.9])
    assert path.read_text() == "0"


def test_checkpoint_names_and_periods(tmp_path):
    play(ModelCheckpoint(tmp_path / "{epoch}-{val_loss:.1f}.ms", every=2), [0.5, 0.4, 0.3, 0.6])
    assert sorted(path.name for path in tmp_path.iterdir()) == ["2-0.4.ms", "4-0.6.ms"]
    for make in (lambda: ModelCheckpoint("a.ms", every=0), lambda: LossMonitor(0), lambda: ModelCheckpoint("a.h5")):
        with pytest.raises(ValueError, match="expected"):
            make()


def test_a_schedule_applies_once_to_a_resumed_epoch():
    before, after = (LearningRateScheduler(lambda epoch, rate: rate / 2) for _ in range(2))
    model = play(before, [1, 1])
    assert play(after, [1, 1], model=model, first=1, state=before.state_dict()).rates == [0.5, 0.25, 0.25, 0.125]
    assert play(LearningRateScheduler(lambda epoch, base=2: base**epoch), [1, 1], first=3).rates == [8, 16]


def test_plateau():
    plateau = ReduceLROnPlateau(factor=0.5, patience=2, cooldown=1, min_lr=0.3)
    assert play(plateau, [1.0] * 10).rates == [1, 1, 1, 0.5, 0.5, 0.5, 0.3, 0.3, 0.3, 0.3]


def test_history_holds_a_resumed_epoch_once():
    before, after = History(), History()
    play(before, [0.5, 0.9])
    play(after, [0.4, 0.3], first=1, state=before.state_dict())
    assert after == {"loss": [1.0] * 3, "val_loss": [0.5, 0.4, 0.3]}


def test_plot(tmp_path):
    history = History()
    play(history, [0.5, 0.4], confusion_matrix=np.array([[3, 1], [0, 4]]))
    curves, matrix = history.plot(tmp_path / "plot.png", class_names=["$\\oops$", "b"]).axes
    assert [list(line.get_ydata()) for line in curves.lines] == [[1, 1], [0.5, 0.4]]
    assert [text.get_text() for text in matrix.texts] == ["3", "1", "0", "4"]
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_csv_continues_without_repeats_and_keeps_names_as_text(tmp_path):
    path = tmp_path / "log.csv"
    play(CSVLogger(path), [9.0])
    play(CSVLogger(path), [0.5, 0.4, 0.7], matrix=np.eye(2))
    play(CSVLogger(path), [0.3, 0.2], first=2, state={}, **{"=1+1": 2})
    rows = list(csv.reader(path.read_text().splitlines()))
    assert rows[0] == ["epoch", "loss", "val_loss", "'=1+1"]
    assert [(row[0], row[2]) for row in rows[1:]] == [("0", "0.5"), ("1", "0.4"), ("2", "0.3"), ("3", "0.2")]


def test_progress_is_plain_off_a_terminal(capsys):
    play(ProgressBar(), [0.5, 0.25])
    out, err = capsys.readouterr()
    assert not out and "\r" not in err
    assert [line[:9] + line[-15:] for line in err.splitlines()] == [
        "Epoch 1/21  val_loss 0.5",
        "Epoch 2/2  val_loss 0.25",
    ]


def test_progress_redraws_on_a_terminal_and_reads_logs_only_then(monkeypatch):
    terminal, now, reads = type("Terminal", (io.StringIO,), {"isatty": lambda self: True})(), [0.0], []
    monkeypatch.setattr("sys.stderr", terminal)
    monkeypatch.setattr(progress, "monotonic", lambda: now[0])
    bar, run = ProgressBar(), Run(None, steps=100, read_logs=lambda: reads.append(1) or {"loss": 0.5})
    bar.on_train_epoch_begin(run)
    for run.step in range(100):
        now[0] = float(run.step >= 49)
        bar.on_train_step_end(run)
    bar.on_train_end(run)
    assert len(reads) == 1
    assert "50/100" in terminal.getvalue()


def test_monitors_count_from_one(capsys):
    play(LossMonitor(2), [0.5])
    assert capsys.readouterr().out == "Epoch 1, step 2: loss 1\nEpoch 1: loss 1\n"
    play(times := TimeMonitor(), [0.5, 0.5])
    assert len(times.seconds) == capsys.readouterr().out.count("ms per step") == 2
