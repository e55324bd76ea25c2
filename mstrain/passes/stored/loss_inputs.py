"""Telling the parts of a stored training step apart: data from labels, and the model from its loss."""

from collections.abc import Collection
from typing import NamedTuple

from mstrain.errors import ModelError
from mstrain.graph import RANDOM_KEY, Graph, Node
from mstrain.ops import OPS
from mstrain.ops.training.lite_losses import LOSSES


class LossInputs(NamedTuple):
    predictions: tuple[str, ...]
    labels: tuple[str, ...]


def find_loss_inputs(step: Graph, loss: str, hints: Collection[Node]) -> LossInputs:
    """Find what the model predicts, and which inputs only its `loss` reads.

    A label is an input that never reaches a trained weight. The loss begins where a label meets the model's values.

    Args:
        hints: Nodes whose names say that they belong to the loss. They settle only what the structure leaves open.

    Raises:
        ModelError: If the roles are unclear.
    """
    graph = step.cut([loss])
    inputs = [name for name in graph.input_names if name != RANDOM_KEY]
    layers = _trained_layers(graph, {node.inputs[0] for node in step.nodes if OPS[node.op].is_optimizer}, inputs)
    if not layers:
        raise ModelError(f"the training graph's loss {loss!r} depends on no weight that it trains")
    trunk, learned = graph.ancestors(layers), graph.descendants(layers)
    named = set(hints)

    def meetings(name: str) -> list[Node]:
        own = graph.descendants([name])
        return [n for n in graph.nodes if any(v in own - learned for v in n.reads) and not learned.isdisjoint(n.reads)]

    fused = [node for node in graph.nodes if node.op in LOSSES]
    scores = graph.ancestors(node.inputs[0] for node in fused)
    targets = graph.ancestors(name for node in fused for name in node.inputs[1:])
    labels = [name for name in inputs if name not in trunk and (name in targets or name not in scores)]
    labels = labels or [name for name in inputs if name in targets and name not in scores]
    if len(labels) > 1 and not fused:
        candidates, labels = labels, [name for name in labels if named.issuperset(meetings(name))]
        if not labels:
            raise ModelError(
                f"it is unclear which of the inputs {candidates} are labels: none of them reaches a trained weight, "
                "and no node that reads them has 'loss_fct' or '_loss_fn' in its name"
            )
    if not labels:
        raise ModelError(
            f"the training graph has no labels: each of its inputs {inputs} passes through a trained weight"
        )

    starts = [*labels, *(name for node in fused for name in node.outputs if name)]
    if all(named.issuperset(meetings(name)) for name in labels):
        starts += [
            name for node in graph.nodes if node in named and trunk.isdisjoint(node.outputs) for name in node.outputs
        ]
    from_data = graph.descendants(name for name in inputs if name not in labels)
    in_loss = graph.descendants(name for name in starts if name in from_data or name in labels)
    read = (name for node in graph.nodes if not in_loss.isdisjoint(node.outputs) for name in node.reads)
    handed = dict.fromkeys(name for name in read if name in from_data and name not in in_loss)
    predictions = sorted(handed, key=lambda name: name not in learned)
    if not predictions or predictions[0] not in learned:
        raise ModelError(
            f"it is unclear what the training graph predicts: its labels {labels} reach its trained weights"
        )
    return LossInputs(tuple(predictions), tuple(labels))


def _trained_layers(graph: Graph, weights: set[str], inputs: list[str]) -> list[str]:
    """The outputs of the nodes at which a weight meets the data. A sum over weights is a penalty, and does not count."""
    from_inputs, weights, layers = graph.descendants(inputs), set(weights), []
    for node in graph.nodes:
        if not weights.isdisjoint(node.inputs):
            if not from_inputs.isdisjoint(node.inputs):
                layers.append(node.outputs[0])
            elif node.op != "Reduce":
                weights.update(filter(None, node.outputs))
    return layers
