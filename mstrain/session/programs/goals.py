"""The nodes that end a step: the check for non-finite values, the variables' updates, and the report."""

from collections.abc import Mapping

import numpy as np

from mstrain.graph import Graph, Node, TensorSpec, TensorType
from mstrain.session.programs.spec import TOTAL_WEIGHT, Goal, ProgramSpec, accumulator, given_gradient
from mstrain.session.step_builder import StepBuilder


def finish_step(graph: Graph, spec: ProgramSpec, gradients: Mapping[str, str]) -> Graph:
    """Make a step of a graph whose outputs end in `gradients`, which are by weight."""
    builder = StepBuilder(graph)
    reported = graph.outputs[: spec.reported]
    others = graph.outputs[spec.reported : len(graph.outputs) - len(gradients)]
    loss, weight = reported[:2]
    updates = dict(graph.updates) if spec.goal in (Goal.TRAIN, Goal.ACCUMULATE) else {}
    variances = [node.output(2) for node in graph.nodes if node.op == "BatchNormTraining" and node.output(2)]
    # The log of a batch's weight is finite unless all its examples have weight 0, which leaves nothing to learn.
    accepted = builder.add("AllFinite", loss, builder.add("Log", weight), *gradients.values(), *variances)
    if spec.goal == Goal.GRADIENTS:
        others += tuple(gradients.get(name) or builder.constant(0.0) for name in spec.trainable)
    elif spec.goal == Goal.ACCUMULATE:
        for name, gradient in gradients.items():
            total = builder.declare(accumulator(name), builder.types[gradient])
            updates[total] = builder.add("Add", total, builder.add("Mul", gradient, weight))
    elif spec.optimizer:
        updates |= spec.optimizer.update(builder, gradients, spec.perms)
    report = builder.add("Report", accepted, *reported)
    return builder.finish(outputs=(report, *others), updates=builder.committed(accepted, updates))


def optimizer_step(spec: ProgramSpec) -> Graph:
    """The graph of a step that only applies gradients. `spec.shapes` are those of the weights, as the store keeps them."""
    kinds = {name: TensorType(shape, np.dtype(np.float32)) for name, shape in zip(spec.trainable, spec.shapes)}
    given = {given_gradient(name): kind for name, kind in kinds.items()}
    if spec.goal == Goal.APPLY_ACCUMULATED:
        given = {TOTAL_WEIGHT: TensorType((), np.dtype(np.float32))}
    builder = StepBuilder(Graph((), tuple(TensorSpec(name, *kind) for name, kind in given.items()), (), types=given))
    gradients, cleared = {}, {}
    for name, kind in kinds.items():
        builder.declare(name, kind)
        gradients[name] = given_gradient(name)
        if spec.goal == Goal.APPLY_ACCUMULATED:
            total = builder.declare(accumulator(name), kind)
            builder.append(Node("Div", (total, TOTAL_WEIGHT), (gradients[name],)))
            zero = builder.add("CastLike", builder.constant(0.0), total)
            cleared[total] = builder.add("Expand", zero, shape=kind.shape)
    accepted = builder.add("AllFinite", *gradients.values())
    updates = spec.optimizer.update(builder, gradients, spec.perms) if spec.optimizer else {}
    report = builder.add("Report", accepted)
    return builder.finish(outputs=(report,), updates=builder.committed(accepted, updates) | cleared)
