"""The train session: one model's training state, and the steps that change it."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np

from mstrain.data.batches import as_tuple
from mstrain.data.ragged import Ragged
from mstrain.graph import RANDOM_KEY
from mstrain.session.interrupts import Deferred
from mstrain.session.meters import Meter, Outcome, Totals, summed_loss
from mstrain.session.network.core import Network
from mstrain.session.network.inputs import one_or_tuple
from mstrain.session.objectives.base import Arrays, Extents, Types
from mstrain.session.objectives.batch import Batch, check_batch
from mstrain.session.objectives.choice import adopt, place_loss
from mstrain.session.objectives.summed import SummedLoss, UnplacedLoss
from mstrain.session.programs.spec import EVALUATING, REPORT_HEAD, TOTAL_WEIGHT, Goal, given_gradient, random_key
from mstrain.session.training.carry import CarriedState
from mstrain.session.training.optimizer_state import OptimizerState
from mstrain.session.training.setup import Setup
from mstrain.session.training.step_specs import MeterPlace, StepSpecs
from mstrain.session.training.steps import CompiledStep, StepCache


class CheckpointedFit(NamedTuple):
    """How a `fit` with a checkpoint left a model.

    Attributes:
        start: The digest of the weights that its run started from.
        steps: The model's count of steps.
        end_epoch: The `Run.end_epoch`, or -1 if the fit raised.
    """

    start: str
    steps: int
    end_epoch: int


@dataclass
class Progress:
    """How far a model has trained. It outlasts `compile`."""

    epochs: int = 0
    steps: int = 0
    seed: int = 0
    last_checkpointed: CheckpointedFit | None = None


class TrainSession:
    """Holds the optimizer and the compiled steps of one `compile`, and runs them on a network.

    Attributes:
        pending: How many batches the accumulators hold, and their total weight.
        shares: For a sum of losses, each term's share of the weight of the update that is being accumulated.
        last_step: The step that trained last, not counting that of an epoch's short last batch.
        fitting: Whether a `fit` is under way.
        has_fitted: Whether a `fit` has returned since `compile`.
    """

    _specs_type = StepSpecs

    def __init__(self, network: Network, setup: Setup, meters: Sequence[Meter], progress: Progress) -> None:
        self.network, self.setup, self.meters, self.progress = network, setup, meters, progress
        self.optimizer = OptimizerState(network, setup)
        self.specs = self._specs_type(network, setup, meters)
        self.steps = StepCache(self.specs, self.optimizer.names)
        self.goal = Goal.ACCUMULATE if setup.accumulate > 1 else Goal.TRAIN
        self.state = CarriedState(network, setup.carry)
        self.pending = (0, 0.0)
        self.shares: list[float] = []
        self.last_step: CompiledStep | None = None
        self.fitting = self.has_fitted = self._measuring = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no compiled step, and is outside any `fit`."""
        return vars(self) | {"last_step": None, "fitting": False, "_measuring": False}

    def close(self) -> None:
        self.optimizer.uninstall()
        self.network.store.remove(self.steps.accumulators)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Training goes on from the new values. An average that is set to what it was keeps its course."""
        store = self.network.store
        with store.lock, Deferred():
            averages = {name: store.values[name] for name in self.optimizer.unaveraged}
            if self.network.set_weights(weights):
                self.steps.forget()
            given = (name for name in averages if name in weights)
            self.optimizer.restart_averages(
                name for name in given if not np.array_equal(averages[name], store.values[name])
            )

    @contextmanager
    def measuring(self) -> Iterator[Totals]:
        """Empty totals for one pass over data. A pass inside another, as by a callback, gets copies of the meters.

        Each pass also has a carried state of its own.
        """
        nested, self._measuring = self._measuring, True
        outer, self.state.values = self.state.values, {}
        try:
            yield Totals(copy.deepcopy(self.meters) if nested else self.meters)
        finally:
            self._measuring, self.state.values = nested, outer

    def arrange(self, y: Any) -> Any:
        """A user's labels as an array, or as a tuple of them in the loss's order."""
        self._place_loss(y)
        return self.specs.objective.arrange(y, self.network.graph.outputs)

    def check(self, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Batch:
        self._place_loss(y)
        if not self.setup.carry:
            return check_batch(self.network, self.specs.objective, x, y, sample_weight, class_weight)
        x, carried = self.state.completed(x)
        return check_batch(self.network, self.specs.objective, x, y, sample_weight, class_weight)._replace(
            carried=carried
        )

    def check_measured(self, labels: Arrays, outputs: Types) -> None:
        """Refuse the labels that only a metric reads, which would otherwise fail after their step."""
        for meter in (meter for meter in self.meters if meter.checks_labels):
            shapes = [outputs[position].shape for position in self.specs.outputs_read(meter)]
            try:
                meter.check_labels(shapes, labels[self.specs.objective.labels_of(meter.output, len(labels))])
            except ValueError as error:
                if meter.output is not None:
                    error.args = (f"y[{meter.output!r}]: {error}",)
                raise

    def check_with_metrics(self, x: Any, y: Any, sample_weight: Any = None, class_weight: Any = None) -> Batch:
        batch = self.check(x, y, sample_weight, class_weight)
        if any(meter.checks_labels for meter in self.meters):
            self.check_measured(batch.labels, self.specs.output_types(batch.types))
        return batch

    def _place_loss(self, y: Any) -> None:
        """Put one named loss on the outputs that a dict of labels names, if `compile` left them open."""
        given, current = self.setup.objective, self.specs.objective
        if not isinstance(given, UnplacedLoss) or not isinstance(y, Mapping):
            return
        if current is not given and y.keys() == set(current.labelled):
            return
        if current is not given and (self.fitting or self._measuring or self.pending[0]):
            raise ValueError(f"y: expected labels for the outputs {list(current.labelled)}, as before, got {list(y)}")
        objective = place_loss(self.network, given.options, y, self.meters)
        adopt(self.network, objective, self.meters)
        self.specs.objective, self.last_step = objective, None

    def term_shares(self, batches: Sequence[Batch]) -> list[float]:
        """Each term's share of the weight of these batches, for a sum of losses. All are 0 if they have none."""
        objective = cast(SummedLoss, self.specs.objective)
        totals = np.zeros(len(objective.terms))
        for batch in batches:
            outputs = self.network.at(tuple([array.shape for array in batch.inputs]), batch.choices)[1]
            totals += objective.term_weights(batch.labels, outputs, batch.weights)
        return (totals / (totals.sum() or 1)).tolist()

    def _factors(self, batch: Batch) -> dict[str, np.float32]:
        """The inputs that make the steps of one update add up to the gradient of all their examples."""
        if self.goal == Goal.TRAIN:
            self.shares = self.term_shares([batch])
        elif not self.fitting:
            shares = self.term_shares([batch])
            if not self.pending[0]:
                self.shares = shares
            elif any(shares) and not np.allclose(shares, self.shares, rtol=1e-6, atol=0):
                raise ValueError(
                    "accumulate: this batch weighs the outputs otherwise than the one before, through weights or ignored "
                    "labels, and train_step cannot know those of the whole update. Use fit, which reads ahead."
                )
        return {name: np.float32(share and 1 / share) for name, share in zip(self.specs.factor_names, self.shares)}

    def train(self, batch: Batch, *, may_be_short: bool = False) -> Outcome:
        """One step: an update, or an addition to the accumulators."""
        batch = self.state.fed(batch)
        step = self.steps.for_batch(self.goal, batch)
        is_in_parts = self.goal == Goal.ACCUMULATE or step.has_micro_batches
        factors = self._factors(batch) if is_in_parts and self.specs.factor_names else {}
        self.network.release()
        with Deferred():
            outcome, results = self._run(step, batch, factors)
            self._advance(results)
            self.progress.steps += 1
            if outcome.accepted and self.goal == Goal.ACCUMULATE:
                self.pending = (self.pending[0] + 1, self.pending[1] + outcome.weight)
            elif outcome.accepted:
                self.optimizer.count_update()
        is_short = may_be_short and self.last_step and step.size < self.last_step.size
        if not is_short:
            self.last_step = step
        if self.pending[0] >= self.setup.accumulate:
            self.flush()
        return outcome

    def flush(self) -> None:
        """Apply the accumulated gradients, if there are any."""
        if self.pending[0]:
            self._apply(Goal.APPLY_ACCUMULATED, {TOTAL_WEIGHT: np.float32(self.pending[1])})

    def evaluate(self, batch: Batch, position: int = 0, *, advance: bool = False) -> Outcome:
        """With `advance`, the next batch goes on from this one's state.

        Any random numbers follow from the seed and the batch's `position`, so that all evaluations can be compared.
        """
        key = {RANDOM_KEY: random_key(self.progress.seed + EVALUATING, position)}
        batch = self.state.fed(batch)
        outcome, results = self._run(self.steps.for_batch(Goal.EVALUATE, batch), batch, key)
        if advance:
            self._advance(results)
        return outcome

    def _advance(self, results: Sequence[Any]) -> None:
        if self.setup.carry:
            self.state.advance(dict(zip(self.specs.shown, results)))

    def gradients(self, batch: Batch) -> dict[str, np.ndarray]:
        store, names, batch = self.network.store, self.setup.trainable, self.state.fed(batch)
        results = self._run(self.steps.for_batch(Goal.GRADIENTS, batch), batch)[1][-len(names) :]
        kept = (np.broadcast_to(result, store.values[name].shape) for name, result in zip(names, results))
        return {name: np.array(store.to_source(name, gradient), order="C") for name, gradient in zip(names, kept)}

    def apply_gradients(self, gradients: Mapping[str, Any]) -> bool:
        """One optimizer step. Returns whether the gradients were finite."""
        arrays = self.network.checked("grads", gradients, self.setup.trainable)
        if missing := [name for name in self.setup.trainable if name not in arrays]:
            raise ValueError(f"grads: expected a gradient for every trainable weight, got none for {missing[:10]}")
        kept = {given_gradient(name): self.network.store.to_kept(name, array) for name, array in arrays.items()}
        accepted = self._apply(Goal.APPLY, kept)
        # The step count seeds dropout, whose masks must differ in the next call of `gradients`.
        self.progress.steps += 1
        return accepted

    def _apply(self, goal: Goal, inputs: dict[str, Any]) -> bool:
        program = self.steps.for_update(goal)
        with Deferred():
            accepted = bool(np.asarray(program(self.network.store, inputs)[0])[0])
            if goal == Goal.APPLY_ACCUMULATED:
                self.pending = (0, 0.0)
            if accepted:
                self.optimizer.count_update()
        return accepted

    def _run(self, step: CompiledStep, batch: Batch, given: Mapping[str, Any] = {}) -> tuple[Outcome, list[Any]]:
        inputs = dict(zip(step.names, batch.arrays))
        inputs[RANDOM_KEY] = random_key(self.progress.seed, self.progress.steps)
        inputs.update(given)
        report, *others = step.program(self.network.store, inputs)
        report = np.asarray(report)
        measured = [
            (report[place.sums].reshape(place.shape),) if place.sums else self._on_host(place, others, batch)
            for place in step.metric_places
        ]
        accepted, loss, weight = report[:REPORT_HEAD].tolist()
        if not (names := self.specs.objective.term_names):
            return Outcome(bool(accepted), loss, weight, measured), others
        terms = dict(zip(names, report[REPORT_HEAD : REPORT_HEAD + 2 * len(names)].reshape(-1, 2).tolist()))
        return Outcome(bool(accepted), summed_loss(terms), weight, measured, terms), others

    def _on_host(self, place: MeterPlace, results: Sequence[Any], batch: Batch) -> Any:
        """The predictions and labels for a meter on the host; for a padded batch, a list of each example's."""
        shown = dict(zip(self.specs.shown, results))
        outputs = self.network.in_file_types([shown.get(position, ()) for position in range(max(place.outputs) + 1)])
        y_pred = [outputs[position] for position in place.outputs]
        if batch.extents:
            extents = [batch.extents[position] for position in place.outputs]
            labels = as_tuple(batch.y)[place.labels]
            return [_example(y_pred, extents, labels, index) for index in range(len(batch.labels[0]))]
        # The labels may be a view of the user's own, which a metric must not be able to change.
        return one_or_tuple(y_pred), one_or_tuple([np.array(part) for part in as_tuple(batch.y)[place.labels]])


def _example(outputs: Sequence[np.ndarray], extents: Extents, y: Sequence[Any], index: int) -> tuple[Any, Any]:
    """One example's predictions and labels, as a batch without padding."""
    y_pred = [extent.example(output, index) if extent else output for output, extent in zip(outputs, extents)]
    labels = [np.array(part.examples[index] if isinstance(part, Ragged) else part[index])[None] for part in y]
    return one_or_tuple(y_pred), one_or_tuple(labels)
