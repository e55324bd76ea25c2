"""The inference graph inside a stored step."""

from collections.abc import Mapping

from mstrain.graph import RANDOM_KEY, Builder, Graph, Node, TensorType
from mstrain.graph.symbolic import SymbolicType
from mstrain.ops.lite import unpacked_lstm
from mstrain.passes.stored.loss_inputs import LossInputs


def _inference_form(node: Node) -> Node:
    """BatchNorm and Dropout as they stand outside a training step."""
    if node.op == "BatchNormTraining":
        attrs = {key: value for key, value in node.attrs.items() if key != "unbiased"}
        return node.replace(op="BatchNorm", outputs=node.outputs[:1], attrs=attrs)
    if node.op == "DropoutTraining":
        return Node("Dropout", node.inputs[:1], node.outputs[:1], {"rate": node.attrs["rate"]}, node.name)
    return node


def inference_graph(step: Graph, roles: LossInputs, types: Mapping[str, TensorType | SymbolicType]) -> Graph:
    """The part of `step` that predicts, with the same names."""
    # A BatchNorm that runs twice reads the statistics that its first run has moved.
    stored: dict[str, str] = {}
    for node in step.nodes:
        if node.op == "BatchNormTraining":
            stored |= {new: stored.get(old, old) for old, new in zip(node.inputs[3:], node.outputs[3:])}
    builder = Builder.rewriting(step)
    for node in step.cut(roles.predictions).nodes:
        if node.op == "PackedLSTM":
            x, h, _, w = (TensorType.of(types[name]).shape for name in node.inputs)
            for name, value in zip(node.outputs, builder.inline(unpacked_lstm(w, x[2], h[2], h[0]), node.inputs)):
                builder.add("Identity", value, output=name, name=node.name)
        else:
            builder.append(_inference_form(node).renamed(stored))
    return Graph(
        tuple(builder.nodes),
        tuple(spec for spec in step.inputs if spec.name not in (*roles.labels, RANDOM_KEY)),
        roles.predictions,
        builder.tensors,
    ).pruned()
