"""Optimizers, which Lite runs in place."""

import numpy as np

from mstrain.formats.decompositions.builder import Unwritable, Values
from mstrain.formats.ms.writer.builder import LiteBuilder
from mstrain.formats.ms.writer.lowerings.registry import lowers, put
from mstrain.graph import Node
from mstrain.ops import OPS, attributes
from mstrain.ops.registry import named_inputs, state_inputs


def _in_place(builder: LiteBuilder, node: Node, inputs: dict[str, str], primitive: str) -> Values:
    """Write an optimizer node with the given inputs, by name."""
    node = node.replace(inputs=OPS[node.op].arrange(**inputs))
    written = state_inputs(node).values()
    if unstored := [name for name in written if name not in builder.tensors]:
        raise Unwritable(f"Lite updates only stored tensors, and {unstored[0]!r} is computed")
    builder.in_place.update(zip(node.outputs, written))
    put(builder, node.replace(outputs=(builder.spare(),)), primitive)
    return node.outputs


def _blank(builder: LiteBuilder, role: str, weight: str) -> str:
    return builder.constant(np.zeros(builder.sizes(weight), np.float32), f"{role}.{weight}")


@lowers("SGD")
def _sgd(builder: LiteBuilder, node: Node) -> Values:
    inputs, attrs = named_inputs(node), attributes(node)
    if "velocity" not in inputs:
        inputs |= {"velocity": _blank(builder, "moments", inputs["weight"]), "momentum": builder.literal(0)}
    if "first" not in inputs and (attrs["dampening"] or attrs["weight_decay"]):
        inputs["first"] = _blank(builder, "stat", inputs["weight"])
    return _in_place(builder, node, inputs, "SGD" if "first" in inputs else "ApplyMomentum")


@lowers("Adam")
def _adam(builder: LiteBuilder, node: Node) -> Values:
    """Lite's Adam has no decay, so a second node subtracts it. The two updates add up, in either order."""
    inputs = named_inputs(node)
    decay = inputs.pop("weight_decay", None)
    if "power2" not in inputs:
        inputs["power1"] = inputs["power2"] = builder.literal(0)
    elif attributes(node)["corrected_epsilon"]:
        epsilon, power2 = inputs["epsilon"], inputs["power2"]
        if (epsilon, power2) not in builder.epsilons:
            builder.epsilons[epsilon, power2] = builder("Mul", epsilon, builder("Sqrt", builder("Sub", 1, power2)))
        inputs["epsilon"] = builder.epsilons[epsilon, power2]
    _in_place(builder, node, inputs, "Adam")
    if decay:
        # Lite runs a node as soon as it can. The gradient holds this one back until the weight's readers have run.
        pull = builder("Add", builder("Mul", inputs["weight"], decay), builder("Mul", inputs["gradient"], 0))
        _sgd(builder, Node("SGD", (inputs["weight"], pull, inputs["rate"]), ()))
    return None
