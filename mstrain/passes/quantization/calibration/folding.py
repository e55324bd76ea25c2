"""Bringing a float graph into the fewest ops that all integer runtimes have."""

from collections.abc import Mapping, Sequence

import numpy as np

from mstrain.graph import Builder, Graph, Node, Quantized, substituted
from mstrain.graph.enums import Activation, Layout
from mstrain.ops import OPS, attributes
from mstrain.ops.evaluate import run
from mstrain.ops.registry import value_inputs
from mstrain.passes.analysis.sizes import infer_sizes
from mstrain.passes.dense import merge_dense_layers
from mstrain.passes.own_pads import with_own_pads
from mstrain.passes.quantization.calibration.layers import IMAGE_RANK, OwnLayer, channelwise, is_own, layer_of
from mstrain.passes.quantization.grids import has_fixed_grids, origin

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "BiasAdd", "BatchNorm", "PRelu", "Concat")


def folded(graph: Graph) -> tuple[Graph, dict[str, str]]:
    """The same function, with all that scales or shifts the channels of a layer folded into it.

        HardSigmoid(BatchNorm(Conv(x, Transpose(w))))  ->  Clip(Conv(x, w', b'), 0, 1)

    Weights keep their names where they can, and the result has no variables.

    Returns:
        The graph, and for each new tensor the old one that it stands for.
    """
    sources: dict[str, str] = {}
    graph = _in_floats(graph.replace(variables=frozenset(), types={}))
    graph = merge_dense_layers(graph, keep_dropout=True)
    graph = _with_stored_operands(graph, sources)
    graph = substituted(graph, _spelt_activation)
    # No grid holds the -inf that a pool's input is padded with.
    graph = substituted(graph, lambda _, node: with_own_pads(graph, node) if node.op == "MaxPool" else None).pruned()
    return _LayerFolder(graph, sources).graph(), sources


def _in_floats(graph: Graph) -> Graph:
    """Undo the quantisation of weights alone, and that of activations at run time. Fixed grids stay, with their weights."""
    if has_fixed_grids(graph):
        return graph

    def unrounded(builder: Builder, node: Node) -> Sequence[str] | None:
        scale = graph.producers.get(node.input(1)) if node.op == "FakeQuantize" else None
        return node.inputs[:1] if scale and scale.op == "DynamicRange" else None

    tensors = {name: np.asarray(x) if isinstance(x, Quantized) else x for name, x in graph.tensors.items()}
    return substituted(graph.replace(tensors=tensors), unrounded).pruned()


def _with_stored_operands(graph: Graph, sources: dict[str, str]) -> Graph:
    """Compute the operands of layers and of arithmetic that follow from stored floats alone."""
    drawn = (name for node in graph.nodes if OPS[node.op].stochastic or node.subgraphs for name in node.outputs)
    quantized = (name for name, tensor in graph.tensors.items() if isinstance(tensor, Quantized))
    varying = graph.descendants((*graph.input_names, *filter(None, drawn), *quantized))
    readers = (node for node in graph.nodes if OPS[node.op].is_affine or node.op in _ARITHMETIC)
    operands = {name for node in readers if node.output(0) in varying for name in value_inputs(node)}
    names = sorted(name for name in operands - varying - graph.results if name in graph.producers)
    if not names:
        return graph
    values = run(graph.cut(names), {})
    # Other results of a node may still be computed.
    builder = Builder.rewriting(graph)
    stored = {name: builder.constant(np.asarray(values[name]), origin(graph, name)) for name in names}
    nodes = (node.renamed(stored).replace(outputs=node.outputs) for node in graph.nodes)
    result = graph.replace(nodes=tuple(nodes), tensors=builder.tensors).pruned()
    renames: dict[str, str] = {}
    for name, new in stored.items():
        ingredients = sorted(graph.ancestors([name]).intersection(graph.tensors))
        old = max(ingredients, key=lambda each: graph.tensors[each].size, default="")
        if old and old not in result.tensors and old not in renames.values():
            renames[new] = old
        elif old:
            sources[new] = old
    return result.renamed(renames)


def _spelt_activation(builder: Builder, node: Node) -> Node | None:
    """Spell those that runtimes build of several kernels, so that the values in between get grids."""
    kind, x = node.attrs["kind"] if node.op == "Activation" else None, node.input(0)
    if kind == Activation.SWISH:
        gate = builder.add("Activation", x, name=node.name, kind=Activation.SIGMOID)
        return Node("Mul", (x, gate), node.outputs, name=node.name)
    if kind != Activation.HARD_SIGMOID:
        return None
    attrs = attributes(node)
    slope, offset, low, high = (builder.constant(np.float32(each)) for each in (attrs["alpha"], attrs["beta"], 0, 1))
    line = builder.add("Add", builder.add("Mul", x, slope, name=node.name), offset, name=node.name)
    return Node("Clip", (line, low, high), node.outputs, name=node.name)


