"""Joining a backbone and a head into one model."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from mstrain import checks
from mstrain.errors import ModelError
from mstrain.formats.model_file import ModelFile, StoredTraining
from mstrain.graph import Builder, Graph, Node, TensorSpec, TensorType, fits, validate
from mstrain.graph.enums import Activation, Layout, Reduction
from mstrain.graph.windows import image_perm
from mstrain.ops import attributes
from mstrain.passes.analysis.channels import channel_axis, input_channel_axis
from mstrain.passes.analysis.endings import find_ending, rearranges
from mstrain.passes.analysis.roles import dependents
from mstrain.passes.analysis.trials import trials
from mstrain.passes.rebatch import rebatched_if_possible
from mstrain.passes.specialize import example_shapes, specialize
from mstrain.session.network.names import require_computed


class Joined(NamedTuple):
    """A transfer model.

    Attributes:
        head: The names of the head's stored tensors and values.
    """

    file: ModelFile
    head: frozenset[str]


def _types(graph: Graph) -> list[TensorType]:
    """The types of the outputs, at some shape that the graph accepts."""
    special = next(trials(lambda size: specialize(graph, example_shapes(graph, 2, size))))
    return [special.types[name] for name in special.outputs]


def _cut(backbone: ModelFile, features: Sequence[str] | None) -> Graph:
    graph = backbone.graph
    if features is not None:
        require_computed("features", features, graph)
    # The inputs stay, so that the new model takes the data that the old one took.
    return rebatched_if_possible(graph.replace(outputs=tuple(features or graph.outputs)).pruned())


def _derived(backbone: ModelFile, moved: Mapping[str, str], graph: Graph, outputs: Sequence[TensorSpec]) -> ModelFile:
    """`graph` with what still holds of the backbone's file, whose tensors were renamed as in `moved`."""
    return ModelFile(
        validate(graph.pruned()),
        tuple(outputs),
        # The backbone's class names do not describe the new head's outputs.
        metadata={key: value for key, value in backbone.metadata.items() if key != "classes"},
        aliases={moved.get(name, name): alias for name, alias in backbone.aliases.items()},
        roles={moved.get(name, name): role for name, role in backbone.roles.items()},
    )


def with_new_head(backbone: ModelFile, outputs: int, features: Sequence[str] | None) -> Joined:
    """The backbone's features, each averaged down to a vector, under a new dense layer and the backbone's ending."""
    source = backbone.graph
    ending = find_ending(source, source.outputs[0]) if len(source.outputs) == 1 else None
    graph = _cut(backbone, features)
    names = ("head.weight", "head.bias")
    taken = Builder.extending(graph)
    moved = {name: taken.fresh(f"backbone.{name}") for name in names if name in (*graph.tensors, *graph.producers)}
    graph = graph.renamed(moved)
    builder = Builder.extending(graph)
    vectors, widths = zip(*(_as_vector(builder, graph, name, kind) for name, kind in zip(graph.outputs, _types(graph))))
    vector = vectors[0] if len(vectors) == 1 else builder.add("Concat", *vectors, name="head", axis=1)
    rng, bound = np.random.default_rng(0), sum(widths) ** -0.5
    builder.store(names[0], rng.uniform(-bound, bound, (outputs, sum(widths))))
    builder.store(names[1], np.zeros(outputs))
    result = builder.add("MatMul", vector, *names, output=builder.fresh("logits"), name="head", transpose_b=True)
    if ending:
        # The softmax of one output would always be 1.
        is_softmax = ending.node.op == "Softmax" and outputs > 1
        op, attrs = ("Softmax", {}) if is_softmax else ("Activation", {"kind": Activation.SIGMOID})
        result = builder.add(op, result, output=builder.fresh("probabilities"), name="head", **attrs)
    spec = TensorSpec(result, (graph.inputs[0].shape[0], outputs), np.dtype(np.float32))
    return Joined(_derived(backbone, moved, builder.graph(graph.inputs, [result]), [spec]), frozenset(names))


