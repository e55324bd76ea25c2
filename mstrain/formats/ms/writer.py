"""Writing a `.ms` file."""

import json
from collections.abc import Iterator, Sequence

import numpy as np

from mstrain import files
from mstrain.errors import ModelError, refuse
from mstrain.formats.model_file import ModelFile
from mstrain.formats.ms import arrangement, finishing, wire
from mstrain.formats.ms.assembly import Assembler
from mstrain.formats.ms.examples import Shapes, examples_for
from mstrain.formats.ms.lowerings import lower
from mstrain.formats.ms.reader import METADATA, MINDSPORE
from mstrain.formats.ms.wire import Record
from mstrain.formats.ms.writing import Unwritable, Writing
from mstrain.graph import RANDOM_KEY, Graph, Quantized, Ref, TensorSpec, limits, narrow_dtype
from mstrain.ops.optimizers import SLOTS
from mstrain.passes.rebatch import rebatch
from mstrain.passes.specialize import specialize

_BYTES_PER_RECORD = 256


def write(model: ModelFile, path: files.PathLike) -> list[str]:
    """Write the model's training step if it has one, and otherwise its inference graph.

    Tensors that are `Quantized` or float16 are stored so.

    Returns:
        A note for each way in which the file's inputs and outputs differ from the model's.

    Raises:
        ModelError: Naming every node that Lite cannot express. No file is written.
    """
    graph = model.training.step if model.training else model.graph
    halves = {name for name, tensor in graph.tensors.items() if tensor.dtype == np.float16}
    packed = halves | {name for name, tensor in graph.tensors.items() if isinstance(tensor, Quantized)}
    weights = (graph.variables | model.graph.variables | packed) & graph.tensors.keys()
    widened = {name: np.asarray(graph.tensors[name], np.float32) for name in halves}
    graph = graph.replace(tensors={**graph.tensors, **widened}, variables=frozenset(weights), types={}).pruned()
    notes = list(_type_notes("input", graph.inputs, [narrow_dtype(spec.dtype) for spec in graph.inputs]))
    graph = graph.replace(inputs=tuple(spec._replace(dtype=narrow_dtype(spec.dtype)) for spec in graph.inputs))
    images = [name for name in arrangement.channels_first_inputs(model.graph) if name in graph.input_names]
    notes += [f"input {name!r} is NHWC in the file: transpose images with {arrangement.TO_NHWC}" for name in images]
    unread = {METADATA: np.frombuffer(json.dumps(dict(model.metadata)).encode(), np.uint8)} if model.metadata else {}
    failures = []
    for candidate, note in _candidates(graph):
        try:
            lowered = _Lowered(candidate, graph.inputs, images, halves)
        except ModelError as error:
            failures.append(error)
            continue
        files.write_bytes(path, _encoded(lowered.assembler().model(unread)))
        notes += _type_notes("output", () if model.training else model.outputs, lowered.output_dtypes)
        reason = f"{note}: {str(failures[-1]).splitlines()[-1].strip()}" if note and failures else note
        return [*notes, *[reason] * bool(reason)]
    raise failures[-1]


def _type_notes(side: str, specs: Sequence[TensorSpec], written: Sequence[np.dtype]) -> Iterator[str]:
    for spec, dtype in zip(specs, written):
        if dtype != spec.dtype:
            yield f"{side} {spec.name!r} is {dtype} in the file, not {spec.dtype}"


def _candidates(graph: Graph) -> Iterator[tuple[Graph, str]]:
    """The graph for any batch size if that is possible, and then for one size, with a note that says so."""
    if graph.updates:
        yield graph, ""
        return
    batches = [spec.shape[0] for spec in graph.inputs if spec.shape]
    dynamic = not all(isinstance(size, int) for size in batches)
    if dynamic:
        yield graph, ""
    try:
        general = rebatch(graph).graph
    except ModelError:
        pass  # The model itself takes only its own batch size.
    else:
        yield general, ""
    inputs = tuple(
        spec._replace(shape=(1, *spec.shape[1:])) if spec.shape and not isinstance(spec.shape[0], int) else spec
        for spec in graph.inputs
    )
    yield graph.replace(inputs=inputs), "the file takes one example at a time" if dynamic else ""


def _encoded(model: Record) -> memoryview:
    size = sum(
        len(tensor.get("data", ())) + 64 * len(tensor.get("quantParams") or ()) for tensor in model["allTensors"]
    )
    size += _BYTES_PER_RECORD * 2 * (len(model["allTensors"]) + len(model["nodes"]))
    if size >= limits.FILE_BYTES:
        raise ModelError(f"the model needs {size} bytes, and a .ms file holds at most {limits.FILE_BYTES}")
    return wire.encode(model | {"fmkType": MINDSPORE}, size)


