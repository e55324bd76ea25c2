"""Writing Core ML's NeuralNetwork format. Importing `arithmetic`, `images` and `shapes` registers the ops' layers."""

from collections.abc import Mapping
from typing import Any

from mstrain import files
from mstrain.errors import refuse
from mstrain.formats.coreml import arithmetic, images, shapes
from mstrain.formats.coreml.network import MOST_AXES, DeclinedError, Network
from mstrain.formats.coreml.preparation import Prepared, prepare
from mstrain.formats.coreml.protos import Feature, serialize
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Graph, Node

__all__ = ["Prepared", "arithmetic", "declined", "encode", "images", "prepare", "shapes", "write"]


def write(model: ModelFile, path: files.PathLike) -> list[str]:
    """Write `model` to `path` as an `.mlmodel`.

    Raises:
        ModelError: Naming every node that Core ML's layers cannot express. No file is written.
    """
    prepared = prepare(model.graph)
    files.write_bytes(path, encode(prepared, prepared.graph, model.metadata))
    return []


def declined(prepared: Prepared) -> dict[Node, str]:
    """The nodes that have no layers, each with the reason."""
    return _add_nodes(Network(prepared), prepared.graph)


def encode(prepared: Prepared, part: Graph, metadata: Mapping[str, Any]) -> bytes:
    """The bytes of an `.mlmodel` for the prepared graph, or for a part of it."""
    network = Network(prepared)
    reasons = [f"{node}: {reason}" for node, reason in _add_nodes(network, part).items()]
    reasons += [f"the output {name!r} is an input" for name in part.outputs if name in part.input_names]
    reasons += [
        f"{x!r} has more than {MOST_AXES} axes" for x in part.input_names if len(prepared.shapes[x]) > MOST_AXES
    ]
    reasons += [f"the output {name!r} is empty" for name in part.outputs if 0 in prepared.shapes[name]]
    refuse("Core ML cannot express the model; mstrain.coreml.partition splits it", reasons)
    outputs = [Feature(name, prepared.shapes[name], network.dtype(name)) for name in dict.fromkeys(part.outputs)]
    for output in outputs:
        network.name_output(output.name)
    inputs = [Feature(x, prepared.shapes[x], network.dtype(x), network.sample_shape(x)) for x in part.input_names]
    # One example is the default, unless an input is an inner value, in which the batch may be merged with other axes.
    if set(part.input_names) <= set(prepared.graph.input_names):
        inputs = [x._replace(default=(1, *x.default[1:])) if x.shape[:1] == (None,) else x for x in inputs]
    return serialize(network.layers, inputs, outputs, metadata)


def _add_nodes(network: Network, graph: Graph) -> dict[Node, str]:
    reasons = {}
    for node in graph.nodes:
        try:
            network.add_node(node)
        except DeclinedError as error:
            reasons[node] = str(error)
    return reasons
