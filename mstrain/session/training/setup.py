"""Turning the arguments of `compile` into a checked description of training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mstrain import checks
from mstrain.session.network.core import Network
from mstrain.session.objectives.losses import Objective
from mstrain.session.optimizers.base import Optimizer
from mstrain.session.optimizers.named import NAMED_OPTIMIZERS
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.optimizers.transformation import OptaxOptimizer

Rate = float | Callable[[Any], Any] | None


@dataclass(frozen=True)
class Setup:
    """How a model trains.

    Attributes:
        stored: Whether the file's own step runs, with the optimizer state that it has.
    """

    optimizer: Optimizer
    objective: Objective
    trainable: tuple[str, ...]
    learning_rate: Rate = None
    freeze_batch_norm: bool = False
    accumulate: int = 1
    precision: str = "float32"
    memory_budget: int | None = None
    stored: bool = False


def choose_optimizer(network: Network, optimizer: Any, weights: Mapping[str, tuple[int, ...]]) -> Optimizer:
    if optimizer is None:
        return StoredOptimizer(network.file.training) if network.file.training else NAMED_OPTIMIZERS["adam"]
    if callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None)):
        return OptaxOptimizer(optimizer, tuple(weights.items())).checked()
    checks.instance("optimizer", optimizer, str, f"one of {', '.join(NAMED_OPTIMIZERS)}, or an optax transformation")
    return NAMED_OPTIMIZERS[checks.choice("optimizer", optimizer, tuple(NAMED_OPTIMIZERS))]


def checked_rate(rate: Any) -> Rate:
    return rate if rate is None or callable(rate) else checks.number("learning_rate", rate, minimum=0)
