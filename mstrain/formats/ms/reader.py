"""Reading a `.ms` file."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mstrain.errors import ModelError, refuse
from mstrain.formats.checking import json_object
from mstrain.formats.model_file import ModelFile, StoredTraining
from mstrain.formats.ms import layer_expansions, wire  # noqa: F401
from mstrain.formats.ms.examples import SIZES
from mstrain.formats.ms.expansions import EXPANSIONS, translate
from mstrain.formats.ms.reading import Reading
from mstrain.formats.ms.schema import DTYPES
from mstrain.formats.ms.step_expansions import ASSIGNMENTS, OPTIMIZERS
from mstrain.formats.ms.subgraphs import CONTROL, SUBGRAPHS, Block, Walker
from mstrain.formats.ms.table import BY_PRIMITIVE
from mstrain.formats.ms.tensors import Storage, channel_axis, dtype_of, is_stored
from mstrain.formats.ms.wire import Record
from mstrain.graph import (
    RANDOM_KEY,
    Builder,
    Graph,
    Node,
    Stored,
    TensorSpec,
    TensorType,
    limits,
    narrow_dtype,
    validate,
)
from mstrain.graph.validation import in_running_order
from mstrain.ops.evaluate import blamed_on
from mstrain.ops.optimizers import SLOTS
from mstrain.passes.specialize import example_shapes
from mstrain.passes.stored import find_loss_inputs, inference_graph, with_compiled_losses, with_unfolded_weights

METADATA = "mstrain.metadata"
"""The name of the uint8 tensor that holds a model's metadata as JSON."""
LOSS_NAMES = ("loss_fct", "_loss_fn", "SigmoidCrossEntropy")
"""Lite takes a node with one of these in its name for a part of the loss."""
MINDSPORE = 3
"""The `fmkType` of a model that MindSpore exported."""

SUPPORTED = frozenset((*BY_PRIMITIVE, *EXPANSIONS, *CONTROL))

_KEY = TensorSpec(RANDOM_KEY, (2,), np.dtype(np.uint32))


def read(data: bytes | memoryview, folder: Path | None = None) -> ModelFile:
    """Read an inference or training graph. Its tensors are views of `data`.

    Args:
        folder: Where the model's external data lies, if it came from a file.

    Raises:
        ModelError: If the file is malformed or unsupported, with all its unsupported ops.
    """
    source = _Source(wire.decode(data), Storage(len(data), folder))
    dynamic = {axis > 0 for spec in source.inputs for axis, size in enumerate(spec.shape) if size is None}
    # Dynamic dimensions are tried at example sizes. Two that work tell which of the outputs' sizes vary.
    by_stretch: dict[int, list[ModelFile]] = {}
    models: list[ModelFile] = []
    failures = []
    for size in SIZES if True in dynamic else (0, 0)[: 1 + len(dynamic)]:
        try:
            attempt = _Translation(source, 2 + sum(map(len, by_stretch.values())), size)
            model = attempt.model()
        except ModelError as error:
            failures.append(error)
            continue
        # An example that is too small for a pool leaves pads in it that other sizes do not have.
        by_stretch.setdefault(attempt.r.stretch, []).append(model)
        models = by_stretch[min(by_stretch)]
        if len(models) == 2:
            break
    if not models:
        if not dynamic:
            raise failures[0]
        with contextlib.suppress(ModelError):
            return _Translation(source, 1, SIZES[0]).model()
        raise failures[0]
    outputs = tuple(
        spec._replace(shape=tuple(size if size == other else None for size, other in zip(spec.shape, second.shape)))
        for spec, second in zip(models[0].outputs, models[-1].outputs)
    )
    return dataclasses.replace(models[0], outputs=outputs)


