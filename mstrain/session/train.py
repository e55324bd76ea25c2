"""The train session: one model's training state, and its compiled steps."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from mstrain.graph import RANDOM_KEY, Builder, Graph, TensorSpec, TensorType
from mstrain.passes.training_forms import active_dropouts, moving_batch_norms
from mstrain.session import labels as forms
from mstrain.session.adaptation import Adaptation
from mstrain.session.hooks import Meter, Outcome
from mstrain.session.inputs import numeric
from mstrain.session.interrupts import Deferred
from mstrain.session.lowering import TOTAL_WEIGHT, Goal, Recipe, accumulator
from mstrain.session.network import Network
from mstrain.session.objectives import Arrays, CustomLoss
from mstrain.session.optimizer_state import OptimizerState
from mstrain.session.program import Program, Recent
from mstrain.session.setup import Setup
from mstrain.session.store import blank
from mstrain.session.stored_optimizer import StoredOptimizer

WEIGHTS = "<example weights>"


class Batch(NamedTuple):
    """A checked batch.

    Attributes:
        y: The labels as the user gave them, for metrics on the host.
    """

    inputs: Arrays
    labels: Arrays
    weights: np.ndarray | None
    y: Any

    @property
    def arrays(self) -> Arrays:
        return (*self.inputs, *self.labels) if self.weights is None else (*self.inputs, *self.labels, self.weights)


@dataclasses.dataclass
class Progress:
    """How far a model has trained. It outlasts `compile`."""

    epochs: int = 0
    steps: int = 0
    seed: int = 0


@dataclasses.dataclass
class Step:
    """A program, with the names of a batch's arrays and the place of each meter's tally in its report."""

    program: Any
    names: tuple[str, ...]
    tallies: list[tuple[slice, tuple[int, ...]] | None]


class TrainSession:
    """Trains a network as a setup says.

    Attributes:
        moving: The running statistics that steps move.
        pending: How many batches the accumulators hold, and their total weight.
        last_types: The types of the arrays of the last batch of the largest size that was trained on.
    """

    def __init__(
        self, network: Network, setup: Setup, meters: Sequence[Meter], progress: Progress, adaptation: Adaptation | None
    ) -> None:
        self.adaptation = adaptation
        self.network, self.setup, self.meters, self.progress = network, setup, meters, progress
        graph, training = network.graph, network.file.training
        norms = [] if setup.freeze_batch_norm else moving_batch_norms(graph, setup.trainable)
        moving = {name for node in norms for name in node.inputs[3:5]}
        if setup.stored and training:
            moving = set(training.step.updates)
        self.moving = tuple(name for name in network.statistics if name in moving)
        self.dropping = active_dropouts(graph, setup.trainable, network.head)
        self.optimizer = OptimizerState(network, setup)
        self.accumulators = [accumulator(name) for name in setup.trainable if setup.accumulate > 1]
        self.pending = (0, 0.0)
        self.last_types: tuple[TensorType, ...] = ()
        self.fitting = False
        self.forget_programs()
        for name, weight in zip(self.accumulators, setup.trainable):
            network.store.add_slot(name, blank(network.store.shape(weight)), weight)

    def close(self) -> None:
        self.optimizer.uninstall()
        self.network.store.remove(self.accumulators)

    def forget_programs(self) -> None:
        self._steps: Recent[Step] = Recent()
        self._appliers: Recent[Program] = Recent()

    @property
    def stored_batch_size(self) -> int | None:
        """The one batch size of the stored step, if that is what trains."""
        training = self.network.file.training
        return int(training.loss.inputs[0].shape[0] or 0) if training and self.setup.stored else None

    @property
    def changing(self) -> frozenset[str]:
        return frozenset((*self.setup.trainable, *self.moving))

    def check(self, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Batch:
        """A user's batch in the forms that steps read, or an error that says what is wrong with it."""
        inputs = self.network.inputs.convert(self.network.inputs.arrange(x))
        outputs = self.network.at(tuple([array.shape for array in inputs]))[1]
        given = label_arrays(y)
        count = len(given[0])
        if not count or any(array.shape[:1] != (count,) for array in (inputs[0], *given)):
            raise ValueError(
                f"y: expected labels for each of at least one example, "
                f"got shape {given[0].shape} for x of shape {inputs[0].shape}"
            )
        labels = self.setup.objective.labels(given, outputs)
        weights = None if sample_weight is None else forms.sample_weights(sample_weight, count)
        if class_weight is not None:
            weights = forms.combined(weights, self.setup.objective.class_weights(labels, outputs, class_weight))
        return Batch(inputs, labels, weights, given if isinstance(y, tuple) else given[0])

    def train(self, batch: Batch, steps: Any = None) -> Outcome:
        """One step: an update, or an addition to the accumulators. `steps` may stand in for `self.step`."""
        goal = Goal.ACCUMULATE if self.accumulators else Goal.TRAIN
        step = (steps or self.step)(goal, batch)
        self.network.release()
        with Deferred():
            outcome = self._run(step, batch)[0]
            self.progress.steps += 1
            if outcome.accepted and self.accumulators:
                self.pending = (self.pending[0] + 1, self.pending[1] + outcome.weight)
            elif outcome.accepted:
                self.optimizer.count_update()
        if not self.last_types or len(batch.inputs[0]) >= self.last_types[0].shape[0] or not self.fitting:
            self.last_types = tuple(map(TensorType.of, batch.arrays))
        if self.pending[0] >= self.setup.accumulate:
            self.flush()
        return outcome

    def flush(self) -> None:
        """Apply the accumulated gradients, if there are any."""
        if self.pending[0]:
            self._apply(Goal.APPLY_ACCUMULATED, {TOTAL_WEIGHT: np.float32(self.pending[1])})

    def evaluate(self, batch: Batch, steps: Any = None) -> Outcome:
        return self._run((steps or self.step)(Goal.EVALUATE, batch), batch)[0]

    def gradients(self, batch: Batch) -> dict[str, np.ndarray]:
        store, names = self.network.store, self.setup.trainable
        results = self._run(self.step(Goal.GRADIENTS, batch), batch)[1][-len(names) :]
        kept = (np.broadcast_to(result, store.values[name].shape) for name, result in zip(names, results))
        return {name: np.array(store.to_source(name, gradient), order="C") for name, gradient in zip(names, kept)}

    def apply_gradients(self, gradients: Mapping[str, Any]) -> bool:
        """One optimizer step. Returns whether the gradients were finite."""
        arrays = self.network.checked("grads", gradients, self.setup.trainable)
        if missing := [name for name in self.setup.trainable if name not in arrays]:
            raise ValueError(
                f"grads: expected a gradient for every trainable weight, but these have none: {missing[:10]}"
            )
        return self._apply(
            Goal.APPLY, {f"gradient/{name}": self.network.store.to_kept(name, arrays[name]) for name in arrays}
        )

    def _apply(self, goal: Goal, inputs: dict[str, Any]) -> bool:
        store, setup = self.network.store, self.setup

        def build() -> Program:
            shapes = tuple(store.values[name].shape for name in setup.trainable)
            empty = Graph((), (), ())
            return Program(
                Recipe(goal, empty, shapes, dict(store.perms), trainable=setup.trainable, optimizer=setup.optimizer)
            )

        program = self._appliers.get(goal, build)
        with Deferred():
            accepted = bool(np.asarray(program(store, inputs)[0])[0])
            if goal == Goal.APPLY_ACCUMULATED:
                self.pending = (0, 0.0)
            if accepted:
                self.optimizer.count_update()
        return accepted

    def _run(self, step: Step, batch: Batch) -> tuple[Outcome, list[Any]]:
        inputs = dict(zip(step.names, batch.arrays))
        inputs[RANDOM_KEY] = np.array([self.progress.seed % 2**32, self.progress.steps % 2**32], np.uint32)
        report, *others = step.program(self.network.store, inputs)
        report = np.asarray(report)
        measured: list[tuple[Any, ...]] = []
        for place in step.tallies:
            if place:
                measured.append((report[place[0]].reshape(place[1]),))
            else:
                y_pred = self.network.in_file_types(others)
                measured.append((y_pred if len(y_pred) > 1 else y_pred[0], batch.y))
        accepted, loss, weight = report[:3].tolist()
        return Outcome(bool(accepted), loss, weight, measured), others

    def step(self, goal: Goal, batch: Batch) -> Step:
        """The compiled step for batches like this one."""
        key = (goal, *[(array.shape, array.dtype) for array in batch.arrays], len(batch.labels))
        return self._steps.get(key, lambda: self.build_step(goal, batch, Program))

    def build_step(self, goal: Goal, batch: Batch, compile_recipe: Any) -> Step:
        kinds = tuple(map(TensorType.of, batch.arrays))
        recipe, names = self.recipe(goal, kinds, batch.weights is not None)
        shapes = self._tally_shapes(kinds[: len(batch.inputs)], kinds[len(batch.inputs) :][: len(batch.labels)])
        ends = list(itertools.accumulate((0 if shape is None else int(np.prod(shape)) for shape in shapes), initial=3))
        tallies = [None if shape is None else (slice(*ends[at : at + 2]), shape) for at, shape in enumerate(shapes)]
        return Step(compile_recipe(recipe), names, tallies)

    def _tally_shapes(self, inputs: Sequence[TensorType], labels: Sequence[TensorType]) -> list[tuple[int, ...] | None]:
        outputs = self.network.at(tuple(kind.shape for kind in inputs))[1]
        if isinstance(self.setup.objective, CustomLoss):
            self.setup.objective.check(outputs, labels)
        sides = [tuple(jax.ShapeDtypeStruct(*kind) for kind in side) for side in (outputs, labels)]
        arguments = [side if len(side) > 1 else side[0] for side in sides]
        return [jax.eval_shape(meter.tally, *arguments).shape if meter.tally else None for meter in self.meters]

    def recipe(
        self, goal: Goal, kinds: Sequence[TensorType], weighted: bool, *, with_predictions: bool = False
    ) -> tuple[Recipe, tuple[str, ...]]:
        """The recipe for a batch whose arrays have the types `kinds`, and the name of the input that each array feeds."""
        network, setup, training = self.network, self.setup, self.network.file.training
        data = network.inputs.names
        label_count = len(kinds) - len(data) - weighted
        labels = (
            training.labels
            if training and len(training.labels) == label_count
            else tuple(f"<labels {n}>" for n in range(label_count))
        )
        names = (*data, *labels, *[WEIGHTS] * weighted)
        shapes = {name: kind.shape for name, kind in zip(names, kinds)} | {RANDOM_KEY: (2,)}
        as_stored = goal != Goal.EVALUATE and not weighted and shapes[labels[0]][0] == self.stored_batch_size
        if as_stored and training and isinstance(setup.optimizer, StoredOptimizer):
            graph = network.store.describe(setup.optimizer.backward)
            builder = Builder.extending(graph)
            count = len(training.step.outputs)
            predictions, gradients = graph.outputs[1:count], graph.outputs[count:]
            loss = builder.add("Reduce", graph.outputs[0], kind="mean"), builder.constant(float(shapes[labels[0]][0]))
        else:
            graph = network.at(tuple(shapes[name] for name in data))[0]
            builder = Builder.extending(graph)
            predictions, gradients = graph.outputs, ()
            loss = setup.objective.attach(builder, graph, labels, WEIGHTS * weighted)  # type: ignore[assignment]
            graph = graph.replace(
                inputs=(
                    *graph.inputs,
                    *(TensorSpec(name, *kind) for name, kind in list(zip(names, kinds))[len(data) :]),
                )
            )
        tallies = [
            builder.add("Apply", *predictions, *labels, name=meter.name, function=meter.tally)
            for meter in self.meters
            if meter.tally
        ]
        shown = predictions if with_predictions or len(tallies) < len(self.meters) else ()
        graph = builder.graph(
            graph.inputs, (*loss, *tallies, *shown, *gradients), variables=graph.variables, updates=graph.updates
        )
        recipe = Recipe(
            goal,
            graph,
            tuple(shapes[name] for name in graph.input_names),
            dict(network.store.perms),
            graph.variables,
            2 + len(tallies),
        )
        if goal == Goal.EVALUATE:
            return recipe, names
        return dataclasses.replace(
            recipe,
            frozen=graph.variables - self.changing,
            trainable=setup.trainable,
            differentiated=as_stored,
            moving=frozenset(self.moving),
            dropping=self.dropping,
            optimizer=setup.optimizer if goal == Goal.TRAIN else None,
        ), names


def label_arrays(y: Any) -> Arrays:
    """Labels as a tuple of arrays: several for a tuple, else one."""
    if y is None:
        raise ValueError("y: expected labels, got None")
    arrays = tuple([numeric("y", part) for part in (y if isinstance(y, tuple) else (y,))])
    if not arrays or not all(array.ndim for array in arrays):
        raise ValueError("y: expected an array with one row for each example, got a scalar")
    return arrays
