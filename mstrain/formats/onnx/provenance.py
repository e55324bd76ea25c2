"""What a file tells about its stored tensors: which layer they belong to, and which were never parameters."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import numpy as np
import onnx

from mstrain.formats.model_file import ModelFile, stated_roles
from mstrain.formats.onnx.pytorch_marks import QUANTIZED_SUFFIX, PyTorchMarks, is_anonymous, slot_name
from mstrain.formats.onnx.restoring import spells_group_norm, unmerged, with_dropped_biases, with_single_copies
from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.passes.analysis.roles import Origin, Role, TensorRole, running_statistics, with_role

_PLACEHOLDER = re.compile(r"(onnx::\w+|val(_0)?)_\d+")


class Provenance:
    """Reads the marks that the program which wrote a file has left on its tensors.

    Args:
        constants: The stored tensors that are not initialisers, in a file whose weights are.
        properties: The file's metadata.
    """

    def __init__(self, source: onnx.GraphProto, constants: set[str], properties: Mapping[str, str]) -> None:
        self._marks, self._constants, self._properties = PyTorchMarks(source), constants, properties
        self._stated = stated_roles(properties)
        self._split_from: dict[str, str] = {}

    def restored(self, graph: Graph) -> Graph:
        """`graph` with one stored tensor for each weight, where an optimiser has merged or repeated them."""
        if self._stated:
            return graph
        apart = unmerged(graph, self._marks)
        if apart is not graph:
            pairs = (zip(node.inputs, graph.producers[next(filter(None, node.outputs))].inputs) for node in apart.nodes)
            self._split_from = {copy: merged for each in pairs for copy, merged in each if copy != merged}
        graph = with_dropped_biases(apart, self._marks)
        return with_single_copies(graph, self._marks, self._literals(graph))

    def learnt_numbers(self, graph: Graph) -> frozenset[str]:
        """The single numbers that may be weights, and so must not be taken for the coefficients of a formula."""
        numbers = frozenset(name for name, tensor in graph.tensors.items() if tensor.size == 1)
        if self._stated:
            return numbers.intersection(with_role(self._stated, Role.WEIGHT, Role.FROZEN))
        return frozenset(self._origins(graph, numbers))

    def described(self, model: ModelFile) -> ModelFile:
        """`model` with the roles, origins and aliases that the file tells."""
        graph = model.graph
        literals = self._literals(graph)
        statistics = running_statistics(graph) if literals else set()
        return dataclasses.replace(
            model,
            aliases=_aliases(graph, self._marks, literals),
            roles={name: TensorRole(Role.CONSTANT, why) for name, why in literals.items() if name not in statistics},
            origins=self._origins(graph, graph.tensors),
            split_from=self._split_from,
        ).with_facts(self._properties)

    def _origins(self, graph: Graph, names: Collection[str]) -> dict[str, Origin]:
        initializers = (name for name in names if name not in self._constants and graph.tensors[name].dtype.kind == "f")
        return {name: origin for name in initializers if (origin := self._marks.origin(name))}

    def _literals(self, graph: Graph) -> dict[str, str]:
        """The stored tensors that the file shows never to have been parameters, with the reason."""
        marks, in_weight_slots, found = self._marks, set(), {}
        for owner, node, position, name in _slots(graph):
            if OPS[node.op].quantizes and position and name in graph.tensors:
                found[name] = "a quantiser's scale"
            elif position in OPS[node.op].weights and name in graph.tensors:
                in_weight_slots.add(name)
                # PyTorch fills with ones and zeros the slots that its own layer does not have.
                unnamed = OPS[node.op].normalizes and (name in self._constants or _PLACEHOLDER.fullmatch(name))
                unnamed = unnamed or (spells_group_norm(owner, node) and is_anonymous(name))
                if unnamed and np.all(np.asarray(graph.tensors[name]) == 2 - position):
                    found[name] = "stands for a scale or offset that the norm lacks"
        named_as_literals = set(filter(marks.is_literal, graph.tensors))
        # A frozen TorchScript module has its weights as literals.
        if all(name in named_as_literals or name in self._constants for name in in_weight_slots):
            named_as_literals -= in_weight_slots
        for name in graph.tensors.keys() - found.keys():
            if marks.is_without_parameters(name):
                found[name] = "a buffer of the module" if name in marks.signature else "computed from no parameter"
            elif (name in self._constants and name not in in_weight_slots) or name in named_as_literals:
                found[name] = "a literal of the code"
        return {name: found[name] for name in graph.tensors if name in found}


def _slots(graph: Graph) -> Iterator[tuple[Graph, Node, int, str]]:
    """Every input of every node. The reader gives a value the same name inside a subgraph as outside."""
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _slots(subgraph)
        if not node.subgraphs:
            yield from ((graph, node, position, name) for position, name in enumerate(node.inputs))


def _aliases(graph: Graph, marks: PyTorchMarks, never_trained: Collection[str]) -> dict[str, str]:
    """A name such as "encoder.layer.0.query.weight" for each weight that the exporter has renamed."""
    floats = {n for n, t in graph.tensors.items() if t.dtype.kind == "f" and n not in never_trained}
    parameters = {name: [source for source in marks.sources(name) if marks.signature[source]] for name in floats}
    weights = {name for name in floats if graph.tensors[name].size > 1}
    anonymous = set(filter(is_anonymous, weights))
    found = {n: n.removesuffix(QUANTIZED_SUFFIX) for n in weights - anonymous if n.endswith(QUANTIZED_SUFFIX)}
    counts = Counter([*graph.tensors, *found.values()])
    for owner, node, position, name in _slots(graph):
        if name not in floats or name in found or name in marks.signature:
            continue
        if len(parameters[name]) == 1:
            alias = parameters[name][0]
        elif name in anonymous and (layer := _layer_of_bias(owner, node) or marks.modules.get(node.name)):
            alias = f"{layer}.{slot_name(node.op, position)}"
        else:
            continue
        found[name] = f"{alias}_{counts[alias]}" if counts[alias] else alias
        counts[alias] += 1
    return found


def _layer_of_bias(graph: Graph, node: Node) -> str:
    """The layer whose bias, which has kept its name, is added to the result of a product."""
    follower = graph.sole_reader(node.output(0))
    added = follower.inputs if follower and follower.op == "Add" else ()
    # A bias that the exporter has merged with an equal one tells nothing.
    own = (name for name in (node.input(2), *added) if node.op in ("MatMul", "Conv") and graph.sole_reader(name))
    names = (name.removesuffix(QUANTIZED_SUFFIX) for name in own)
    return next((name.removesuffix(".bias") for name in names if name.endswith(".bias")), "")
