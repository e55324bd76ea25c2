"""Drawing a history with Matplotlib."""

import io
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from mstrain import files

try:
    from matplotlib import rc_context
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("Plots need Matplotlib: pip install 'mstrain[plot]'") from error

_COLUMNS = 3
_MOST_LABELLED_CLASSES = 20


class _Picture(Figure):
    """A figure that a notebook shows, once, without pyplot and its windows."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


@rc_context({"text.parse_math": False})
def draw(
    epochs: list[int], values: Mapping[str, list[Any]], path: files.PathLike | None, class_names: list[str] | None
) -> Figure:
    """One panel for each log, shared with its validation twin."""
    names = list(dict.fromkeys(name.removeprefix("val_") for name in values))
    rows, columns = math.ceil(len(names) / _COLUMNS), min(len(names), _COLUMNS)
    figure = _Picture(figsize=(4.5 * columns, 4 * rows), layout="constrained")
    for position, name in enumerate(names, 1):
        axes = figure.add_subplot(rows, columns, position)
        keys = [key for key in (name, f"val_{name}") if key in values]
        if np.ndim(values[keys[-1]][-1]):
            _matrix(axes, keys[-1], np.asarray(values[keys[-1]][-1]), class_names)
            continue
        for key in keys:
            axes.plot(np.add(epochs, 1), values[key], marker=".", label="training" if key == name else "validation")
        axes.set(title=name, xlabel="epoch")
        axes.locator_params(axis="x", integer=True)
        axes.legend()
    if path is not None:
        with files.replacing(path) as file:
            figure.savefig(file, format=Path(path).suffix[1:] or "png")
    return figure


def _matrix(axes: Any, title: str, matrix: np.ndarray, class_names: list[str] | None) -> None:
    if class_names is not None and len(class_names) != len(matrix):
        raise ValueError(f"class_names: expected {len(matrix)} names, got {len(class_names)}")
    axes.imshow(matrix, cmap="Blues")
    axes.set(title=title, xlabel="predicted", ylabel="true")
    if len(matrix) > _MOST_LABELLED_CLASSES:
        return
    axes.set_xticks(range(matrix.shape[1]), class_names, **({"rotation": 45, "ha": "right"} if class_names else {}))
    axes.set_yticks(range(len(matrix)), class_names)
    for (row, column), value in np.ndenumerate(matrix):
        colour = "white" if value > matrix.max() / 2 else "black"
        axes.text(column, row, f"{value:g}", ha="center", va="center", color=colour, fontsize=7)
