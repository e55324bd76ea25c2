"""The train loop."""

import copy
import itertools
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from mstrain.data.batches import Arrays, Batches, Indexed, Labelled, RawBatch, Stream
from mstrain.data.buckets import Bucketed
from mstrain.data.loader import Loader
from mstrain.session.fitting.divergence import DivergenceGuard
from mstrain.session.hooks import Hook, at_point
from mstrain.session.meters import Totals
from mstrain.session.objectives.batch import Batch
from mstrain.session.run import Run
from mstrain.session.training.train_session import TrainSession

MOST_SKIPPED_STEPS = 25
"""Non-finite steps in a row after which a run stops."""


def warn_of_skipped_step(place: str) -> None:
    message = f"{place}: the loss or a gradient is not finite, so the step was skipped and changed nothing"
    warnings.warn(message, RuntimeWarning, stacklevel=3)


def evaluate(session: TrainSession, batches: Batches, hooks: Sequence[Hook], run: Run) -> dict[str, Any]:
    """One pass over `batches`, and its logs."""
    with session.measuring() as totals:
        run.steps, run.tokens, run.read_logs = batches.steps, batches.tokens(), totals.logs
        step_begin, step_end = at_point(hooks, "on_eval_step_begin"), at_point(hooks, "on_eval_step_end")
        at_point(hooks, "on_eval_begin")(run)
        at_point(hooks, "on_eval_epoch_begin")(run)
        for run.step, raw in enumerate(batches.epoch()):
            batch = session.check(*raw)
            step_begin(run)
            totals.add(session.evaluate(batch, run.step, advance=True))
            step_end(run)
            if run.stop_requested:
                break
        logs = totals.logs()
    run.read_logs = logs.copy
    at_point(hooks, "on_eval_epoch_end")(run)
    at_point(hooks, "on_eval_end")(run)
    return logs


@dataclass
class Position:
    """How far the current epoch has come. Between epochs, all is zero."""

    step: int = 0
    skipped_in_a_row: int = 0
    totals: Any = None
    states: dict[str, Any] = field(default_factory=dict)


