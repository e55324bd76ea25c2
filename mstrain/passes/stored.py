"""Telling the parts of a stored training step apart: data from labels, and the model from its loss."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from mstrain.errors import ModelError
from mstrain.graph import RANDOM_KEY, Builder, Graph, Node, TensorType
from mstrain.graph.windows import inverse
from mstrain.ops.evaluate import apply, blamed_on
from mstrain.ops.lite import unpacked_lstm
from mstrain.ops.lite_losses import LOSSES
from mstrain.ops.optimizers import SLOTS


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
    layers = _trained_layers(graph, {node.inputs[0] for node in step.nodes if node.op in SLOTS}, inputs)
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


def with_unfolded_weights(step: Graph, types: Mapping[str, TensorType]) -> Graph:
    """Reconnect each trained weight that Lite's converter has folded out of the forward pass.

        constant  ->  Gather(weight, ids)

    The converter does not know AdamWeightDecay for an optimizer, and so computes what follows from its weights alone. The
    weight's gradient still retraces that computation, and the constant must equal its result.
    """
    forward = step.ancestors(step.outputs)
    folded = [name for name in step.tensors if name.startswith("constfold_") and name in forward]
    b = Builder([*step.input_names, *step.tensors, *step.producers])
    restored: set[str] = set()
    for update in step.nodes if folded else ():
        if update.op not in SLOTS or update.inputs[0] in forward:
            continue
        value, gradient = update.inputs[:2]
        contents, matches = np.asarray(step.tensors[value]), list[str]()
        while not matches and (node := _undone(step, types, step.producers.get(gradient), value)):
            gradient, value = step.producers[gradient].inputs[0], b.fresh(f"{value}/{node.op}")
            b.append(node.replace(outputs=(value,)))
            with blamed_on(update):
                contents = apply(b.nodes[-1], [contents, *map(step.constant, node.inputs[1:])])[0]
            matches = [
                n for n in folded if types[n].shape == contents.shape and np.array_equal(step.tensors[n], contents)
            ]
        if len(matches) > 1 or not restored.isdisjoint(matches):
            raise ModelError(
                f"it is unclear which of the constants {matches} stands for the weight {update.inputs[0]!r}"
            )
        for name in matches:
            b.add("Identity", value, output=name)
            restored.add(name)
    tensors = {name: tensor for name, tensor in step.tensors.items() if name not in restored}
    return step.replace(nodes=(*b.nodes, *step.nodes), tensors=tensors).pruned()


def _undone(step: Graph, types: Mapping[str, TensorType], gradient: Node | None, value: str) -> Node | None:
    """The forward node, applied to `value`, whose gradient is the given node."""
    match gradient:
        case Node(op="SegmentSum") if gradient.inputs[1] in step.tensors:
            return Node("Gather", (value, gradient.inputs[1]), ())
        case Node(op="Reshape"):
            return Node("Reshape", (value,), (), {"shape": types[gradient.inputs[0]].shape})
        case Node(op="Transpose") if isinstance(gradient.attrs.get("perm"), tuple):
            return Node("Transpose", (value,), (), {"perm": inverse(gradient.attrs["perm"])})
    return None


def with_compiled_losses(step: Graph, types: Mapping[str, TensorType]) -> Graph:
    """Spell a cross-entropy on integer labels as `compile` does.

        SparseCrossEntropy(x, y); SparseCrossEntropyGrad(x, y)  ->  Loss(x, y); Gradient(x, y, of="Loss")

    One kernel then serves both nodes, and an exported step rounds exactly as the step that it came from.
    """
    b = Builder([*step.input_names, *step.tensors, *step.producers])
    attrs = {"kind": "cross_entropy", "class_axis": -1}
    losses: dict[tuple[str, ...], str] = {}
    for node in step.nodes:
        sparse = node.op in ("SparseCrossEntropy", "SparseCrossEntropyGrad") and types[node.inputs[1]].ndim == 1
        if not sparse:
            b.append(node)
            continue
        if node.inputs not in losses:
            losses[node.inputs] = b.add_many("Loss", 2, *node.inputs, name=node.name, **attrs)[0]
        if node.op == "SparseCrossEntropy":
            b.add("Reshape", losses[node.inputs], output=node.outputs[0], name=node.name, shape=(1,))
        else:
            fields = {"of": "Loss", "attrs": tuple(attrs.items()), "arity": 2, "wrt": (0,)}
            b.append(
                Node("Gradient", (*node.inputs, b.constant(np.float32(1), "one")), node.outputs, fields, node.name)
            )
    return step.replace(nodes=tuple(b.nodes), tensors={**step.tensors, **b.tensors})


def _inference_form(node: Node) -> Node:
    """BatchNorm and Dropout as they stand outside a training step."""
    if node.op == "BatchNormTraining":
        attrs = {key: value for key, value in node.attrs.items() if key != "unbiased"}
        return node.replace(op="BatchNorm", outputs=node.outputs[:1], attrs=attrs)
    if node.op == "DropoutTraining":
        return Node("Dropout", node.inputs[:1], node.outputs[:1], {"rate": node.attrs["rate"]}, node.name)
    return node


def inference_graph(step: Graph, roles: LossInputs, types: Mapping[str, TensorType]) -> Graph:
    """The part of `step` that predicts, with the same names."""
    # A BatchNorm that runs twice reads the statistics that its first run has moved.
    stored: dict[str, str] = {}
    for node in step.nodes:
        if node.op == "BatchNormTraining":
            stored |= {new: stored.get(old, old) for old, new in zip(node.inputs[3:], node.outputs[3:])}
    b = Builder([*step.input_names, *step.tensors, *step.producers])
    b.tensors.update(step.tensors)
    for node in step.cut(roles.predictions).nodes:
        if node.op == "PackedLSTM":
            x, h, _, w = (types[name].shape for name in node.inputs)
            for name, value in zip(node.outputs, b.inline(unpacked_lstm(w, x[2], h[2], h[0]), node.inputs)):
                b.add("Identity", value, output=name, name=node.name)
        else:
            b.append(_inference_form(node).renamed(stored))
    return Graph(
        tuple(b.nodes),
        tuple(spec for spec in step.inputs if spec.name not in (*roles.labels, RANDOM_KEY)),
        roles.predictions,
        b.tensors,
    ).pruned()