class _Lowered:
    """A graph as Lite's nodes.

    Args:
        declared: The inputs as the model declares them. `graph` may take more sizes.
        images: The inputs to take channels-last.
        halves: The weights to store as float16.
    """

    def __init__(self, graph: Graph, declared: Sequence[TensorSpec], images: Sequence[str], halves: set[str]) -> None:
        inputs = tuple(
            spec._replace(
                shape=tuple(size if isinstance(size, int) else other for size, other in zip(spec.shape, given.shape))
            )
            for spec, given in zip(graph.inputs, declared)
        )
        self.inputs = arrangement.with_nhwc_inputs(Graph((), inputs, ()), images).inputs
        self.halves = halves
        from_lite = arrangement.is_in_lite_layouts(graph) and not images
        graph = arrangement.with_nhwc_inputs(graph, images)
        examples: list[Shapes] = examples_for(graph)
        if not from_lite:
            if graph.updates:
                graph = arrangement.with_lite_filters(specialize(graph, examples[0]))
            graph = arrangement.arranged(graph, examples, graph.variables - halves)
        self.is_static = all(isinstance(size, int) for spec in inputs for size in spec.shape)
        if self.is_static and len(examples) > 1:
            examples = [[tuple(map(int, filter(None, spec.shape))) for spec in self.inputs], *examples]
        self.w = w = Writing(graph, examples, lower)
        refuse("the model cannot be written as .ms", self._faults(graph))
        self.graph = self._step(graph) if w.training else self._named(self._outputs(graph))

    def _faults(self, graph: Graph) -> Iterator[str]:
        w = self.w
        for node in graph.nodes:
            w.node_name = node.name or node.output(0)
            try:
                w.append(node)
            except Unwritable as error:
                yield f"{node}: {error}"

    def _outputs(self, graph: Graph) -> Graph:
        """The lowered graph, in which each output has a node of its own after the last branch or loop."""
        w = self.w
        last = max((position for position, node in enumerate(w.nodes) if node.subgraphs), default=-1)
        unclaimed = {name for node in w.nodes[last + 1 :] for name in node.outputs}
        outputs = []
        for name in graph.outputs:
            value, w.node_name = w.same.get(name, name), name
            if value not in unclaimed or (value != name and value in graph.outputs):
                source, value = value, w.like(value)
                if w.rank(source):
                    w.emit("Reshape", [source, w.ints(Ref(w("Shape", source)))], [value])
                else:
                    w.emit("Squeeze", [w.reshape(source, (1,))], [value], axis=(0,))
            unclaimed.discard(value)
            outputs.append(value)
        lowered = finishing.fused(w, Graph(tuple(w.nodes), self.inputs, tuple(outputs), w.tensors).pruned())
        return finishing.guarded(w, finishing.labelled(w, lowered)).replace(tensors=w.tensors).pruned()

    def _step(self, graph: Graph) -> Graph:
        w = self.w
        for variable, value in graph.updates.items():
            value, w.node_name = w.same.get(value, value), variable
            if w.in_place.get(value, value) != variable:
                w.emit("Assign", [variable, value], [w.spare()])
        loss, *predictions = (w.same.get(name, name) for name in graph.outputs)
        writers = (node for node in w.nodes if node.op in ("Assign", "ApplyMomentum", *SLOTS))
        inputs = tuple(spec for spec in self.inputs if spec.name != RANDOM_KEY)
        step = Graph(tuple(w.nodes), inputs, (loss, *(node.outputs[0] for node in writers)), w.tensors).pruned()
        early = (
            f"{node}: it reads {name!r} after its update"
            for node in step.nodes
            for name in node.inputs
            if name in w.in_place
        )
        refuse("the training step cannot be written as .ms", early)
        step = finishing.guarded(w, finishing.labelled(w, step)).replace(tensors=w.tensors).pruned()
        return self._named(finishing.with_role_names(step, predictions, loss).replace(outputs=(loss,)))

    def _named(self, graph: Graph) -> Graph:
        """Give values and weights their source's names back, wherever those are free."""
        w, source = self.w, self.w.source
        taken = {*graph.producers, *graph.tensors, *graph.input_names}
        claims = [(value, name) for value, name in zip(graph.outputs, source.outputs) if name not in graph.input_names]
        names = {name: w.fresh(name) for value, name in claims if value != name and name in taken}
        names |= {value: name for value, name in claims if name not in source.outputs[: graph.outputs.index(value)]}
        taken.update(names.values())
        aliases = [
            (value, name) for name, value in w.same.items() if name in source.producers and value not in source.types
        ]
        aliases = [pair for pair in aliases if pair[0] in graph.producers and pair[0] not in source.producers] + [
            (w.same.get(name, name), name) for name in source.outputs[1:] if w.training
        ]
        for value, name in (*aliases, *w.origins.items()):
            if name not in taken and value not in names and value in taken and value not in graph.input_names:
                names[value] = name
                taken.add(name)
        self._sources = {new: old for old, new in names.items()}
        tensors = {
            name: np.asarray(tensor, np.float16) if w.origins.get(name) in self.halves else tensor
            for name, tensor in graph.tensors.items()
        }
        return graph.replace(tensors=tensors).renamed_throughout(names)

    @property
    def output_dtypes(self) -> list[np.dtype]:
        return [self.w.dtype(self._sources.get(name, name)) for name in self.graph.outputs]

    def assembler(self) -> Assembler:
        declared = {spec.name: spec for spec in self.inputs}

        def describe(name: str) -> TensorSpec:
            value = self._sources.get(name, name)
            shape = self.w.types[value].shape if self.is_static else self.w.shape(value)
            return declared.get(name) or TensorSpec(name, shape, self.w.dtype(value))

        return Assembler(self.graph, describe, self.w.channels_first)
