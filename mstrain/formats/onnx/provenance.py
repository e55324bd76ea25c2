"""What an exporter's names tell about stored tensors: which layer they belong to, and which were never parameters."""

import dataclasses
import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
import onnx

from mstrain.formats.model_file import ModelFile
from mstrain.formats.onnx.protos import text
from mstrain.graph import Graph, Node
from mstrain.ops import OPS
from mstrain.passes.analysis.roles import Role, TensorRole, running_statistics

_PLACEHOLDER = re.compile(r"(onnx::\w+|val)_\d+")
# A counter, or the name of the op whose result the exporter has folded.
_ANONYMOUS = re.compile(r"([\w:]+_)?\d+|permute|transpose|t|cat|unsqueeze|view|mul|embedding")
_SUFFIX = "_quantized"
_RECURRENT = {1: "weight_ih", 2: "weight_hh", 3: "bias", 7: "peepholes"}
_NORMALIZATIONS = ("LayerNorm", "GroupNorm", "BatchNorm")
_QUANTIZERS = ("Quantize", "Dequantize", "FakeQuantize")


def _is_anonymous(name: str) -> bool:
    return bool(_ANONYMOUS.fullmatch(name.removesuffix(_SUFFIX)))


def _slots(graph: Graph) -> Iterator[tuple[Graph, Node, int, str]]:
    """Every input of every node. The reader gives a value the same name inside a subgraph as outside."""
    for node in graph.nodes:
        for subgraph in node.subgraphs:
            yield from _slots(subgraph)
        if not node.subgraphs:
            yield from ((graph, node, position, name) for position, name in enumerate(node.inputs))


def described(model: ModelFile, source: onnx.GraphProto, constants: set[str]) -> ModelFile:
    """`model` with the roles and aliases that `source` tells, given the `constants` that are not initialisers."""
    never_trained = literals(model.graph, constants) - running_statistics(model.graph)
    roles = dict.fromkeys(never_trained, TensorRole(Role.CONSTANT, "a literal of the file"))
    return dataclasses.replace(model, aliases=aliases(model.graph, source, never_trained), roles=roles)


def literals(graph: Graph, constants: set[str]) -> frozenset[str]:
    """The stored tensors that never train, given the `constants` that are not initialisers."""
    in_weight_slots, placeholders = set(), set()
    for _, node, position, name in _slots(graph):
        if node.op in _QUANTIZERS and position:
            placeholders.add(name)
        elif position in OPS[node.op].weights and name in graph.tensors:
            in_weight_slots.add(name)
            # PyTorch fills with ones and zeros the slots that its own layer does not have.
            unnamed = node.op in _NORMALIZATIONS and (name in constants or _PLACEHOLDER.fullmatch(name))
            if unnamed and np.all(np.asarray(graph.tensors[name]) == 2 - position):
                placeholders.add(name)
    return frozenset((placeholders | (constants - in_weight_slots)).intersection(graph.tensors))


def aliases(graph: Graph, source: onnx.GraphProto, never_trained: frozenset[str]) -> dict[str, str]:
    """A name such as "encoder.layer.0.query.weight" for each weight that the exporter has renamed."""
    weights = {n for n, t in graph.tensors.items() if t.size > 1 and t.dtype.kind == "f" and n not in never_trained}
    anonymous = set(filter(_is_anonymous, weights))
    found = {name: name.removesuffix(_SUFFIX) for name in weights - anonymous if name.endswith(_SUFFIX)}
    layers = dict(_layers(source)) if anonymous else {}
    counts = Counter([*graph.tensors, *found.values()])
    for owner, node, position, name in _slots(graph):
        if name in anonymous and name not in found and (layer := _layer_of_bias(owner, node) or layers.get(node.name)):
            if node.op in ("LSTM", "GRU", "RNN"):
                role = _RECURRENT.get(position, "state")
            elif node.op == "BatchNorm" and position > 2:
                role = "running_mean" if position == 3 else "running_var"
            else:
                role = "bias" if position == 2 or node.op == "Add" else "weight"
            alias = f"{layer}.{role}"
            found[name] = f"{alias}_{counts[alias]}" if counts[alias] else alias
            counts[alias] += 1
    return found


def _layer_of_bias(graph: Graph, node: Node) -> str:
    """The layer whose bias, which has kept its name, is added to the result of a product."""
    follower = graph.sole_reader(node.output(0))
    added = follower.inputs if follower and follower.op == "Add" else ()
    # A bias that the exporter has merged with an equal one tells nothing.
    own = (name for name in (node.input(2), *added) if node.op in ("MatMul", "Conv") and graph.sole_reader(name))
    names = (name.removesuffix(_SUFFIX) for name in own)
    return next((name.removesuffix(".bias") for name in names if name.endswith(".bias")), "")


def _layers(graph: onnx.GraphProto) -> Iterator[tuple[str, str]]:
    """The module of each node, by the node's name."""
    for node in graph.node:
        for attribute in node.attribute:
            yield from _layers(attribute.g) if attribute.HasField("g") else ()
        scopes = next((text(p.value) for p in node.metadata_props if p.key == "pkg.torch.onnx.name_scopes"), "")
        # The newer exporter writes "['', 'body', 'body.0', 'conv2d']", and the older one names the node "/body/body.0/Conv".
        modules = re.findall(r"'([^']*)'", scopes)[-2:-1]
        if not modules:
            for part in filter(None, text(node.name).split("/")[:-1]):
                modules[len(modules) - bool(modules and part.startswith(modules[-1] + ".")) :] = [part]
        yield text(node.name), ".".join(modules)
