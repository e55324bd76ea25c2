"""Callbacks that tell how a run is going."""

import math
import shutil
import sys
from collections.abc import Mapping
from time import monotonic
from typing import Any

from tqdm import tqdm

from mstrain import checks
from mstrain.callbacks.base import Callback, Run, scalars

_SECONDS_BETWEEN_REDRAWS = 0.2
_SECONDS_BETWEEN_LINES = 30.0


def _describe(logs: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in scalars(logs).items())


def _can_redraw() -> bool:
    # A notebook's stream is no terminal, but it honours a carriage return.
    return sys.stderr.isatty() or type(sys.stderr).__module__.startswith("ipykernel")


class ProgressBar(Callback):
    """Shows progress on stderr, and leaves one line for each epoch.

    A terminal or notebook gets a live bar. A file or pipe gets a plain line every 30 seconds of a long epoch.
    For a loader of text, it also shows the tokens a second.
    """

    def __init__(self) -> None:
        self._bar: tqdm | None = None
        self._title = ""
        self._started = 0.0
        self._due = math.inf
        self._ended: list[tuple[int, float]] = []

    def on_train_epoch_begin(self, run: Run) -> None:
        self._open(f"Epoch {run.epoch + 1}/{run.end_epoch}", run)

    def on_train_step_end(self, run: Run) -> None:
        if run.tokens:
            self._note_step(run)
        if monotonic() >= self._due:
            self._show(run)

    def on_train_epoch_end(self, run: Run) -> None:
        self._finish(run)

    def on_train_end(self, run: Run) -> None:
        self._close()

    def on_eval_epoch_begin(self, run: Run) -> None:
        if not run.validating:
            self._open("Evaluation", run)
        elif self._bar is not None and monotonic() - self._started > _SECONDS_BETWEEN_REDRAWS:
            self._bar.set_postfix_str("validating")

    def on_eval_step_end(self, run: Run) -> None:
        if run.tokens and not run.validating:
            self._note_step(run)
        if not run.validating and monotonic() >= self._due:
            self._show(run)

    def on_eval_epoch_end(self, run: Run) -> None:
        if not run.validating:
            self._finish(run)

    def _open(self, title: str, run: Run) -> None:
        self._close()
        self._title, self._started, self._ended = title, monotonic(), []
        if _can_redraw():
            # tqdm's own measure hides the bar on a terminal that reports no size, as serial consoles do.
            columns, lines = shutil.get_terminal_size()
            self._bar = tqdm(
                desc=title,
                total=run.steps,
                initial=run.step,
                unit="step",
                leave=False,
                ncols=columns - 1,
                nrows=lines,
                bar_format="{l_bar}{bar}| {n_fmt}/{total_fmt}, {remaining} left{postfix}" if run.steps else None,
                mininterval=0,
                miniters=1,
            )
        self._wait()

    def _note_step(self, run: Run) -> None:
        """Keep when the first step ended, and the latest."""
        self._ended[1:] = [(run.step, monotonic())]

    def _status(self, run: Run) -> str:
        if not self._ended:
            return _describe(run.logs)
        (first, start), (last, end) = self._ended[0], self._ended[-1]
        # The first step may have been compiled, so it counts only if it is alone.
        tokens = sum(run.tokens[first + 1 : last + 1])
        if last == first:
            tokens, start = run.tokens[first], self._started
        return f"{_describe(run.logs)}  {tokens / max(end - start, 1e-6):.0f} tokens/s"

    def _wait(self) -> None:
        self._due = monotonic() + (_SECONDS_BETWEEN_LINES if self._bar is None else _SECONDS_BETWEEN_REDRAWS)

    def _show(self, run: Run) -> None:
        logs = self._status(run)
        if self._bar is None:
            print(f"{self._title}  step {run.step + 1}/{run.steps or '?'}  {logs}", file=sys.stderr, flush=True)
        else:
            self._bar.set_postfix_str(logs, refresh=False)
            self._bar.update(run.step + 1 - self._bar.n)
        self._wait()

    def _finish(self, run: Run) -> None:
        logs = self._status(run)
        self._close()
        print(f"{self._title}  {monotonic() - self._started:.1f} s  {logs}", file=sys.stderr, flush=True)

    def _close(self) -> None:
        if self._bar is not None:
            self._bar.close()
        self._bar, self._due = None, math.inf


class LossMonitor(Callback):
    """Prints each epoch's mean loss and, if asked, the running mean after every `every` steps."""

    def __init__(self, every: int | None = None) -> None:
        self.every = None if every is None else checks.integer("every", every, minimum=1)

    def on_train_step_end(self, run: Run) -> None:
        if self.every and (run.step + 1) % self.every == 0:
            tqdm.write(f"Epoch {run.epoch + 1}, step {run.step + 1}: {self._loss(run)}")

    def on_train_epoch_end(self, run: Run) -> None:
        tqdm.write(f"Epoch {run.epoch + 1}: {self._loss(run)}")

    def _loss(self, run: Run) -> str:
        # There is none while every step has been skipped.
        return f"loss {run.logs.get('loss', math.nan):.6g}"


class TimeMonitor(Callback):
    """Prints how long each epoch took, validation included, and the mean time of its training steps.

    Attributes:
        seconds: The time of each epoch of the last `fit`.
    """

    def __init__(self) -> None:
        self.seconds: list[float] = []

    def on_train_begin(self, run: Run) -> None:
        self.seconds = []

    def on_train_epoch_begin(self, run: Run) -> None:
        self._started, self._steps = monotonic(), 0
        self._validating: float | None = None

    def on_train_step_end(self, run: Run) -> None:
        self._steps += 1

    def on_eval_begin(self, run: Run) -> None:
        self._validating = monotonic()

    def on_train_epoch_end(self, run: Run) -> None:
        ended = monotonic()
        self.seconds.append(ended - self._started)
        step = ((self._validating or ended) - self._started) / max(self._steps, 1)
        tqdm.write(f"Epoch {run.epoch + 1}: {self.seconds[-1]:.3f} s, {step * 1e3:.3f} ms per step")
