"""Optimizers, which Lite runs in place."""

import numpy as np

from mstrain.formats.decompositions.builder import Unwritable, Values
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Node
from mstrain.ops import attributes
from mstrain.ops.training.optimizers import SLOTS


def _in_place(builder: LiteBuilder, node: Node, primitive: str) -> Values:
    written = [node.inputs[0], *(name for position in SLOTS[node.op] if (name := node.input(position)))]
    if unstored := [name for name in written if name not in builder.tensors]:
        raise Unwritable(f"Lite updates only stored tensors, and {unstored[0]!r} is computed")
    builder.in_place.update(zip(node.outputs, written))
    put(builder, node.replace(outputs=(builder.spare(),)), primitive)
    return node.outputs


def _blank(builder: LiteBuilder, role: str, weight: str) -> str:
    return builder.constant(np.zeros(builder.sizes(weight), np.float32), f"{role}.{weight}")


@lowers("SGD")
def _sgd(builder: LiteBuilder, node: Node) -> Values:
    weight, gradient, rate, velocity, momentum, first = (node.input(position) for position in range(6))
    attrs = attributes(node)
    if not velocity:
        velocity, momentum = _blank(builder, "moments", weight), builder.literal(0)
    inputs = weight, gradient, rate, velocity, momentum
    if first or attrs["dampening"] or attrs["weight_decay"]:
        return _in_place(builder, node.replace(inputs=(*inputs, first or _blank(builder, "stat", weight))), "SGD")
    return _in_place(builder, node.replace(inputs=inputs), "ApplyMomentum")


@lowers("Adam")
def _adam(builder: LiteBuilder, node: Node) -> Values:
    """Lite's Adam has no decay, so a second node subtracts it. The two updates add up, in either order."""
    weight, gradient, rate, m, v, beta1, beta2, epsilon, power1, power2, decay = map(node.input, range(11))
    if power2 and attributes(node)["corrected_epsilon"]:
        if (epsilon, power2) not in builder.epsilons:
            builder.epsilons[epsilon, power2] = builder("Mul", epsilon, builder("Sqrt", builder("Sub", 1, power2)))
        epsilon = builder.epsilons[epsilon, power2]
    powers = (power1, power2) if power2 else (builder.literal(0),) * 2
    _in_place(builder, node.replace(inputs=(weight, gradient, rate, m, v, beta1, beta2, epsilon, *powers)), "Adam")
    if decay:
        # Lite runs a node as soon as it can. The gradient holds this one back until the weight's readers have run.
        pull = builder("Add", builder("Mul", weight, decay), builder("Mul", gradient, 0))
        _sgd(builder, Node("SGD", (weight, pull, rate), ()))
    return None
