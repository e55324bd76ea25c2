"""Saving a run as it goes, and going on from where it was."""

import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mstrain.data import digests
from mstrain.files import PathLike
from mstrain.session.fitting import identity, migration
from mstrain.session.fitting.checkpoints import CheckpointDirectory
from mstrain.session.fitting.loop import Fit, Position
from mstrain.session.hooks import Hook
from mstrain.session.interrupts import Deferred
from mstrain.session.training.train_session import CheckpointedFit


class _Terminated(BaseException):
    """Unwinds a run that SIGTERM has stopped, so that its files are cleaned up before the signal is delivered."""


@contextmanager
def resumable(fit: Fit, path: PathLike, every: int | None, verbose: bool) -> Iterator[None]:
    """Make `fit` go on from the checkpoint in the folder `path`, and save there after each epoch and `every` steps."""
    with Deferred(signal.SIGTERM) as termination, CheckpointDirectory(path) as folder:
        checkpointer = _Checkpointer(fit, folder, every, termination)
        if verbose and (checkpointer.saved or fit.run.epoch >= fit.run.end_epoch):
            print(checkpointer.announcement(), file=sys.stderr)
        has_returned = False
        try:
            yield
            has_returned = True
            return
        except _Terminated:
            pass
        finally:
            checkpointer.end(has_returned)
    # Reached only if the program has its own handler for SIGTERM, which did not end the process.
    raise InterruptedError(f"fit was stopped by SIGTERM, and saved in {folder.path}")


