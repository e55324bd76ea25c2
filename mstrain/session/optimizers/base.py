"""What every optimizer provides."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mstrain.graph.windows import Ints
from mstrain.session.step_builder import StepBuilder
from mstrain.session.store import Store

PREFIX = "optimizer/"


class Slot(NamedTuple):
    """A variable of an optimizer: its first value, and the weight that it pairs with, if any."""

    name: str
    value: np.ndarray
    owner: str = ""


class Optimizer(ABC):
    @property
    @abstractmethod
    def label(self) -> str:
        """The optimizer's name in messages."""

    @abstractmethod
    def slots(self, store: Store, weights: Sequence[str]) -> Iterator[Slot]:
        """The state before the first step."""

    @abstractmethod
    def rate_variables(self) -> list[str]:
        """Those of the optimizer's variables that hold the learning rate."""

    @abstractmethod
    def update(self, step: StepBuilder, gradients: Mapping[str, str], perms: Mapping[str, Ints]) -> dict[str, str]:
        """Add the nodes of one update, and return each variable's next value. Weights and gradients are laid out as kept."""


def slot_name(role: str, weight: str) -> str:
    return f"{PREFIX}{role}/{weight}"
