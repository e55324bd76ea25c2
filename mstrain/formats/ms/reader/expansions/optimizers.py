"""Ops that write stored tensors."""

import numpy as np

from mstrain.formats.ms.conventions import ASSIGNMENTS, OPTIMIZERS
from mstrain.formats.ms.reader.builder import Reading
from mstrain.formats.ms.reader.expansions.registry import counterpart, finish, reads
from mstrain.graph import Node
from mstrain.graph.windows import inverse
from mstrain.ops.training.optimizers import SLOTS


@reads(*ASSIGNMENTS)
def _assign(r: Reading, lite: Node) -> None:
    variable, value = lite.inputs[:2]
    value = r.add("Add", variable, value) if lite.op == "AssignAdd" else value
    r.update(variable, value)
    finish(r, lite, "Identity", value)


def _join_decay(r: Reading, node: Node) -> bool:
    """Make a second update of a weight the decay of its Adam node, if it is that: a step along `w * decay + g * 0`."""
    weight, pull, rate = node.inputs[:3]
    adam, total = r.producers[r.updates[weight]], r.producers.get(pull)
    if (
        (node.op, adam.op, len(node.inputs), len(adam.inputs)) != ("SGD", "Adam", 5, 10)
        or not total
        or total.op != "Add"
    ):
        return False
    decayed, held = (r.producers.get(name, total) for name in total.inputs)
    if (decayed.op, decayed.inputs[0], held.op, held.inputs[0], rate) != ("Mul", weight, "Mul", *adam.inputs[1:3]):
        return False
    if any(name not in r.tensors or np.any(r.tensors[name]) for name in (held.inputs[1], node.inputs[4])):
        return False
    position = next(index for index in reversed(range(len(r.nodes))) if r.nodes[index] is adam)
    del r.nodes[position]
    r.append(adam.replace(inputs=(*adam.inputs, decayed.inputs[1])))
    return True


@reads(*OPTIMIZERS)
def _optimizer(r: Reading, lite: Node) -> None:
    node = counterpart(r, lite)
    if node.inputs.count("") != (2 if lite.op == "AdamWeightDecay" else 0):
        raise ValueError(f"it has only {len(lite.inputs)} inputs")
    if node.attrs.get("nesterov") and node.attrs.get("dampening"):
        raise ValueError("Nesterov momentum cannot have dampening")
    weight, gradient, *state = node.inputs
    if weight in r.updates and _join_decay(r, node):
        return
    gradient = r.reshaped(gradient, r.shape(weight))
    while (view := r.producers.get(weight)) and view.op in ("Identity", "Reshape", "Transpose"):
        weight = view.inputs[0]
        if view.op == "Transpose":
            gradient = r.add("Transpose", gradient, perm=inverse(view.attrs["perm"]))
        gradient = r.reshaped(gradient, r.shape(weight))
    written = [weight, *(name for position in SLOTS[node.op] if (name := node.input(position)))]
    for name in written:
        if not isinstance(r.tensors.get(name), np.ndarray) or r.types[name].dtype != np.float32:
            raise ValueError(f"it updates {name!r}, which is not a stored float tensor")
        # A filter's slots keep another order of dimensions, but pair with it element by element.
        if name != node.input(5) or r.count(name) > 1:
            r.store(name, np.asarray(r.tensors[name]).reshape(r.sizes(weight)))
    outputs = tuple(r.fresh(f"{name}/next") for name in written)
    r.append(node.replace(inputs=(weight, gradient, *state), outputs=outputs))
    for name, value in zip(written, outputs):
        r.update(name, value)
