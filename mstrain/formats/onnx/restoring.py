"""Undoing what an exporter's optimiser did to weights, where it changes no prediction but would change training."""

from collections import Counter
from collections.abc import Collection

import numpy as np

from mstrain.formats.onnx.pytorch_marks import PyTorchMarks, slot_name
from mstrain.graph import Builder, Graph, Node
from mstrain.ops import OPS
from mstrain.passes.analysis.roles.contents import Contents
from mstrain.passes.analysis.roles.naming import is_module_path
from mstrain.passes.analysis.weight_axes import output_axis

_LAYERS = ("Conv", "ConvTranspose", "MatMul", "LayerNorm", "BatchNorm", "PRelu")


def unmerged(graph: Graph, marks: PyTorchMarks) -> Graph:
    """Give each layer its own tensors back, where the optimiser has merged equal ones.

    In a module that was never trained, one tensor of ones may be the scale of every norm, and their variance too.
    Tensors with unequal elements stay merged, since they may have been tied.
    """
    if not marks.signature:
        return _with_own_statistics(graph)
    uses = Counter(name for node in graph.nodes for name in node.inputs if name in graph.tensors)
    floats = (name for name, count in uses.items() if count > 1 and graph.tensors[name].dtype.kind == "f")
    merged = {name for name in floats if graph.tensors[name].size and Contents(graph.tensors[name]).fill is not None}
    missing = _missing(graph, marks)
    if not merged or not missing:
        return graph
    builder, claimed = Builder.rewriting(graph), set[str]()

    def own_tensor(node: Node, position: int, name: str) -> str:
        sources, module = marks.sources(name), marks.modules.get(node.name, "")
        prefix = f"{module}." if module else ""
        exact = prefix + slot_name(node.op, position)
        target = ""
        if spells_group_norm(graph, node):
            return builder.constant(graph.tensors[name], "val_0") if sources else name
        if exact in (*sources, *missing) and (sources or (node.op in _LAYERS and position in OPS[node.op].weights)):
            target = exact
        elif sources:
            free = (each for each in (*sources, *missing) if each.startswith(prefix) and each not in claimed)
            target = min(free, key=lambda each: each.count("."), default="")
        claimed.add(target)
        if target and target not in sources:
            return builder.store(target, builder.tensors.get(target, graph.tensors[name]))
        is_literal = sources and not target and graph.tensors[name].size == 1 and not sources[0].startswith(prefix)
        return builder.constant(graph.tensors[name], "val_0") if is_literal else name

    for node in graph.nodes:
        inputs = (own_tensor(node, i, name) if name in merged else name for i, name in enumerate(node.inputs))
        builder.append(node if node.subgraphs else node.replace(inputs=tuple(inputs)))
    return builder.graph(graph.inputs, graph.outputs).pruned()


def _missing(graph: Graph, marks: PyTorchMarks) -> list[str]:
    """The module's tensors of which the graph has no trace."""
    present = {source for name in graph.tensors for source in marks.sources(name)}
    present.update(graph.tensors, graph.producers, graph.input_names)
    return [target for target in marks.signature if target not in present]


def _with_own_statistics(graph: Graph) -> Graph:
    """Give each BatchNorm its own copy of a tensor that an optimiser has merged into both a statistic and a weight."""
    norms = [node for node in graph.nodes if node.op == "BatchNorm"]
    weights = {node.input(position) for node in graph.nodes for position in OPS[node.op].weights}
    merged = weights.intersection(graph.tensors, (name for node in norms for name in node.inputs[3:]))
    if not merged:
        return graph
    builder, seen = Builder.rewriting(graph), set[str]()
    for node in graph.nodes:
        inputs = list(node.inputs)
        if node.op == "BatchNorm":
            for position, name in enumerate(node.inputs):
                if name in merged and (name in seen or position > 2):
                    own_name = f"{node.name}.{slot_name(node.op, position)}"
                    inputs[position] = builder.constant(graph.tensors[name], own_name)
                seen.add(name)
        builder.append(node.replace(inputs=tuple(inputs)))
    return builder.graph(graph.inputs, graph.outputs).pruned()


