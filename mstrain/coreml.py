"""Core ML as a delegate: it runs the parts of a model that it has layers for, and mstrain runs the rest."""

import itertools
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path

import jax
import numpy as np
from numpy.typing import ArrayLike

from mstrain import checks, files
from mstrain.formats import coreml
from mstrain.formats.coreml.preparation import FoldedGraph
from mstrain.formats.model_file import ModelFile
from mstrain.graph import Graph, Node, TensorSpec, fits
from mstrain.model import Model
from mstrain.ops import run
from mstrain.passes.analysis.roles import dependents
from mstrain.session.network.inputs import Inputs, one_or_tuple

__all__ = ["Part", "Plan", "partition"]

Arrays = Mapping[str, np.ndarray]
Runtime = Callable[[bytes], Callable[[Arrays], Arrays]]
"""Loads the bytes of an `.mlmodel`, and gives the function from its inputs to its outputs, both by name."""


@dataclass(frozen=True)
class Part:
    """Consecutive nodes that run on one side: in Core ML, or in mstrain.

    Attributes:
        name: `CoreMLGraph<i>` or `CPUGraph<i>`.
        graph: Its nodes, with the values that it takes from earlier parts and leaves for later ones.
        reasons: Why Core ML declines each of its nodes. Empty if Core ML runs it.
    """

    name: str
    graph: Graph
    reasons: tuple[str, ...]

    @property
    def on_coreml(self) -> bool:
        return not self.reasons

    def __str__(self) -> str:
        ops = ", ".join(f"{count} {op}" for op, count in Counter(node.op for node in self.graph.nodes).items())
        ends = f"{', '.join(self.graph.input_names)} -> {', '.join(self.graph.outputs)}"
        return "\n  ".join([f"{self.name}: {ends}", ops, *self.reasons])