class _Checkpointer:
    def __init__(self, fit: Fit, folder: CheckpointDirectory, every: int | None, termination: Deferred) -> None:
        self.fit, self.session, self.folder, self.every, self.termination = fit, fit.session, folder, every, termination
        # Hooks are known by class and count, so that adding one that has no state, such as a progress bar, changes nothing.
        counts: Counter[str] = Counter()
        self.hooks: dict[str, Hook] = {}
        for hook in fit.hooks:
            counts[hook.name] += 1
            self.hooks[f"{hook.name} {counts[hook.name]}"] = hook
        self.identity = identity.identity_of(fit)
        store = self.session.network.store
        self._frozen = {name: store.values[name] for name in self.identity[identity.FROZEN] if name in store.values}
        self._start = identity.variables_digest(store, self.session.specs.changing)
        checkpoint = folder.load()
        self.saved = migration.upgraded(checkpoint, self.session, self.identity) if checkpoint else None
        self._last: Callable[[], Position] | None = None
        self._saved_at = -1
        self._unsaved_edits: set[str] = set()
        if self.saved:
            self._require_same_run(self.saved)
            self._start = self.saved.get("start", self._start)
            self._restore_session(self.saved)
            self._saved_at = self.session.progress.steps
            fit.run.resumed, fit.run.epoch = True, self.session.progress.epochs
        fit.resume, fit.at_save_point = self._restore_hooks, self._at_save_point
        fit.hooks = [*fit.hooks, Hook("", {"on_eval_step_end": self._while_validating}, dict, lambda state: None)]

    def end(self, has_returned: bool) -> None:
        """Note the run on the model, so that a later `fit` on this folder accepts its trained weights."""
        progress = self.session.progress
        end_epoch = self.fit.run.end_epoch if has_returned else -1
        progress.last_checkpointed = CheckpointedFit(self._start, progress.steps, end_epoch)
        self.session.network.store.written |= self._unsaved_edits

    def announcement(self) -> str:
        epochs, step = self.session.progress.epochs, self.saved["position"]["step"] if self.saved else 0
        if not self.saved:
            return (
                f"With a checkpoint, `epochs` is the total to reach, and the model has had {epochs}: nothing to train."
            )
        if epochs >= self.fit.run.end_epoch:
            return f"{self.folder.path} holds a run that has finished {epochs} epochs already: nothing to train."
        steps = f" and {step} steps" if step else ""
        return f"Going on from {self.folder.path}, after {epochs} epochs{steps}."

    def _require_same_run(self, saved: Mapping[str, Any]) -> None:
        found = list(identity.differences(saved["identity"], self.identity))
        if not found:
            found += self._start_differences(saved)
        # A script may set another rate between two fits, so a fit that has nothing left to do says nothing about it.
        if saved["progress"]["epochs"] < self.fit.run.end_epoch and not self._has_new_rate(saved):
            found += identity.schedule_differences(saved.get("past rates", ()), self.session.optimizer)
        found += [
            f"callbacks: it holds the state of {name.rpartition(' ')[0]}, which this run lacks"
            for name in saved["hooks"]
            if name not in self.hooks
        ]
        if found:
            headline = f"checkpoint: {self.folder.path} belongs to another run, and was left as it is:"
            raise ValueError("\n  ".join([headline, *found]) + "\nGive this run a folder of its own.")

    def _start_differences(self, saved: Mapping[str, Any]) -> list[str]:
        """A line if restoring would overwrite weights that are neither the run's starting ones nor its own result."""
        start, progress = saved.get("start", self._start), self.session.progress
        last = progress.last_checkpointed
        if start == self._start or (last and (last.start, last.steps) == (start, progress.steps)):
            return []
        changing = sorted(self.session.specs.changing)
        if digests.of_arrays(saved["variables"][name] for name in changing) == self._start:
            return []
        if last and last.start == start:
            return ["starting weights: the model has trained outside that run since, which going on from it would undo"]
        return ["starting weights: their values differ"]

    def _edits(self, saved: Mapping[str, Any]) -> set[str]:
        """The variables that the user has set since the `fit` that ended at this checkpoint. Restoring skips them."""
        session, progress = self.session, saved["progress"]
        last = session.progress.last_checkpointed
        # When a script runs again, its first fit can restore what only a later one reached.
        epochs_begun = progress["epochs"] + 1 if saved["position"]["step"] else progress["epochs"]
        if not last or progress["steps"] != session.progress.steps or epochs_begun > last.end_epoch:
            return set()
        written = session.network.store.written
        # `compile` has set the optimizer's variables, but only to their first values.
        if session.has_fitted:
            return set(written)
        return set(session.optimizer.with_unaveraged(written & session.specs.changing))

    def _has_new_rate(self, saved: Mapping[str, Any]) -> bool:
        return not self._edits(saved).isdisjoint(self.session.setup.optimizer.rate_variables())

    def _variables(self) -> list[str]:
        """What a run changes. That is a frozen weight only if a callback has set it."""
        session, store = self.session, self.session.network.store
        replaced = [name for name, value in self._frozen.items() if store.values[name] is not value]
        digest_of = self.identity[identity.FROZEN]
        changed = [name for name in replaced if identity.variables_digest(store, [name]) != digest_of[name]]
        accumulators = session.steps.accumulators if session.setup.accumulate > 1 else []
        return [
            *sorted(session.specs.changing),
            *changed,
            *session.optimizer.names,
            *session.specs.loss_variables,
            *accumulators,
        ]

    def _restore_session(self, saved: Mapping[str, Any]) -> None:
        session, network = self.session, self.session.network
        variables = network.checked("checkpoint", saved["variables"], network.store.values)
        self._unsaved_edits, has_new_rate = self._edits(saved), self._has_new_rate(saved)
        frozen = {name: variables.pop(name) for name in self._frozen if name in variables}
        with Deferred():
            session.set_weights(frozen)
            network.store.write({name: value for name, value in variables.items() if name not in self._unsaved_edits})
            vars(session.progress).update(saved["progress"])
            session.pending, session.shares = saved["pending"], list(saved.get("shares", ()))
            session.optimizer.updates = saved["updates"]
            if not (saved["scheduled"] or has_new_rate):
                session.optimizer.schedule = None

    def _restore_hooks(self) -> Position:
        if not self.saved:
            return Position()
        saved, self.saved = self.saved, None
        for name, state in saved["hooks"].items():
            self.hooks[name].set_state(state)
        return Position(**saved["position"])

    def _at_save_point(self, position: Callable[[], Position], due: bool) -> None:
        self._last, steps = position, self.session.progress.steps
        if due or self.termination.received or (self.every and steps % self.every == 0 and steps != self._saved_at):
            self._save(position())
            self._saved_at = steps
        if self.termination.received:
            raise _Terminated

    def _while_validating(self, run: object) -> None:
        if self.termination.received and self._last:
            self._at_save_point(self._last, True)

    def _save(self, position: Position) -> None:
        session = self.session
        if self.fit.guard.last_step_failed or session.progress.steps == self._saved_at:
            # No finite step has run since the last checkpoint, and saving would delete the one before that.
            self.fit.require_finite()
        progress = session.progress
        self.folder.save(
            {
                "identity": self.identity,
                "start": self._start,
                "variables": session.network.store.read_all(self._variables()),
                "progress": {"epochs": progress.epochs, "steps": progress.steps, "seed": progress.seed},
                "pending": session.pending,
                "shares": session.shares,
                "updates": session.optimizer.updates,
                "scheduled": session.optimizer.schedule is not None,
                "past rates": identity.past_rates(session.optimizer),
                "position": vars(position),
                "hooks": {name: state for name, hook in self.hooks.items() if (state := hook.get_state())},
            }
        )
        self._unsaved_edits = set()
