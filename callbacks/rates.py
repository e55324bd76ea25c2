"""Callbacks that change the learning rate."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from mstrain import checks
from mstrain.callbacks.base import Callback, Run
from mstrain.callbacks.watch import Watch


class LearningRateScheduler(Callback):
    """Sets the learning rate before each epoch to `schedule(epoch, rate)`, or to `schedule(epoch)` if it takes only that."""

    def __init__(self, schedule: Callable[..., float]) -> None:
        if not callable(schedule):
            raise TypeError(f"schedule: expected a function of the epoch and the current rate, got {schedule!r}")
        self.schedule = schedule
        # A second parameter with a default is the schedule's own setting, not the rate.
        parameters = list(inspect.signature(schedule).parameters.values())
        self._takes_rate = len(parameters) > 1 and parameters[1].default is inspect.Parameter.empty
        self._done: int | None = None

    def on_train_begin(self, run: Run) -> None:
        self._done = None

    def on_train_epoch_begin(self, run: Run) -> None:
        # A run that resumes in mid-epoch has this epoch's rate already.
        if run.epoch != self._done:
            rate = self.schedule(run.epoch, run.model.learning_rate) if self._takes_rate else self.schedule(run.epoch)
            run.model.learning_rate = checks.number("the schedule's learning rate", rate, minimum=0)
            self._done = run.epoch

    def state_dict(self) -> dict[str, Any]:
        return {"done": self._done}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._done = state["done"]


class ReduceLROnPlateau(Callback):
    """Multiplies the learning rate by `factor` after `patience` epochs in a row without improvement.

    Args:
        monitor: The log to follow. By default "val_loss" if there is validation data, else "loss".
        min_delta: How much better a value must be to count.
        cooldown: Epochs after a reduction that do not count towards the next.
        min_lr: The rate below which it never goes.
        mode: "min", "max", or "auto" to tell from the name.
    """

    def __init__(
        self,
        monitor: str | None = None,
        *,
        factor: float = 0.1,
        patience: int = 10,
        min_delta: float = 1e-4,
        cooldown: int = 0,
        min_lr: float = 0.0,
        mode: str = "auto",
    ) -> None:
        self.factor = checks.fraction("factor", factor)
        self.patience = checks.integer("patience", patience, minimum=0)
        self.cooldown = checks.integer("cooldown", cooldown, minimum=0)
        self.min_lr = checks.number("min_lr", min_lr, minimum=0)
        self._watch = Watch(monitor, mode, min_delta)
        self._cooling = 0

    def on_train_begin(self, run: Run) -> None:
        if run.model.learning_rate is None:
            raise ValueError("ReduceLROnPlateau: the optimizer hides its rate. Wrap it in optax.inject_hyperparams.")
        self._watch.reset()
        self._cooling = 0

    def on_train_epoch_end(self, run: Run) -> None:
        improved = self._watch.improved(run.logs)
        if self._cooling:
            self._cooling, self._watch.wait = self._cooling - 1, 0
        elif not improved and self._watch.wait >= self.patience:
            if run.model.learning_rate > self.min_lr:
                run.model.learning_rate = max(run.model.learning_rate * self.factor, self.min_lr)
            self._cooling, self._watch.wait = self.cooldown, 0

    def state_dict(self) -> dict[str, Any]:
        return {**self._watch.state_dict(), "cooling": self._cooling}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._watch.load_state_dict(state)
        self._cooling = state["cooling"]
