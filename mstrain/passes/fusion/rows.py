"""LayerNorm, embeddings, dropout and the cross-entropy become kernels."""

import math
from typing import Any

import numpy as np

import mstrain.ops.served.rows
import mstrain.ops.served.updates  # noqa: F401 - registers the ops
from mstrain.graph import Graph, Node, Quantized
from mstrain.graph.enums import Reduction
from mstrain.kernels.steps import STORE
from mstrain.ops import attributes
from mstrain.ops.losses import IGNORED_LABEL
from mstrain.passes.fusion.lowering import Attrs, rule
from mstrain.passes.fusion.plan import Plan
from mstrain.passes.fusion.views import number


def _as_rows(plan: Plan, x: str, axis: int, vectors: tuple[str, ...]) -> tuple[int, int] | None:
    """`x` as [rows, channels], where the channels start at `axis`, if each of `vectors` has one float for each."""
    shape = plan.shape(x)
    channels = math.prod(shape[axis:])
    fits = all(
        plan.types[name].size == math.prod(plan.shape(name)[-len(shape[axis:]) :]) == channels
        for name in vectors
        if name
    )
    return (math.prod(shape[:axis]), channels) if shape and fits else None


@rule("LayerNorm")
def _layer_norm(plan: Plan, node: Node, attrs: Attrs) -> bool:
    x, scale, offset = map(node.input, range(3))
    if not (shape := _as_rows(plan, x, attrs["axis"], (scale, offset))):
        return False
    scale = scale or plan.writer.constant(np.ones(shape[1], np.float32))
    offset = offset or plan.writer.constant(np.zeros(shape[1], np.float32))
    outputs = [
        *(plan.value(shape[:1], node.output(position)) for position in (1, 2)),
        plan.value(shape, node.output(0)),
    ]
    plan.call("ServedLayerNorm", [(x, shape), scale, offset], outputs, STORE, shape[1], epsilon=attrs["epsilon"])
    return True


@rule("LayerNormGrad")
def _layer_norm_grad(plan: Plan, node: Node, attrs: Attrs) -> bool:
    dy, x, scale, mean, var = node.inputs
    shape = _as_rows(plan, x, attrs["axis"], (scale,))
    if not shape or plan.shape(scale) != plan.shape(x)[attrs["axis"] :] or plan.shape(dy) != plan.shape(x):
        return False
    if any(plan.types[name].size != shape[0] for name in (mean, var)):
        return False
    outputs = [
        *(plan.value(shape[1:], node.output(position)) for position in (1, 2)),
        plan.value(shape, node.output(0)),
    ]
    operands: list = [(dy, shape), (x, shape), scale, mean, var]
    plan.call("ServedLayerNormGrads", operands, outputs, STORE, shape[1], epsilon=attrs["epsilon"])
    return True


def _has_rows_by_id(graph: Graph, node: Node) -> bool:
    """Whether a Gather or a SegmentSum has floats and int32 ids, and is not empty."""
    if isinstance(graph.tensors.get(node.inputs[0]), Quantized):  # XLA expands only the rows that it picks
        return False
    rows, ids, result = (graph.types[name] for name in (*node.inputs, *node.outputs))
    return rows.dtype == np.float32 and ids.dtype == np.int32 and bool(rows.size and ids.size and result.size)


def serve_embeddings(graph: Graph) -> Graph:
    """Serve each Gather of rows that is no view, and each SegmentSum."""
    plan = Plan(graph)
    for node in graph.nodes:
        if node.op == "SegmentSum" and _has_rows_by_id(graph, node):
            plan.call("ServedSegmentSum", node.inputs, node.outputs, count=node.attrs["count"])
        elif (
            node.op == "Gather"
            and _has_rows_by_id(graph, node)
            and plan.shape(node.inputs[1])
            and not attributes(node)["axis"]
        ):
            plan.call("ServedLookUp", node.inputs, node.outputs)
        else:
            plan.keep(node)
    return plan.finish()


