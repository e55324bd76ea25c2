"""The specs of a session's steps: the model's graph, with its loss and the metrics' sums."""

import dataclasses
from collections.abc import Sequence
from typing import cast

import jax

from mstrain.graph import RANDOM_KEY, Builder, Graph, TensorSpec
from mstrain.graph.windows import Ints
from mstrain.passes.training_forms import active_dropouts, moving_batch_norms
from mstrain.session.meters import Meter
from mstrain.session.network.core import Network
from mstrain.session.network.inputs import one_or_tuple
from mstrain.session.objectives.batch import BatchTypes
from mstrain.session.objectives.losses import CustomLoss, FileLoss, LossOperands
from mstrain.session.optimizers.stored import StoredOptimizer
from mstrain.session.programs.spec import REPORT_HEAD, Goal, ProgramSpec
from mstrain.session.training.setup import Setup

_WEIGHTS = "<example weights>"


class StepSpecs:
    """Builds the `ProgramSpec` for a goal and the types of a batch.

    Attributes:
        optimizer: What makes the updates: the setup's, or one that wraps it.
        moving: The running statistics that steps move.
        changing: The `moving` statistics and the trainable weights.
        stored_batch_size: The one batch size of the stored step, if that is what trains.
    """

    def __init__(self, network: Network, setup: Setup, meters: Sequence[Meter]) -> None:
        self.network, self.setup, self.meters = network, setup, meters
        self.optimizer = setup.optimizer
        graph, training = network.graph, network.file.training
        norms = [] if setup.freeze_batch_norm else moving_batch_norms(graph, setup.trainable, network.head)
        moving = {name for node in norms for name in node.inputs[3:5]}
        self.stored_batch_size: int | None = None
        if setup.stored and training:
            moving = set(training.step.updates)
            self.stored_batch_size = int(training.loss.inputs[0].shape[0] or 0)
        self.moving = tuple(name for name in network.statistics if name in moving)
        self.changing = frozenset((*setup.trainable, *self.moving))
        self.dropping = active_dropouts(graph, setup.trainable, network.head)

    def input_names(self, types: BatchTypes) -> tuple[str, ...]:
        """The input that each of a batch's arrays feeds."""
        weights = (_WEIGHTS,) if types.weights else ()
        return (*self.network.inputs.names, *self.label_names(types), *weights)

    def label_names(self, types: BatchTypes) -> tuple[str, ...]:
        training = self.network.file.training
        if training and len(training.labels) == len(types.labels):
            return training.labels
        return tuple(f"<labels {position}>" for position in range(len(types.labels)))

    def metric_places(self, types: BatchTypes) -> list[tuple[slice, Ints] | None]:
        """Where each meter's sums lie in a report, and their shape."""
        outputs = self.network.at(tuple(kind.shape for kind in types.inputs), types.choices)[1]
        arguments = [one_or_tuple([jax.ShapeDtypeStruct(*kind) for kind in side]) for side in (outputs, types.labels)]
        places: list[tuple[slice, Ints] | None] = []
        start = REPORT_HEAD
        for meter in self.meters:
            if meter.batch_sums is None:
                places.append(None)
                continue
            sums = jax.eval_shape(meter.batch_sums, *arguments)
            places.append((slice(start, start + sums.size), sums.shape))
            start += sums.size
        return places

    def for_batch(self, goal: Goal, types: BatchTypes, *, with_predictions: bool = False) -> ProgramSpec:
        """The predictions are outputs only if they are asked for, or a metric on the host needs them."""
        as_stored = goal != Goal.EVALUATE and not types.weights and types.size == self.stored_batch_size
        graph = self._stored(types) if as_stored else self._with_loss(types, with_predictions)
        count = 2 + len(self.network.graph.outputs)
        loss, predictions, gradients = graph.outputs[:2], graph.outputs[2:count], graph.outputs[count:]
        builder, labels = Builder.extending(graph), self.label_names(types)
        position = self.setup.objective.position
        scored = predictions if position is None else (predictions[position],)
        sums = [
            builder.add("Apply", *scored, *labels, name=meter.name, function=meter.batch_sums)
            for meter in self.meters
            if meter.batch_sums
        ]
        shown = predictions if with_predictions or len(sums) < len(self.meters) else ()
        graph = graph.replace(nodes=tuple(builder.nodes), outputs=(*loss, *sums, *shown, *gradients))
        shapes = {name: kind.shape for name, kind in zip(self.input_names(types), types.flat)} | {RANDOM_KEY: (2,)}
        perms = dict(self.network.store.perms)
        input_shapes = tuple(shapes[name] for name in graph.input_names)
        spec = ProgramSpec(goal, graph, input_shapes, perms, frozen=graph.variables, reported=2 + len(sums))
        if goal == Goal.EVALUATE:
            return spec
        return dataclasses.replace(
            spec,
            frozen=graph.variables - self.changing,
            trainable=self.setup.trainable,
            differentiated=as_stored,
            moving=frozenset(self.moving),
            dropping=self.dropping,
            optimizer=self.optimizer if goal == Goal.TRAIN else None,
            precision=self.setup.precision,
            stored_as=self.optimizer.stored_as(),
        )

    def for_update(self, goal: Goal) -> ProgramSpec:
        """The optimizer's step alone."""
        store, trainable = self.network.store, self.setup.trainable
        shapes = tuple(store.values[name].shape for name in trainable)
        spec = ProgramSpec(goal, Graph((), (), ()), shapes, dict(store.perms), trainable=trainable)
        return dataclasses.replace(spec, optimizer=self.optimizer, stored_as=self.optimizer.stored_as())

    def _stored(self, types: BatchTypes) -> Graph:
        """The file's step without its optimizer: loss, weight, predictions, gradients."""
        optimizer, objective = cast(StoredOptimizer, self.setup.optimizer), cast(FileLoss, self.setup.objective)
        graph = self.network.store.describe(optimizer.backward)
        builder = Builder.extending(graph)
        counts = objective.label_counts(builder, self.label_names(types))
        weight = builder.add("Reduce", counts, kind="sum") if counts else builder.constant(float(types.size))
        loss = builder.add("Reduce", graph.outputs[0], kind="mean"), weight
        return builder.graph(graph.inputs, (*loss, *graph.outputs[1:]), updates=graph.updates)

    def _with_loss(self, types: BatchTypes, exported: bool) -> Graph:
        """The model with its loss: loss, weight, predictions."""
        graph, outputs = self.network.at(tuple(kind.shape for kind in types.inputs), types.choices)
        objective = self.setup.objective
        if isinstance(objective, CustomLoss):
            objective.check(outputs, types.labels)
        builder = Builder.extending(graph)
        operands = LossOperands(
            self.label_names(types), _WEIGHTS if types.weights else "", outputs, types.labels, exported
        )
        loss = objective.attach(builder, graph, operands)
        specs = [TensorSpec(name, *kind) for name, kind in zip(self.input_names(types), types.flat)]
        added = specs[len(graph.inputs) :]
        return self.network.store.describe(builder.graph((*graph.inputs, *added), (*loss, *graph.outputs)))
