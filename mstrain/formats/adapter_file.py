"""`AdapterFile`: LoRA adapters apart from their model, as every adapter format's reader gives and its writer takes them."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class AdapterFile:
    """Each layer's weight `w` acts as `w + (alpha / rank) * up @ down`.

    Attributes:
        factors: `down` [rank, inputs, *space] and `up` [outputs, rank], by the layer's name without ".weight".
        weights: Whole tensors that were trained with them, such as a new head's, by the model's names.
    """

    rank: int
    alpha: float
    factors: Mapping[str, tuple[np.ndarray, np.ndarray]]
    weights: Mapping[str, np.ndarray] = field(default_factory=dict)