def _as_vector(builder: Builder, graph: Graph, name: str, kind: TensorType) -> tuple[str, int]:
    if kind.ndim < 2 or not kind.is_float:
        raise ModelError(
            f"features: expected floats with a batch axis and a feature axis, but {name!r} is {kind.dtype} {kind.shape}"
        )
    axis = channel_axis(graph, name)
    if axis is None and kind.ndim > 3:
        raise ModelError(
            f"features: nothing tells which axis of {name!r} {kind.shape} holds the channels. Name an earlier tensor."
        )
    channels = (axis or -1) % kind.ndim
    averaged = tuple(other for other in range(1, kind.ndim) if other != channels)
    if channels == 2 == kind.ndim - 1 and "attention_mask" in graph.input_names:
        mask = builder.add("Unsqueeze", builder.add("Cast", "attention_mask", dtype=np.dtype(np.float32)), axes=(2,))
        total, count = (
            builder.add("Reduce", value, name="head", kind=Reduction.SUM, axes=(1,))
            for value in (builder.add("Mul", name, mask, name="head"), mask)
        )
        name = builder.add("Div", total, builder.add("Maximum", count, builder.constant(1e-9)), name="head")
    elif averaged:
        name = builder.add("Reduce", name, name="head", kind=Reduction.MEAN, axes=averaged)
    return name, kind.shape[channels]


def replace_head(model: ModelFile, outputs: int) -> Joined:
    """The model up to its last dense layer, under a new one."""
    graph = model.graph
    data = dependents(graph, graph.input_names)
    ending = find_ending(graph, graph.outputs[0])
    node = graph.producers.get(
        ending.node.input(0) if ending and all(map(rearranges, ending.tail)) else graph.outputs[0]
    )
    pooled = False
    while node and not _is_dense(graph, node, data) and (value := _before(node, data, pooled)):
        pooled |= _averages(node)
        node = graph.producers.get(value)
    if len(graph.outputs) > 1 or not node or not _is_dense(graph, node, data):
        found = (
            f"it has {len(graph.outputs)} outputs" if len(graph.outputs) > 1 else f"it ends in {node or 'its input'}"
        )
        raise ModelError(
            f"replace_head needs a model that ends in one dense layer, but {found}. "
            "Use Model.transfer(model, outputs, features=...) to put a head on any of its tensors."
        )
    builder = Builder.extending(graph)
    # The layer may read the model's input, which is no computed tensor.
    features = builder.add("Identity", node.input(0), name="features")
    graph = builder.graph(graph.inputs, graph.outputs, variables=graph.variables)
    return with_new_head(dataclasses.replace(model, graph=graph), outputs, [features])


def _is_dense(graph: Graph, node: Node, data: set[str]) -> bool:
    if node.op == "Conv" and node.input(1) in graph.tensors and attributes(node)["groups"] == 1:
        shape = graph.tensors[node.input(1)].shape
        space = {"ois": shape[2:], "osi": shape[1:-1], "sio": shape[:-2]}[attributes(node)["filter_layout"]]
        return max(space) == 1
    return node.op == "MatMul" and node.input(0) in data and node.input(1) not in data


def _averages(node: Node) -> bool:
    return node.op == "AvgPool" or (node.op == "Reduce" and node.attrs["kind"] == Reduction.MEAN)


def _before(node: Node, data: set[str], pooled: bool) -> str | None:
    """What `node` reads, if it is something that may follow a model's last layer: a bias, a reshape or a pool.

    So may a ReLU whose result is `pooled`, as in SqueezeNet.
    """
    varying = [name for name in node.inputs if name in data]
    rectifies = pooled and node.op == "Activation" and node.attrs["kind"] == Activation.RELU
    follows = (
        rearranges(node) or _averages(node) or rectifies or node.op in ("Add", "BiasAdd", "LogSoftmax", "FakeQuantize")
    )
    return varying[0] if follows and len(varying) == 1 else None


