"""Telling from the labels and the model's output what is to be learnt."""

import math
from dataclasses import dataclass

import numpy as np

from mstrain import Model
from mstrain.data import CsvFile, ImageFiles, Loader

_CLASS_LOSSES = ("cross_entropy", "binary_cross_entropy")
_MOST_NUMBERED_CLASSES = 20
_IGNORED_LABEL = -100


@dataclass(frozen=True)
class Task:
    """The data, with its labels numbered as the model's outputs are, and the loss that suits them."""

    data: Loader
    outputs: int
    loss: str

    @property
    def metric(self) -> str:
        return "accuracy" if self.loss in _CLASS_LOSSES else "mae"


def _output_count(model: Model) -> int:
    """The number of values that the model gives for an example; 0 unless it has one output of a fixed size."""
    sizes = [size if isinstance(size, int) else 0 for size in model.outputs[0].shape[1:]]
    return math.prod(sizes) if len(model.outputs) == 1 else 0


def for_new_head(data: Loader, loss: str | None) -> Task:
    """The task of a head that is yet to be made."""
    labels = _labels(data)
    if labels.size > len(labels):
        return Task(data, labels.shape[-1], loss or _dense_loss(labels))
    if "classes" not in data.metadata:
        distinct = np.unique(labels)
        few = len(distinct) <= _MOST_NUMBERED_CLASSES or (distinct == np.arange(len(distinct))).all()
        if not (loss in _CLASS_LOSSES if loss else isinstance(data, ImageFiles) or (data.has_whole_labels and few)):
            return Task(data, 1, loss or "mse")
        data = data.with_classes(distinct)
    count = len(data.metadata["classes"])
    if count < 2 or (loss == "binary_cross_entropy" and count > 2):
        raise ValueError(
            f"a new head needs {'exactly' if count > 2 else 'at least'} 2 classes, and the data has {count}"
        )
    return Task(data, 1 if loss == "binary_cross_entropy" else count, loss or "cross_entropy")


def for_model(model: Model, data: Loader, loss: str | None) -> Task:
    """The task of the model as it is."""
    data = data.bind(model.inputs, model.metadata)
    labels, outputs = _labels(data), _output_count(model)
    loss = loss or ("mse" if model.metadata.get("regression") else None)
    if labels.size > len(labels):
        dense = labels[0].size == outputs or not data.has_whole_labels
        return Task(data, outputs, loss or (_dense_loss(labels) if dense else "cross_entropy"))
    classes, distinct = max(outputs, 2), np.unique(labels)
    if "classes" in data.metadata:
        if outputs and len(data.metadata["classes"]) != classes:
            raise ValueError(
                f"the data has {len(data.metadata['classes'])} classes and the model {outputs} outputs. "
                "Train with --new-head, or name the model's classes with --class."
            )
    elif (loss and loss not in _CLASS_LOSSES) or not data.has_whole_labels:
        return Task(data, outputs, loss or ("binary_cross_entropy" if model.output_activation == "sigmoid" else "mse"))
    elif not set(distinct.tolist()) <= {_IGNORED_LABEL, *range(classes)}:
        if len(distinct) == classes:
            data = data.with_classes(distinct)
        elif outputs == 1:
            return Task(data, outputs, loss or "mse")
    return Task(data, outputs, loss or ("binary_cross_entropy" if outputs == 1 else "cross_entropy"))


def _labels(data: Loader) -> np.ndarray:
    if data.labels is None:
        hint = f" Its columns are {', '.join(data.columns[:30])}." if isinstance(data, CsvFile) else ""
        raise ValueError(f"{data.source}: found no labels. Say where they are with --label.{hint}")
    return data.labels


def _dense_loss(labels: np.ndarray) -> str:
    """The loss for labels that have a value for each output."""
    if not np.isin(labels, (0, 1)).all():
        return "mse"
    return "cross_entropy" if (labels.sum(axis=-1) == 1).all() else "binary_cross_entropy"
