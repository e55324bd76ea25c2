"""Following one logged value for improvements."""

import math
from collections.abc import Mapping
from typing import Any

from mstrain import checks
from mstrain.callbacks.base import scalars

_MODES = {
    **dict.fromkeys(("loss", "mae", "mse", "rmse", "error", "perplexity"), "min"),
    **dict.fromkeys(("acc", "accuracy", "precision", "recall", "f1", "auc", "iou"), "max"),
}


class Watch:
    """The best value of a log so far, and the epochs since.

    Args:
        monitor: The log's name. By default "val_loss" if there is validation data, else "loss".
        mode: "min", "max", or "auto" to tell from the name.
        min_delta: How much better a value must be to count.
    """

    def __init__(self, monitor: str | None, mode: str, min_delta: float = 0.0) -> None:
        self.monitor = checks.instance("monitor", monitor, (str, type(None)), "the name of a log")
        self.min_delta = checks.number("min_delta", min_delta, minimum=0)
        mode = checks.choice("mode", mode, ("auto", "min", "max"))
        if mode == "auto":
            modes = [_MODES[word] for word in (monitor or "loss").lower().split("_") if word in _MODES]
            if not modes:
                raise ValueError(f"mode: say 'min' or 'max', since it is not known which is better for {monitor!r}")
            # Earlier words may be an output's name, as in "error_accuracy".
            mode = modes[-1]
        self.sign = 1 if mode == "min" else -1
        self.reset()

    def reset(self) -> None:
        self.best = self.sign * math.inf
        self.wait = 0

    def improved(self, logs: Mapping[str, Any]) -> bool:
        """Take in an epoch's logs. A value that is not a number is no improvement."""
        if not (values := scalars(logs)):
            return False  # The epoch was stopped before its first step.
        name = self.monitor or ("val_loss" if "val_loss" in values else "loss")
        if name not in values:
            needs_data = name.startswith("val_") and "val_loss" not in values
            hint = " Give fit validation data." if needs_data else checks.suggestion(name, values)
            raise ValueError(f"monitor: expected one of {', '.join(map(repr, values))}, got {name!r}.{hint}")
        better = self.sign * values[name] < self.sign * self.best - self.min_delta
        if better:
            self.best, self.wait = values[name], 0
        else:
            self.wait += 1
        return better

    def state_dict(self) -> dict[str, Any]:
        return {"best": self.best, "wait": self.wait}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.best, self.wait = state["best"], state["wait"]
