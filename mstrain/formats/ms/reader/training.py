"""Telling a training graph's loss, labels and predictions apart."""

from collections.abc import Sequence

from mstrain.errors import ModelError
from mstrain.formats.model_file import StoredTraining
from mstrain.formats.ms.conventions import LOSS_NAMES, LOSS_SCOPE
from mstrain.formats.ms.reader.builder import TypedBuilder
from mstrain.graph import Graph, Node, TensorSpec, validate
from mstrain.graph.enums import Reduction
from mstrain.ops import OPS
from mstrain.passes.stored import find_loss_inputs, inference_graph, with_compiled_losses, with_unfolded_weights


def split_step(builder: TypedBuilder, graph: Graph) -> tuple[StoredTraining, Graph]:
    """The stored step and the inference graph, from the whole `graph` that `builder` has built."""
    hints = [node for node in graph.nodes if any(name in node.name for name in LOSS_NAMES)]
    loss = _loss_output(builder, graph, hints)
    if builder.types[loss].size != 1:
        loss = builder.add("Reduce", loss, kind=Reduction.MEAN, name=f"{LOSS_SCOPE}/mean")
        graph = graph.replace(nodes=tuple(builder.nodes))
    graph = with_unfolded_weights(validate(graph.replace(outputs=(loss,)).pruned()), builder.types)
    roles = find_loss_inputs(graph, loss, hints)
    graph = _with_own_rates(builder, graph, loss)
    state = (name for node in graph.nodes if OPS[node.op].is_optimizer for name in node.inputs[2:])
    variables = {*graph.updates, *(name for name in state if name in graph.tensors)}
    step = graph.replace(outputs=(loss, *roles.predictions), variables=frozenset(variables))
    given = tuple(TensorSpec(name, builder.types.shape(name), builder.dtype(name)) for name in roles.predictions)
    given += tuple(spec for spec in step.inputs if spec.name in roles.labels)
    nodes = tuple(node for node in step.nodes if set(roles.predictions).isdisjoint(node.outputs))
    loss_graph = Graph(nodes, given, (loss,), step.tensors, step.variables).pruned()
    training = StoredTraining(with_compiled_losses(step, builder.types), roles.labels, validate(loss_graph))
    return training, inference_graph(step, roles, builder.types)


def _loss_output(builder: TypedBuilder, graph: Graph, hints: Sequence[Node]) -> str:
    """The one float output; among several, the one of a single element, and then the one that `hints` give."""
    losses = [name for name in dict.fromkeys(graph.outputs) if builder.types[name].is_float and name in graph.producers]
    losses = [name for name in losses if builder.types[name].size == 1] or losses
    losses = [name for name in losses if graph.producers[name] in hints] or losses
    if len(losses) != 1:
        raise ModelError(f"it is unclear which of the training graph's outputs {list(graph.outputs)} is its loss")
    return losses[0]


def _with_own_rates(builder: TypedBuilder, graph: Graph, loss: str) -> Graph:
    """Give the optimizers a copy of a learning rate that the converter has merged with an equal constant."""
    forward = graph.ancestors([loss])
    rates = {node.inputs[2] for node in graph.nodes if OPS[node.op].is_optimizer} & forward & graph.tensors.keys()
    copies = {name: builder.fresh("learning_rate") for name in sorted(rates - graph.updates.keys())}
    nodes = tuple(
        node.replace(inputs=(*node.inputs[:2], copies[node.inputs[2]], *node.inputs[3:]))
        if OPS[node.op].is_optimizer and node.inputs[2] in copies
        else node
        for node in graph.nodes
    )
    tensors = {**graph.tensors, **{new: graph.tensors[old] for old, new in copies.items()}}
    return graph.replace(nodes=nodes, tensors=tensors)
