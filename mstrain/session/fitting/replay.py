"""The class weights with which a model learns added classes, and keeps its old ones."""

import math
from typing import NamedTuple

import numpy as np

from mstrain.data.batches import Arrays, Batches, Indexed, Labelled, as_tuple
from mstrain.data.loader import Loader
from mstrain.session.objectives.named import CrossEntropyLoss
from mstrain.session.training.train_session import TrainSession

# The few replayed examples of an old class are soon fitted, so at an equal share the new classes still gain ground.
_OLD_SHARE = 3.0


class AddedClasses(NamedTuple):
    """How many classes a model had before `add_classes`, and how many it has now."""

    old: int
    total: int

    def class_weight(self, session: TrainSession, batches: Batches) -> list[float] | None:
        """Weights that give each class its share of the loss, however many examples it has.

        None unless a cross-entropy judges one class for each example, and all labels are known beforehand.
        """
        objective = session.specs.objective
        if not isinstance(objective, CrossEntropyLoss) or objective.options.name != "cross_entropy":
            return None
        shape = session.network.file.outputs[objective.position].shape[1:]
        if math.prod(size if isinstance(size, int) else 0 for size in shape) != self.total:
            return None
        if (labels := _labels(batches)) is None:
            return None
        if labels.size == len(labels):
            counts = np.bincount(labels[labels != objective.options.ignore_label].astype(int), minlength=self.total)
        else:
            counts = labels.reshape(len(labels), -1).sum(axis=0, dtype=np.float64)
        if not (counts[: self.old].any() and counts[self.old :].any()):
            return None
        shares = np.where(np.arange(self.total) < self.old, _OLD_SHARE, 1)
        return (shares / np.maximum(counts, 1)).tolist()


def _labels(batches: Batches) -> np.ndarray | None:
    """The labels of the examples that are trained on."""
    if not isinstance(batches, Indexed):
        return None
    data = batches.dataset
    y = data.y if isinstance(data, Arrays | Labelled) else data.labels if isinstance(data, Loader) else None
    if y is None:
        return None
    return as_tuple(y)[0] if batches.subset is None else as_tuple(y)[0][batches.subset]