class _LayerFolder:
    """Folds each node that is `x * gain + shift`, with stored numbers, into the layer that gives `x`."""

    def __init__(self, source: Graph, sources: dict[str, str]) -> None:
        self._source, self._sources, self._builder = source, sources, Builder.rewriting(source)
        self._sizes = infer_sizes(source)
        self._layers: dict[str, OwnLayer] = {}
        self._replaced: set[Node] = set()

    def graph(self) -> Graph:
        for node in self._source.nodes:
            if not self._fold(node) and not self._spell(node):
                self._append(node, layer_of(self._source, node))
        nodes = tuple(node for node in self._builder.nodes if node not in self._replaced)
        return self._source.replace(nodes=nodes, tensors=self._builder.tensors).pruned()

    def _append(self, node: Node, layer: OwnLayer | None) -> None:
        self._builder.append(node)
        if layer:
            self._layers[node.outputs[0]] = layer._replace(node=node)

    def _line(self, node: Node) -> tuple[str, np.ndarray, np.ndarray] | None:
        """The operand, the gain and the shift of such a node, in shapes that broadcast."""
        stored: Mapping[str, np.ndarray] = {
            name: tensor.astype(np.float64)
            for name in node.inputs
            if isinstance(tensor := self._source.tensors.get(name), np.ndarray) and tensor.dtype.kind == "f"
        }
        computed = [name for name in node.inputs if name and name not in stored]
        if len(computed) != 1 or not stored or not all(np.isfinite(each).all() for each in stored.values()):
            return None
        x, values, one, zero = computed[0], next(iter(stored.values())), np.ones(()), np.zeros(())
        if node.op in ("Add", "Mul"):
            return (x, one, values) if node.op == "Add" else (x, values, zero)
        if node.op == "Sub":
            return (x, one, -values) if x == node.inputs[0] else (x, -one, values)
        if x != node.inputs[0] or self._sizes[x].dims is None:
            return None
        if node.op == "Div" and values.all():
            return x, 1 / values, zero
        if node.op not in ("BiasAdd", "BatchNorm") or any(each.ndim != 1 for each in stored.values()):
            return None
        gain, shift = one, values
        if node.op == "BatchNorm":
            scale, offset, mean, var = (stored.get(name, x) for name, x in zip(node.inputs[1:], (one, zero, zero, one)))
            gain = scale / np.sqrt(var + node.attrs["epsilon"])
            shift = offset - mean * gain
        is_last = attributes(node)["layout"] == Layout.CHANNELS_LAST
        shape = (-1, *(1,) * (0 if is_last else self._sizes[x].ndim - 2))
        return x, gain.reshape(shape), shift.reshape(shape)

    def _fold(self, node: Node) -> bool:
        line = self._line(node) if node.op in _ARITHMETIC else None
        if not line or not (layer := self._layers.get(line[0])) or not self._source.sole_reader(line[0]):
            return False
        x, gain, shift = line
        shape = np.broadcast_shapes(gain.shape, shift.shape)
        sizes = {axis - len(shape): size for axis, size in enumerate(shape) if size != 1}
        if sizes not in ({}, {layer.channel_axis: layer.channels}) or len(shape) > len(self._sizes[x].dims or [1]):
            return False
        self._replaced.add(layer.node)
        self._absorb(layer, node, gain, shift)
        return True

    def _absorb(self, layer: OwnLayer, node: Node, gain: np.ndarray, shift: np.ndarray) -> None:
        """Append `layer` again, with the result of `node`."""
        builder, bias = self._builder, layer.bias
        gain, shift = (np.broadcast_to(each.reshape(-1), layer.channels) for each in (gain, shift))
        builder.tensors.update(layer.scaled(builder.tensors, gain))
        if bias:
            builder.store(bias, builder.tensors[bias] + shift)
        elif node.op not in ("Mul", "Div"):
            bias = node.input(2 if node.op == "BatchNorm" else int(node.inputs[0] not in self._source.tensors))
            if not is_own(self._source, node, bias) or self._source.tensors[bias].size != layer.channels:
                bias = builder.fresh(f"{layer.weight}/bias")
                self._sources[bias] = layer.weight
            builder.store(bias, shift)
        inputs = (*layer.node.inputs[:2], *filter(None, [bias]))
        self._append(layer.node.replace(inputs=inputs, outputs=node.outputs[:1]), layer)

    def _spell(self, node: Node) -> bool:
        """Make a BatchNorm of images a depthwise Conv, any other a Mul and an Add, and a Div a Mul."""
        line = self._line(node) if node.op in ("BatchNorm", "Div") else None
        if not line:
            return False
        builder, (x, gain, shift) = self._builder, line

        def store(values: np.ndarray, source: str) -> str:
            name = source if is_own(self._source, node, source) else builder.fresh(source or node.outputs[0])
            if source and name != source:
                self._sources[name] = source
            return builder.store(name, values)

        if node.op == "Div":
            builder.add("Mul", x, store(gain, node.inputs[1]), output=node.outputs[0], name=node.name)
        elif self._sizes[x].ndim == IMAGE_RANK:
            ones = store(np.ones((gain.size, 1, 1, 1)), node.inputs[1])
            layer = channelwise(x, ones, gain.size, attributes(node)["layout"], node.outputs[0], node.name)
            self._absorb(layer, node, gain, shift)
        else:
            scaled = builder.add("Mul", x, store(gain, node.inputs[1]), name=node.name)
            builder.add("Add", scaled, store(shift, node.inputs[2]), output=node.outputs[0], name=node.name)
        return True