def serve_dropout(graph: Graph) -> Graph:
    """Draw each mask in a kernel, from seeds that XLA makes before any kernel runs. The product becomes a formula."""
    plan = Plan(graph)
    for node in graph.nodes:
        if node.op != "DropoutTraining" or (x := graph.types[node.inputs[0]]).dtype != np.float32 or not x.size:
            plan.keep(node)
            continue
        seeds = Node(
            "ServedDropoutSeeds", node.inputs[1:], (plan.writer.fresh("seeds"),), {"stream": node.attrs["stream"]}
        )
        (plan.types[seeds.outputs[0]],), mask = plan.writer.infer(seeds), plan.value(x.shape, node.output(1))
        plan.keep(seeds)
        plan.call(
            "ServedDropoutMask", seeds.outputs, [mask], shape=x.shape, threshold=round(node.attrs["rate"] * 2**24)
        )
        plan.keep(Node("DropoutGrad", (node.inputs[0], mask), node.outputs[:1], {"rate": node.attrs["rate"]}))
    return plan.finish()


def serve_cross_entropy(graph: Graph) -> Graph:
    """Serve the cross-entropy over the last axis, together with its gradient if the graph has that."""
    plan, absorbed = Plan(graph), set[Node]()
    for node in graph.nodes:
        if node.op == "Loss" and _is_cross_entropy(graph, node):
            absorbed.update(_serve_loss(plan, node))
        elif node.op == "SoftmaxCrossEntropy" and _has_float_targets(graph, node):
            _spell_stored_loss(plan, node)
        elif node not in absorbed:
            plan.keep(node)
    return plan.finish()


def _has_float_targets(graph: Graph, node: Node) -> bool:
    logits, targets = (graph.types[name] for name in node.inputs)
    return logits == targets and logits.dtype == np.float32 and bool(logits.ndim and logits.size)


def _spell_stored_loss(plan: Plan, node: Node) -> None:
    """A stored step's loss and gradient as nodes that become formulas."""
    (logits, targets), zero = node.inputs, plan.writer.constant(np.float32(0))

    def add(op: str, *inputs: str, output: str = "", **attrs: Any) -> str:
        part = Node(op, inputs, (output or plan.writer.fresh(op),), attrs)
        (plan.types[part.outputs[0]],) = plan.writer.infer(part)
        plan.keep(part)
        return part.outputs[0]

    logarithms = add("LogSoftmax", logits)
    products = add("Mul", targets, add("Where", add("Equal", targets, zero), zero, logarithms))
    add("Reduce", add("Neg", products), output=node.output(0), kind=Reduction.SUM, axes=(-1,), keepdims=True)
    add("Sub", add("Softmax", logits), targets, output=node.output(1))


def _is_cross_entropy(graph: Graph, node: Node) -> bool:
    attrs, (logits, labels) = attributes(node), (graph.types[name] for name in node.inputs[:2])
    if attrs["kind"] != "cross_entropy" or logits.dtype != np.float32 or not logits.size:
        return False
    weights = graph.types[node.inputs[2]] if node.input(2) else None
    return (
        attrs["class_axis"] in (-1, logits.ndim - 1)
        and labels in ((logits.shape, np.float32), (logits.shape[:-1], np.int32))
        and (not weights or weights == (logits.shape[:-1][: weights.ndim], np.float32))
    )


def _serve_loss(plan: Plan, node: Node) -> list[Node]:
    """Append the call, and return the gradient node that it stands for too, if any."""
    graph, logits, arity = plan.graph, node.inputs[0], len(node.inputs)
    gradients = [
        reader
        for reader in graph.readers(logits)
        if reader.op == "Gradient"
        and (reader.attrs["of"], reader.attrs["wrt"], dict(reader.attrs["attrs"])) == ("Loss", (0,), node.attrs)
        and reader.inputs[: reader.attrs["arity"]] == node.inputs
        and not any(reader.inputs[arity + 1 :])
        and number(graph, reader.inputs[arity]) is not None
        and graph.nodes.index(reader) > graph.nodes.index(node)
    ][:1]
    classes = plan.shape(logits)[-1]
    operands: list = [(logits, (plan.types[logits].size // classes, classes)), *filter(None, node.inputs[1:])]
    outputs = [
        plan.value((), node.output(0)),
        plan.value((), node.output(1)),
        *(reader.outputs[0] for reader in gradients),
    ]
    slope = number(graph, gradients[0].inputs[arity]) if gradients else None
    plan.call("ServedCrossEntropy", operands, outputs, ignored=IGNORED_LABEL, slope=slope)
    return gradients
