"""Noticing that training has left a model unable to predict finite values, and finding the tensor that did it.

A finite step shows only that the weights before its update were sound, so the last update of a fit needs a check of its own.
"""

import copy
import math
from collections.abc import Collection, Sequence

import numpy as np

from mstrain import checks
from mstrain.passes.analysis.non_finite import NonFiniteSource, find_origin
from mstrain.session.interrupts import Deferred
from mstrain.session.meters import Outcome
from mstrain.session.objectives.batch import Batch
from mstrain.session.training.train_session import TrainSession

_KEPT_BYTES = 4 << 20  # of starting values: enough for variances, scales and filter banks, and for all of a small model
_KEPT_SHARE_OF_BUDGET = 1 / 64
_MOST_SUSPECTS = 8  # that are tried one by one
_MOST_NAMED = 3


class DivergenceGuard:
    """Watches one `fit`. For a check afterwards, it keeps two batches and the smallest tensors' starting values.

    Attributes:
        last_step_failed: Whether the latest step was skipped for not being finite.
    """

    def __init__(self, session: TrainSession) -> None:
        self._session, self._network, self._store = session, session.network, session.network.store
        self._starting_values = self._store.read_all(self._smallest())
        self._accepted: Batch | None = None
        self._unproven: Batch | None = None
        self._finite_at: tuple[int, ...] = ()
        self.last_step_failed = False

    def _smallest(self) -> list[str]:
        budget, values = self._session.setup.memory_budget, self._store.values
        room = min(_KEPT_BYTES, budget * _KEPT_SHARE_OF_BUDGET) if budget else _KEPT_BYTES
        names = []
        for size, name in sorted((values[name].nbytes, name) for name in self._session.specs.changing):
            room -= size
            if room >= 0:
                names.append(name)
        return names

    @property
    def has_seen_a_batch(self) -> bool:
        return self._accepted is not None or self._unproven is not None

    def note_step(self, batch: Batch, outcome: Outcome) -> None:
        self.last_step_failed = not outcome.accepted and outcome.weight != 0
        if self.last_step_failed:
            self.note_unproven(batch)
        elif outcome.accepted and self._accepted is None:
            self._accepted = _kept(batch)

    def note_unproven(self, batch: Batch) -> None:
        """Remember a batch that is not known to give finite results."""
        if all(np.isfinite(array).all() for array in batch.inputs):
            self._unproven = _kept(batch)

    def note_validation(self, loss: float) -> None:
        """A finite validation loss makes the check unnecessary, unless a step failed or the loss may omit an output."""
        if math.isfinite(loss) and self._unproven is None and len(self._network.graph.outputs) == 1:
            self._finite_at = self._version()

    def _version(self) -> tuple[int, ...]:
        return self._session.progress.steps, self._session.optimizer.updates, self._store.writes

    def cause(self) -> str | None:
        """Why the model no longer predicts finite values, if so. Tensors are rolled back if that repairs it."""
        if self._finite_at == self._version():
            return None
        for batch in (self._accepted, self._unproven):
            if batch is None or self._passes(batch):
                continue
            # Training is not to blame for one example that the model never could take, such as a row of zeros.
            is_exception = batch is self._unproven and self._accepted is not None
            if is_exception and not self._passes_after_rollback(batch, self._starting_values, keep=False):
                continue
            if origin := self._origin(batch):
                return self._explain(batch, origin)
        self._finite_at = self._version()
        return None

    def _passes(self, batch: Batch) -> bool:
        if len(self._network.graph.outputs) > 1:
            # The loss may leave outputs out. Minus infinity is how masked scores and vanished log-probabilities look.
            return all((output < np.inf).all() for output in self._outputs(batch))
        # This step is validation's, stays within the memory budget, and starts from cached features.
        with self._session.steps.transfer.uncounted():
            loss = self._session.evaluate(batch).loss
        return math.isfinite(loss) or all(np.isfinite(output).all() for output in self._outputs(batch))

    def _outputs(self, batch: Batch) -> tuple[np.ndarray, ...]:
        return self._network.run(self._session.specs.model_inputs(batch))

    def _passes_after_rollback(self, batch: Batch, names: Collection[str], *, keep: bool) -> bool:
        """Whether the model passes with these tensors as they were at the start. If so and `keep`, they stay so."""
        passes = False
        with self._store.lock, Deferred():
            trained = self._store.read_all(names)
            self._store.write({name: self._starting_values[name] for name in names})
            try:
                passes = self._passes(batch)
            finally:
                if passes and keep:
                    self._session.optimizer.restart_averages(names)
                else:
                    self._store.write(trained)
        return passes

    def _origin(self, batch: Batch) -> NonFiniteSource | None:
        """The first node that is not finite. This holds every activation, so it runs just one example if it can."""
        network, inputs = self._network, self._session.specs.model_inputs(batch)
        if all(network.batched_inputs) and all(axis == 0 for axis in network.batch_axes):
            finite = [np.isfinite(output).reshape(len(output), -1).all(1) for output in network.run(inputs)]
            row = int(np.argmin(np.all(finite, 0)))
            inputs = tuple(array[row : row + 1] for array in inputs)
        graph = network.at(tuple(array.shape for array in inputs), network.choices(inputs))[0]
        return find_origin(network.with_values(graph), inputs, self._session.specs.changing)

    def _explain(self, batch: Batch, origin: NonFiniteSource) -> str:
        kept = self._starting_values
        turned = [name for name in kept if self._has_turned_negative(name)]
        # Sorting is stable, so among equals the nearest comes first.
        suspects = sorted(origin.tensors, key=lambda name: (self._is_finite(name), name not in turned))
        ranges = {name: self._range_text(name) for name in suspects[:_MOST_SUSPECTS]}
        remedies = [[name] for name in ranges if name in kept] + [turned]
        if kept.keys() == self._session.specs.changing:
            remedies.append(list(kept))
        restored = next(
            (names for names in remedies if names and self._passes_after_rollback(batch, names, keep=True)), []
        )

        named = restored if len(restored) == 1 and restored[0] in ranges else list(ranges)[:_MOST_NAMED]
        tensors = " and ".join(f"{name!r} ({ranges[name]})" for name in named)
        return (
            f"The model has stopped predicting finite values: {origin.node} gives {origin.value}, from {tensors}. "
            f"{self._outcome_text(restored)} Lower the learning rate; or, for a tensor that must stay positive, such as "
            f"a variance or a filter bank, compile with trainable={['!' + named[0]]}."
        )

    def _outcome_text(self, restored: Sequence[str]) -> str:
        if not restored:
            return "The weights are as the last update left them."
        if len(restored) == len(self._session.specs.changing):
            return "The weights were put back as this fit found them."
        listed = checks.first_few(map(repr, restored), _MOST_NAMED)
        return f"Putting {listed} back as before this fit has mended the model; all else keeps its training."

    def _is_finite(self, name: str) -> bool:
        return bool(np.isfinite(self._store.read(name)).all())

    def _has_turned_negative(self, name: str) -> bool:
        start = self._starting_values[name]
        return bool(start.any() and start.min() >= 0 and self._store.read(name).min() < 0)

    def _range_text(self, name: str) -> str:
        values = self._store.read(name)
        return f"values from {values.min():.3g} to {values.max():.3g}" if values.size else "empty"


def _kept(batch: Batch) -> Batch:
    """A copy, since the next batch may reuse the memory. Without weights it takes the step that validation takes."""
    return copy.deepcopy(batch._replace(weights=()))
