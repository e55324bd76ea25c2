"""Turning the arguments of `compile` into a checked description of training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mstrain import checks
from mstrain.session.network.core import Network
from mstrain.session.network.names import matching
from mstrain.session.objectives.base import BaseObjective
from mstrain.session.optimizers.base import BaseOptimizer
from mstrain.session.optimizers.named import named_optimizer
from mstrain.session.optimizers.options import DEFAULTS, Optimizer
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.optimizers.transformation import OptaxOptimizer
from mstrain.session.training.carry import StateLink

Rate = float | Callable[[Any], Any] | None


@dataclass(frozen=True)
class Setup:
    """How a model trains.

    Attributes:
        stored: Whether the file's own step runs, with the optimizer state that it has.
    """

    optimizer: BaseOptimizer
    objective: BaseObjective
    trainable: tuple[str, ...]
    learning_rate: Rate = None
    freeze_batch_norm: bool = False
    accumulate: int = 1
    precision: str = "float32"
    memory_budget: int | None = None
    stored: bool = False
    carry: tuple[StateLink, ...] = ()


def choose_optimizer(network: Network, optimizer: Any, weights: Mapping[str, tuple[int, ...]]) -> BaseOptimizer:
    if optimizer is None and network.file.training:
        return StoredOptimizer(network.file.training)
    if callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None)):
        return OptaxOptimizer(optimizer, tuple(weights.items())).checked()
    if not isinstance(optimizer, Optimizer):
        expectation = f"one of {', '.join(DEFAULTS)}, a mstrain.Optimizer or an optax transformation"
        optimizer = Optimizer(
            "adam" if optimizer is None else checks.instance("optimizer", optimizer, str, expectation)
        )
    # A group may be meant for weights that a later `compile` unfreezes.
    known, patterns = dict.fromkeys([*weights, *network.weights]), dict[str, str]()
    for pattern in optimizer.groups or ():
        patterns = dict.fromkeys(matching("groups", [pattern], known, network.file.aliases), pattern) | patterns
    return named_optimizer(optimizer, weights, patterns)


def checked_rate(rate: Any) -> Rate:
    return rate if rate is None or callable(rate) else checks.number("learning_rate", rate, minimum=0)