class _Source:
    """A file's tensors and nodes under unique names, with every index checked."""

    def __init__(self, model: Record, storage: Storage) -> None:
        if model["obfuscate"]:
            raise ModelError("the model is obfuscated, and cannot be read")
        if not (model["nodes"] and model["inputIndex"] and model["outputIndex"]):
            raise ModelError("the model is empty: it lacks nodes, inputs or outputs")
        if len(model["subGraph"]) > SUBGRAPHS:
            raise ModelError(
                f"the model has {len(model['subGraph'])} subgraphs, which is past the limit of {SUBGRAPHS}"
            )
        self.foreign = model["fmkType"] != MINDSPORE
        version = re.match(r"MindSpore Lite (\d{1,9})\.(\d{1,9})", model["version"])
        self.version = tuple(map(int, version.groups())) if version else ()
        self.names = _unique_names(model)
        self.records: dict[str, Record] = dict(zip(self.names, model["allTensors"]))
        self.nodes = [self._node(index, record) for index, record in enumerate(model["nodes"])]
        unsupported = [node for node in self.nodes if node.op not in SUPPORTED]
        refuse("the model has unsupported ops", _grouped(unsupported))
        self.outputs = self._named(model["outputIndex"], "the model's outputs")
        self.inputs = tuple(map(self._input, self._named(model["inputIndex"], "the model's inputs")))
        self.blocks = list(self._blocks(model["subGraph"]))
        self.training = any(node.op in OPTIMIZERS for node in self.nodes)
        self._storage = storage
        self.tensors = self._stored_tensors()

    def _named(self, indices: Sequence[int], place: object) -> tuple[str, ...]:
        if max(indices, default=-1) >= len(self.names):
            raise ModelError(f"{place}: there is no tensor {max(indices)} among the file's {len(self.names)}")
        return tuple(self.names[index] for index in indices)

    def _node(self, index: int, record: Record) -> Node:
        name = record["name"] or f"node{index}"
        if not record["primitive"] or not record["outputIndex"]:
            raise ModelError(f"node {name!r}: it lacks an op or an output")
        op = wire.primitive_name(record["primitive"]["value_type"])
        inputs, outputs = (self._named(record[side], f"node {name!r}") for side in ("inputIndex", "outputIndex"))
        return Node(op, inputs, outputs, record["primitive"]["value"] or wire.defaults(op), name)

    def _input(self, name: str) -> TensorSpec:
        dims = self.records[name]["dims"]
        if len(dims) > limits.RANK or any(size < 1 and size != -1 for size in dims):
            raise ModelError(f"input {name!r}: its shape {dims[: limits.RANK + 1]} is not valid")
        return TensorSpec(name, tuple(None if size == -1 else size for size in dims), self.dtype(name))

    def dtype(self, name: str) -> np.dtype:
        try:
            return dtype_of(self.records[name]["dataType"])
        except ValueError as error:
            raise ModelError(f"tensor {name!r}: {error}") from error

    def _blocks(self, subgraphs: Sequence[Record]) -> Iterator[Block]:
        inputs = tuple(spec.name for spec in self.inputs)
        if not any(node.op in CONTROL for node in self.nodes):
            yield Block(inputs, in_running_order(self.nodes), self.outputs)
            return
        if not subgraphs:
            raise ModelError("the model calls subgraphs, but has none")
        if sum(len(record["nodeIndices"]) for record in subgraphs) > 2 * len(self.nodes):
            raise ModelError("the model's subgraphs list more nodes than it has")
        for index, record in enumerate(subgraphs):
            if max(record["nodeIndices"], default=0) >= len(self.nodes):
                raise ModelError(f"subgraph {index}: there is no node {max(record['nodeIndices'])}")
            nodes = in_running_order([self.nodes[position] for position in record["nodeIndices"]])
            own, outputs = (
                self._named(record[side], f"subgraph {index}") for side in ("inputIndices", "outputIndices")
            )
            yield Block(own if index else inputs, nodes, self.outputs if set(self.outputs) <= set(outputs) else outputs)

    def _stored_tensors(self) -> dict[str, Stored]:
        computed = {name for node in self.nodes for name in node.outputs}
        computed.update(name for block in self.blocks for name in block.inputs)
        uses = {name: (node, position) for node in reversed(self.nodes) for position, name in enumerate(node.inputs)}
        tensors, faults = {}, []
        for name, record in self.records.items():
            wanted = name in uses or name in self.outputs or name == METADATA
            if wanted and name not in computed and (is_stored(record) or 0 in record["dims"] or not record["dims"]):
                try:
                    record = record if is_stored(record) or record["dims"] else record | {"dims": (0,)}
                    axis = self._channel_axis(*uses[name]) if name in uses and self.is_quantized(name) else None
                    tensors[name] = self._storage.decode(record, axis)
                except (ValueError, IndexError, OSError) as error:
                    faults.append(f"tensor {name!r}: {error}")
        refuse("the model's tensors cannot be read", faults)
        return tensors

    def is_quantized(self, name: str) -> bool:
        """Whether a tensor's integers stand for floats. Float tensors, and shapes in old files, carry placeholders."""
        record = self.records[name]
        if record["quantClusters"] or not record["quantParams"]:
            return bool(record["quantClusters"]) and record["dataType"] == 32
        if record["dataType"] == 34:
            first = record["quantParams"][0]
            return is_stored(record) and (first["scale"], first["zeroPoint"]) != (1, 0) and first["numBits"] > 8
        return record["dataType"] in (32, 33, 37)

    def _channel_axis(self, node: Node, position: int) -> int:
        gather_axis = 0
        if node.op == "Gather" and node.input(2):
            gather_axis = int(np.asarray(self._storage.decode(self.records[node.inputs[2]], None)).item())
        return channel_axis(node, position, self.records[node.inputs[position]]["dims"], self.version, gather_axis)