@dataclass
class Fit:
    """One call of `fit`.

    Attributes:
        resume: Runs after `on_train_begin`, and may restore a position.
        at_save_point: Runs at each point where a checkpoint could be saved. It is told whether one is due.
    """

    session: TrainSession
    batches: Batches
    validation: Batches | None
    hooks: Sequence[Hook]
    run: Run
    class_weight: Any = None
    resume: Callable[[], Position] = Position
    at_save_point: Callable[[Callable[[], Position], bool], object] = lambda position, due: None
    guard: DivergenceGuard = field(init=False)

    def __call__(self) -> None:
        session, run, progress = self.session, self.run, self.session.progress
        run.steps, run.require_finite = self.batches.steps, self.require_finite
        session.fitting, self.guard = True, DivergenceGuard(session)
        try:
            at_point(self.hooks, "on_train_begin")(run)
            position, first = self.resume(), progress.epochs
            while progress.epochs < run.end_epoch and not run.stop_requested:
                self._epoch(position)
                position = Position()
                session.steps.transfer.review(progress.epochs - first)
        finally:
            session.fitting = False
        # These hooks may put back better weights.
        at_point(self.hooks, "on_train_end")(run)
        self.require_finite()
        session.network.store.written.clear()
        session.has_fitted = True

    def require_finite(self) -> None:
        """Raise if training has left the model unable to predict finite values."""
        can_look = not (isinstance(self.batches, Stream) and self.batches.is_one_shot)
        if self.run.resumed and can_look and not self.guard.has_seen_a_batch:
            # The run may have ended in this check before.
            with closing(self.batches.epoch()) as batches:  # type: ignore[type-var]
                self.guard.note_unproven(self.session.check(*next(batches)))
        if cause := self.guard.cause():
            raise FloatingPointError(f"epoch {self.run.epoch}: {cause}")

    def _epoch(self, start: Position) -> None:
        session, run = self.session, self.run
        with session.measuring() as totals:
            if start.totals is not None:
                totals.set_state(start.totals)
            run.epoch, run.step, run.read_logs = session.progress.epochs, start.step, totals.logs
            run.tokens = self.batches.tokens(run.epoch)
            at_point(self.hooks, "on_train_epoch_begin")(run)
            session.state.values = start.states
            cut_short = self._train(start, totals)
            logs = totals.logs()
        # Hooks share this dict, so one of them can add a value for those after it.
        run.read_logs = lambda: logs
        if self.validation:
            check = Run(run.model, run.epoch, end_epoch=run.end_epoch, validating=True)
            results = evaluate(session, self.validation, self.hooks, check)
            logs |= {f"val_{name}": value for name, value in results.items()}
            run.stop_requested |= check.stop_requested
            self.guard.note_validation(results["loss"])
        session.progress.epochs += 1
        at_point(self.hooks, "on_train_epoch_end")(run)
        if not cut_short:
            self.at_save_point(Position, True)

    def _train(self, start: Position, totals: Totals) -> bool:
        """Run the epoch's steps, and tell whether a hook stopped them before the last."""
        session, run = self.session, self.run
        step_begin, step_end = at_point(self.hooks, "on_train_step_begin"), at_point(self.hooks, "on_train_step_end")
        done, skipped = start.step, start.skipped_in_a_row

        def position() -> Position:
            return Position(done, skipped, totals.get_state(), session.state.values)

        with closing(self.batches.epoch(run.epoch, done)) as raw_batches:  # type: ignore[type-var]
            batches = self._checked(raw_batches)
            while not run.stop_requested and (batch := next(batches, None)) is not None:
                run.step = done
                step_begin(run)
                outcome = session.train(batch, may_be_short=done > 0)
                self.guard.note_step(batch, outcome)
                if outcome.accepted:
                    totals.add(outcome)
                    skipped = 0
                elif outcome.weight:
                    skipped += 1
                    warn_of_skipped_step(f"epoch {run.epoch}, batch {done}")
                else:
                    # A batch without weight has nothing to teach, but metrics count every example.
                    totals.add(outcome)
                done += 1
                if skipped >= MOST_SKIPPED_STEPS:
                    raise self._diverged(skipped)
                step_end(run)
                self.at_save_point(position, False)
        if cut_short := run.stop_requested and done != run.steps:
            self.at_save_point(position, True)
        session.flush()
        if self.validation:
            # Validation reuses the meters, and a checkpoint may be due in the middle of it.
            finished = position()
            self.at_save_point(lambda: finished, False)
        if cut_short:
            return True
        if skipped and not totals.weight:
            raise self._diverged(skipped)
        if not skipped and not totals.weight:
            raise ValueError(f"epoch {run.epoch}: no example has any weight, or a label that is not ignored")
        return False

    def _checked(self, raw_batches: Iterator[RawBatch]) -> Iterator[Batch]:
        """The batches as steps take them. A sum of losses reads those of a whole update first, to learn their weights."""
        session = self.session
        is_checked = isinstance(self.batches, Indexed) and isinstance(self.batches.dataset, Arrays | Labelled | Loader)
        is_checked = is_checked and not isinstance(self.batches, Bucketed)
        check = session.check if is_checked else session.check_with_metrics
        batches = (check(*raw, class_weight=self.class_weight) for raw in raw_batches)
        for batch in batches:
            if session.setup.accumulate == 1 or session.pending[0] or not session.specs.factor_names:
                yield batch
                continue
            # Copies, since the next batch may reuse the memory. A batch without weight is no part of an update.
            ahead, counted = [], 0
            for each in itertools.chain([batch], batches):
                ahead.append(copy.deepcopy(each))
                counted += any(session.term_shares([each]))
                if counted == session.setup.accumulate:
                    break
            session.shares = session.term_shares(ahead)
            yield from ahead

    def _diverged(self, skipped: int) -> FloatingPointError:
        advice = self.guard.cause() or "Look for NaN in the data, or lower the learning rate."
        steps = f"{skipped} steps in a row" if skipped > 1 else f"{skipped} step"
        return FloatingPointError(
            f"epoch {self.run.epoch}, batch {self.run.step}: the loss or a gradient was not finite in {steps}, "
            f"which changed nothing. {advice}"
        )
