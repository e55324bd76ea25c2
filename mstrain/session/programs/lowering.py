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
from mstrain.passes.precision import compute_in_halves
from mstrain.passes.rematerialize import rematerialize
from mstrain.passes.rewriter import Rewriter
from mstrain.passes.specialize import specialize
from mstrain.passes.stable_forms import stable_forms
from mstrain.passes.training_forms import training_forms
from mstrain.session.programs.recipe import TOTAL_WEIGHT, Goal, Recipe, accumulator, given_gradient
from mstrain.session.step_builder import StepBuilder

Observer = Callable[[str, Graph], object]


def lower(recipe: Recipe, observe: Observer = lambda name, graph: None) -> Graph:
    """The graph to compile for `recipe`. `observe` sees the graph after each pass."""
    halved, served = recipe.precision != "float32", kernels.enabled()
    if recipe.goal in (Goal.APPLY, Goal.APPLY_ACCUMULATED):
        graph = _optimizer_step(recipe)
    else:
        graph, gradients = forward_and_backward(recipe, observe, served=served)
        loss = graph.outputs[0]
        graph = graph if recipe.goal == Goal.PREDICT else _conclude(recipe, graph, gradients)
    if not served:
        return compute_in_halves(graph, recipe.precision) if halved else graph
    from mstrain.passes.fusion import fuse, halves

    observe("fuse", fused := fuse(graph))
    return halves.save_in_halves(fused, halves.activations(graph, loss), loss, recipe.precision) if halved else fused


def forward_and_backward(
    recipe: Recipe, observe: Observer = lambda name, graph: None, *, served: bool = False
) -> tuple[Graph, dict[str, str]]:
    """The specialised graph, with the gradients after the recipe's outputs, and the gradient of each weight that has one.

    With `served`, the graph is meant for the CPU kernels, and may hold ops that only they have.
    """
    needs_gradients = bool(recipe.trainable) and not recipe.differentiated
    observe("specialize", graph := specialize(recipe.graph, recipe.shapes))
    if needs_gradients:
        observe("training_forms", graph := training_forms(graph, recipe.moving, recipe.dropping))
    observe("stable_forms", graph := stable_forms(graph))
    observe("merge_dense_layers", graph := merge_dense_layers(graph))
    observe("merge_group_norms", graph := merge_group_norms(graph))
    graph = _in_kept_layouts(graph, recipe.perms, recipe.trainable if recipe.differentiated else ())
    observe("to_layout", graph := to_layout(graph))
    observe("fold_batch_norm", graph := fold_batch_norm(graph, recipe.frozen))
    if served:
        from mstrain.passes.fusion.unfolding import unfold

        observe("unfold", graph := unfold(graph, training=needs_gradients))
    if not needs_gradients:
        return graph, dict(zip(recipe.trainable, graph.outputs[len(graph.outputs) - len(recipe.trainable) :]))
    count = len(graph.nodes)
    graph, gradients = differentiate(graph, graph.outputs[0], recipe.trainable)
    observe("differentiate", graph)
    if recipe.kept_share < 1:
        observe(
            "rematerialize", graph := rematerialize(graph, count, recipe.kept_share, barriers=not kernels.enabled())
        )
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


def _conclude(recipe: Recipe, graph: Graph, gradients: dict[str, str]) -> Graph:
    step = StepBuilder(graph)
    reported, others = (
        graph.outputs[: recipe.reported],
        graph.outputs[recipe.reported : len(graph.outputs) - len(gradients)],
    )
    loss, weight = reported[:2]
    updates = dict(graph.updates) if recipe.goal in (Goal.TRAIN, Goal.ACCUMULATE) else {}
    # The log of a batch's weight is finite unless all its examples are weightless, which leaves nothing to learn.
    variances = [node.output(2) for node in graph.nodes if node.op == "BatchNormTraining" and node.output(2)]
    accepted = step.add("AllFinite", loss, step.add("Log", weight), *gradients.values(), *variances)
    if recipe.goal == Goal.GRADIENTS:
        others += tuple(gradients.get(name) or step.constant(0.0) for name in recipe.trainable)
    elif recipe.goal == Goal.ACCUMULATE:
        for name, gradient in gradients.items():
            total = step.variable(accumulator(name), step.types[gradient])
            updates[total] = step.add("Add", total, step.add("Mul", gradient, weight))
    elif recipe.optimizer:
        updates |= recipe.optimizer.update(step, gradients, recipe.perms)
    return step.finish_step((step.add("Report", accepted, *reported), *others), step.committed(accepted, updates))


def _optimizer_step(recipe: Recipe) -> Graph:
    """`recipe.graph` only names the weights; `recipe.shapes` are theirs, as kept."""
    kinds = {name: TensorType(shape, np.dtype(np.float32)) for name, shape in zip(recipe.trainable, recipe.shapes)}
    given = {given_gradient(name): kind for name, kind in kinds.items()}
    if recipe.goal == Goal.APPLY_ACCUMULATED:
        given = {TOTAL_WEIGHT: TensorType((), np.dtype(np.float32))}
    step = StepBuilder(Graph((), tuple(TensorSpec(name, *kind) for name, kind in given.items()), (), types=given))
    gradients, cleared = {}, {}
    for name, kind in kinds.items():
        step.variable(name, kind)
        gradients[name] = given_gradient(name)
        if recipe.goal == Goal.APPLY_ACCUMULATED:
            total = step.variable(accumulator(name), kind)
            step.append(Node("Div", (total, TOTAL_WEIGHT), (gradients[name],)))
            cleared[total] = step.add("Expand", step.add("CastLike", step.constant(0.0), total), shape=kind.shape)
    accepted = step.add("AllFinite", *gradients.values())
    updates = recipe.optimizer.update(step, gradients, recipe.perms) if recipe.optimizer else {}
    return step.finish_step((step.add("Report", accepted),), step.committed(accepted, updates) | cleared)
