"""The chain of parts that a named optimizer and its options stand for."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

from mstrain.graph.windows import Ints
from mstrain.session.optimizers.base import OptimizerChain, OptimizerPart
from mstrain.session.optimizers.options import Optimizer
from mstrain.session.optimizers.parts import (
    AddDecay,
    ApplyRule,
    AverageWeights,
    BiasCorrection,
    ClipByNorm,
    LearningRate,
    ScaleRate,
    WeightGroup,
)


def _sgd(own: Mapping[str, Any], usual: Mapping[str, Any]) -> Iterator[OptimizerPart]:
    if own["weight_decay"]:
        yield AddDecay(own["weight_decay"])
    if own["momentum"]:
        yield ApplyRule("SGD", ("velocity",), {"momentum": own["momentum"]}, {"nesterov": own["nesterov"]})
    else:
        yield ApplyRule("SGD")


def _adam(own: Mapping[str, Any], usual: Mapping[str, Any], *, decoupled: bool = False) -> Iterator[OptimizerPart]:
    constants = {"epsilon": own["epsilon"]}
    if decoupled:
        constants["weight_decay"] = own["weight_decay"]
    elif own["weight_decay"]:
        yield AddDecay(own["weight_decay"])
    yield BiasCorrection(own["betas"], is_shared=own["betas"] == usual["betas"])
    yield ApplyRule("Adam", ("m", "v"), constants, {"corrected_epsilon": True})


RULES: dict[str, Callable[..., Iterator[OptimizerPart]]] = {
    "sgd": _sgd,
    "momentum": _sgd,
    "adam": _adam,
    "adamw": partial(_adam, decoupled=True),
}
"""By name, the parts that move a group of weights, given its own settings and those of the weights in no group."""


def named_optimizer(options: Optimizer, shapes: Mapping[str, Ints], patterns: Mapping[str, str]) -> OptimizerChain:
    """The optimizer for the weights of `shapes`. `patterns` has the key in `options.groups` of each that is in a group."""
    members = defaultdict(list)
    for weight in shapes:
        members[patterns.get(weight)].append(weight)
    parts: list[OptimizerPart] = [LearningRate()]
    if options.clip_norm is not None:
        parts.append(ClipByNorm(options.clip_norm))
    usual = options.settings() | {"rate_scale": 1.0}
    for pattern, weights in members.items():
        own = usual | dict(options.groups[pattern]) if options.groups and pattern is not None else usual
        scaling = [] if own["rate_scale"] == 1 else [ScaleRate(own["rate_scale"])]
        parts.append(WeightGroup(tuple(weights), (*scaling, *RULES[options.name](own, usual))))
    if options.ema is not None:
        parts.append(AverageWeights(options.ema, tuple(shapes.items())))
    return OptimizerChain(str(options), tuple(parts))
