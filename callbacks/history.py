"""The logs of every epoch."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from mstrain.callbacks.base import Callback, Run
from mstrain.files import PathLike


class History(Callback, Mapping[str, list[Any]]):
    """What `fit` returns: for each log, such as "loss" or "val_accuracy", a list with one value per epoch.

    Attributes:
        epochs: The model's count for each of those epochs, from 0.
    """

    def __init__(self) -> None:
        self.epochs: list[int] = []
        self._values: dict[str, list[Any]] = {}

    def __getitem__(self, name: str) -> list[Any]:
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"History({self._values!r})"

    def on_train_begin(self, run: Run) -> None:
        self.epochs, self._values = [], {}

    def on_train_epoch_end(self, run: Run) -> None:
        # An epoch that was cut short and then resumed ends twice.
        if self.epochs[-1:] != [run.epoch]:
            self.epochs.append(run.epoch)
        logs, earlier = run.logs, len(self.epochs) - 1
        for name in {**self._values, **logs}:
            series = self._values.setdefault(name, [math.nan] * earlier)
            series[earlier:] = [logs.get(name, math.nan)]

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": list(self.epochs), "values": [[name, list(values)] for name, values in self.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.epochs = list(state["epochs"])
        self._values = {name: list(values) for name, values in state["values"]}

    def plot(self, path: PathLike | None = None, *, class_names: list[str] | None = None) -> Any:
        """Draw a panel of curves for each log, and the last epoch's matrix for a confusion matrix. Needs the extra `plot`.

        Args:
            path: Where to save the picture, in the format of its suffix.
            class_names: Labels for the rows and columns of matrices.

        Returns:
            The Matplotlib figure.
        """
        from mstrain.callbacks.plots import draw

        values = {name: series for name, series in self.items() if np.ndim(series[-1]) in (0, 2)}
        if not values:
            raise ValueError("history: there is no finished epoch to plot")
        return draw(self.epochs, values, path, class_names)