def with_head(backbone: ModelFile, head: ModelFile, features: Sequence[str] | None) -> Joined:
    """The backbone's features as the inputs of another model, which keeps its stored training step."""
    graph = _cut(backbone, features)
    head_graph = (
        head.graph
        if any(isinstance(spec.shape[0], int) for spec in graph.inputs[:1])
        else rebatched_if_possible(head.graph)
    )
    step = head.training.step if head.training else head_graph
    pairs = _pair(graph, head_graph, features is not None)
    theirs = {name for part in (head_graph, step) for name in (*part.tensors, *part.producers)}
    # Both sides keep their names where they can; the head's come first, as it is what trains and is saved.
    taken = Builder([*theirs, *step.input_names, *graph.tensors, *graph.producers, *graph.input_names])
    labels = set(step.input_names) - set(head_graph.input_names)
    ours = {
        name: taken.fresh(f"backbone.{name}") for name in (*graph.tensors, *graph.producers) if name in theirs | labels
    }
    names = {name: taken.fresh(f"head.{name}") for name in graph.input_names if name in theirs | labels}
    graph = graph.renamed(ours)
    builder = Builder.extending(graph)
    for spec, (position, perm) in zip(head_graph.inputs, pairs):
        value = graph.outputs[position]
        names[spec.name] = (
            builder.add("Transpose", value, output=taken.fresh(f"{value}/joined"), perm=perm) if perm else value
        )

    def under(part: Graph) -> Graph:
        part = part.renamed(names)
        others = [spec for spec in part.inputs if spec.name not in {names[name] for name in head_graph.input_names}]
        return part.replace(
            nodes=(*builder.nodes, *part.nodes),
            inputs=(*graph.inputs, *others),
            tensors={**builder.tensors, **part.tensors},
        ).pruned()

    training = head.training and StoredTraining(
        under(step),
        tuple(names.get(name, name) for name in head.training.labels),
        head.training.loss.renamed({n: names[n] for n in labels if n in names}),
    )
    batch = graph.inputs[0].shape[:1]
    specs = [spec._replace(name=names.get(spec.name, spec.name), shape=batch + spec.shape[1:]) for spec in head.outputs]
    file = _derived(backbone, ours, under(head_graph), specs)
    file = dataclasses.replace(
        file,
        training=training,
        metadata={**file.metadata, **{key: value for key, value in head.metadata.items() if key == "classes"}},
        aliases={**file.aliases, **head.aliases},
        roles={**file.roles, **{names.get(name, name): role for name, role in head.roles.items() if name in theirs}},
    )
    return Joined(file, frozenset(names.get(name, name) for name in theirs))


def _pair(backbone: Graph, head: Graph, ordered: bool) -> list[tuple[int, tuple[int, ...]]]:
    """For each input of the head, the position of the backbone's output that feeds it, and the transpose between them."""
    kinds = _types(backbone)
    dynamic = any(not isinstance(size, int) for spec in backbone.inputs for size in spec.shape[1:])
    if set(head.input_names) <= set(backbone.outputs):
        positions = [backbone.outputs.index(name) for name in head.input_names]
    elif len(head.inputs) == len(kinds):
        positions = list(range(len(kinds)))
    else:
        raise ValueError(
            f"features: the head takes {list(head.input_names)}, and the backbone gives {list(backbone.outputs)}. "
            "Name one backbone tensor for each input of the head, in its order."
        )
    if ordered and len(head.inputs) == len(kinds):
        positions = list(range(len(kinds)))
    pairs = []
    for spec, position in zip(head.inputs, positions):
        name, shape = backbone.outputs[position], kinds[position].shape
        have, want = channel_axis(backbone, name), input_channel_axis(head, spec.name)
        perm: tuple[int, ...] = ()
        if have in (1, -1) and want in (1, -1) and have != want and len(shape) > 2:
            layouts = (Layout.CHANNELS_FIRST, Layout.CHANNELS_LAST)
            perm = image_perm(len(shape), *(layouts if have == 1 else layouts[::-1]))
            shape = tuple(shape[axis] for axis in perm)
        if len(shape) != len(spec.shape) or not (dynamic or fits(spec.shape[1:], shape[1:])):
            raise ModelError(
                f"the head's input {spec.name!r} has shape {checks.shape_text(spec.shape)}, "
                f"but the backbone's {name!r} has {checks.shape_text(('batch', *shape[1:]))}"
            )
        pairs.append((position, perm))
    return pairs