class Plan:
    """A model in parts that run in turn, with the weights that it had when it was split. Print it to see them."""

    def __init__(self, file: ModelFile, runtime: Runtime | None) -> None:
        self._prepared, self._outputs, self._runtime = coreml.prepare(file.graph), file.outputs, runtime
        self._inputs = Inputs(self._prepared.graph)
        self._functions: dict[str, Callable[[Arrays], Arrays]] = {}
        self.parts = _split(self._prepared)

    def __str__(self) -> str:
        return "\n".join(map(str, self.parts))

    def run(self, *inputs: ArrayLike) -> np.ndarray | tuple[np.ndarray, ...]:
        """What `model(*inputs)` gives, part by part."""
        graph = self._prepared.graph
        if len(inputs) != len(graph.inputs):
            raise TypeError(
                f"expected the {len(graph.inputs)} inputs {', '.join(graph.input_names)}, got {len(inputs)}"
            )
        arrays = self._inputs.convert([np.asarray(x) for x in inputs])
        for name, array in zip(graph.input_names, arrays):
            shape = self._prepared.shapes[name]
            if not fits(shape, array.shape):
                raise ValueError(f"input {name!r}: expected shape {shape}, got {array.shape}")
        values = {**graph.tensors, **dict(zip(graph.input_names, arrays))}
        for part in self.parts:
            if part.name not in self._functions:
                self._functions[part.name] = self._load(part)
            values |= self._functions[part.name]({name: np.asarray(values[name]) for name in part.graph.input_names})
        return one_or_tuple([np.array(values[spec.name], spec.dtype) for spec in self._outputs])

    def save(self, folder: files.PathLike) -> list[Path]:
        """Write each part that Core ML runs as `<name>.mlmodel` in `folder`, and return the paths."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        paths = {Path(folder, f"{part.name}.mlmodel"): part for part in self.parts if part.on_coreml}
        for path, part in paths.items():
            files.write_bytes(path, coreml.encode(self._prepared, part.graph, {}))
        return list(paths)

    def _load(self, part: Part) -> Callable[[Arrays], Arrays]:
        graph, types = part.graph, self._prepared.sizes
        if not (part.on_coreml and self._runtime):
            return _on_cpu(graph)
        predict = self._runtime(coreml.encode(self._prepared, graph, {}))

        def through_core_ml(inputs: Arrays) -> Arrays:
            given = {
                name: np.atleast_1d(x).astype(np.float32 if x.dtype.kind == "f" else np.int32)
                for name, x in inputs.items()
            }
            results = predict(given)
            shaped = {x: np.reshape(results[x], np.shape(results[x]) if types[x].shape else ()) for x in graph.outputs}
            return {name: array.astype(types[name].dtype) for name, array in shaped.items()}

        return through_core_ml


def partition(model: Model, *, runtime: Runtime | None = None) -> Plan:
    """Split `model` into the longest runs of nodes that Core ML accepts, and the runs between them.

    Args:
        model: The model, whose current weights are taken.
        runtime: What runs Core ML's parts. By default Apple's on macOS; elsewhere mstrain runs them itself.
    """
    checks.instance("model", model, Model, "a Model")
    return Plan(model.to_file(), runtime or (_apple_runtime if sys.platform == "darwin" else None))


def _apple_runtime(data: bytes) -> Callable[[Arrays], Arrays]:
    import coremltools

    return coremltools.models.MLModel(coremltools.proto.Model_pb2.Model.FromString(data)).predict


def _on_cpu(graph: Graph) -> Callable[[Arrays], Arrays]:
    # Weights are arguments, since XLA would spend long on folding them as constants.
    for_shapes = graph.ancestors(name for node in graph.nodes for name in node.refs)
    weights = jax.device_put({name: tensor for name, tensor in graph.tensors.items() if name not in for_shapes})

    @jax.jit
    def compute(given: dict[str, ArrayLike]) -> dict[str, ArrayLike]:
        values = run(graph, given)
        return {name: values[name] for name in graph.outputs}

    return lambda inputs: compute({**weights, **inputs})


def _split(prepared: FoldedGraph) -> tuple[Part, ...]:
    graph, reasons = prepared.graph, coreml.declined(prepared)
    # Shape arithmetic belongs to no run: each part that needs some has a copy.
    on_data = dependents(graph, graph.input_names).union(graph.outputs)
    needs = {node: _shape_nodes(graph, node, on_data) for node in graph.nodes if not on_data.isdisjoint(node.outputs)}
    why = {node: [f"{x}: {reasons[x]}" for x in (*needs[node], node) if x in reasons] for node in needs}
    runs = [list(nodes) for _, nodes in itertools.groupby(needs, lambda node: bool(why[node]))]
    position = {node: index for index, node in enumerate(graph.nodes)}
    parts, wanted = [], set(graph.outputs)
    for index, own in reversed(list(enumerate(runs))):
        nodes = sorted({*own, *(x for node in own for x in needs[node])}, key=position.__getitem__)
        outputs = [name for node in own for name in node.outputs if name in wanted]
        declined = tuple(dict.fromkeys(reason for node in own for reason in why[node]))
        name = f"{'CPU' if declined else 'CoreML'}Graph{index // 2}"
        parts.append(Part(name, _part(prepared, nodes, outputs), declined))
        wanted.update(parts[-1].graph.input_names)
    return tuple(reversed(parts))


def _shape_nodes(graph: Graph, node: Node, on_data: set[str]) -> set[Node]:
    """The nodes that compute what `node` reads from shapes and constants alone."""
    found, pending = set(), [node]
    while pending:
        for name in pending.pop().reads:
            if name not in on_data and (producer := graph.producers.get(name)) and producer not in found:
                found.add(producer)
                pending.append(producer)
    return found


def _part(prepared: FoldedGraph, nodes: list[Node], outputs: Iterable[str]) -> Graph:
    stored, made = prepared.graph.tensors, {name for node in nodes for name in node.outputs}
    read = dict.fromkeys(name for node in nodes for name in node.reads if name not in made)
    # Only a part on the CPU can take a value whose rank is not known, and it needs no more than the name.
    inputs = tuple(
        TensorSpec(name, prepared.shapes.get(name, ()), np.dtype(prepared.sizes[name].known_dtype))
        for name in read
        if name not in stored
    )
    tensors = {name: stored[name] for name in read if name in stored}
    return Graph(tuple(nodes), inputs, tuple(outputs), tensors, prepared.graph.variables.intersection(tensors))
