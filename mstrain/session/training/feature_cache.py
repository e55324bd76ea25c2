"""A cache of the frozen prefix's results, in memory and on disk."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Hashable
from typing import IO, NamedTuple

from mstrain.session.programs.disk_cache import cache_folder

DEFAULT_MEMORY = 256 * 10**6
_ENTRY_OVERHEAD = 250  # bytes of Python objects for each key
_DISK_SHARE = 0.5  # of the space that is free when spilling starts


class CacheScope(NamedTuple):
    """What of a step may be cached.

    Attributes:
        data: The inputs that hold examples.
        within: If not empty, features are values whose names start so, and which a variable affects.
        variant: Tells apart the prefixes that have the same values' names, and may compute other things.
    """

    data: tuple[str, ...]
    within: str = ""
    variant: tuple[Hashable, ...] = ()


class FeatureCache:
    """Holds rows of bytes in memory up to a limit, and the rest on disk. A row that finds no room is not kept.

    The file on disk has no name and only its owner may open it, so nothing outlives the process, however that ends.
    """

    def __init__(self, memory: int = DEFAULT_MEMORY) -> None:
        self.memory = memory
        self.hits = 0
        self._rows: dict[Hashable, bytes | tuple[int, int]] = {}
        self._held = 0
        self._file: IO[bytes] | None = None
        self._room: float | None = None

    def get(self, key: Hashable) -> bytes | None:
        row = self._rows.get(key)
        if row is None:
            return None
        self.hits += 1
        if isinstance(row, bytes):
            return row
        assert self._file, "a row on disk is dropped together with the file"
        offset, length = row
        self._file.seek(offset)
        return self._file.read(length)

    def put(self, key: Hashable, row: bytes) -> None:
        if key in self._rows:
            return
        # A quarter of the memory is left for the keys of rows on disk.
        if self._held + len(row) <= self.memory * 3 // 4:
            self._rows[key] = row
            self._held += len(row) + _ENTRY_OVERHEAD
        elif self._held < self.memory and (place := self._spill(row)):
            self._rows[key] = place
            self._held += _ENTRY_OVERHEAD

    def _spill(self, row: bytes) -> tuple[int, int] | None:
        try:
            if self._room is None:
                # Not the temporary folder, which many devices keep in memory.
                cache_folder().mkdir(0o700, parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(buffering=0, dir=cache_folder())  # noqa: SIM115
                self._room = shutil.disk_usage(cache_folder()).free * _DISK_SHARE
            if self._file and (end := self._file.seek(0, os.SEEK_END)) + len(row) <= self._room:
                return (end, len(row)) if self._file.write(row) == len(row) else None
        except OSError:
            self._room = 0
        return None

    def clear(self) -> None:
        if self._file:
            with contextlib.suppress(OSError):
                self._file.close()
        self._rows, self._held, self._file, self._room = {}, 0, None, None
