"""Turning the arguments of `compile` into a checked description of training."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from mstrain import checks
from mstrain.ops.training.losses import LOSSES
from mstrain.passes.analysis.endings import class_axis
from mstrain.session.network.core import Network
from mstrain.session.objectives.losses import CustomLoss, FileLoss, NamedLoss, Objective
from mstrain.session.optimizers.base import Optimizer
from mstrain.session.optimizers.named import NAMES, NamedOptimizer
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


def choose_objective(network: Network, loss: Any) -> Objective:
    graph = network.graph
    axis = class_axis(graph, graph.outputs[0])
    if loss is None:
        if not network.file.training:
            raise ValueError(
                f"loss: this model stores none, so compile needs one of {', '.join(LOSSES)}, or a function"
            )
        return FileLoss(axis, network.file.training)
    if callable(loss):
        return CustomLoss(axis, loss)
    kind = checks.choice("loss", loss, LOSSES)
    if len(graph.outputs) != 1:
        raise ValueError(
            f"loss: a model with the outputs {list(graph.outputs)} needs a function (y_pred, y), got {loss!r}"
        )
    if network.file.outputs[0].dtype.kind in "biu":
        raise ValueError(
            f"loss: the output {graph.outputs[0]!r} is {network.file.outputs[0].dtype}, which has no gradient"
        )
    return NamedLoss(axis, kind)


def choose_optimizer(network: Network, optimizer: Any, weights: Mapping[str, tuple[int, ...]]) -> Optimizer:
    if optimizer is None:
        return StoredOptimizer(network.file.training) if network.file.training else NamedOptimizer("adam")
    if callable(getattr(optimizer, "init", None)) and callable(getattr(optimizer, "update", None)):
        return OptaxOptimizer(optimizer, tuple(weights.items())).checked()
    checks.instance("optimizer", optimizer, str, f"one of {', '.join(NAMES)}, or an optax transformation")
    return NamedOptimizer(checks.choice("optimizer", optimizer, NAMES))


def checked_rate(rate: Any) -> Rate:
    return rate if rate is None or callable(rate) else checks.number("learning_rate", rate, minimum=0)