def with_dropped_biases(graph: Graph, marks: PyTorchMarks) -> Graph:
    """Give layers their biases back, where the optimiser has dropped them for being zero."""
    dropped = {name for name in _missing(graph, marks) if marks.signature[name]} if marks.signature else ()
    if not dropped:
        return graph
    builder = Builder.rewriting(graph)
    for node in graph.nodes:
        weight, module = node.input(1), marks.modules.get(node.name, "")
        bias = weight.removesuffix("weight") + "bias" if weight in marks.signature else f"{module}.bias"
        is_bare = OPS[node.op].is_affine and weight in graph.tensors and not node.input(2)
        if is_bare and bias in dropped and bias.startswith(module):
            shape, adder = graph.tensors[weight].shape, graph.sole_reader(node.output(0))
            has_added_bias = adder and adder.op == "Add" and not graph.tensors.keys().isdisjoint(adder.inputs)
            if not has_added_bias and (axis := output_axis(node, 1, len(shape))) is not None:
                groups = node.attrs.get("groups", 1) if node.op == "ConvTranspose" else 1
                node = node.replace(inputs=(*node.inputs[:2], builder.store(bias, np.zeros(shape[axis] * groups))))
        builder.append(node)
    return builder.graph(graph.inputs, graph.outputs)


def spells_group_norm(graph: Graph, node: Node) -> bool:
    """Whether a node is the InstanceNorm, with ones and zeros, through which the exporter spells a GroupNorm."""
    source = graph.producers.get(node.input(0))
    return node.op == "GroupNorm" and not node.attrs["groups"] and source is not None and source.op == "Reshape"


def with_single_copies(graph: Graph, marks: PyTorchMarks, literals: Collection[str]) -> Graph:
    """Store once what an export at a fixed batch size has folded into a copy for each example, such as a class token.

        tokens[4, 1, 192]  ->  Expand(tokens[1, 1, 192])

    Copies that trained apart would tie each example to its place in the batch.
    """
    batch = next((spec.shape[0] for spec in graph.inputs if spec.shape), None)
    if not isinstance(batch, int) or batch < 2:
        return graph
    builder, expanded = Builder.rewriting(graph), {}
    for name, tensor in graph.tensors.items():
        is_folded = name not in marks.signature and not is_module_path(name) and name not in literals
        if not is_folded or name in graph.outputs or not isinstance(tensor, np.ndarray) or tensor.dtype.kind != "f":
            continue
        if marks.origin(name) and _is_repeated_state(graph, name, batch):
            expanded[name] = builder.add("Expand", builder.store(name, tensor[:, :1]), shape=tensor.shape)
        elif _has_a_copy_for_each(graph, name, batch):
            one = tensor[: len(tensor) // batch]
            builder.store(name, one)
            if len(one) == 1:
                expanded[name] = builder.add("Expand", name, shape=tensor.shape)
            else:
                copies = builder.add("Expand", name, shape=(batch, *one.shape))
                expanded[name] = builder.add("Reshape", copies, shape=tensor.shape)
    if not expanded:
        return graph
    builder.nodes += [node.renamed(expanded) for node in graph.nodes]
    return builder.graph(graph.inputs, graph.outputs)


def _is_repeated_state(graph: Graph, name: str, batch: int) -> bool:
    """Whether a tensor is the first state of recurrent layers, which has the examples on its second axis."""
    slots = ((node.op, node.inputs.index(name)) for node in graph.readers(name) if name in node.inputs)
    if not all(OPS[op].recurrent and position not in (0, *OPS[op].weights) for op, position in slots):
        return False
    state = np.asarray(graph.tensors[name])
    return state.ndim == 3 and state.shape[1] == batch and bool((state == state[:, :1]).all())


def _has_a_copy_for_each(graph: Graph, name: str, batch: int) -> bool:
    tensor, readers = graph.tensors[name], graph.readers(name)
    if tensor.ndim < 2 or not tensor.size:
        return False
    # A matrix or a filter whose rows repeat has no batch axis.
    if any(OPS[node.op].filters or (tensor.ndim == 2 and OPS[node.op].weights) for node in readers):
        return False
    contents = Contents(tensor)
    if contents.fill is None:
        return contents.repeats_for_each_of(batch)
    # A uniform tensor repeats anyway. It has a batch axis if it is concatenated to the data along another axis.
    joins = (node.op == "Concat" and node.attrs["axis"] % tensor.ndim for node in readers)
    return tensor.shape[0] == batch and all(joins) and not graph.tensors.keys() >= set(readers[0].inputs)