def _unique_names(model: Record) -> list[str]:
    """A name for each tensor. Where the file repeats one, inputs, stored tensors and outputs have the first claim."""
    tensors, inputs, outputs = model["allTensors"], set(model["inputIndex"]), set(model["outputIndex"])
    order = sorted(range(len(tensors)), key=lambda i: (i not in inputs, not is_stored(tensors[i]), i not in outputs))
    owners = {tensors[index]["name"]: index for index in reversed(order)} | {"": -1, RANDOM_KEY: -1}
    names = Builder(owners)
    return [
        tensor["name"] if owners[tensor["name"]] == index else names.fresh(tensor["name"] or f"tensor{index}")
        for index, tensor in enumerate(tensors)
    ]


def _grouped(nodes: Sequence[Node]) -> Iterator[str]:
    for op in dict.fromkeys(node.op for node in nodes):
        first, *others = (node.name for node in nodes if node.op == op)
        yield f"{op}: node {first!r}" + (f" and {len(others)} more" if others else "")


class _Translation:
    """One attempt at a file, with `batch` and `size` as examples for its dynamic dimensions."""

    def __init__(self, source: _Source, batch: int, size: int) -> None:
        self.source = source
        writers = (node for node in source.nodes if node.op in (*ASSIGNMENTS, *OPTIMIZERS))
        written = frozenset(name for node in writers for name in node.inputs[: 1 if node.op in ASSIGNMENTS else None])
        graph = Graph((), (*source.inputs, _KEY), (), source.tensors, written)
        shapes = example_shapes(graph, batch, size)
        for spec, shape in zip(source.inputs, shapes):
            if TensorType(shape, spec.dtype).nbytes > limits.TENSOR_BYTES:
                raise ModelError(
                    f"input {spec.name!r}: its shape {shape} is past the limit of {limits.TENSOR_BYTES} bytes"
                )
        names = [*source.names, RANDOM_KEY]
        self.r = Reading(names, graph, shapes, source.records, training=source.training, foreign=source.foreign)
        self.faults: list[str] = []
        self._failed: set[str] = set()
        self._used: set[str] = set()

    def model(self) -> ModelFile:
        source, r = self.source, self.r
        outputs = self._outputs()
        inputs = (*source.inputs, *[_KEY] * bool(r.readers(RANDOM_KEY)))
        graph = r.graph(inputs, outputs, updates=r.updates if source.training else {})
        training = None
        if source.training:
            training, graph = self._split(graph)
        elif len(source.blocks) > 1:
            graph = self._with_output_names(graph)
        graph = graph.pruned()
        if training:
            # A weight that only the loss reads is one of the model's all the same.
            step = training.step
            trained = {node.inputs[0]: step.tensors[node.inputs[0]] for node in step.nodes if node.op in SLOTS}
            graph = graph.replace(tensors={**graph.tensors, **trained})
        return ModelFile(validate(graph), tuple(map(self._output, graph.outputs)), training, self._metadata())

    def _outputs(self) -> tuple[str, ...]:
        source, r = self.source, self.r
        arguments = []
        for name, _, dtype in source.inputs:
            if source.is_quantized(name) and dtype.itemsize == 1:
                name = self._on_grid("Dequantize", name, name)
            arguments.append(name)
        static = not any(None in spec.shape for spec in source.inputs)
        try:
            results = Walker(r, source.blocks, self._translate, static=static).run(arguments)
        finally:
            refuse("the model cannot run", self.faults)
        if len(results) != len(source.outputs):
            raise ModelError(f"the model has {len(source.outputs)} outputs, but its subgraphs give {len(results)}")
        unfilled = {name for node in source.nodes if node.op in (*ASSIGNMENTS, *OPTIMIZERS) for name in node.outputs}
        outputs = []
        for name, value in zip(source.outputs, results):
            if source.training and name in unfilled:
                continue
            if value not in r.types:
                raise ModelError(f"nothing defines the output {name!r}")
            if source.is_quantized(name) and name not in r.types:
                value = self._on_grid("Quantize", value, name, output=name, dtype=source.dtype(name))
            elif value != name and name not in r.types:
                value = r.add("Identity", value, output=name)
            outputs.append(value)
        return tuple(outputs)

    def _with_output_names(self, graph: Graph) -> Graph:
        """Take the outputs' names back from any branch that used them."""
        pairs = zip(graph.outputs, self.source.outputs)
        taken = {*graph.producers, *graph.tensors, *graph.input_names}
        return graph.renamed({value: name for value, name in pairs if name not in taken and value in graph.producers})

    def _translate(self, lite: Node, values: dict[str, str]) -> None:
        r, source = self.r, self.source
        inputs = tuple(values.get(name, name) for name in lite.inputs)
        rounded = [source.is_quantized(name) and lite.op != "DynamicQuant" for name in lite.outputs]
        # A subgraph may be translated several times, and a quantised value is its rounded form.
        outputs = tuple(
            r.fresh(name) if name in self._used or name in r.types or rounds else name
            for name, rounds in zip(lite.outputs, rounded)
        )
        self._used.update(outputs)
        values.update(zip(lite.outputs, outputs))
        if not self._failed.isdisjoint(inputs):
            return self._failed.update(outputs)
        r.node_name = lite.name
        try:
            with blamed_on(lite):
                if missing := [name for name in inputs[: 1 if lite.op == "Depend" else None] if name not in r.types]:
                    raise ValueError(f"nothing defines its input {missing[0]!r}")
                translate(r, lite.replace(inputs=inputs, outputs=outputs))
                for name, value, rounds in zip(lite.outputs, outputs, rounded):
                    if rounds and r.types[value].is_float:
                        values[name] = self._on_grid("FakeQuantize", value, name)
        except ModelError as error:
            self.faults.append(str(error))
            self._failed.update(outputs)
        else:
            # A weight that is cast to float16 is still the weight.
            if lite.op == "Cast" and inputs[0] in r.tensors and r.producers[outputs[0]].op == "Identity":
                values[lite.outputs[0]] = inputs[0]

    def _grid(self, name: str) -> tuple[float, int]:
        params = self.source.records[name]["quantParams"]
        if len(params) != 1 or not 1e-30 < params[0]["scale"] < 1e30:
            raise ModelError(f"tensor {name!r}: expected one positive quantisation scale")
        return params[0]["scale"], params[0]["zeroPoint"]

    def _on_grid(self, op: str, value: str, name: str, **attrs: Any) -> str:
        """Apply a quantisation op with the parameters of the integer tensor `name`."""
        r, (scale, zero_point), bounds = self.r, self._grid(name), np.iinfo(self.source.dtype(name))
        attrs |= {} if op == "Dequantize" else {"low": int(bounds.min), "high": int(bounds.max)}
        return r.add(op, value, r.scalar(scale), r.ints(zero_point), **attrs)

    def _output(self, name: str) -> TensorSpec:
        kind, source = self.r.types[name], self.source
        declared = source.records.get(name, {}).get("dataType", 0)
        dtype = DTYPES[declared] if declared in DTYPES and not source.training else kind.dtype
        return TensorSpec(name, kind.shape, dtype if narrow_dtype(dtype) == kind.dtype else kind.dtype)

    def _split(self, graph: Graph) -> tuple[StoredTraining, Graph]:
        """The stored step and the inference graph."""
        r = self.r
        hints = [node for node in graph.nodes if any(name in node.name for name in LOSS_NAMES)]
        losses = [name for name in dict.fromkeys(graph.outputs) if r.types[name].is_float and name in graph.producers]
        for preferred in (lambda name: r.types[name].size == 1, lambda name: graph.producers[name] in hints):
            losses = list(filter(preferred, losses)) or losses
        if len(losses) != 1:
            raise ModelError(f"it is unclear which of the training graph's outputs {list(graph.outputs)} is its loss")
        loss = losses[0]
        if r.types[loss].size != 1:
            loss = r.add("Reduce", loss, kind="mean", name=f"{LOSS_NAMES[1]}/mean")
            graph = graph.replace(nodes=tuple(r.nodes))
        graph = with_unfolded_weights(validate(graph.replace(outputs=(loss,)).pruned()), r.types)
        roles = find_loss_inputs(graph, loss, hints)
        graph = self._with_own_rates(graph, loss)
        state = (name for node in graph.nodes if node.op in SLOTS for name in node.inputs[2:])
        variables = {*graph.updates, *(name for name in state if name in graph.tensors)}
        step = graph.replace(outputs=(loss, *roles.predictions), variables=frozenset(variables))
        given = tuple(TensorSpec(name, *r.types[name]) for name in roles.predictions)
        given += tuple(spec for spec in step.inputs if spec.name in roles.labels)
        nodes = tuple(node for node in step.nodes if set(roles.predictions).isdisjoint(node.outputs))
        loss_graph = Graph(nodes, given, (loss,), step.tensors, step.variables).pruned()
        return StoredTraining(with_compiled_losses(step, r.types), roles.labels, validate(loss_graph)), inference_graph(
            step, roles, r.types
        )

    def _with_own_rates(self, graph: Graph, loss: str) -> Graph:
        """Give the optimizers a copy of a learning rate that the converter has merged with an equal constant."""
        forward = graph.ancestors([loss])
        rates = {node.inputs[2] for node in graph.nodes if node.op in SLOTS} & forward & graph.tensors.keys()
        copies = {name: self.r.fresh("learning_rate") for name in sorted(rates - graph.updates.keys())}
        nodes = tuple(
            node.replace(inputs=(*node.inputs[:2], copies[node.inputs[2]], *node.inputs[3:]))
            if node.op in SLOTS and node.inputs[2] in copies
            else node
            for node in graph.nodes
        )
        return graph.replace(
            nodes=nodes, tensors={**graph.tensors, **{new: graph.tensors[old] for old, new in copies.items()}}
        )

    def _metadata(self) -> dict[str, Any]:
        if METADATA not in self.source.tensors:
            return {}
        return json_object(np.asarray(self.source.tensors[METADATA]).tobytes(), "the model's metadata")
