"""Deferring a signal until the training state is consistent."""

import os
import threading
from typing import Any

try:
    # The same functions without their conversions to enums, which add several percent to a small model's step.
    import _signal as signal
except ImportError:
    import signal


class Deferred:
    """Within `with`, notes the signal instead of handling it; on leaving, delivers it."""

    def __init__(self, number: int = signal.SIGINT) -> None:
        self.received = False
        self._number = number
        self._previous: Any = None
        self._process = os.getpid()

    def _note(self, number: int, frame: Any) -> None:
        self.received = True
        # A forked child, such as a loader's worker, inherits this handler but never leaves the `with`.
        if os.getpid() != self._process:
            self.__exit__()

    def __enter__(self) -> "Deferred":
        # Only the main thread gets signals, and a handler that was set outside Python cannot be put back.
        if threading.current_thread() is threading.main_thread() and signal.getsignal(self._number) is not None:
            self._previous = signal.signal(self._number, self._note)
        return self

    def __exit__(self, *error: object) -> None:
        if self._previous is not None:
            signal.signal(self._number, self._previous)
        if self.received:
            signal.raise_signal(self._number)
