"""Callbacks that keep the best model."""

import os
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.callbacks.base import Callback, Run, scalars
from mstrain.callbacks.watch import Watch
from mstrain.files import PathLike
from mstrain.formats import SUFFIXES, TRAINABLE

_WEIGHT_SUFFIXES = (".npz", ".safetensors")


class EarlyStopping(Callback):
    """Stops after `patience` epochs in a row without improvement, and leaves the model with its best weights.

    Args:
        monitor: The log to follow. By default "val_loss" if there is validation data, else "loss".
        min_delta: How much better a value must be to count.
        mode: "min", "max", or "auto" to tell from the name.
        restore_best_weights: Applies when `fit` ends, early or not.

    Attributes:
        best_epoch: The best epoch, from 0.
        stopped_epoch: The epoch after which this callback stopped the run, if it did.
    """

    def __init__(
        self,
        monitor: str | None = None,
        *,
        patience: int = 0,
        min_delta: float = 0.0,
        mode: str = "auto",
        restore_best_weights: bool = True,
    ) -> None:
        self.patience = checks.integer("patience", patience, minimum=0)
        self.restore_best_weights = checks.flag("restore_best_weights", restore_best_weights)
        self._watch = Watch(monitor, mode, min_delta)
        self._run: Run | None = None
        self._end_epoch = 0
        self._reset()

    def _reset(self) -> None:
        self._watch.reset()
        self._weights: dict[str, np.ndarray] = {}
        self.best_epoch: int | None = None
        self.stopped_epoch: int | None = None

    @property
    def best(self) -> float:
        """The best value so far."""
        return self._watch.best

    def on_train_begin(self, run: Run) -> None:
        self._reset()
        self._run = run

    def on_train_epoch_end(self, run: Run) -> None:
        if self._watch.improved(run.logs):
            self.best_epoch, self.stopped_epoch = run.epoch, None
            if self.restore_best_weights:
                weights, changing = run.model.get_weights(), (*run.model.trainable_names, *run.model.statistic_names)
                self._weights = {name: weights[name] for name in changing}
        elif self._watch.wait >= self.patience:
            self.stopped_epoch, self._end_epoch = run.epoch, run.end_epoch
            run.request_stop()

    def on_train_end(self, run: Run) -> None:
        self._run = None
        if self._weights:
            run.model.set_weights(self._weights)

    def state_dict(self) -> dict[str, Any]:
        epochs = {"best_epoch": self.best_epoch, "stopped_epoch": self.stopped_epoch, "end_epoch": self._end_epoch}
        return {**self._watch.state_dict(), **epochs, "weights": self._weights}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watch.load_state_dict(state)
        self.best_epoch, self.stopped_epoch = state["best_epoch"], state["stopped_epoch"]
        self._weights, self._end_epoch = dict(state["weights"]), state["end_epoch"]
        # A run that has stopped is finished, unless it is given more epochs than it had.
        if self._run and self.stopped_epoch is not None and self._run.end_epoch <= self._end_epoch:
            self._run.request_stop()


class ModelCheckpoint(Callback):
    """Exports the model after epochs, or saves its weights if `path` ends in ".npz" or ".safetensors".

    To resume a run exactly, use `fit(checkpoint=...)` instead.

    Args:
        path: May hold `{epoch}`, the count of finished epochs, and logs, as in "model-{epoch:03}-{val_loss:.2f}.ms".
            One that ends in a slash is a Transformers folder.
        monitor: The log by which a model is best. By default "val_loss" if there is validation data, else "loss".
        save_best_only: Save only models that beat this model's earlier ones. The default if `monitor` is given.
        mode: "min", "max", or "auto" to tell from the name.
        every: Look at every n-th epoch only.
        training: Export a training graph.

    Attributes:
        last_path: The file that was written last.
    """

    def __init__(
        self,
        path: PathLike,
        monitor: str | None = None,
        *,
        save_best_only: bool | None = None,
        mode: str = "auto",
        every: int = 1,
        training: bool = False,
    ) -> None:
        self.path = os.fspath(path)
        is_folder = self.path.endswith(("/", os.sep))
        suffix = "" if is_folder else checks.choice("path's suffix", Path(path).suffix, (*SUFFIXES, *_WEIGHT_SUFFIXES))
        self._weights_only = suffix in _WEIGHT_SUFFIXES
        if save_best_only is None:
            save_best_only = monitor is not None
        self.save_best_only = checks.flag("save_best_only", save_best_only)
        self.every = checks.integer("every", every, minimum=1)
        self.training = checks.flag("training", training)
        if self.training and self._weights_only:
            raise ValueError(
                f"training: {self.path!r} holds weights alone. Use a '{TRAINABLE}' file for a training graph."
            )
        self.last_path: str | None = None
        self._watch = Watch(monitor, mode)
        self._model: Callable[[], Any] = lambda: None

    def on_train_begin(self, run: Run) -> None:
        # A further fit of the same model must not overwrite its best file with a worse one.
        if self._model() is not run.model:
            self._model = weakref.ref(run.model)
            self._watch.reset()
            self.last_path = None

    def on_train_epoch_end(self, run: Run) -> None:
        if (run.epoch + 1) % self.every or (self.save_best_only and not self._watch.improved(run.logs)):
            return
        fields = {**scalars(run.logs), "epoch": run.epoch + 1}
        try:
            path = self.path.format(**fields)
        except (KeyError, IndexError, ValueError) as error:
            raise ValueError(f"path: expected fields among {', '.join(fields)}, got {self.path!r}") from error
        run.require_finite()
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        if self._weights_only:
            run.model.save_weights(path)
        else:
            run.model.export(path, training=self.training)
        self.last_path = path

    def state_dict(self) -> dict[str, Any]:
        return {**self._watch.state_dict(), "last_path": self.last_path}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watch.load_state_dict(state)
        self.last_path = state["last_path"]
