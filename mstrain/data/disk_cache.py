"""Decoded files, kept on disk so that only the first epoch decodes and resamples."""

import shutil
import tempfile
import threading
import weakref
from collections.abc import Hashable
from typing import IO, Any

import numpy as np

_MOST_BYTES = 4_000_000_000
_SHARE_OF_FREE_SPACE = 0.25


class DiskCache:
    """Arrays in an unnamed temporary file, as many as there is room for. A copy starts empty."""

    def __init__(self) -> None:
        self._places: dict[Hashable, tuple[int, int, np.dtype, tuple[int, ...]]] = {}
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._end = self._room = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return DiskCache, ()

    def get(self, key: Hashable) -> np.ndarray | None:
        if self._file is None or key not in self._places:
            return None
        offset, size, dtype, shape = self._places[key]
        with self._lock:
            self._file.seek(offset)
            return np.frombuffer(self._file.read(size), dtype).reshape(shape)

    def put(self, key: Hashable, array: np.ndarray) -> None:
        with self._lock:
            try:
                file = self._file or self._open()
                if self._end + array.nbytes > self._room:
                    return
                file.seek(self._end)
                if file.write(array.tobytes()) == array.nbytes:
                    self._places[key] = (self._end, array.nbytes, array.dtype, array.shape)
                    self._end += array.nbytes
            except OSError:
                self._room = 0  # On a full or read-only disk, the rest is decoded in each epoch.

    def _open(self) -> IO[bytes]:
        self._room = min(_MOST_BYTES, int(shutil.disk_usage(tempfile.gettempdir()).free * _SHARE_OF_FREE_SPACE))
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        return self._file
