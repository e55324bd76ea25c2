"""The inference graph inside a stored step."""

from collections.abc import Mapping, Sequence

from mstrain.graph import RANDOM_KEY, Builder, Graph, Node, TensorType, substituted
from mstrain.graph.symbolic import SymbolicType
from mstrain.ops.lite import unpacked_lstm
from mstrain.passes.stored.loss_inputs import LossInputs


def inference_graph(step: Graph, roles: LossInputs, types: Mapping[str, TensorType | SymbolicType]) -> Graph:
    """The part of `step` that predicts, with the same names."""
    # A BatchNorm that runs twice reads the statistics that its first run has moved.
    stored: dict[str, str] = {}
    for node in step.nodes:
        if node.op == "BatchNormTraining":
            stored |= {new: stored.get(old, old) for old, new in zip(node.inputs[3:], node.outputs[3:])}

    def inference_form(builder: Builder, node: Node) -> Node | Sequence[str]:
        if node.op == "PackedLSTM":
            x, h, _, w = (TensorType.of(types[name]).shape for name in node.inputs)
            return builder.inline(unpacked_lstm(w, x[2], h[2], h[0]), node.inputs)
        if node.op == "BatchNormTraining":
            attrs = {key: value for key, value in node.attrs.items() if key != "unbiased"}
            node = node.replace(op="BatchNorm", outputs=node.outputs[:1], attrs=attrs)
        elif node.op == "DropoutTraining":
            node = Node("Dropout", node.inputs[:1], node.outputs[:1], {"rate": node.attrs["rate"]}, node.name)
        return node.renamed(stored)

    inputs = tuple(spec for spec in step.inputs if spec.name not in (*roles.labels, RANDOM_KEY))
    forward = substituted(Graph(step.nodes, step.inputs, roles.predictions, step.tensors), inference_form)
    return forward.replace(inputs=inputs).pruned()
