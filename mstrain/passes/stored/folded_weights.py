"""Undoing the constant folding that has cut a trained weight out of a stored step."""

from collections.abc import Mapping

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import Builder, Graph, Node, TensorType
from mstrain.graph.symbolic import SymbolicType
from mstrain.graph.windows import inverse
from mstrain.ops import OPS
from mstrain.ops.evaluate import apply, blamed_on


def with_unfolded_weights(step: Graph, types: Mapping[str, TensorType | SymbolicType]) -> Graph:
    """Reconnect each trained weight that Lite's converter has folded out of the forward pass.

        constant  ->  Gather(weight, ids)

    The converter does not recognise AdamWeightDecay as an optimizer, so it takes that op's weights for constants. The
    nodes of the weight's gradient still show what was folded, and the constant must equal the result of redoing it.
    """
    forward = step.ancestors(step.outputs)
    folded = [name for name in step.tensors if name.startswith("constfold_") and name in forward]
    builder = Builder.rewriting(step)
    restored: set[str] = set()
    for update in step.nodes if folded else ():
        if not OPS[update.op].is_optimizer or update.inputs[0] in forward:
            continue
        value, gradient = update.inputs[:2]
        contents, matches = np.asarray(step.tensors[value]), list[str]()
        while not matches and (node := _forward_of(step, types, step.producers.get(gradient), value)):
            gradient, value = step.producers[gradient].inputs[0], builder.fresh(f"{value}/{node.op}")
            builder.append(node.replace(outputs=(value,)))
            with blamed_on(update):
                contents = apply(builder.nodes[-1], [contents, *map(step.constant, node.inputs[1:])])[0]
            matches = [name for name in folded if np.array_equal(step.tensors[name], contents)]
        if len(matches) > 1 or not restored.isdisjoint(matches):
            raise ModelError(
                f"it is unclear which of the constants {matches} stands for the weight {update.inputs[0]!r}"
            )
        for name in matches:
            builder.add("Identity", value, output=name)
            restored.add(name)
    tensors = {name: tensor for name, tensor in step.tensors.items() if name not in restored}
    return step.replace(nodes=(*builder.nodes, *step.nodes), tensors=tensors).pruned()


def _forward_of(
    step: Graph, types: Mapping[str, TensorType | SymbolicType], gradient: Node | None, value: str
) -> Node | None:
    """The forward node, applied to `value`, whose gradient is the given node."""
    match gradient:
        case Node(op="SegmentSum") if gradient.inputs[1] in step.tensors:
            return Node("Gather", (value, gradient.inputs[1]), ())
        case Node(op="Reshape"):
            return Node("Reshape", (value,), (), {"shape": types[gradient.inputs[0]].shape})
        case Node(op="Transpose") if isinstance(gradient.attrs.get("perm"), tuple):
            return Node("Transpose", (value,), (), {"perm": inverse(gradient.attrs["perm"])})
    return None
