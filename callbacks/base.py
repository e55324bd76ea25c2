"""The base class of callbacks."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from mstrain import checks
from mstrain.session.run import Run

HOOKS = tuple(
    f"on_{phase}{span}_{edge}"
    for phase in ("train", "eval")
    for span in ("", "_epoch", "_step")
    for edge in ("begin", "end")
)


class Callback:
    """Code that runs at fixed points of `fit` and `evaluate`. Override the hooks that you need.

    The `on_eval_*` hooks also run for validation, between an epoch's last step and `on_train_epoch_end`.

    Example:
        >>> class StopWhenGood(Callback):
        ...     def on_train_epoch_end(self, run):
        ...         if run.logs["loss"] < 0.01:
        ...             run.request_stop()
    """

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        methods = [name for name in dir(cls) if name.startswith("on_") and callable(getattr(cls, name))]
        _refuse_unknown(cls.__name__, methods)

    def on_train_begin(self, run: Run) -> None:
        """At the start of `fit`: the place to forget an earlier run."""

    def on_train_epoch_begin(self, run: Run) -> None:
        """Before an epoch's first step."""

    def on_train_step_begin(self, run: Run) -> None:
        """Before a training step."""

    def on_train_step_end(self, run: Run) -> None:
        """After a training step."""

    def on_train_epoch_end(self, run: Run) -> None:
        """After an epoch and its validation."""

    def on_train_end(self, run: Run) -> None:
        """At the end of `fit`."""

    def on_eval_begin(self, run: Run) -> None:
        """At the start of `evaluate`, or of a validation."""

    def on_eval_epoch_begin(self, run: Run) -> None:
        """Before the first evaluation step."""

    def on_eval_step_begin(self, run: Run) -> None:
        """Before an evaluation step."""

    def on_eval_step_end(self, run: Run) -> None:
        """After an evaluation step."""

    def on_eval_epoch_end(self, run: Run) -> None:
        """After the last evaluation step."""

    def on_eval_end(self, run: Run) -> None:
        """At the end of `evaluate`, or of a validation."""

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: nested dicts and lists of numbers, text and NumPy arrays."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from what `state_dict` returned. A resumed `fit` calls this after `on_train_begin`."""


def _refuse_unknown(owner: str, names: Iterable[str]) -> None:
    for name in names:
        if name not in HOOKS:
            hint = checks.suggestion(_respelt(name), HOOKS) or f" The hooks are {', '.join(HOOKS)}."
            raise TypeError(f"{owner}: {name!r} is not a hook, and would never be called.{hint}")


def _respelt(name: str) -> str:
    """Our name for a hook of Keras or Lightning."""
    words = {"batch": "step", "start": "begin", "test": "eval", "validation": "eval", "val": "eval", "fit": "train"}
    parts = [words.get(part, part) for part in name.removeprefix("on_").split("_")]
    if parts[0] in ("epoch", "step", "begin", "end"):
        parts.insert(0, "train")
    return "_".join(["on", *parts])


class LambdaCallback(Callback):
    """A callback made of functions, such as `LambdaCallback(on_train_epoch_end=lambda run: print(run.logs))`."""

    def __init__(self, **hooks: Callable[[Run], object]) -> None:
        _refuse_unknown(type(self).__name__, hooks)
        for name, function in hooks.items():
            if not callable(function):
                raise TypeError(f"{name}: expected a function of the run, got {function!r}")
            setattr(self, name, function)


def active_hooks(callback: Callback) -> dict[str, Callable[[Run], object]]:
    """The hooks that the callback's class, or the callback itself, overrides."""
    hooks = {name: getattr(callback, name) for name in HOOKS}
    return {
        name: hook for name, hook in hooks.items() if getattr(hook, "__func__", None) is not getattr(Callback, name)
    }


def scalars(logs: Mapping[str, Any]) -> dict[str, float]:
    """The logs that are single numbers."""
    return {name: float(value) for name, value in logs.items() if np.ndim(value) == 0}
