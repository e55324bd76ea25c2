"""Ops that write stored tensors."""

import numpy as np

from mstrain.formats.ms.conventions import ASSIGNMENTS, OPTIMIZERS
from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.formats.ms.reader.expansions.registry import counterpart, reads
from mstrain.graph import Node
from mstrain.graph.windows import inverse
from mstrain.ops.registry import named_inputs, state_inputs


@reads(*ASSIGNMENTS)
def _assign(builder: TypedBuilder, lite: Node) -> None:
    variable, value = lite.inputs[:2]
    value = builder.add("Add", variable, value) if lite.op == "AssignAdd" else value
    builder.update(variable, value)
    builder.result("Identity", value)


def _join_decay(builder: TypedBuilder, node: Node) -> bool:
    """Adam(w, g), then SGD(w, w * decay + g * 0) -> Adam(w, g, decay), which is how our writer spells AdamW."""
    weight, pull, rate = node.inputs[:3]
    adam, total = builder.producers[builder.updates[weight]], builder.producers.get(pull)
    follows_adam = (node.op, len(node.inputs), adam.op, len(adam.inputs)) == ("SGD", 5, "Adam", 10)
    if not follows_adam or not total or total.op != "Add":
        return False
    decayed, held = (builder.producers.get(name, total) for name in total.inputs)
    if (decayed.op, decayed.inputs[0], held.op, held.inputs[0], rate) != ("Mul", weight, "Mul", *adam.inputs[1:3]):
        return False
    if any(name not in builder.tensors or np.any(builder.tensors[name]) for name in (held.inputs[1], node.inputs[4])):
        return False
    position = next(index for index in reversed(range(len(builder.nodes))) if builder.nodes[index] is adam)
    del builder.nodes[position]
    builder.append(adam.replace(inputs=(*adam.inputs, decayed.inputs[1])))
    return True


@reads(*OPTIMIZERS)
def _optimizer(builder: TypedBuilder, lite: Node) -> None:
    node = counterpart(builder, lite)
    if node.inputs.count("") != (2 if lite.op == "AdamWeightDecay" else 0):
        raise ValueError(f"it has only {len(lite.inputs)} inputs")
    if node.attrs.get("nesterov") and node.attrs.get("dampening"):
        raise ValueError("Nesterov momentum cannot have dampening")
    weight, gradient, *state = node.inputs
    if weight in builder.updates and _join_decay(builder, node):
        return
    gradient = builder.reshaped(gradient, builder.shape(weight))
    while (view := builder.producers.get(weight)) and view.op in ("Identity", "Reshape", "Transpose"):
        weight = view.inputs[0]
        if view.op == "Transpose":
            gradient = builder.add("Transpose", gradient, perm=inverse(view.attrs["perm"]))
        gradient = builder.reshaped(gradient, builder.shape(weight))
    written = list((state_inputs(node) | {"weight": weight}).values())
    for name in written:
        if not isinstance(builder.tensors.get(name), np.ndarray) or builder.dtype(name) != np.float32:
            raise ValueError(f"it updates {name!r}, which is not a stored float tensor")
        # A filter's slots keep another order of dimensions, but pair with it element by element.
        if name != named_inputs(node).get("first") or builder.count(name) > 1:
            builder.store(name, np.asarray(builder.tensors[name]).reshape(builder.sizes(weight)))
    outputs = tuple(builder.fresh(f"{name}/next") for name in written)
    builder.append(node.replace(inputs=(weight, gradient, *state), outputs=outputs))
    for name, value in zip(written, outputs):
        builder.update(name, value)
