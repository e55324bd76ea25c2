"""The order of the passes that turn a model's graph into a step."""

from collections.abc import Callable, Mapping

import numpy as np

from mstrain import kernels
from mstrain.graph import Graph, Node, TensorSpec, TensorType
from mstrain.graph.windows import Ints, inverse
from mstrain.passes.dense import merge_dense_layers
from mstrain.passes.differentiate import differentiate
from mstrain.passes.fold_batch_norm import fold_batch_norm
from mstrain.passes.groups import merge_group_norms
from mstrain.passes.layout import to_layout
from mstrain.passes.precision import compute_in_half_precision
from mstrain.passes.rematerialize import rematerialize
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.specialize import specialize
from mstrain.passes.stable_forms import stable_forms
from mstrain.passes.training_forms import training_forms
from mstrain.session.programs.spec import TOTAL_WEIGHT, Goal, ProgramSpec, accumulator, given_gradient
from mstrain.session.step_builder import StepBuilder

Observer = Callable[[str, Graph], object]


def lower(spec: ProgramSpec, observe: Observer = lambda name, graph: None) -> Graph:
    """The graph to compile for `spec`. `observe` sees the graph after each pass."""
    is_16_bit, for_kernels = spec.precision != "float32", kernels.enabled()
    if spec.goal in (Goal.APPLY, Goal.APPLY_ACCUMULATED):
        graph = _optimizer_step(spec)
    else:
        graph, gradients = forward_and_backward(spec, observe, for_kernels=for_kernels)
        loss = graph.outputs[0]
        graph = graph if spec.goal == Goal.PREDICT else _conclude(spec, graph, gradients)
    if not for_kernels:
        return compute_in_half_precision(graph, spec.precision) if is_16_bit else graph
    from mstrain.passes.fusion import fuse, half_precision

    observe("fuse", fused := fuse(graph))
    return (
        half_precision.save_in_half_precision(fused, half_precision.activations(graph, loss), loss, spec.precision)
        if is_16_bit
        else fused
    )


def forward_and_backward(
    spec: ProgramSpec, observe: Observer = lambda name, graph: None, *, for_kernels: bool = False
) -> tuple[Graph, dict[str, str]]:
    """The specialised graph, with the gradients after the spec's outputs, and the gradient of each weight that has one.

    With `for_kernels`, the graph is meant for the CPU kernels, and may hold ops that only they have.
    """
    needs_gradients = bool(spec.trainable) and not spec.differentiated
    observe("specialize", graph := specialize(spec.graph, spec.shapes))
    if needs_gradients:
        observe("training_forms", graph := training_forms(graph, spec.moving, spec.dropping))
    observe("stable_forms", graph := stable_forms(graph))
    observe("merge_dense_layers", graph := merge_dense_layers(graph))
    observe("merge_group_norms", graph := merge_group_norms(graph))
    graph = _in_kept_layouts(graph, spec.perms, spec.trainable if spec.differentiated else ())
    observe("to_layout", graph := to_layout(graph))
    observe("fold_batch_norm", graph := fold_batch_norm(graph, spec.frozen))
    if for_kernels:
        from mstrain.passes.fusion.unfolding import unfold

        observe("unfold", graph := unfold(graph, training=needs_gradients))
    if not needs_gradients:
        return graph, dict(zip(spec.trainable, graph.outputs[len(graph.outputs) - len(spec.trainable) :]))
    count = len(graph.nodes)
    graph, gradients = differentiate(graph, graph.outputs[0], spec.trainable)
    observe("differentiate", graph)
    if spec.kept_share < 1:
        observe("rematerialize", graph := rematerialize(graph, count, spec.kept_share, barriers=not kernels.enabled()))
    return graph, gradients


def _in_kept_layouts(graph: Graph, perms: Mapping[str, Ints], with_gradients: tuple[str, ...]) -> Graph:
    """Read each variable as the store keeps it, through a Transpose that the layout pass then cancels."""
    builder = Rewriter(graph)
    views = {}
    for name in sorted(graph.variables.intersection(perms)):
        builder.store(name, graph.tensors[name].transpose(perms[name]))
        views[name] = builder.add("Transpose", name, name=name, perm=inverse(perms[name]))
    builder.keep(*(node.renamed(views) for node in graph.nodes))
    count = len(graph.outputs) - len(with_gradients)
    gradients = (
        builder.add("Transpose", gradient, perm=perms[weight]) if weight in perms else gradient
        for weight, gradient in zip(with_gradients, graph.outputs[count:])
    )
    return builder.finish(outputs=(*(views.get(name, name) for name in graph.outputs[:count]), *gradients))


def _conclude(spec: ProgramSpec, graph: Graph, gradients: dict[str, str]) -> Graph:
    step = StepBuilder(graph)
    reported, others = (
        graph.outputs[: spec.reported],
        graph.outputs[spec.reported : len(graph.outputs) - len(gradients)],
    )
    loss, weight = reported[:2]
    updates = dict(graph.updates) if spec.goal in (Goal.TRAIN, Goal.ACCUMULATE) else {}
    # The log of a batch's weight is finite unless all its examples are weightless, which leaves nothing to learn.
    variances = [node.output(2) for node in graph.nodes if node.op == "BatchNormTraining" and node.output(2)]
    accepted = step.add("AllFinite", loss, step.add("Log", weight), *gradients.values(), *variances)
    if spec.goal == Goal.GRADIENTS:
        others += tuple(gradients.get(name) or step.constant(0.0) for name in spec.trainable)
    elif spec.goal == Goal.ACCUMULATE:
        for name, gradient in gradients.items():
            total = step.variable(accumulator(name), step.types[gradient])
            updates[total] = step.add("Add", total, step.add("Mul", gradient, weight))
    elif spec.optimizer:
        updates |= spec.optimizer.update(step, gradients, spec.perms)
    return step.finish_step((step.add("Report", accepted, *reported), *others), step.committed(accepted, updates))


def _optimizer_step(spec: ProgramSpec) -> Graph:
    """`spec.graph` only names the weights; `spec.shapes` are theirs, as kept."""
    kinds = {name: TensorType(shape, np.dtype(np.float32)) for name, shape in zip(spec.trainable, spec.shapes)}
    given = {given_gradient(name): kind for name, kind in kinds.items()}
    if spec.goal == Goal.APPLY_ACCUMULATED:
        given = {TOTAL_WEIGHT: TensorType((), np.dtype(np.float32))}
    step = StepBuilder(Graph((), tuple(TensorSpec(name, *kind) for name, kind in given.items()), (), types=given))
    gradients, cleared = {}, {}
    for name, kind in kinds.items():
        step.variable(name, kind)
        gradients[name] = given_gradient(name)
        if spec.goal == Goal.APPLY_ACCUMULATED:
            total = step.variable(accumulator(name), kind)
            step.append(Node("Div", (total, TOTAL_WEIGHT), (gradients[name],)))
            cleared[total] = step.add("Expand", step.add("CastLike", step.constant(0.0), total), shape=kind.shape)
    accepted = step.add("AllFinite", *gradients.values())
    updates = spec.optimizer.update(step, gradients, spec.perms) if spec.optimizer else {}
    return step.finish_step((step.add("Report", accepted),), step.committed(accepted, updates) | cleared)
