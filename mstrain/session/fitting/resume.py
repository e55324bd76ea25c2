"""Saving a run as it goes, and going on from where it was."""

import dataclasses
import signal
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import xxhash

from mstrain.data.batches import Indexed
from mstrain.files import PathLike
from mstrain.session.fitting.checkpoints import Folder
from mstrain.session.fitting.loop import Fit, Position
from mstrain.session.hooks import Hook
from mstrain.session.interrupts import Deferred
from mstrain.session.optimizers.transformation import OptaxOptimizer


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
        self.identity = self._identity()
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

    def _identity(self) -> dict[str, Any]:
        """What must be the same for a checkpoint to belong to this run."""
        network, setup, batches = self.session.network, self.session.setup, self.fit.batches
        variables = (*network.weights, *network.statistics)
        frozen = xxhash.xxh3_64()
        for name in sorted(set(variables) - self.session.recipes.changing):
            frozen.update(network.store.read(name).data)
        rate = setup.learning_rate
        identity = {
            "weights": {name: list(network.store.shape(name)) for name in variables},
            "activations": sorted({str(node.attrs["kind"]) for node in network.graph.nodes if node.op == "Activation"}),
            "dropout rates": [float(node.attrs["rate"]) for node in network.graph.nodes if node.op == "Dropout"],
            "frozen weights": frozen.hexdigest(),
            "trainable": sorted(setup.trainable),
            "lora alpha": self.session.adaptation and float(self.session.adaptation.lora.alpha),
            "optimizer": setup.optimizer.label,
            "optimizer state": sorted(self.session.optimizer.names),
            "learning_rate": f"a schedule from {float(rate(0)):.5g}" if callable(rate) else rate,
            "loss": setup.objective.label,
            "metrics": [meter.name for meter in self.session.meters],
            "freeze_batch_norm": setup.freeze_batch_norm,
            "accumulate": setup.accumulate,
            "precision": setup.precision,
            "seed": self.session.progress.seed,
            "class_weight": None if self.fit.class_weight is None else _listed(self.fit.class_weight),
            "validation": self.fit.validation is not None,
        }
        identity["optimizer's first update"] = (
            f"{setup.optimizer.probe():.4g}" if isinstance(setup.optimizer, OptaxOptimizer) else None
        )
        indexed = isinstance(batches, Indexed)
        for label, field in (("examples", "count"), ("batch_size", "batch_size"), ("shuffle", "shuffle")):
            identity[label] = getattr(batches, field) if indexed else None
        identity["sample_weight"] = getattr(batches, "sample_weight", None) is not None
        return identity

    def _require_same_run(self, saved: Mapping[str, Any]) -> None:
        differences = [
            _difference(key, theirs, self.identity[key])
            for key, theirs in saved["identity"].items()
            if theirs != self.identity[key]
        ]
        differences += [
            f"callbacks: it holds the state of {name.rpartition(' ')[0]}, which this run lacks"
            for name in saved["hooks"]
            if name not in self.hooks
        ]
        if differences:
            raise ValueError(
                "\n  ".join(
                    [f"checkpoint: {self.folder.path} belongs to another run, and was left as it is:", *differences]
                )
            )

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
        with Deferred():
            session.network.store.write(variables)
            vars(session.progress).update(saved["progress"])
            session.pending = saved["pending"]
            session.optimizer.updates = saved["updates"]
            if not saved["scheduled"]:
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
                "variables": {name: session.network.store.read(name) for name in self._variables()},
                "progress": dataclasses.asdict(session.progress),
                "pending": session.pending,
                "updates": session.optimizer.updates,
                "scheduled": session.optimizer.schedule is not None,
                "position": vars(position),
                "hooks": {name: state for name, hook in self.hooks.items() if (state := hook.get_state())},
            }
        )


def _listed(class_weight: Any) -> list[Any]:
    pairs = class_weight.items() if isinstance(class_weight, Mapping) else enumerate(np.asarray(class_weight))
    return sorted([int(label), float(weight)] for label, weight in pairs)


def _difference(key: str, theirs: Any, ours: Any) -> str:
    if key == "frozen weights":
        return "frozen weights: their values differ"
    if isinstance(theirs, dict):
        name = next(name for name in (*theirs, *ours) if theirs.get(name) != ours.get(name))
        return f"{key}: {name!r} has shape {theirs.get(name, 'none')} there and {ours.get(name, 'none')} here"
    if key in ("trainable", "optimizer state"):
        return f"{key}: only one of the two has {sorted(set(theirs) ^ set(ours))[:5]}"
    return f"{key}: {theirs!r} there, {ours!r} here"
