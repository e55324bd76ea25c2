"""An output layer with very many classes and its cross-entropy become one kernel, which never stores the logits."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from mstrain.graph import Graph, Node
from mstrain.graph.windows import Ints
from mstrain.ops import attributes
from mstrain.ops.training.gradient_nodes import incoming_gradients
from mstrain.passes.fusion.builder import FusionBuilder, all_floats, fusion_pass
from mstrain.passes.fusion.cross_entropy import is_cross_entropy
from mstrain.passes.fusion.dequantization import absorb_dequantization
from mstrain.passes.fusion.views import number
from mstrain.passes.rewriter import Rewriter

# Below these the logits are cheap to store, and a matrix that trains is spared a second pass.
_LEAST_CLASSES, _LEAST_ROWS, _LEAST_LOGITS = 2048, 32, 1 << 20


@dataclass(frozen=True)
class _SumsOfBest:
    """A metric's sums from the best classes. Of the logits they use only the `shape`."""

    sums: Callable[..., Any]
    shape: Ints

    def __call__(self, best: Any, *labels: Any) -> Any:
        return self.sums(jnp.broadcast_to(np.float32(0), self.shape), *labels, best=best)


def join_output_layers(graph: Graph) -> Graph:
    """Loss(MatMul(x, w, b), y)  ->  OutputLoss(x, w, b, y), unless anything else needs the logits."""
    layers = {loss: layer for loss in graph.nodes if loss.op == "Loss" and (layer := _output_layer(graph, loss))}
    if not layers:
        return graph
    builder, best = Rewriter(graph), dict[str, str]()
    for node in graph.nodes:
        if layer := layers.get(node):
            logits, attrs = node.inputs[0], attributes(node)
            best[logits] = builder.fresh("best") if len(graph.readers(logits)) > 1 else ""
            inputs = (*map(layer.input, range(3)), node.input(1), node.input(2))
            options = {
                "transpose_b": attributes(layer)["transpose_b"],
                **{key: attrs[key] for key in ("ignored", "smoothing")},
            }
            builder.append(
                Node("OutputLoss", inputs, (node.output(0), node.output(1), best[logits]), options, node.name)
            )
        elif node.input(0) in best:
            function = _SumsOfBest(node.attrs["function"], graph.types[node.inputs[0]].shape)
            builder.keep(node.replace(inputs=(best[node.inputs[0]], *node.inputs[1:]), attrs={"function": function}))
        else:
            builder.keep(node)
    return builder.finish()


def _output_layer(graph: Graph, loss: Node) -> Node | None:
    """The MatMul that `loss` can take in."""
    (logits, labels), attrs = loss.inputs[:2], attributes(loss)
    layer, kind = graph.producers.get(logits), graph.types[logits]
    if not layer or layer.op != "MatMul" or logits in graph.results or not is_cross_entropy(graph, loss):
        return None
    if attrs["normalised"] or attrs["class_axis"] % kind.ndim != kind.ndim - 1 or graph.types[labels].is_float:
        return None
    classes = kind.shape[-1]
    if classes < _LEAST_CLASSES or kind.size < max(_LEAST_LOGITS, _LEAST_ROWS * classes):
        return None
    if (
        attributes(layer)["transpose_a"]
        or graph.types[layer.inputs[1]].ndim != 2
        or not all_floats(graph, *layer.inputs)
    ):
        return None
    if layer.input(2) and graph.types[layer.inputs[2]].shape != (classes,):
        return None
    others = (reader for reader in graph.readers(logits) if reader != loss)
    return layer if all(_needs_only_best(reader, loss) for reader in others) else None


def _needs_only_best(reader: Node, loss: Node) -> bool:
    is_metric = reader.op == "Apply" and reader.inputs[:2] == loss.inputs[:2]
    return is_metric and getattr(reader.attrs["function"], "needs_only_best", False)


@fusion_pass(absorb_dequantization)
def fuse_output_layers(builder: FusionBuilder, node: Node) -> bool:
    """Serve an OutputLoss, together with its gradient if the graph has that."""
    if node.op != "OutputLoss":
        return False
    (x, matrix, bias, labels, weights), attrs = map(node.input, range(5)), attributes(node)
    gradient = _gradient_of(builder.source, node)
    wrt = gradient.attrs["wrt"] if gradient else ()
    shape, stored = builder.shape(x), builder.shape(matrix)
    upright = stored if attrs["transpose_b"] else stored[::-1]
    best = node.output(2) or builder.fresh("best")
    builder.types[best] = builder.types[labels]
    found = [builder.value((shape, upright, upright[:1])[position]) for position in wrt]
    builder.call(
        "KernelOutputLoss",
        [(x, (math.prod(shape[:-1]), shape[-1])), matrix, labels, *filter(None, (bias, weights))],
        [builder.value((), node.output(0)), builder.value((), node.output(1)), best, *found],
        has_bias=bool(bias),
        finds_best=bool(node.output(2)),
        wrt=wrt,
        **attrs,
    )
    if gradient:
        slope, ending = incoming_gradients(gradient)[0], builder.replaced.setdefault(gradient, [])
        for position, name, output in zip(wrt, found, gradient.outputs):
            if position == 1 and not attrs["transpose_b"]:
                name = builder.add("Transpose", name, perm=(1, 0))
            if number(builder.source, slope) == 1:
                ending.append(Node("Reshape", (name,), (output,), {"shape": builder.shape(name)}))
            else:
                ending.append(Node("Mul", (name, slope), (output,)))
    return True


def _gradient_of(graph: Graph, loss: Node) -> Node | None:
    """Its matrix may have another name: each reader of a quantised one has its own copy."""
    for reader in graph.readers(loss.inputs[3]):
        is_gradient = reader.op == "Gradient" and reader.attrs["of"] == loss.op and reader.inputs[0] == loss.inputs[0]
        if is_gradient and max(reader.attrs["wrt"]) <= 2 and not any(incoming_gradients(reader)[1:]):
            return reader
    return None
