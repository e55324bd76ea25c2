"""Saving a run as it goes, and going on from where it was."""

import dataclasses
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from mstrain.files import PathLike
from mstrain.session.fitting import identity
from mstrain.session.fitting.checkpoints import Folder
from mstrain.session.fitting.loop import Fit, Position
from mstrain.session.hooks import Hook
from mstrain.session.interrupts import Deferred


class _Terminated(BaseException):
    """Unwinds a run that SIGTERM has stopped, so that its files are cleaned up before the signal is delivered."""


@contextmanager
def resumable(fit: Fit, path: PathLike, every: int | None, verbose: bool) -> Iterator[None]:
    """Make `fit` go on from the checkpoint in the folder `path`, and save there after each epoch and `every` steps."""
    with Deferred(signal.SIGTERM) as termination, Folder(path) as folder:
        keeper = _Keeper(fit, folder, every, termination)
        if verbose and (keeper.saved or fit.run.epoch >= fit.run.end_epoch):
            print(keeper.announcement(), file=sys.stderr)
        try:
            yield
        except _Terminated:
            pass
        else:
            return
    # The program's own handler has let the process live.
    raise InterruptedError(f"fit was stopped by SIGTERM, and saved in {folder.path}")


class _Keeper:
    def __init__(self, fit: Fit, folder: Folder, every: int | None, termination: Deferred) -> None:
        self.fit, self.session, self.folder, self.every, self.termination = fit, fit.session, folder, every, termination
        # Hooks are known by class and count, so that adding one that has no state, such as a progress bar, changes nothing.
        counts: Counter[str] = Counter()
        self.hooks: dict[str, Hook] = {}
        for hook in fit.hooks:
            counts[hook.name] += 1
            self.hooks[f"{hook.name} {counts[hook.name]}"] = hook
        self.identity = identity.identity_of(fit)
        self.saved = folder.load()
        self._last: Callable[[], Position] | None = None
        self._saved_at = -1
        if self.saved:
            self._require_same_run(self.saved)
            self._restore_session(self.saved)
            fit.run.resumed, fit.run.epoch = True, self.session.progress.epochs
        fit.resume, fit.at_rest = self._restore_hooks, self._at_rest
        fit.hooks = [*fit.hooks, Hook("", {"on_eval_step_end": self._while_validating}, dict, lambda state: None)]

    def announcement(self) -> str:
        epochs, step = self.session.progress.epochs, self.saved["position"]["step"] if self.saved else 0
        if not self.saved:
            return (
                f"With a checkpoint, `epochs` is the total to reach, and the model has had {epochs}: nothing to train."
            )
        if epochs >= self.fit.run.end_epoch:
            return f"{self.folder.path} holds a run that has finished {epochs} epochs already: nothing to train."
        return f"Going on from {self.folder.path}, after {epochs} epochs" + f" and {step} steps" * bool(step) + "."

    def _require_same_run(self, saved: Mapping[str, Any]) -> None:
        found = list(identity.differences(saved["identity"], self.identity))
        # A script may set another rate between two fits, so a fit that has nothing left to do says nothing about it.
        if saved["progress"]["epochs"] < self.fit.run.end_epoch and not self._has_new_rate(saved):
            found += identity.schedule_differences(saved.get("past rates", ()), self.session.optimizer)
        found += [
            f"callbacks: it holds the state of {name.rpartition(' ')[0]}, which this run lacks"
            for name in saved["hooks"]
            if name not in self.hooks
        ]
        if found:
            raise ValueError(
                "\n  ".join([f"checkpoint: {self.folder.path} belongs to another run, and was left as it is:", *found])
            )

    def _edits(self, saved: Mapping[str, Any]) -> set[str]:
        """If this trains on from a `fit` that the model has just ended, the variables that were set since. They hold."""
        progress = saved["progress"]
        # When a script runs again, its first fit can restore what only a later one reached.
        epochs_begun = progress["epochs"] + bool(saved["position"]["step"])
        is_its_end = progress["steps"] == self.session.progress.steps and epochs_begun <= self.session.last_end_epoch
        trains_on = is_its_end and progress["epochs"] < self.fit.run.end_epoch
        return set(self.session.network.store.written if trains_on else ())

    def _has_new_rate(self, saved: Mapping[str, Any]) -> bool:
        return not self._edits(saved).isdisjoint(self.session.setup.optimizer.rate_variables())

    def _variables(self) -> list[str]:
        network = self.session.network
        plain = (name for name in (*network.weights, *network.statistics) if not network.store.is_quantized(name))
        return [
            *plain,
            *self.session.optimizer.names,
            *self.session.steps.accumulators * (self.session.setup.accumulate > 1),
        ]

    def _restore_session(self, saved: Mapping[str, Any]) -> None:
        session = self.session
        variables = session.network.checked("checkpoint", saved["variables"], session.network.store.values)
        edits, has_new_rate = self._edits(saved), self._has_new_rate(saved)
        with Deferred():
            session.network.store.write({name: value for name, value in variables.items() if name not in edits})
            vars(session.progress).update(saved["progress"])
            session.pending = saved["pending"]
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

    def _at_rest(self, position: Callable[[], Position], due: bool) -> None:
        self._last, steps = position, self.session.progress.steps
        if due or self.termination.received or (self.every and steps % self.every == 0 and steps != self._saved_at):
            self._save(position())
            self._saved_at = steps
        if self.termination.received:
            raise _Terminated

    def _while_validating(self, run: object) -> None:
        if self.termination.received and self._last:
            self._at_rest(self._last, True)

    def _save(self, position: Position) -> None:
        session = self.session
        self.folder.save(
            {
                "identity": self.identity,
                "variables": session.network.store.read_all(self._variables()),
                "progress": dataclasses.asdict(session.progress),
                "pending": session.pending,
                "updates": session.optimizer.updates,
                "scheduled": session.optimizer.schedule is not None,
                "past rates": identity.past_rates(session.optimizer),
                "position": vars(position),
                "hooks": {name: state for name, hook in self.hooks.items() if (state := hook.get_state())},
            }
        )
